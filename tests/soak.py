"""Many runs with random faults in one kernel. Not part of CI.

python -m tests.soak faults|saves [RUNS [SEED]]
"""

import collections
import contextlib
import random
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil

from tests.checkpoint import cells
from tests.controller import faults
from tests.kernel import Kernel, eventually, is_alive


def plant_faults(runs=500, seed=0):
    draw = random.Random(seed)
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as hook:
        Path(hook, "sitecustomize.py").write_text(faults.SITECUSTOMIZE)
        with Kernel(folder, env={"PYTHONPATH": hook}) as kernel:
            process = psutil.Process(kernel.pid)
            for number in range(runs):
                kind = draw.choice(list(faults.KINDS))
                stage = draw.choice(faults.STAGES)
                ranks = draw.randint(2, 4)
                try:
                    faults.check(kernel, faults.plant(kernel, kind, stage, ranks), kind, stage)
                    assert eventually(lambda: not any(map(is_alive, faults.pids(kernel))), 5)
                    outcomes["right"] += 1
                except AssertionError:
                    outcomes["wrong"] += 1
                    print(f"Run {number}, {kind} while {stage} on {ranks} ranks:")
                    traceback.print_exc()
                if number % 100 == 99 or number == runs - 1:
                    print(
                        f"{number + 1} runs: {dict(outcomes)}. The kernel has {process.num_fds()} "
                        f"descriptors, {process.num_threads()} threads, {process.memory_info().rss >> 20} MiB",
                        flush=True,
                    )
    return outcomes["wrong"]


SAVING = cells.training(
    "-n 2 --backend torch FLAGS",
    "checkpoint.loop(loader)",
    "optimizer.step(); pathlib.Path(f'pid-{rank}').write_text(str(os.getpid()))",
    "model = nn.parallel.DistributedDataParallel(model)",
)


def kill_during_saves(runs=200, seed=0):
    """Each round kills a rank, a detached controller or the kernel as some save is being written."""
    draw = random.Random(seed)
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        kernel = Kernel(folder)
        kernel.run(cells.SETUP + "folder = 'whole'")
        kernel.run(SAVING.replace("FLAGS", ""))
        expected = kernel.value("weights")
        for number in range(runs):
            victim = draw.choices(["rank", "controller", "kernel"], [7, 2, 1])[0]
            saves = Path(folder, f"round-{number}")
            kernel.run(f"folder = {saves.name!r}")
            flags = "--detach" if victim == "controller" else ""
            cell = kernel.start(SAVING.replace("FLAGS", flags))
            pid_file = Path(folder, f"pid-{draw.randrange(2)}")
            begun = draw.randint(1, 9)
            while not any(int(path.name[5:]) >= begun for path in saves.glob("save-*")):
                time.sleep(0.001)
            rank = psutil.Process(int(eventually(pid_file.read_text)))
            ours = [
                parent for parent in rank.parents() if "xla_magic" in " ".join(parent.cmdline())
            ]
            time.sleep(draw.random() / 200)
            victims = {"rank": rank, "controller": ours[-1], "kernel": psutil.Process(kernel.pid)}
            with contextlib.suppress(psutil.NoSuchProcess):
                victims[victim].kill()
            if victim == "kernel":
                kernel.close()
                kernel = Kernel(folder)
                kernel.run(f"{cells.SETUP}folder = {saves.name!r}")
            else:
                kernel.finish(cell)
                kernel.attempt("%xla_wait")
            assert eventually(lambda rank=rank: not is_alive(rank.pid))
            text = kernel.run(SAVING.replace("FLAGS", "")).text
            outcomes["right" if kernel.value("weights") == expected else "wrong"] += 1
            outcomes[victim] += 1
            if "not written to its end" in text:
                outcomes["torn"] += 1
            if number % 20 == 19 or number == runs - 1:
                print(f"{number + 1} rounds: {dict(outcomes)}", flush=True)
        kernel.close()
    return outcomes["wrong"]


if __name__ == "__main__":
    soak = {"faults": plant_faults, "saves": kill_during_saves}[sys.argv[1]]
    sys.exit(soak(*map(int, sys.argv[2:])) > 0)
