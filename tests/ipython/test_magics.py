import psutil
import pytest

from tests.cells import IMPORTS, PROBLEM, RANKS, TRAIN
from tests.kernel import WIDGET, eventually, is_alive


@pytest.mark.stacks
def test_eight_ranks_reach_the_weights_of_one_process(kernel):
    kernel.run(IMPORTS + PROBLEM)
    assert kernel.value("distance(model)") > 0.01
    cell = kernel.run("%%xla_spawn --nprocs 8 --out model" + TRAIN)
    assert kernel.value("distance(model)") < 1e-4
    assert kernel.value("type(model) is Net, model.out.weight.device.type") == (True, "cpu")
    assert "8 ranks on CPU" in cell.text
    assert "Warning" not in cell.text


def test_each_rank_is_a_process_of_its_own_and_no_fork_of_the_kernel(kernel):
    kernel.run(
        "%%xla_spawn -n 8 --gather seen\nimport os, sys\n"
        "seen = rank, local_rank, world_size, device.type, 'ipykernel_launcher' in sys.orig_argv, os.getpid()"
    )
    seen = kernel.value("seen")
    assert [row[:5] for row in seen] == [(n, n, 8, "xla", False) for n in range(8)]
    assert len({row[5] for row in seen} - {kernel.pid}) == 8
    assert eventually(lambda: not any(is_alive(row[5]) for row in seen))


@pytest.mark.stacks
def test_output_at_both_descriptors_is_shown_live_and_stored_whole(kernel):
    cell = kernel.run(
        "%%xla_spawn -n 2 --display widget\nimport os, time\n"
        "print('python', rank); os.write(2, b'native\\n'); os.system('echo child'); time.sleep(1)"
    )
    assert any(WIDGET in shown["data"] for shown in cell.of_type("display_data"))
    assert any("python 1" in str(update) for update in cell.of_type("comm_msg"))
    assert kernel.value(f"{RANKS}[1].output") == "python 1\nnative\nchild\n"
    (log,) = kernel.folder.glob(".xla_magic/runs/*/rank-0.log")
    assert log.read_text() == "python 0\nnative\nchild\n"


def test_the_generated_module_has_the_cells_line_numbers(kernel):
    kernel.run(
        "%%xla_spawn -n 1 --out where\n\nimport sys\nwhere = __file__, sys._getframe().f_lineno"
    )
    path, line = kernel.value("where")
    assert line == 4
    assert (kernel.folder / path).read_text().splitlines()[3].startswith("where =")


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        ("rank + 41", ["41"]),
        ("rank + 41;", []),
        ("None", []),
        ("device", ["device(type='xla', index=0)"]),
    ],
)
@pytest.mark.stacks
def test_the_last_expression_shows_as_in_any_cell(kernel, body, shown):
    cell = kernel.run(f"%%xla_spawn -n 2\n{body}")
    assert [result["data"]["text/plain"] for result in cell.of_type("execute_result")] == shown


def test_no_process_ends_before_all_ranks_have_finished(kernel):
    kernel.run(IMPORTS)
    kernel.run(
        "%%xla_spawn -n 4 --gather alive\nimport psutil\n"
        "pids = xm.mesh_reduce('pids', os.getpid(), list)\n"
        "time.sleep(1 if rank == 3 else 0)\n"
        "alive = all(psutil.Process(pid).status() != 'zombie' for pid in pids)"
    )
    assert kernel.value("alive") == [True] * 4


def test_fifty_runs_leave_no_more_processes_descriptors_or_threads(kernel):
    def census():
        own = psutil.Process(kernel.pid)
        ours = [own, *kernel.descendants()]
        try:
            return len(ours), sum(process.num_fds() for process in ours), own.num_threads()
        except psutil.NoSuchProcess:
            return None

    def settled():
        seen = [None]
        eventually(lambda: seen.append(census()) or (seen[-1] and seen[-40:] == [seen[-1]] * 40))
        return seen[-1]

    cell = "%%xla_spawn -n 2 --gather r --display widget\nr = rank"
    kernel.run(cell)
    before = settled()
    for _ in range(50):
        kernel.run(cell)
    assert all(now <= then for now, then in zip(settled(), before, strict=True))
    assert kernel.value("len(__import__('ipywidgets').Widget.widgets)") < 20


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("--nproc 8\nx = 1", "Unknown flag --nproc. Did you mean --nprocs?"),
        ("-n 0\nx = 1", "1 or more, not 0"),
        ("-n -1\nx = 1", "1 or more, not -1"),
        ("-n abc\nx = 1", "not 'abc'"),
        ("-n 65\nx = 1", "at most 64"),
        ("--out x\nx = 1\ny = (", "SyntaxError at line 3"),
        ("\n# nothing", "The cell is empty"),
        ("--out x\nx = config", "`config['lock']` (lock) cannot be pickled"),
        ("--out modle\nmodel = 1", "never sets `modle`. Did you mean model?"),
        ("--in confg\nx = 1", "no such variable. Did you mean config?"),
        ("--device tpu\nx = 1", "no TPU chips were found"),
        ("--device cuda\nx = 1", "Found 0 GPUs"),
        ("--env XLA_MAGIC_LOG_MB=big\nx = 1", "XLA_MAGIC_LOG_MB must be a number"),
    ],
)
def test_bad_input_is_refused_before_any_run(kernel, cell, message):
    kernel.run("import threading\nx, config = 'mine', {'lock': threading.Lock()}")
    error = kernel.fail(f"%%xla_spawn {cell}", "UsageError").error
    assert message in error
    assert len(error.splitlines()) <= 3
    assert kernel.value("x") == "mine"
    assert not (kernel.folder / ".xla_magic").exists()


def test_a_line_magic_has_its_help_and_refuses_words_that_it_has_no_use_for(kernel):
    assert "Usage: %xla_logs" in kernel.value("get_ipython().find_line_magic('xla_logs').__doc__")
    assert "does not take 'x'" in kernel.fail("%xla_runs x", "UsageError").error
    assert "Did you mean --rank?" in kernel.fail("%xla_logs --ranks 1", "UsageError").error
    assert "Name a file" in kernel.fail("%xla_put --hosts local", "UsageError").error


def test_results_arrive_all_or_none(kernel):
    kernel.run("a = b = 'mine'")
    cell = kernel.fail(
        "%%xla_spawn -n 3 --out a --gather b\na = 1\nif rank != 1: b = 2\nelse: del b"
    )
    assert "rank 1: `b` was never set" in cell.error
    assert kernel.value("a, b, xla_magic.last_run().results") == ("mine", "mine", {"a": 1})


def test_given_names_win_over_the_notebooks_with_a_warning(kernel):
    kernel.run("rank = 99")
    cell = kernel.run("%%xla_spawn -n 2 --gather seen\nseen = rank")
    assert "--in rank" in cell.text
    assert kernel.value("seen") == [0, 1]
    cell = kernel.run("%%xla_spawn -n 2 --gather seen --in rank\nseen = rank")
    assert "Warning" not in cell.text
    assert kernel.value("seen") == [99, 99]


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("%%xla_spawn --g", {"--gather", "--grace"}),
        ("%%xla_spawn -n 2 --display w", {"widget"}),
        ("%%xla_spawn --out xla_m", {"xla_magic"}),
    ],
)
@pytest.mark.stacks
def test_tab_completion_offers_the_flags(kernel, typed, offered):
    reply = kernel.client.complete(typed, reply=True, timeout=60)["content"]
    completed = {(typed[: reply["cursor_start"]] + match).split()[-1] for match in reply["matches"]}
    assert offered <= completed


def test_loading_imports_no_torch_and_unloading_ends_our_processes(new_kernel):
    kernel = new_kernel(load=False)
    kernel.run(
        "import sys\nshell = get_ipython()\ndef traces():\n"
        "    events = [[*callbacks] for callbacks in shell.events.callbacks.values()]\n"
        "    return [*sys.meta_path], shell.run_code, shell.run_ast_nodes, events\nbefore = traces()"
    )
    kernel.run("%load_ext xla_magic")
    assert kernel.value("'torch' in sys.modules, traces() == before") == (False, False)
    assert eventually(kernel.descendants)
    kernel.run("%unload_ext xla_magic")
    assert kernel.value("traces() == before")
    assert eventually(lambda: not kernel.descendants())
    assert kernel.value("get_ipython().find_cell_magic('xla_spawn')") is None
    kernel.run("%load_ext xla_magic")
    assert "7" in kernel.run("%%xla_spawn -n 1 --backend torch\n7").text
