# Written by %xla_export. Checksum: d267a90f6456
"""Run 20261229-025330-816532 as a script. Start it with: python train.py

Each cell is a function here, which spawn() runs on every rank with `device` and
`world_size` set. What it sets is global, so that spawn() can bring the results back
into this file.
train.inputs has `model` (2 KiB), `X` (480 B), `Y` (192 B), `optimizer` (687 B) and the
random state.
It saves `model` in train.results.pt.
"""

import xla_magic

saved = xla_magic.SavedInputs("train.inputs", globals())

import cloudpickle
import torch
import torch.nn as nn
import torch_xla.core.xla_model as xm


class Score:
    def __init__(self, fold, loss):
        self.fold, self.loss = fold, loss


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = (model(x) - y).square().mean()
    loss.backward()
    xm.optimizer_step(optimizer, barrier=True)
    xla_magic.log(loss=loss)
    return loss.item()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.drop, self.out = nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1)
    def forward(self, x):
        return self.out(self.drop(self.hidden(x).tanh()))


model = saved["model"]
X = saved["X"]
Y = saved["Y"]
optimizer = saved["optimizer"]
function = lambda score: (Score, (score.fold, score.loss))


def main(rank):
    global _

    model.to(device)
    for _ in range(3):
        Score(0, step(model, optimizer, X[rank::2].to(device), Y[rank::2].to(device)))


if __name__ == "__main__":
    saved.restore("random state")  # The random generators and settings, as at the launch.
    xla_magic.spawn(main, nprocs=2, out=["model"])
    torch.save(
        {"model": model},
        "train.results.pt",
        pickle_module=cloudpickle,
    )
