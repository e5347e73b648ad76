"""Generated training programs, stopped anywhere, end as they do with no checkpoint at all."""

import collections
import copy
import os
import random
import textwrap
import types

import IPython
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from xla_magic import Checkpoint

SETUP = """
random.seed(0), np.random.seed(0), torch.manual_seed(0)
body, head, w = nn.Linear(2, 2), nn.Linear(2, 1), nn.Parameter(torch.ones(2))
optimizer = torch.optim.SGD([*body.parameters(), w], 0.05, momentum=0.5)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
data, order, oof, log = torch.rand(4, 2), [0, 1, 2, 3], np.zeros(4), []
loader = DataLoader(data, 1, shuffle=True)
state = {"epoch": 0, "steps": 0, "total": 0.0, "ema": torch.zeros(2), "best": body.state_dict()}
counts = collections.defaultdict(int)
rest = dict(state=state, order=order, counts=counts)
checkpoint = make(%s, **rest)
"""
HOLDERS = [
    "body=body, head=head, w=w, optimizer=optimizer, scheduler=scheduler, oof=oof, log=log",
    "nets={1: body, '1': head}, params=[w], opts=(optimizer, scheduler), more={'a.b': oof, 'a': {'b': log}}",
    "all=types.SimpleNamespace(deep=[[body], {'h': (head, w)}], s=scheduler, o=optimizer, oof=oof, log=log)",
]
OUTER_LOOPS = [
    "for epoch in checkpoint.loop(range(3)):",
    "for epoch, _ in enumerate(checkpoint.loop('abc')):",
    "for epoch in tqdm(checkpoint.loop(range(3)), disable=True):",
    "for epoch in range(3):",
    "for epoch in range(state['epoch'], 3):",
    "while state['epoch'] < 3:\n    epoch = state['epoch']",
]
BEFORE = [
    "state['total'] = 0.0",
    "random.shuffle(order)",
    "if epoch == 1:\n"
    "    optimizer.add_param_group({'params': head.parameters(), 'initial_lr': 0.05})",
    "body.requires_grad_(epoch != 1)",
]
INNER_LOOPS = [
    "for index, x in enumerate(checkpoint.loop(loader)):",
    "for index, x in checkpoint.loop(enumerate(loader)):",
    "for index in checkpoint.loop(order):\n    x = data[index]",
    "for index in checkpoint.loop(n for n in range(3)):\n    x = data[order[index]]",
    "for index in checkpoint.loop(range(2)):\n  for _ in checkpoint.loop('ab'):\n    x = data[index]",
]
STEP = "loss = head(body(x * w + random.random())).square().sum()\nloss.backward()\ntick()"
IN_STEP = [
    "optimizer.step()\noptimizer.zero_grad()",
    "state['total'] += loss.item()",
    "state['ema'] = 0.5 * state['ema'] + w.detach() + torch.rand(2)",
    "oof[index] += np.random.rand()",
    "counts[index] += 1",
    "if index == 1:\n    checkpoint.save()",
    "state['steps'] += 1\nif state['steps'] % 3 == 0:\n    break",
]
AFTER = [
    "scheduler.step()",
    "log.append((epoch, state['total']))",
    "state['last'] = loss.item()",
    "state['best'] = copy.deepcopy(body.state_dict())\nstate['model'] = copy.deepcopy(head)",
    "for _ in range(2):\n    tick()\n    state['score'] = body(torch.rand(2)).sum().item()",
    "for x in checkpoint.loop(data[:2]):\n    tick()\n    state['total'] += body(x).sum().item()",
]
ENDINGS = ["", "", "checkpoint.save()", "if epoch == 1:\n    break"]
RESULT = """
result = [body.state_dict(), head.state_dict(), w, optimizer.state_dict(), state, order, oof, log, counts]
"""


class Stopped(BaseException):
    pass


def generate(draw):
    """Give a setup cell and a training cell."""

    def some(choices):
        return [choice for choice in choices if draw.random() < 0.5]

    def block(lines):
        return textwrap.indent("\n".join(lines), "    ")

    outer = draw.choice(OUTER_LOOPS)
    ending = draw.choice(ENDINGS)
    inner = draw.choice(INNER_LOOPS) + "\n" + block([STEP, *some(IN_STEP)])
    epoch = ["tick()", *some(BEFORE), inner, "tick()", *some(AFTER), "state['epoch'] = epoch + 1"]
    training = f"{outer}\n{block([*epoch, ending])}"
    skips_by_itself = "state" in outer and "break" in ending  # It would go on after its `break`.
    if draw.random() < 0.3 and not skips_by_itself:
        training += f"\n{INNER_LOOPS[0]}\n{block([STEP, IN_STEP[0]])}"
    if draw.random() < 0.3:
        training = f"def train():\n{block([training])}\ntrain()"
    return SETUP % draw.choice(HOLDERS), training + RESULT


def plain(value):
    if isinstance(value, nn.Module):
        return plain(value.state_dict())
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return value.tolist() if hasattr(value, "tolist") else value


class Session:
    """A notebook whose cells are stopped at a given call of tick()."""

    def __init__(self, make, monkeypatch):
        libraries = [collections, copy, random, types, torch]
        self.user_ns = {library.__name__: library for library in libraries}
        self.user_ns.update(nn=nn, np=np, DataLoader=DataLoader, tqdm=tqdm)
        self.user_ns.update(make=make, tick=self.tick, _ih=[])
        monkeypatch.setattr(IPython, "get_ipython", lambda: self)

    def tick(self):
        self.ticks += 1
        if self.ticks == self.stop_at:
            raise Stopped

    def run(self, cell, stop_at=None):
        self.ticks = 0
        self.stop_at = stop_at
        self.user_ns["_ih"].append(cell)
        try:
            exec(compile(cell, "<cell>", "exec"), self.user_ns)
        except Stopped:
            return None
        return plain(self.user_ns.get("result"))


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("seed", range(int(os.environ.get("XLA_MAGIC_TEST_PROGRAMS", 40))))
def test_a_stopped_program_ends_as_an_unbroken_one(tmp_path, monkeypatch, capsys, seed):
    draw = random.Random(seed)
    setup, training = generate(draw)
    every = draw.choice([1, 2, 3, 5, None])
    nothing = types.SimpleNamespace(loop=lambda items: items, save=lambda: None)
    unbroken = Session(lambda **_: nothing, monkeypatch)
    unbroken.run(setup)
    expected = unbroken.run(training)
    session = None
    story = [setup, training, f"every={every}"]
    for stop_at in [*(draw.randint(1, unbroken.ticks) for _ in range(draw.randint(1, 3))), None]:
        # With counters in `state`, the cell itself decides what to skip before any loop begins.
        if (
            session is None
            or draw.random() < 0.6
            or "in range(state" in training
            or "while" in training
        ):
            session = Session(lambda **named: Checkpoint(tmp_path, every, **named), monkeypatch)
            session.run(setup)
            story.append("a new kernel")
        story.append(f"stop at {stop_at}")
        result = session.run(training, stop_at)
        if result:
            break
    print(*story, sep="\n")
    for value, expected_value in zip(result, expected, strict=True):
        assert value == expected_value
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]
    assert all("nothing was trained in it" in line for line in warnings), warnings
