"""Notebook cells that many tests begin with."""

TORCH = """
import os, sys, time, pathlib
import numpy as np
import torch, torch.nn as nn, torch.nn.functional as F, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
"""
IMPORTS = f"""{TORCH}\
import torch_xla, torch_xla.core.xla_model as xm, torch_xla.runtime as xr
from torch_xla.distributed.parallel_loader import MpDeviceLoader
"""

# `expected` is what one process reaches on the whole batch, with no XLA and no xla_magic.
PROBLEM = """
import copy
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(6, 8), nn.Linear(8, 3)
    def forward(self, x):
        return self.out(torch.tanh(self.hidden(x)))

torch.manual_seed(0)
X, Y = torch.randn(32, 6), torch.randint(3, (32,))
model = Net()
expected = copy.deepcopy(model)
_sgd = torch.optim.SGD(expected.parameters(), 0.5)
for _ in range(3):
    _sgd.zero_grad()
    F.cross_entropy(expected(X), Y).backward()
    _sgd.step()

def distance(trained):
    state = trained if isinstance(trained, dict) else trained.state_dict()
    pairs = zip(state.values(), expected.state_dict().values(), strict=True)
    return max(float((ours - theirs).abs().max()) for ours, theirs in pairs)
"""

TRAIN = """
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.5)
data = TensorDataset(X, Y)
shard = DataLoader(data, 32 // world_size, sampler=DistributedSampler(data, world_size, rank))
for epoch in range(3):
    for x, y in MpDeviceLoader(shard, device):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        xm.optimizer_step(optimizer)
"""

LIGHTNING = """
import lightning as L
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model
    def training_step(self, batch, _):
        if self.current_epoch == 0: seen.extend(batch[2].tolist())
        return F.cross_entropy(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.5)
"""

RANKS = "xla_magic.last_run().ranks"

# An exported script in the kernel's own process, which has imported torch and is kept off the TPU.
RUN_SCRIPT = """
import os, unittest.mock
with unittest.mock.patch.dict(os.environ, XLA_MAGIC_TAKEOVER="0"):
    exec(compile(open("train.py").read(), "train.py", "exec"), {"__name__": "__main__", "__file__": "train.py"})
"""
