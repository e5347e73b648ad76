"""How long training pauses for a checkpoint of a sharded model, beside an unsharded one."""

import statistics

from benchmarks.measuring import IMPORTS, Figures, beside, new_kernel

CELL = """%%xla_spawn {flags} --out pauses,compiled
model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(64))).to(device)
if xr.is_spmd():
    for layer in model:
        xs.mark_sharding(layer.weight, xs.Mesh(range(4), (4,), ('rows',)), ('rows', None))
checkpoint, pauses = xla_magic.Checkpoint('saves', every=1, keep=1, resume=False, model=model), []
for turn in checkpoint.loop(range(6)):
    if turn:
        pauses.append(time.perf_counter() - ended)
    while any(thread.name.endswith('checkpoint') for thread in threading.enumerate()):
        time.sleep(0.1)
    ended = time.perf_counter()
compiled = (met.metric_data('CompileTime') or [0])[0]
"""
MORE_IMPORTS = """import threading, time
import torch_xla.debug.metrics as met, torch_xla.distributed.spmd as xs, torch_xla.runtime as xr"""


def pause() -> Figures:
    with new_kernel() as kernel:
        kernel.run(IMPORTS + MORE_IMPORTS)
        kernel.run(CELL.format(flags="-n 1"))
        unsharded = statistics.median(kernel.value("pauses"))
        kernel.run(CELL.format(flags="-n 4 --spmd"))
        sharded = statistics.median(kernel.value("pauses"))
        compiled = kernel.value("compiled")
    yield "1 GiB, unsharded: the pause", f"{unsharded:.3f} s"
    yield "1 GiB in four shards: the pause", beside(sharded, unsharded)
    yield "Graphs compiled for six sharded saves", str(compiled)
