"""Cells that fail in a chosen way, at a chosen stage, on one rank. The soak test uses them too."""

KINDS = {
    "exception": "raise ValueError('planted')",
    "sys.exit": "sys.exit(3)",
    "os._exit": "os._exit(0)",
    "segfault": "ctypes.string_at(0)",
    "sigkill": "os.kill(os.getpid(), 9)",
    "hang": "while True: ctypes.PyDLL(None).sleep(600)",
    "interrupt": "while True: time.sleep(0.05)",
}
STAGES = ("opening", "loading", "running", "returning", "shutdown")
SAID = {
    "exception": "raised ValueError",
    "sys.exit": "called sys.exit(3)",
    "os._exit": "exited with code 0",
    "segfault": "was killed by SIGSEGV",
    "sigkill": "was killed by SIGKILL",
    "hang": "timed out",
    "interrupt": "the run was stopped",
}
DURING = {
    "opening": "opening the device",
    "loading": "loading the notebook's variables",
    "running": "line ",
    "returning": "returning results",
}

# No cell runs while a device opens, so the fault is planted in each process as it is forked.
SITECUSTOMIZE = """
import os, sys

def plant():
    backend = getattr(sys.modules.get('xla_magic.backends.torch_xla.runtime'), 'XlaRuntime', None)
    if backend:
        def enter(self, thread, original=backend.enter):
            rank_device = original(self, thread)
            if rank_device.rank == 1 and os.environ.get('FAULT'):
                import ctypes, time
                open('reached', 'w').close()
                exec(os.environ['FAULT'])
            return rank_device
        backend.enter = enter

os.register_at_fork(after_in_child=plant)
"""

SETUP = """
import atexit, ctypes, os, subprocess, sys, time
def strike(stage):
    if stage == STAGE and rank == 1:
        open('reached', 'w').close()
        exec(FAULT)
class Trap:
    def __getstate__(self):
        if 'rank' in globals(): strike('returning')
        return {'armed': True}
    def __setstate__(self, state):
        if 'get_ipython' in globals() and __name__ == '__main__' and 'In' not in globals():
            strike('loading')
trap, result = Trap(), 'mine'
"""

CELL = """
child = subprocess.Popen(['sleep', '600'], start_new_session=True)
open(f'pids-{rank}', 'w').write(f'{os.getpid()} {child.pid}')
atexit.register(strike, 'shutdown')
print('last words', end='')
strike('running')
result, back = rank, trap
"""


def plant(kernel, kind, stage, ranks=2):
    """Run a cell with this fault to its end, and give it."""
    for path in [*kernel.folder.glob("pids-*"), *kernel.folder.glob("reached")]:
        path.unlink()
    kernel.run(f"{SETUP}STAGE, FAULT = {stage!r}, {KINDS[kind]!r}")
    flags = f"-n {ranks} --gather result,back --in STAGE,FAULT,ctypes,os,sys,time --grace 0.3"
    if kind == "hang":
        flags += " --timeout 2"
    if stage == "opening":
        flags += " --env FAULT=$FAULT"
    cell = kernel.start(f"%%xla_spawn {flags}{CELL}")
    if kind == "interrupt":
        kernel.wait_for("reached")
        kernel.interrupt()
    return kernel.finish(cell)


def pids(kernel):
    return [int(pid) for path in kernel.folder.glob("pids-*") for pid in path.read_text().split()]


def check(kernel, cell, kind, stage):
    """Assert that the right rank got the blame, and that the notebook is in the right state."""
    if stage == "shutdown":
        assert cell.error_name == ("KeyboardInterrupt" if kind == "interrupt" else None), cell.error
        assert kernel.value("result[:2]") == [0, 1]
        if kind not in ("exception", "sys.exit"):  # Python itself only prints these, at exit.
            assert "rank 1 " in cell.text
            assert "during shutdown" in cell.text
        return
    assert cell.error_name == ("KeyboardInterrupt" if kind == "interrupt" else "SpawnError"), (
        cell.error
    )
    assert len(cell.error.splitlines()) <= 30
    assert "xla_magic/" not in cell.error.replace(".xla_magic/", "")
    assert kernel.value("result") == "mine"
    if (kind, stage) != ("exception", "returning"):  # That one makes a result unpicklable.
        assert SAID[kind] in cell.error or (stage, kind) == ("loading", "exception"), cell.error
        has_no_line = stage == "running" and kind in ("os._exit", "sigkill")
        assert DURING[stage] in cell.error or has_no_line, cell.error
    assert (
        "rank 1" in cell.error
        or (stage == "opening" and "1 rank" in cell.error)
        or "a rank" in cell.error
    )
    assert "rank 0 raised" not in cell.error
    assert "rank 0 was" not in cell.error
