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
_PAIRS = 30


def ordinary_cells() -> Figures:
    """One kernel runs each cell with the extension unloaded, loaded, and beside kept ranks."""
    times: dict[tuple[str, str], list[float]] = {}
    with new_kernel() as kernel:
        kernel.run(SETUP)
        for _ in range(_PAIRS // 10):
            for state in ("unloaded", "loaded", "with kept ranks"):
                _enter(kernel, state)
                time.sleep(2)
                for label, cell in CELLS.items():
                    timed = (
                        f"began = time.perf_counter()\n{cell}\nspent = time.perf_counter() - began"
                    )
                    for _ in range(10):
                        kernel.run(timed)
                        times.setdefault((label, state), []).append(kernel.value("spent"))
    for (label, state), seconds in times.items():
        if state != "unloaded":
            yield f"{label}, {state}", slower_by(times[label, "unloaded"], seconds)


def _enter(kernel: Kernel, state: str) -> None:
    if state == "unloaded":
        kernel.run("%unload_ext xla_magic")
    elif state == "loaded":
        kernel.run("%load_ext xla_magic")
        kernel.run("%%xla_spawn -n 1\nframe")  # It waits for the fork server's imports.
    else:
        kernel.run("%%xla_spawn -n 2 --keep\nframe, history, score, total")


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
