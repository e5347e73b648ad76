"""Writes the files that a release stores, for later releases to open.

Run it with that release importable: PYTHONPATH=CHECKOUT python tests/released/make.py FOLDER
The folder's notebook.json has the cells that made the files, and the values that they gave.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.kernel import Kernel, eventually

CELLS = {
    "setup": """
import logging, os, random, signal
import numpy as np
import torch, torch.nn as nn, torch_xla.core.xla_model as xm, xla_magic
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from torch_xla.distributed.parallel_loader import MpDeviceLoader

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.drop, self.out = nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1)
    def forward(self, x):
        return self.out(self.drop(self.hidden(x).tanh()))

class Score:
    def __init__(self, fold, loss):
        self.fold, self.loss = fold, loss

def weights(model):
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()]).tolist()

def step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = (model(x) - y).square().mean()
    loss.backward()
    xm.optimizer_step(optimizer, barrier=True)
    xla_magic.log(loss=loss)
    return loss.item()

torch.manual_seed(0), random.seed(0), np.random.seed(0)
X, Y = torch.randn(24, 4), torch.randn(24, 1)
model = Net()
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
kill = None
""",
    "results": """%%xla_spawn -n 2 --name results --each fold=range(2) --out model,optimizer --gather score
model.to(device)
for _ in range(fold + 1):
    score = Score(fold, step(model, optimizer, X[rank::2].to(device), Y[rank::2].to(device)))
""",
    "awkward": """%%xla_spawn -n 1 --name awkward --each only=[0] --out awkward,whole,view
import enum, functools
from xla_magic import log
class Mode(enum.Enum):
    FAST = 1
class Dotted(dict):
    __getattr__ = dict.get
class Made:
    @functools.cached_property
    def kind(self): return __class__.__name__
@functools.lru_cache
def double(n): return 2 * n
@functools.singledispatch
def show(value): return 'any'
show.register(int, lambda value: 'int')
def logs(): return log(n=1)
def negative(x): return -x
whole = np.arange(4.0); view = whole[1:]
trained = nn.Parameter(torch.ones(2)); trained.sum().backward()
awkward = dict(
    mode=Mode.FAST, dotted=Dotted(a=1), made=Made(), double=double, show=show, logs=logs,
    device=device, tensor=torch.ones(2).to(device), trained=trained, error=xla_magic.UsageError('a'),
    generator=torch.Generator().manual_seed(3), script=torch.jit.script(negative),
    normed=nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)),
)
""",
    "detached": """%%xla_spawn -n 2 --name detached --detach --out model --gather score
print('on rank', rank)
model.to(device)
score = Score(rank, step(model, optimizer, X[rank::2].to(device), Y[rank::2].to(device)))
""",
    "checkpoint": """%%xla_spawn -n 2 --out trained,steps
model.to(device)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
sampler = DistributedSampler(TensorDataset(X, Y), world_size, rank)
loader = MpDeviceLoader(DataLoader(sampler.dataset, 3, sampler=sampler), device)
checkpoint = xla_magic.Checkpoint(folder, every=1, keep=1, model=model, optimizer=optimizer, scheduler=scheduler)
steps = 0
for epoch in checkpoint.loop(range(3)):
    sampler.set_epoch(epoch)
    for x, y in checkpoint.loop(loader):
        if steps == kill:
            checkpoint._saver.wait()
            os.kill(os.getpid(), signal.SIGKILL)
        steps += 1
        step(model, optimizer, x * random.random(), y * np.random.rand())
    scheduler.step()
trained = weights(model)
""",
    "before export": """
import copyreg
logging.getLogger('mine').addHandler(logging.StreamHandler())
copyreg.pickle(Score, lambda score: (Score, (score.fold, score.loss)))
""",
    "export": """%%xla_spawn -n 2 --out model
model.to(device)
for _ in range(3):
    Score(0, step(model, optimizer, X[rank::2].to(device), Y[rank::2].to(device)))
""",
}
LOOKS = {
    "results": "[weights(net) for net in model], [[vars(part) for part in row] for row in score], "
    "[sgd.state[net.out.bias]['momentum_buffer'].item() for net, sgd in zip(model, optimizer)]",
    "detached": "weights(model), [vars(part) for part in score]",
    "checkpoint": "trained",
    "export": "weights(model)",
}


def make(kernel):
    """Run the cells, and give the values that each left in the notebook."""
    values = {}

    def record(name, before="pass", after="pass"):
        for cell in (CELLS["setup"], before, CELLS[name], after):
            kernel.run(cell)
        values[name] = kernel.value(LOOKS[name])

    record("results")
    kernel.run(CELLS["awkward"])
    kernel.run(CELLS["setup"])
    kernel.run(CELLS["detached"])
    assert eventually(lambda: kernel.value("xla_magic.runs()[-1].state") == "succeeded", 300)
    shutil.copytree(kernel.folder / ".xla_magic/runs", kernel.folder / "runs")  # Before it is joined.
    kernel.run("%xla_wait")
    values["detached"] = kernel.value(LOOKS["detached"])
    record("checkpoint", before="folder = 'unbroken'")
    kernel.run(CELLS["setup"] + "folder, kill = 'checkpoint', 6")
    kernel.fail(CELLS["checkpoint"])
    record("export", before=CELLS["before export"], after="%xla_export train.py")
    return values


def main(target):
    target.mkdir()
    with tempfile.TemporaryDirectory(prefix="notebook") as name, Kernel(name) as kernel:
        values = make(kernel)
        subprocess.run(["cp", "-r", "runs", "checkpoint", "train.py", "train.inputs", target], cwd=name, check=True)
    record = {"python": sys.version_info[:2], "cells": CELLS, "looks": LOOKS, "values": values}
    (target / "notebook.json").write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
