"""A resumed run draws what an unbroken one draws, wherever the user keeps a generator."""

import collections
import dataclasses
import enum
import functools
import random
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, get_worker_info

from tests.checkpoint.test_alone import Killed, settle
from xla_magic import Checkpoint
from xla_magic.state import generator_search

HELPERS = """
import numpy as np
RNG = np.random.default_rng(0)
def noise(): return RNG.random()
"""
NOISE = random.Random()


class Holder:
    def __init__(self, inner):
        self.inner = inner


class NoisyLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.rng = random.Random(0)


@dataclasses.dataclass(slots=True)
class Slotted:
    rng: random.Random


class Noisy(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return NOISE.random(), self.rng.random()


def seed_worker(number):
    get_worker_info().dataset.rng = random.Random(number)


Pair = collections.namedtuple("Pair", "first second")
Split = enum.Enum("Split", "TRAIN TEST")
PLACES = {
    "a closure": ("def make(rng): return lambda: rng.random()\nf = make(new())", "f()"),
    "a default": ("def f(rng=new()): return rng.random()", "f()"),
    "a partial": ("f = functools.partial(random.Random.random, new())", "f()"),
    "a bound method": ("f = new().uniform", "f(0, 1)"),
    "a class": ("class CFG: rng = new()", "CFG.rng.random()"),
    "a private name": ("_rng = new()", "_rng.random()"),
    "a namespace": ("args = types.SimpleNamespace(rng=new())", "args.rng.random()"),
    "a named tuple": ("pair = Pair(1, new())", "pair.second.random()"),
    "a defaultdict": ("d = collections.defaultdict(int, rng=new())", "d['rng'].random()"),
    "a slot": ("slotted = Slotted(new())", "slotted.rng.random()"),
    "a layer": ("model = nn.Sequential(nn.Sequential(NoisyLayer()))", "model[0][0].rng.random()"),
    "the depths": ("deep = Holder([[[[[[new()]]]]]])", "deep.inner[0][0][0][0][0][0].random()"),
    "a long list": ("clients = [Holder(new()) for _ in range(101)]", "clients[100].inner.random()"),
    "a dict of many settings": (
        "d = dict.fromkeys(range(99), 0) | {'rng': new()}",
        "d['rng'].random()",
    ),
    "an object after much data": (
        "data = [[[n] for n in range(60)] for _ in range(60)]\nlast = Holder(Holder(new()))",
        "last.inner.inner.random()",
    ),
    "a module": ("import noisy_helpers", "noisy_helpers.noise()"),
    "a function's module": ("from noisy_helpers import noise", "noise()"),
}
LOOP = """
for step in Checkpoint(directory, every=1, drawn=drawn).loop(range(6)):
    if step == kill:
        raise Killed
    drawn.append({})
"""


def new():
    return random.Random(0)


def run(directory, setup, draw, kill=None):
    """Run the code as a new kernel would, and give the numbers that it has drawn."""
    given = (collections, functools, random, types, Checkpoint, Holder, Killed, NoisyLayer, Pair)
    namespace = {value.__name__: value for value in (*given, Slotted, new)}
    namespace |= {"__name__": "__main__", "nn": nn, "directory": directory, "kill": kill}
    namespace["drawn"] = []
    path = directory.parent / "cell.py"
    path.write_text(setup + LOOP.format(draw))
    try:
        exec(compile(path.read_text(), str(path), "exec"), namespace)
    finally:
        settle()
        sys.modules.pop("noisy_helpers", None)
    return namespace["drawn"]


@pytest.mark.parametrize("place", PLACES)
def test_a_generator_goes_on_in(place, tmp_path, monkeypatch, capsys):
    (tmp_path / "noisy_helpers.py").write_text(HELPERS)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(Killed):
        run(tmp_path / "broken", *PLACES[place], kill=3)
    assert run(tmp_path / "broken", *PLACES[place]) == run(tmp_path / "whole", *PLACES[place])
    assert not capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("are_lasting", [False, True])
def test_workers_go_on_with_a_global_generator_and_one_that_they_made(tmp_path, are_lasting):
    def draw(directory, kill=None):
        NOISE.seed(0)
        drawn = []
        loader = DataLoader(
            Noisy(), 2, num_workers=2, worker_init_fn=seed_worker, persistent_workers=are_lasting
        )
        for batch in Checkpoint(directory, every=1, drawn=drawn).loop(loader):
            if len(drawn) == kill:
                raise Killed
            drawn.append(torch.cat(batch).tolist())
        return drawn

    with pytest.raises(Killed):
        draw(tmp_path / "broken", kill=3)
    settle()
    assert draw(tmp_path / "broken") == draw(tmp_path / "whole")


def test_a_search_that_stops_says_so_and_its_advice_works(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(generator_search, "MOST_OBJECTS", 500)
    chain = "chain = new()\nfor _ in range(600): chain = Holder(chain)\n"
    chain += "def end(link): return end(link.inner) if type(link) is Holder else link\n"
    run(tmp_path / "unnamed", chain, "end(chain).random()")
    (warning,) = capsys.readouterr().err.splitlines()
    assert "stopped after 500 objects, within `chain`" in warning
    assert "a variable of its own" in warning
    mended = f"{chain}rng = end(chain)", "end(chain).random()"
    with pytest.raises(Killed):
        run(tmp_path / "broken", *mended, kill=3)
    assert run(tmp_path / "broken", *mended) == run(tmp_path / "whole", *mended)


def test_much_data_does_not_stop_the_search():
    rows = [{"ids": [1, 2], "image": torch.zeros(1), "boxes": [[0, 0]] * 60}] * 100_000
    table = [[np.float32(0)] * 1000 for _ in range(1000)]
    shared = new()
    samples = [Holder(shared) for _ in range(60_000)]
    search = generator_search.Search({"rows": rows, "samples": samples, "table": table})
    assert search.sources == {"samples.0.inner": shared}
    assert not search.stopped_within


def test_a_generator_keeps_the_path_that_released_checkpoints_know_it_by():
    shared = Holder(new())
    variables = {
        "CFG": type("CFG", (), {"shared": shared}),
        "_shared": shared,
        "data": Holder([Holder(shared)]),
        "splits": {Split.TRAIN: new()},
    }
    paths = set(generator_search.Search(variables).sources)
    assert paths == {"data.inner.0.inner.inner", "splits.Split.TRAIN"}


def test_the_search_prints_no_tensor(monkeypatch):
    """That would wait for its device, and compile a graph."""
    monkeypatch.delattr(torch.Tensor, "__format__")
    monkeypatch.setattr(torch.Tensor, "__repr__", None)
    by_weight = {torch.zeros(2): new()}
    assert list(generator_search.Search({"by_weight": by_weight}).sources) == ["by_weight.0"]
