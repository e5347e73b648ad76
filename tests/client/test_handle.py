from unittest import mock

import pytest

from tests.kernel import eventually
from xla_magic.client.handle import Handle

WAIT = "\nimport os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\n"


def test_each_runs_every_item_on_fresh_ranks(kernel):
    kernel.run("fold = 'mine'\ndef score(): return fold * 10 + rank")
    cell = kernel.run(
        "%%xla_spawn -n 2 --each fold=range(3) --out pid --gather scores\n"
        "import os\npid, scores = os.getpid(), score()"
    )
    assert kernel.value("scores, len(set(pid)), fold") == ([[0, 1], [10, 11], [20, 21]], 3, "mine")
    assert all(f">fold={n}<" in cell.html for n in range(3))


def test_the_items_before_a_failure_stay_reachable(kernel):
    error = kernel.fail("%%xla_spawn -n 1 --each k=[1, 2, 4, 0, 5] --out x\nx = 4 // k").error
    assert error.startswith("SpawnError: k=0: rank 0 raised ZeroDivisionError")
    assert kernel.value("xla_magic.last_run().results, 'x' in globals()") == (
        {"x": [4, 2, 1]},
        False,
    )


def test_a_background_run_outlasts_an_interrupt_and_delivers_when_joined(kernel):
    kernel.run("%%xla_spawn -n 2 --background --gather x" + WAIT + "x = rank")
    assert eventually(lambda: kernel.value("xla_magic.last_run().state") == "running", 120)
    other = kernel.start("import time; open('in', 'w').close(); time.sleep(600)")
    kernel.wait_for("in")
    kernel.interrupt()
    assert kernel.finish(other).error_name == "KeyboardInterrupt"
    kernel.run("import pathlib, threading")
    waiting = kernel.start("threading.Timer(0.2, pathlib.Path('waits').touch).start()\n%xla_wait")
    kernel.wait_for("waits")
    kernel.interrupt()
    assert "goes on in the background" in kernel.finish(waiting).error
    kernel.fail("xla_magic.last_run().wait(0.01)", "TimeoutError")
    assert "Background run" in kernel.run("%xla_status").printed
    (kernel.folder / "go").touch()
    assert eventually(lambda: kernel.value("xla_magic.last_run().state") == "succeeded")
    assert kernel.value("'x' in globals()") is False
    kernel.run("%xla_wait")
    assert kernel.value("x, xla_magic.last_run().wait()") == ([0, 1], {"x": [0, 1]})
    assert "No background run" in kernel.run("%xla_wait").printed


@pytest.mark.parametrize(
    ("body", "said"), [("1 / 0", "ZeroDivisionError"), ("input()", "no input box")]
)
def test_waiting_raises_a_background_runs_error(kernel, body, said):
    kernel.run(f"%%xla_spawn -n 1 --background\n{body}")
    assert said in kernel.fail("%xla_wait").error


@pytest.mark.stacks
def test_the_stop_magic_and_the_stop_button_end_a_background_run(kernel):
    kernel.run("%%xla_spawn -n 1 --background" + WAIT)
    assert "Stopped run" in kernel.run("%xla_stop").printed
    assert kernel.value("xla_magic.last_run().state") == "stopped"
    cell = kernel.run("%%xla_spawn -n 1 --background" + WAIT)
    (button,) = [
        opened["comm_id"]
        for opened in cell.of_type("comm_open")
        if opened["data"]["state"].get("description") == "Stop"
    ]
    click = {"comm_id": button, "data": {"method": "custom", "content": {"event": "click"}}}
    kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", click))
    assert eventually(lambda: kernel.value("xla_magic.last_run().state") == "stopped")
    assert "stopped" in kernel.fail("%xla_wait -1").error


def test_kept_ranks_take_one_cell_at_a_time(kernel):
    kernel.run("%%xla_spawn -n 1 --keep --background" + WAIT + "x = 3")
    assert "%xla_wait" in kernel.fail("%%xla_spawn --keep\nx", "UsageError").error
    (kernel.folder / "go").touch()
    kernel.run("%xla_wait")
    assert "3" in kernel.run("%%xla_spawn --keep\nx").outputs[-1]["text/plain"]


def test_each_item_gets_a_port_of_its_own_for_its_process_group(kernel):
    kernel.run(
        "%%xla_spawn -n 2 --backend torch --each fold=range(3) --out port\n"
        "import os\nport = os.environ['MASTER_PORT']"
    )
    assert kernel.value("len(set(port))") == 3


def test_a_module_that_is_edited_during_a_run_changes_no_later_item(kernel):
    for name in ("early", "late"):
        (kernel.folder / f"{name}.py").write_text("VALUE = 'launch'")
    kernel.run("import early")
    kernel.run(
        f"%%xla_spawn -n 1 --each k=range(2) --background --out seen{WAIT}"
        "import importlib\nseen = early.VALUE, importlib.import_module('la' + 'te').VALUE"
    )
    for name in ("early", "late"):
        (kernel.folder / f"{name}.py").write_text("VALUE = 'edited'")
    again = "%%xla_spawn -n 1 --each k=range(2) --resume --out seen\nseen = k"
    assert "is still going" in kernel.fail(again, "UsageError").error
    (kernel.folder / "go").touch()
    assert "late was edited after the launch" in kernel.run("%xla_wait").text
    assert kernel.value("seen") == [("launch", "launch")] * 2


def test_a_cell_that_writes_a_module_gets_its_own_text_by_reloading(kernel):
    (kernel.folder / "made.py").write_text("K = None")
    kernel.run(
        "%%xla_spawn -n 1 --each k=[1, 2] --out seen\nimport importlib, pathlib\n"
        "pathlib.Path('made.py').write_text(f'K = {k}')\nimport made\nseen = importlib.reload(made).K"
    )
    assert kernel.value("seen") == [1, 2]


def test_a_view_that_fails_or_an_interrupted_stop_asks_the_run_to_stop():
    handle = mock.Mock(is_detached=False)
    with pytest.raises(OSError, match="no display"):
        Handle.follow(handle, mock.Mock(side_effect=OSError("no display")))
    handle._ended.wait.side_effect = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        Handle.wait_until_ended(handle)
    assert handle.request_stop.call_count == 2


def test_a_result_that_exits_as_it_loads_fails_the_run(kernel):
    kernel.run("class Leaver:\n    def __setstate__(self, state): raise SystemExit(4)")
    error = kernel.fail("%%xla_spawn -n 1 --out x\nx = Leaver(); x.a = 1").error
    assert "`x` could not be loaded in the notebook: SystemExit: 4" in error
    assert kernel.value("xla_magic.last_run().state") == "failed"


def test_a_slow_result_can_be_interrupted_and_still_arrives(kernel):
    kernel.run(
        "import os, time\nclass Slow:\n    def __setstate__(self, state):\n"
        "        open('loading', 'w').close()\n        while not os.path.exists('go'): time.sleep(0.02)"
    )
    cell = kernel.start("%%xla_spawn -n 1 --out x\nx = Slow(); x.a = 1")
    kernel.wait_for("loading")
    kernel.interrupt()
    assert kernel.finish(cell).error_name == "KeyboardInterrupt"
    (kernel.folder / "go").touch()
    assert eventually(lambda: kernel.value("list(xla_magic.last_run().results)") == ["x"])
    assert kernel.value("'x' in globals()") is False
