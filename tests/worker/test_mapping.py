"""xla_magic.map gives what a loop in one process would."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import xla_magic
from tests.cells import IMPORTS, PROBLEM
from tests.conftest import require
from tests.test_examples import cells

NUMBERS = [3, 1, 4, 1, 5, 9, 2]


@pytest.mark.parametrize("batch_size", [1, 3, 7, 20])
@pytest.mark.parametrize("kind", [list, tuple, iter, np.array, torch.tensor, pd.Series])
def test_in_an_ordinary_cell_all_batches_have_one_size(kind, batch_size):
    def doubled(batch):
        assert len(batch) == batch_size
        return [2 * int(number) for number in batch]

    assert xla_magic.map(doubled, kind(NUMBERS), batch_size) == [2 * n for n in NUMBERS]
    assert xla_magic.map(int, kind(NUMBERS)) == NUMBERS
    assert xla_magic.map(doubled, kind([]), batch_size) == []


def test_it_works_in_a_notebook_that_has_not_imported_torch(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch")
    assert xla_magic.map(str, [1]) == ["1"]


def test_dicts_frames_and_tuples_of_batches_are_columns():
    columns = {"a": torch.arange(3), "b": ["x", "y", "z"]}
    assert xla_magic.map(lambda batch: batch, columns, 2)[2] == {"a": 2, "b": "z"}
    assert xla_magic.map(lambda batch: (batch["a"], batch["b"]), columns, 2)[1] == (1, "y")
    frame = pd.DataFrame({"a": [5, 6, 7]}, index=[2, 0, 1])
    assert xla_magic.map(lambda rows: rows.a * 2, frame, 2) == [10, 12, 14]
    assert xla_magic.map(lambda pair: pair, [(1, 2), (3, 4)]) == [(1, 2), (3, 4)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (([1], str), "a function and then a list"),
        ((str, "text"), "a function and then a list"),
        ((str, [1], 0), "batch_size of 1 or more"),
        ((str, [1], 2.0), "batch_size of 1 or more"),
        ((str, {"a": [1], "b": [1, 2]}), "columns of one length"),
        ((sum, [1, 2], 2), "a value for each item"),
        ((torch.sum, torch.ones(2), 2), "a value for each item"),
        ((lambda batch: batch[:1], [1, 2], 2), "got 1 results for a batch of 2"),
    ],
)
def test_bad_input_is_refused(arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        xla_magic.map(*arguments)


def test_ranks_share_the_items_and_compile_one_graph(kernel):
    kernel.run(IMPORTS + PROBLEM)
    cell = kernel.run("""%%xla_spawn -n 3 --gather rows,owners,few,graphs
import torch_xla.debug.metrics as met
model.to(device)
with torch.no_grad():
    rows = xla_magic.map(lambda x: model(x.to(device)), X, batch_size=5)
graphs = met.counter_value('UncachedCompile')
few = xla_magic.map(str, [7]), xla_magic.map(str, []), xla_magic.map(list, [7], 4)
owners = xla_magic.map(lambda n: (n, rank), range(7))
""")
    kernel.run("for result in rows: torch.testing.assert_close(torch.stack(result), model(X))")
    assert kernel.value("owners") == [[(n, n % 3) for n in range(7)]] * 3
    assert kernel.value("few, graphs") == ([(["7"], [], [7])] * 3, [1] * 3)
    bars = "[(bar.label, bar.done, bar.total) for bar in xla_magic.last_run().ranks[0].pulse.bars]"
    assert kernel.value(bars) == [("map", 3, 3)]
    assert "Warning" not in cell.text


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("int, ['1', '2', '3', 'four']", "map() was at item 3: 'four'"),
        ("lambda xs: [int(x) for x in xs], ['1', '2', 'x', '4'], 2", "items 2 to 3: ['x', '4']"),
        ("str, [1, 2, 3, 4][rank::2]", "Give every rank all"),
    ],
)
def test_an_error_in_a_rank_names_the_item(kernel, call, words):
    assert words in kernel.fail(f"%%xla_spawn -n 2\nxla_magic.map({call})").error


def test_gather_takes_batches_of_several_things_and_of_unequal_widths(kernel):
    kernel.run(IMPORTS)
    kernel.run("""%%xla_spawn -n 2 --out dicts,pairs,lists,ragged,by_rank,few
numbers = torch.arange(11)
loader = DataLoader(numbers, 4, sampler=DistributedSampler(numbers, world_size, rank))
batches = list(MpDeviceLoader(loader, device))
dicts = xla_magic.gather([{'n': n, 'text': [*map(str, n.tolist())]} for n in batches], loader)
pairs = xla_magic.gather([(n, -n) for n in batches], loader)
lists = xla_magic.gather([[n, -n, n] for n in batches], loader)
ragged = xla_magic.gather([n[:, None].expand(-1, len(n)) for n in batches], loader)
by_rank = xla_magic.gather([n[:, None].expand(-1, rank + 1) for n in batches], loader)
uneven = DataLoader(numbers[:1], sampler=range(rank, 1, 2))
few = xla_magic.gather([{'n': n} for n in uneven], uneven)
""")
    order = list(range(11))
    assert kernel.value("dicts['n'].tolist(), dicts['text']") == (order, [*map(str, order)])
    assert kernel.value("pairs[0].tolist(), (-lists[1]).tolist()") == (order, order)
    for name in ("ragged", "by_rank"):
        rows = kernel.value(f"[row.tolist() for row in {name}]")
        assert [row[0] for row in rows] == order and len(set(map(len, rows))) == 2
    assert kernel.value("few['n'].tolist()") == [0]


def test_gather_takes_what_lightning_predicts(frameworks):
    frameworks.run(IMPORTS + PROBLEM + "import lightning as L")
    cell = """%%xla_spawn -n 2 --out result
class Module(L.LightningModule, Net):
    def predict_step(self, x):
        return {'logits': Net.forward(self, x)}
module, loader = Module(), DataLoader(X[:11], 2)
module.load_state_dict(model.state_dict())
predictions = L.Trainer(accelerator='tpu', devices='auto', logger=False).predict(module, loader)
result = xla_magic.gather(predictions, loader)
"""
    alone = frameworks.run(cell.replace("devices='auto'", "devices=1"))
    assert "Use devices='auto' to train together. [one-device]" in alone.text
    assert "\nWarning" not in frameworks.run(cell).text
    frameworks.run("torch.testing.assert_close(result['logits'], model(X[:11]))")


def downloaded(name, patterns=("*.json", "vocab.txt", "model.safetensors")):
    """The tests' kernels are offline, so another process fetches the model."""
    code = f"import huggingface_hub as hub; print(hub.snapshot_download({name!r}, allow_patterns={list(patterns)}))"
    online = {**os.environ, "HF_HUB_OFFLINE": "0"}
    result = subprocess.run(
        [sys.executable, "-c", code], env=online, capture_output=True, text=True
    )
    require(result.returncode == 0, f"{name} cannot be downloaded: {result.stderr[-300:]}")
    return result.stdout.strip()


def test_the_example_gives_the_embeddings_of_one_process(frameworks):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    folder = downloaded(name)
    printed = "".join(
        frameworks.run(cell.replace(name, folder)).text for cell in cells("embeddings")
    )
    assert "Best match: The chef bakes bread." in printed and "Warning:" not in printed
    frameworks.run("torch.testing.assert_close(embeddings, embed(texts), atol=1e-5, rtol=0)")
