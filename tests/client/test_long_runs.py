"""Rescue, stored results, --resume, --time-limit and --detach, in real kernels."""

import os
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.conftest import require_virtual_tpu
from tests.kernel import eventually, is_alive
from xla_magic.ipython import run_commands

SPAWN = "%%xla_spawn -n 2 --backend torch"
WAIT = """import os, pathlib, time
pathlib.Path(f'pid-{rank}').write_text(str(os.getpid()))
while not os.path.exists('go'):
    time.sleep(0.02)
"""


def pids(kernel):
    kernel.wait_for("pid-0", "pid-1")
    return [int(eventually((kernel.folder / f"pid-{n}").read_text)) for n in range(2)]


def terminal(kernel, *arguments):
    command = [sys.executable, "-m", "xla_magic", *arguments]
    return subprocess.run(command, cwd=kernel.folder, capture_output=True, text=True, timeout=60)


@pytest.mark.stacks
def test_a_typo_on_the_last_line_loses_nothing(kernel):
    kernel.run("import torch\nmodel, score = torch.nn.Linear(1, 1), 'old'")
    cell = kernel.fail("""%%xla_spawn -n 2 --out model,score,never --gather share --retries 2
model.to(device).bias.data.fill_(3)
score = share = rank + 5
never = scor
""")
    assert "`scor` (line 4) is defined neither" in cell.text
    command = re.search(
        r"%xla_recover \S+(?= will bring `model`, `score` and `share`)", cell.error
    )[0]
    assert kernel.value("score, len(xla_magic.last_run().attempts)") == ("old", 1)
    kernel.run(command)
    assert kernel.value("score, share, model.bias.item()") == (5, [5, 6], 3)


def test_an_interrupt_rescues_and_a_double_click_does_not_skip_the_grace(kernel):
    body = "import time\nbest = 4\ntry:\n" + "".join(f"    {line}\n" for line in WAIT.splitlines())
    cell = kernel.start(f"{SPAWN} --out best\n{body}finally:\n    time.sleep(1)\n    best = 5")
    pids(kernel)
    kernel.interrupt()
    assert eventually(lambda: "SIGINT" in "".join(map(read, kernel.folder.rglob("debug.log"))))
    kernel.interrupt()
    assert "will bring `best`" in kernel.finish(cell).error
    kernel.run("%xla_recover")
    assert kernel.value("best") == 5


def read(path):
    return path.read_text()


def test_a_rescue_has_a_deadline(kernel):
    cell = kernel.fail(f"""{SPAWN} --out stuck --env XLA_MAGIC_RESCUE_SECONDS=0.5
class Stuck:
    def __reduce__(self):
        __import__('time').sleep(1000)
stuck = Stuck()
1 / 0""")
    assert "ZeroDivisionError" in cell.error and "could be rescued within 0.5 s" in cell.text


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("if rank == 1:\n    x = 1", "does not set it on rank 0"),
        ("x = (n for n in [])", "makes it a generator"),
        ("x = 1\ndel x", "line 3 deletes it"),
    ],
)
def test_a_result_that_cannot_come_back_is_warned_of(kernel, body, text):
    assert text in kernel.fail(f"{SPAWN} --out x\n{body}").text


def test_correct_cells_get_no_warning_before_the_launch(kernel):
    cell = kernel.run(f"""{SPAWN} --out x,y
def f(a: 'Later') -> int:
    global y
    y = later
later = (n for n in [1])
later = list(later)
f(0)
if rank == 0:
    x = [n for n in range(2) if (z := n)]
try:
    missing
except NameError:
    pass
""")
    assert "Warning" not in cell.text


def test_items_outlast_the_kernel_and_the_run_goes_on(new_kernel, kernel, tmp_path):
    definition = "class Score:\n    def __init__(self, fold):\n        self.fold = fold\n"
    cell = """%%xla_spawn -n 2 --each fold=range(3) --out score {}
open(f'ran-{{fold}}-{{rank}}', 'a').write('.')
if fold == 2:
""".format
    body = "".join(f"    {line}\n" for line in WAIT.splitlines()) + "score = Score(fold)"
    first = new_kernel()
    first.run(definition + "secret = 'do not store'")
    first.start(cell("--in secret") + body)
    pids(first)
    os.kill(first.pid, signal.SIGKILL)
    second = kernel
    second.run(definition)
    assert "2 of 3 items" in second.run("%xla_recover").text
    assert second.value("[item.fold for item in score], type(score[0]) is Score") == ([0, 1], True)
    (tmp_path / "go").touch()
    assert "after 2 finished items" in second.run(cell("--resume") + body).text
    assert second.value("[item.fold for item in score]") == [0, 1, 2]
    assert [read(tmp_path / f"ran-{fold}-0") for fold in range(3)] == [".", ".", ".."]
    stored = [path for path in (tmp_path / ".xla_magic").rglob("*") if path.is_file()]
    assert not any(b"do not store" in path.read_bytes() for path in stored)
    oldest = second.value("xla_magic.runs()[0].id")
    (tmp_path / ".xla_magic/runs" / oldest).chmod(0o777)
    assert "is not loaded" in second.fail(f"%xla_recover {oldest}", "UsageError").error
    second.run(f"%xla_status {oldest}")


def test_storing_can_be_turned_off(kernel):
    kernel.run(f"{SPAWN} --each n=[1] --out n --env XLA_MAGIC_STORE_RESULTS=0\npass")
    assert not list(kernel.folder.rglob("*.pickle"))


def test_the_time_limit_is_no_error(kernel):
    kernel.run(f"{SPAWN}\npass")
    kernel.run("score, best, read, losses = 'old', 0, [0.5], []")
    cell = kernel.run(
        f"{SPAWN} --time-limit 3s --out best,never,score,read,losses --gather half\n"
        f"best = 1\nlosses += read\nif rank:\n    half = 1\n{WAIT}never = score = half = 2"
    )
    assert "notebook's `score` is unchanged" in cell.text and "`best`" not in cell.text
    assert "`read` had its old value" in cell.text and "`losses`" not in cell.text
    assert "`half` has None for rank 0" in cell.text and kernel.value("score") == "old"
    assert "time limit" in cell.text and "xla_magic.Checkpoint" in cell.text
    assert kernel.value("best, 'never' in globals(), xla_magic.last_run().state") == (
        1,
        False,
        "stopped",
    )


def test_an_interrupt_in_the_debugger_leaves_kept_ranks_whole(kernel):
    kernel.run(f"{SPAWN} --keep\nkept = rank")
    cell = kernel.start(f"{SPAWN} --keep --debug\nassert rank")
    kernel.client.get_stdin_msg(60)
    kernel.interrupt()
    assert kernel.finish(cell).error_name
    kernel.run(f"{SPAWN} --keep --gather kept\npass")
    assert kernel.value("kept") == [0, 1]


FINALLY = (
    "try:\n"
    + "".join(f"    {line}\n" for line in WAIT.splitlines())
    + "finally:\n    time.sleep(0.5)\n    open(f'cleaned-{rank}', 'w')\n"
)


def test_finally_runs_on_a_kernel_restart(new_kernel):
    kernel = new_kernel()
    kernel.start(f"%%xla_spawn -n 2\n{FINALLY}")
    ranks = pids(kernel)
    kernel.manager.shutdown_kernel(restart=True)
    kernel.wait_for("cleaned-0", "cleaned-1")
    assert eventually(lambda: not any(map(is_alive, ranks)))


@pytest.mark.slow
def test_finally_runs_on_sigterm_to_a_script(tmp_path):
    body = "".join(f"    {line}\n" for line in FINALLY.splitlines())
    code = f"import xla_magic\ndef work(rank):\n{body}xla_magic.spawn(work, backend='torch')"
    (tmp_path / "script.py").write_text(code)
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path) as script:
        assert eventually(lambda: len(list(tmp_path.glob("pid-*"))) == 2, 120)
        script.terminate()
    assert eventually(lambda: len(list(tmp_path.glob("cleaned-*"))) == 2)


def test_a_detached_run_outlives_its_kernel(new_kernel, kernel, tmp_path):
    first = new_kernel()
    first.run("offset = 10")
    first.run(f"""{SPAWN} --detach --retries 1 --gather value
print('attempt', xla_magic.attempt())
{WAIT}assert xla_magic.attempt() == 2
xla_magic.log(score=0.5)
value = rank + offset
__import__('fractions').Fraction(value, 3)""")
    rank = psutil.Process(pids(first)[0])
    family = [process for process in rank.parents() if "xla_magic" in " ".join(process.cmdline())]
    assert family and not any(process.net_connections("tcp") for process in family)
    os.killpg(os.getpgid(first.pid), signal.SIGKILL)
    second = kernel
    assert re.search(r"Detached run \S+ running", second.run("%xla_status").text)
    assert "attempt 1" in terminal(second, "logs").stdout
    command = [sys.executable, "-m", "xla_magic", "status", "--follow"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as follower:
        follower.stdout.readline()
        (tmp_path / "go").touch()
        assert "Fraction(10, 3)" in second.run("%xla_wait").text
        assert "Succeeded" in follower.stdout.read()
    assert second.value("value, xla_magic.last_run().ranks[1].metrics") == (
        [10, 11],
        {"score": [0.5]},
    )
    assert eventually(lambda: not any(is_alive(process.pid) for process in family))
    assert "No background run" in second.run("%xla_wait").text


def detach(kernel, flags="", body="x = 1"):
    kernel.run(f"{SPAWN} --detach --out x {flags}\n{WAIT}{body}")
    return pids(kernel), kernel.value("xla_magic.last_run().id")


def test_bare_commands_keep_to_their_own_notebook(kernel, notebook, capsys):
    kernel.run("__session__ = 'a.ipynb'")
    ranks, run = detach(kernel)
    notebook.run("__session__, x = 'b.ipynb', 'mine'")
    notebook.run("%%xla_spawn --keep\npass")
    with notebook.entered():
        run_commands.wait("", notebook.namespace)
        run_commands.stop("")
        said = capsys.readouterr().out
        assert "Stopped 1 rank" in said and f"Detached run {run}: " in said
        assert all(map(is_alive, ranks))
        (kernel.folder / "go").touch()
        run_commands.wait("", notebook.namespace)
    assert f"Joining run {run} of a.ipynb" in capsys.readouterr().out
    assert notebook.value("x, x_replaced") == (1, "mine")


def test_a_detached_run_whose_folder_is_deleted_stops_with_an_error(kernel):
    ranks, _ = detach(kernel)
    shutil.rmtree(kernel.folder / ".xla_magic")
    assert "deleted" in kernel.fail("%xla_wait").error
    kernel.run("%xla_stop")
    assert eventually(lambda: not any(map(is_alive, ranks)))


@pytest.mark.slow
def test_on_a_full_disk_a_detached_run_can_be_stopped_and_does_not_succeed(tmp_path):
    require_virtual_tpu()  # It needs the same namespaces.
    script = """import os, time, xla_magic
def work(rank):
    print('begun', flush=True)
    while not os.path.exists('go'):
        time.sleep(0.02)
    return bytes(1 << 20)
runs = [xla_magic.spawn(work, nprocs=1, backend='torch', detach=True, display='none') for _ in 'ab']
while not all(run.ranks and run.ranks[0].output for run in runs):
    time.sleep(0.02)
os.system('cat /dev/zero > .xla_magic/filler')
runs[0].stop()
os.truncate('.xla_magic/filler', os.path.getsize('.xla_magic/filler') - (1 << 16))
open('go', 'w')
runs[1].wait()"""
    (tmp_path / "script.py").write_text(script)
    (tmp_path / ".xla_magic").mkdir()
    inside = f"mount -t tmpfs -o size=2m,mode=700 none .xla_magic && {sys.executable} script.py"
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", inside]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=200).stderr
    assert "its results could not be stored" in said and "will bring" not in said, said


def test_a_launch_names_the_detached_run_that_has_the_chips(kaggle):
    kernel = kaggle
    kernel.run(f"%%xla_spawn --detach --out best\nbest = 1\n{WAIT}")
    ranks = pids(kernel)
    run = kernel.value("xla_magic.last_run().id")
    assert f"%xla_stop {run}" in kernel.fail("%%xla_spawn\npass", "UsageError").error
    elsewhere = "import subprocess, sys, os\nos.mkdir('other')\nsaid = subprocess.run([sys.executable, '-c', 'import xla_magic; xla_magic.spawn(print)'], cwd='other', capture_output=True, text=True).stderr"
    kernel.run(elsewhere)
    assert f"%xla_stop {run}" in kernel.value("said")
    assert "Stopped" in terminal(kernel, "stop").stdout
    assert eventually(lambda: not any(map(is_alive, ranks)))
    # The kernel reads the run's folder ten times a second.
    assert eventually(lambda: kernel.value("xla_magic.last_run().state") == "stopped")
    kernel.run("%xla_recover")
    assert kernel.value("best") == 1
