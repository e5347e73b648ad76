import time

import pytest

from tests.cells import IMPORTS
from tests.kernel import PATIENCE


@pytest.mark.stacks
def test_breakpoint_opens_pdb_for_one_rank_at_a_time(kernel):
    kernel.run(IMPORTS + "def helper(value):\n    breakpoint()\n    return value")
    cell = kernel.run(
        "%%xla_spawn -n 2 --gather seen\nseen = helper(rank + 20)\nxm.rendezvous('after')",
        answers=["p value * 2", "c", "p value * 2", "c"],
    )
    first = cell.prompts[0]
    second = cell.prompts[2]
    assert cell.prompts == [first, first, second, second]
    assert {first, second} == {"[rank 0] (Pdb) ", "[rank 1] (Pdb) "}
    assert {"40", "42"} <= set(cell.printed.splitlines())
    assert "def helper(value):" in cell.printed
    assert kernel.value("seen") == [20, 21]


@pytest.mark.stacks
def test_stepping_off_the_end_of_the_cell_ends_the_debugger(kernel):
    read = "p __import__('torch').ones(1, device=device).item()"
    cell = kernel.run("%%xla_spawn -n 1 --out x\nbreakpoint()\nx = 1", answers=[read, *"nnn"])
    assert "read" not in kernel.value("[finding.kind for finding in xla_magic.last_run().profile]")
    assert "xla_magic/" not in cell.printed
    assert kernel.value("x") == 1


@pytest.mark.stacks
def test_debug_opens_the_failed_rank_with_its_locals(kernel):
    cell = kernel.fail(
        "%%xla_spawn -n 3 --debug\ndef share(n):\n    left = n - 2\n    return 1 / left\nshare(rank)",
        answers=["p n, left", "q"],
    )
    assert cell.prompts == ["[rank 2] (Pdb) "] * 2
    assert "(2, 0)" in cell.printed
    assert "rank 2 raised ZeroDivisionError" in cell.error


def test_input_is_answered_in_the_notebook(kernel):
    cell = kernel.run("%%xla_spawn -n 1 --out name\nname = input('Name? ')", answers=["é"])
    assert (cell.prompts, kernel.value("name")) == (["[rank 0] Name? "], "é")


def test_getpass_asks_with_a_hidden_box_and_its_answer_is_stored_nowhere(kernel):
    cell = kernel.start(
        "%%xla_spawn -n 1 --out size\nimport getpass\nsize = len(getpass.getpass('Key: '))"
    )
    asked = kernel.client.get_stdin_msg(PATIENCE)["content"]
    kernel.client.input("hunter2")
    assert not kernel.finish(cell).error_name
    assert (asked["prompt"], asked["password"], kernel.value("size")) == ("[rank 0] Key: ", True, 7)
    stored = [path for path in kernel.folder.rglob("*") if path.is_file()]
    assert stored and not any(b"hunter2" in path.read_bytes() for path in stored)


@pytest.mark.parametrize("call", ["input()", "breakpoint()\nx = 1"])
def test_with_no_front_end_a_prompt_fails_clearly(kernel, call):
    cell = kernel.fail(f"%%xla_spawn -n 2\n{call}", allow_stdin=False)
    assert "there is no front end to answer" in cell.error


def test_with_no_front_end_debug_still_reports_the_error(kernel):
    cell = kernel.fail("%%xla_spawn -n 2 --debug\n1 / 0", allow_stdin=False)
    assert "ZeroDivisionError" in cell.error


@pytest.mark.parametrize("call", ["input()", "breakpoint()"])
def test_time_at_a_prompt_is_charged_to_no_rank(kernel, call):
    cell = kernel.start(
        "%%xla_spawn -n 2 --backend torch\nimport torch\ntorch.distributed.barrier()\n"
        f"if rank == 0:\n    {call}\ntorch.distributed.barrier()"
    )
    kernel.client.get_stdin_msg(PATIENCE)
    time.sleep(0.5)
    kernel.client.input("c")
    assert not kernel.finish(cell).error_name
    kernel.run("run = xla_magic.last_run()\nreport = run.ranks[0].profiled")
    assert kernel.value("report.prompt_seconds") >= 0.5
    assert kernel.value("sum(cost.seconds for cost in report.costs) < run.elapsed - 0.5")
    assert kernel.value("sum(run.ranks[0].pulse.times.values()) < run.elapsed - 0.5")
    assert "Time at a prompt is left out" in kernel.run("%xla_profile").text
