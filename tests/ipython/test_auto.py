"""%xla_auto sends cells to kept ranks, and %%xla_local keeps one in the kernel."""

import pytest


@pytest.fixture
def auto(kernel):
    kernel.run("import os\nsent = 5\n%xla_auto on -n 2  # A comment.")
    yield kernel
    kernel.run("%xla_auto off")


def completions(kernel, text):
    request = kernel.client.complete(text)
    while (reply := kernel.client.get_shell_msg(60))["parent_header"]["msg_id"] != request:
        pass
    return reply["content"]["matches"]


def test_cells_continue_in_the_ranks_and_show_only_their_output(auto):
    auto.run("of_the_ranks = sent + rank")
    cell = auto.run("print(of_the_ranks)")
    assert (cell.printed, cell.outputs) == ("[0] 5\n[1] 6\n", [])
    assert auto.run("print('alike')\nworld_size").text == "alike\n2"
    assert auto.run("# A comment.").text == ""
    assert "of_the_ranks" in completions(auto, "of_the_")
    assert auto.run("%%xla_local\nsent = 7\n'of_the_ranks' in globals()").text == "False"
    assert auto.run("import asyncio\nawait asyncio.sleep(0)\nsent").text == "7"
    error = auto.fail("\nx = 1\nx / rank").error
    assert "rank 0 raised ZeroDivisionError at line 3" in error
    assert "Wall time" in auto.run("%%time\nof_the_ranks += 1").text
    assert auto.run("print(input())", answers=["a", "b"]).prompts
    assert auto.run("%xla_auto off\nprint(os.getpid())").printed.split()[-1] == str(auto.pid)
    assert auto.run("%%xla_spawn --keep\nof_the_ranks").text.endswith("6")


def test_commands_and_magics_run_once_in_the_kernel(auto):
    auto.run("!echo once >> log\n%env FROM_MAGIC=1\nwords = !echo a b")
    mixed = "print('first')\n!echo twice >> log\n@staticmethod\ndef f():\n    return 1 / 0\nf.__func__()"
    cell = auto.fail(mixed)
    assert cell.printed == "first\n" and "at line 5" in cell.error
    assert (auto.folder / "log").read_text() == "once\ntwice\n"
    assert auto.run("words, os.environ['FROM_MAGIC']").text == "(['a b'], '1')"
    assert "2 ranks kept" in auto.run("%xla_status").text
    assert "Wall time" in auto.run("%%xla_local\n%%time\nlocal = 1").text
    auto.fail("%%xla_local\nrank", "NameError")
    auto.fail("1 +", "SyntaxError")
    hidden = auto.client.execute("viewer = 1", silent=True)
    auto.finish(type(cell)(hidden))
    assert auto.run("%%xla_local\nlocal, viewer").text == "(1, 1)"


def test_the_mode_takes_flags_that_fit_the_kept_ranks(auto):
    auto.run("pass")
    assert "--nprocs" in auto.fail("%xla_auto on -n 3", "UsageError").error
    assert "takes no flags" in auto.fail("%%xla_local -n 2\npass", "UsageError").error
    auto.run("%xla_auto on --display html")
    assert "xm-card" in auto.run("pass").html


def test_a_long_cell_gets_the_card(auto):
    assert "Run " in auto.run("import time\ntime.sleep(3.3)").text


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("", "Write %xla_auto on"),
        ("on --nproc 2", "--nprocs?"),
        ("on --out model", "are for one cell"),
        ("on --each n=range(2)", "cannot be combined"),
    ],
)
def test_bad_flags_are_refused_at_once(kernel, line, words):
    assert words in kernel.fail(f"%xla_auto {line}", "UsageError").error
    assert kernel.value("__import__('os').getpid()") == kernel.pid
