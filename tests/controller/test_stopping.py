import os
import signal
import time

import psutil
import pytest

from tests.cells import IMPORTS, RANKS
from tests.kernel import eventually, is_alive
from xla_magic.controller.event_loop import DOUBLE_CLICK_SECONDS

STUBBORN = """%%xla_spawn -n 2 --background
import os, signal, subprocess, time
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP): signal.signal(number, signal.SIG_IGN)
child = subprocess.Popen(['sleep', '600'], start_new_session=True)
with open(f'.{rank}', 'w') as file: file.write(f'{os.getpid()} {child.pid}')
os.rename(f'.{rank}', f'pids-{rank}')
print('before the end')
import ctypes
while True: ctypes.PyDLL(None).sleep(600)
"""


def started_pids(kernel):
    kernel.wait_for("pids-0", "pids-1")
    paths = list(kernel.folder.glob("pids-*"))
    pids = [int(pid) for path in paths for pid in path.read_text().split()]
    for path in paths:
        path.unlink()
    return pids


@pytest.mark.parametrize(
    ("flags", "wait"),
    [
        ("", "xm.all_reduce('sum', torch.ones(1, device=device))"),
        ("--backend torch", "dist.barrier()"),
    ],
)
def test_a_rank_that_leaves_the_others_waiting_fails_the_run(kernel, flags, wait):
    kernel.run("import torch, torch.distributed as dist" if flags else IMPORTS)
    error = kernel.fail(
        f"%%xla_spawn -n 4 {flags}\nfor step in range(2 if rank == 3 else 3):\n    {wait}"
    ).error
    assert "rank 3 finished the cell while the others wait" in error
    assert "at line 3" in error


def test_ranks_that_wait_for_each_other_in_different_groups_fail_the_run(kernel):
    kernel.run(IMPORTS)
    error = kernel.fail(
        "%%xla_spawn -n 3\nx = torch.ones(1, device=device)\n"
        "if rank: xm.all_reduce('sum', x)\nelse: xm.all_reduce('sum', x, groups=[[0, 1], [2]])"
    ).error
    assert "wait for each other" in error


def test_a_quiet_spell_shows_where_ranks_are_and_kills_nobody(kernel):
    kernel.run(IMPORTS + "import ctypes\nos.environ['XLA_MAGIC_QUIET_SECONDS'] = '1'")
    cell = kernel.run(
        "%%xla_spawn -n 4 --display text\nxm.rendezvous('start'); print('start')\n"
        "if rank == 3: [ctypes.PyDLL(None).sleep(3) for _ in range(2)]\nxm.rendezvous('end');"
    )
    kernel.run("del os.environ['XLA_MAGIC_QUIET_SECONDS']")
    assert "3 ranks (0-2) at line 4" in cell.printed
    assert "rank 3 at line 3" in cell.printed


def test_an_interrupt_runs_finally_blocks_with_their_collectives(kernel):
    kernel.run(IMPORTS)
    cell = kernel.start(
        "%%xla_spawn -n 2 --grace 60\ntry:\n    open(f'in-{rank}', 'w').close()\n"
        "    xm.rendezvous('stuck') if rank else time.sleep(600)\n"
        "finally:\n    time.sleep(4)\n    print(xm.mesh_reduce('save', rank + 1, sum))"
    )
    kernel.wait_for("in-0", "in-1")
    kernel.interrupt()
    kernel.finish(cell)
    assert cell.error_name == "KeyboardInterrupt"
    assert "at line " in cell.error
    assert kernel.value(f"[item.output for item in {RANKS}], xla_magic.last_run().state") == (
        ["3\n"] * 2,
        "stopped",
    )


def test_a_second_interrupt_skips_the_grace(kernel):
    cell = kernel.start(
        "%%xla_spawn -n 1 --grace 600\nimport time\ntry:\n    open('in', 'w').close(); time.sleep(600)\n"
        "finally:\n    open('finally', 'w').close(); time.sleep(600)"
    )
    kernel.wait_for("in")
    kernel.interrupt()
    kernel.wait_for("finally")
    time.sleep(DOUBLE_CLICK_SECONDS)
    kernel.interrupt()
    assert kernel.finish(cell).error_name == "KeyboardInterrupt"


def test_ranks_that_ignore_signals_are_gone_after_an_interrupt(kernel):
    cell = kernel.start(STUBBORN.replace(" --background", ""))
    pids = started_pids(kernel)
    kernel.interrupt()
    assert kernel.finish(cell).error_name == "KeyboardInterrupt"
    assert not any(map(is_alive, pids))


def test_nothing_outlives_a_killed_fork_server_agent_or_kernel(new_kernel, kernel):
    restarted = kernel
    kernel = new_kernel()
    stubborn = STUBBORN.replace("-n 2", "-n 2 --backend torch")
    for generation, said in enumerate(("fork server", "agent was killed")):
        kernel.run(stubborn)
        pids = started_pids(kernel)
        number = signal.SIGKILL if generation else signal.SIGRTMIN + 1  # That one has no name.
        psutil.Process(pids[0]).parents()[generation].send_signal(number)
        assert eventually(lambda pids=pids: not any(map(is_alive, pids)))
        assert said in kernel.fail("%xla_wait").error
    kernel.run(stubborn)
    pids = started_pids(kernel) + [process.pid for process in kernel.descendants()]
    assert eventually(lambda: "before the end" in kernel.value(f"{RANKS}[1].output"))
    os.kill(kernel.pid, signal.SIGKILL)
    assert eventually(lambda: not any(map(is_alive, pids)))
    assert restarted.value("[run.state for run in xla_magic.runs()]") == [
        "failed",
        "failed",
        "stopped",
    ]
    assert "cut short" in restarted.run("%xla_status").text
    assert "--- rank 1\nbefore the end" in restarted.run("%xla_logs -1 --rank 1").printed


def test_retries_start_fresh_ranks_and_keep_every_log(kernel):
    cell = "%%xla_spawn -n 2 --gather pid --retries {}\nimport os\npid = os.getpid()\nprint(xla_magic.attempt(), pid)\nassert xla_magic.attempt() == 3"
    assert "AssertionError" in kernel.fail(cell.format(1)).error
    assert "Attempt 2 failed" in kernel.run(cell.format(5)).text
    logs = max(kernel.folder.glob(".xla_magic/runs/*")).rglob("rank-0.log")
    attempts, pids = zip(*sorted(log.read_text().split() for log in logs), strict=True)
    assert (attempts, len(set(pids))) == (("1", "2", "3"), 3)


def test_a_ranks_child_process_is_told_the_attempt(kernel):
    kernel.run(
        "%%xla_spawn -n 1 --retries 1 --out told\nimport os\n"
        "told = os.popen('echo $XLA_MAGIC_ATTEMPT').read()\nassert xla_magic.attempt() == 2"
    )
    assert kernel.value("told") == "2\n"


def test_an_interrupt_during_shutdown_blames_only_the_ranks_that_hang(kernel):
    cell = kernel.start("""%%xla_spawn -n 3
import atexit, os, time
@atexit.register
def leave():
    open(f'leaving-{rank}', 'w').close()
    while rank or not os.path.exists('go'): time.sleep(0.01)
""")
    kernel.wait_for("leaving-0", "leaving-1", "leaving-2")
    kernel.interrupt()
    (kernel.folder / "go").touch()
    assert "ranks 1-2 hung and were killed during shutdown" in kernel.finish(cell).text
