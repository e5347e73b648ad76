"""A loop for one GPU under --data-parallel, beside the same loop written for SPMD by hand."""

import statistics

from benchmarks.measuring import Figures, new_kernel

DEVICES = 8
TURNS = 11
SETUP = """
import time, torch, torch.nn as nn, torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

device = "cuda" if torch.cuda.is_available() else "cpu"
models = {
    "perceptron": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(768, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(),
        nn.Linear(256, 10)),
    "convolutions": lambda: nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3),
        nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(2304, 10)),
}
loader = DataLoader(TensorDataset(torch.randn(1280, 3, 16, 16), torch.arange(1280) % 10), 64)
"""
MAKE = """
model = models[name]().to({device})
optimizer = torch.optim.AdamW(model.parameters())
"""
BY_HAND = """
import torch_xla, torch_xla.distributed.spmd as xs
from torch_xla.distributed.parallel_loader import MpDeviceLoader
mesh = xs.Mesh(list(range({devices})), ({devices},), ("data",))
sharding = xs.ShardingSpec(mesh, ("data", None, None, None))
began = time.perf_counter()
for x, y in MpDeviceLoader(loader, torch_xla.device(), input_sharding=sharding):
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if reads:
        torch_xla.sync()
        loss.item()
torch_xla.sync(wait=True)
seconds = (time.perf_counter() - began) / len(loader)
"""
FOR_ONE_GPU = """
began = time.perf_counter()
for x, y in loader:
    loss = F.cross_entropy(model(x.to(device)), y.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if reads:
        loss.item()
torch.cuda.synchronize()
seconds = (time.perf_counter() - began) / len(loader)
"""
CASES = [("perceptron", False), ("perceptron", True), ("convolutions", False)]


def step_time() -> Figures:
    """The two loops take turns on kept ranks, so that a slow minute falls on both alike."""
    spawn = f"%%xla_spawn -n {DEVICES} --keep --display none"
    with new_kernel() as by_hand, new_kernel() as ours:
        contenders = [
            (by_hand, f"{spawn} --spmd", "'xla'", BY_HAND.format(devices=DEVICES)),
            (ours, f"{spawn} --data-parallel", "device", FOR_ONE_GPU),
        ]
        for name, reads in CASES:
            for kernel, header, device, _ in contenders:
                kernel.run(f"{SETUP}name, reads = {name!r}, {reads}")
                kernel.run(header + MAKE.format(device=device))
            turns = []
            for _ in range(TURNS + 1):
                for kernel, header, _, loop in contenders:
                    kernel.run(f"{header} --out seconds{loop}")
                turns.append((by_hand.value("seconds"), ours.value("seconds")))
            del turns[0]  # It compiles.
            theirs, mine = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
            low, ratio, high = statistics.quantiles(second / first for first, second in turns)
            yield (
                f"{name}, with loss.item()" if reads else name,
                f"{mine:.1f} ms, by hand {theirs:.1f} ms: {ratio:.2f}x "
                f"(quartiles {low:.2f} and {high:.2f})",
            )
