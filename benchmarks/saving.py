"""How long training pauses for a checkpoint."""

import statistics

from benchmarks.measuring import IMPORTS, Figures, beside, new_kernel

CELL = """%%xla_spawn -n 1 --out ours,theirs
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(64))).to(device)
checkpoint, ours, theirs = xla_magic.Checkpoint('saves', every=1, keep=1, model=model), [], []
for turn in checkpoint.loop(range(6)):
    if turn:
        ours.append(time.perf_counter() - ended)
    while any(thread.name.endswith('checkpoint') for thread in threading.enumerate()):
        time.sleep(0.1)
    began = time.perf_counter()
    xm.save(model.state_dict(), 'model.pt')
    theirs.append(time.perf_counter() - began)
    os.sync()
    ended = time.perf_counter()
"""


def pause() -> Figures:
    with new_kernel() as kernel:
        kernel.run(f"{IMPORTS}import os, threading, time, torch_xla.core.xla_model as xm")
        kernel.run(CELL)
        ours, theirs = map(statistics.median, kernel.value("ours, theirs"))
    yield "1 GiB: xm.save", f"{theirs:.3f} s"
    yield "1 GiB: the pause for a Checkpoint", beside(ours, theirs)
