"""Many runs with random faults in one kernel. Not part of CI.

python -m tests.soak [RUNS [SEED]]
"""

import collections
import random
import sys
import tempfile
import traceback
from pathlib import Path

import psutil

from tests.controller import faults
from tests.kernel import Kernel, eventually, is_alive


def main(runs=500, seed=0):
    draw, outcomes = random.Random(seed), collections.Counter()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as hook:
        Path(hook, "sitecustomize.py").write_text(faults.SITECUSTOMIZE)
        with Kernel(folder, env={"PYTHONPATH": hook}) as kernel:
            own = psutil.Process(kernel.pid)
            for number in range(runs):
                kind, stage = draw.choice(list(faults.KINDS)), draw.choice(faults.STAGES)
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
                        f"{number + 1} runs: {dict(outcomes)}. The kernel has {own.num_fds()} "
                        f"descriptors, {own.num_threads()} threads, {own.memory_info().rss >> 20} MiB",
                        flush=True,
                    )
    return outcomes["wrong"]


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])) > 0)
