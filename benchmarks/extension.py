"""What the extension costs a notebook that is not running a spawned cell."""

import time

import psutil

from benchmarks.measuring import MIB, Figures, new_kernel, slower_by
from tests.kernel import Kernel

SETUP = """
import time, pandas as pd
frame, history = pd.DataFrame({'a': range(20_000), 'b': 1}), []
def score(row): return row['a'] + row['b']
def total(count):
    done = 0
    for number in range(count): done += number
    return done
"""
CELLS = {
    "fifty list comprehensions": "squares = [n * n for n in range(50_000)]\n" * 50,
    "df.apply": "scores = frame.apply(score, axis=1)",
    "a function's loop": "history.clear(); total(3_000_000)",
}
_TURNS = 60


def ordinary_cells() -> Figures:
    """Three kernels take turns: without the extension, with it, and with kept ranks as well."""
    same = {"PYTHONHASHSEED": "0"}
    with (
        new_kernel(ours=False, env=same) as plain,
        new_kernel(env=same) as loaded,
        new_kernel(env=same) as keeping,
    ):
        kernels = [plain, loaded, keeping]
        for kernel in kernels:
            kernel.run(SETUP)
        loaded.run("%%xla_spawn -n 1\nframe")  # It waits for the fork server's imports.
        keeping.run("%%xla_spawn -n 2 --keep\nframe, history, score, total")
        time.sleep(3)
        for label, cell in CELLS.items():
            timed = f"began = time.perf_counter()\n{cell}\nspent = time.perf_counter() - began"
            times: dict[Kernel, list[float]] = {kernel: [] for kernel in kernels}
            for turn in range(_TURNS):
                for kernel in kernels[turn % 3 :] + kernels[: turn % 3]:
                    kernel.run(timed)
                    times[kernel].append(kernel.value("spent"))
            yield f"{label}, loaded", slower_by(times[plain], times[loaded])
            yield f"{label}, with kept ranks", slower_by(times[plain], times[keeping])


def helpers_memory() -> Figures:
    """Give the memory that the agent and the fork server have allocated, without mapped files."""
    with new_kernel() as kernel:
        for label, imports in (
            ("", "os"),
            (", with transformers' Trainer", "transformers.trainer"),
        ):
            kernel.run(f"import {imports} as library")
            kernel.run("%%xla_spawn -n 1\nlibrary")
            time.sleep(3)
            (agent,) = psutil.Process(kernel.pid).children()
            for name, process in (("agent", agent), ("fork server", agent.children()[0])):
                memory = process.memory_info()
                yield f"{name}{label}", f"{(memory.rss - memory.shared) / MIB:.0f} MiB"
