"""What the extension costs a notebook that is not running a spawned cell."""

import time

import psutil

from benchmarks.measuring import MIB, Figures, new_kernel, slower_by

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
# Two kernels differ by up to 5% for no reason of ours. So one kernel plays all three parts.
SWITCH = """
import inspect
from xla_magic.client import session
shell, kept = type(get_ipython()), session.current().kept
base = next(kind for kind in shell.__mro__ if 'run_code' in vars(kind))
wrappers = {name: vars(base)[name] for name in ('run_code', 'run_ast_nodes')}
def switch(state):
    for name, wrapper in wrappers.items():
        setattr(base, name, inspect.unwrap(wrapper) if state == 'unwrapped' else wrapper)
    session.current()._kept = kept if state == 'with kept ranks' else None
"""


def ordinary_cells() -> Figures:
    """Time each cell in turn with IPython's own methods, with ours, and with kept ranks too."""
    states = ["unwrapped", "loaded", "with kept ranks"]
    with new_kernel() as kernel:
        kernel.run(SETUP)
        kernel.run("%%xla_spawn -n 2 --keep\nframe, history, score, total")
        kernel.run(SWITCH)
        time.sleep(3)
        for label, cell in CELLS.items():
            timed = f"began = time.perf_counter()\n{cell}\nspent = time.perf_counter() - began"
            times: dict[str, list[float]] = {state: [] for state in states}
            for turn in range(_TURNS):
                for state in states[turn % 3 :] + states[: turn % 3]:
                    kernel.run(f"switch({state!r})")
                    kernel.run(timed)
                    times[state].append(kernel.value("spent"))
            for state in states[1:]:
                yield f"{label}, {state}", slower_by(times["unwrapped"], times[state])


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
