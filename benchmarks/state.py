"""What it costs to find the notebook's state: among many variables, and within large values."""

from benchmarks.measuring import (
    IMPORTS,
    Figures,
    beside,
    in_turns,
    median_seconds,
    new_kernel,
    timed,
)

MODULE = "import torch\nLR, NAMES = 0.1, list('abc')\n" + "".join(
    f"def helper_{n}(x): return x * LR + {n}\n"
    f"class Layer{n}(torch.nn.Module):\n    def forward(self, x): return helper_{n}(x)\n"
    for n in range(10)
)
CROWD = """
import transformers
from transformers import AutoModel, Trainer
globals().update({f"variable_{n}": [n, {"text": str(n)}] for n in range(2000)})
"""


def crowded_notebook() -> Figures:
    cell = "%%xla_spawn -n 2\nx = 1"
    names = [f"mine_{n}" for n in range(20)]
    uses = {"none": "", "one": "; mine_0", "all": f"; {', '.join(names)};"}
    with new_kernel() as plain, new_kernel() as crowded:
        plain.run(IMPORTS)
        for name in names:
            (crowded.folder / f"{name}.py").write_text(MODULE)
        crowded.run(f"{IMPORTS}{CROWD}import {', '.join(names)}\nmine_0.LR = 5")
        launches = [timed(crowded, cell + use, 0.5) for use in uses.values()]
        empty, *others = in_turns(timed(plain, cell, 0.5), *launches, turns=21)
    yield "an empty notebook", f"{empty:.3f} s"
    for label, seconds in zip(uses, others, strict=True):
        yield (
            f"2,000 variables, transformers, 20 modules; {label} used",
            f"{seconds:.3f} s  ({1000 * (seconds - empty):+.0f} ms)",
        )


def large_frame() -> Figures:
    """Ten times the rows may take ten times as long, apart from what a launch costs anyway."""
    make = "frame = pd.DataFrame({{'text': [f'row {{n}}' for n in range({})]}}, dtype={})"
    cell = "%%xla_spawn -n 2\nlen(frame);"
    with new_kernel() as kernel:
        kernel.run(f"{IMPORTS}import pandas as pd")
        for dtype in ("object", "'string'"):
            seconds = []
            for rows in (0, 100_000, 1_000_000):
                kernel.run(make.format(rows, dtype))
                seconds.append(median_seconds(kernel, cell, 7, 0.5))
            empty, tenth, whole = seconds
            yield f"dtype={dtype}: no rows", f"{empty:.3f} s"
            yield f"dtype={dtype}: 100,000 rows", f"{tenth:.3f} s"
            yield f"dtype={dtype}: a million rows, against a tenth", beside(whole, tenth)


def unchanged_model() -> Figures:
    make = "model = torch.nn.Sequential(*(torch.nn.Linear({0}, {0}) for _ in range(64)))"
    cell = "%%xla_spawn -n 2 --keep\nlen(model);"
    with new_kernel() as kernel:
        kernel.run(IMPORTS + make.format(2))
        tiny = median_seconds(kernel, cell, 21, 0.2)
        yield "a kept cell with a tiny model", f"{tiny:.3f} s"
        kernel.run(make.format(2048))
        yield (
            "with an unchanged model of 1 GiB",
            beside(median_seconds(kernel, cell, 21, 0.2), tiny),
        )
