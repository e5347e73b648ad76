"""--resume: which items run again, and what is said of the values that have changed since."""

import pytest

from tests.in_process import Notebook
from xla_magic import SpawnError, UsageError
from xla_magic.client import description

BODY = """
import os
open('ran', 'a').write(f'{index} ')
assert not os.path.exists(f'bad-{index}')
score = index * 10
"""


def cell(flags="", index="item", reads=""):
    return f"%%xla_spawn --each item=items --out score {flags}\n{reads}\nindex = {index}{BODY}"


def fail(notebook, code, *bad):
    """Run the cell with these items failing, and then mend them."""
    for index in bad:
        (notebook.folder / f"bad-{index}").touch()
    with pytest.raises(SpawnError):
        notebook.run(code)
    for path in [*notebook.folder.glob("bad-*"), notebook.folder / "ran"]:
        path.unlink()


def ran(notebook):
    return (notebook.folder / "ran").read_text().split()


@pytest.mark.parametrize("restarts", [False, True])
def test_only_the_failed_items_run_wherever_they_now_stand(notebook, folder, restarts):
    notebook.run("items = [0, 1, 2, 3]")
    fail(notebook, cell("--keep-going"), 0, 2)
    notebook = Notebook(folder) if restarts else notebook
    notebook.run("items = [3, 2, 7, 1, 0]")
    fail(notebook, cell("--keep-going --resume"), 2)
    notebook = Notebook(folder) if restarts else notebook
    notebook.run("items = [0, 1, 2, 3, 7]")
    assert notebook.run(cell("--resume")) == []
    assert (ran(notebook), notebook.value("score")) == (["2"], [0, 10, 20, 30, 70])
    with pytest.raises(UsageError, match="has finished these items"):
        notebook.run(cell("--resume"))


@pytest.mark.parametrize(
    ("make", "index"),
    [
        ("Plain(n)", "item.n"),
        ("np.r_[np.zeros(999), n, np.zeros(999)]", "int(item.sum())"),
        ("torch.cat([torch.zeros(999), torch.tensor([n]), torch.zeros(999)])", "int(item.sum())"),
        ("(lambda n: lambda: n)(n)", "item()"),
    ],
)
def test_items_whose_labels_are_alike_are_told_apart(notebook, make, index):
    notebook.run("import numpy as np, torch\nclass Plain:\n    def __init__(s, n): s.n = n")
    notebook.run(f"items = [{make} for n in (1, 2)]")
    fail(notebook, cell(index=index), 2)
    notebook.run(f"items = [{make} for n in (2, 1)]")
    assert notebook.run(cell("--resume", index)) == []
    assert (ran(notebook), notebook.value("score")) == (["2"], [20, 10])


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("x = {}", "`x` from 1 to 2"),
        ("x = 'model-{}'", "`x`"),
        ("class x: rate, same = {}, 5", "`x.rate` from 1 to 2"),
        ("x = dict(inner=dict(rate={}), same=5)", "`x.inner`"),
        ("import numpy\nx = numpy.full(5000, {})", "`x`"),
        ("x = 0\nitems = [dict(n=n, decay={}) for n in range(2)]", "`item.decay` from 1 to 2"),
    ],
)
def test_a_changed_setting_is_named_until_it_is_put_back(notebook, setting, named):
    notebook.run(f"items = [dict(n=0), dict(n=1)]\n{setting.format(1)}")
    fail(notebook, cell("", "item['n']", "x"), 1)
    resuming = cell("--resume", "item['n']", "x")
    notebook.run(setting.format(2))
    fail(notebook, resuming, 1)
    (warning,) = [note for note in notebook.session.last_run().notices if note.level == "warning"]
    assert f"ran: {named}. " in warning.text
    notebook.run(setting.format(1))
    assert (notebook.run(resuming), ran(notebook)) == ([], ["1"])


def test_a_changed_constant_of_the_users_module_is_named(notebook, folder):
    (folder / "config.py").write_text("LR = 1")
    notebook.run("import config\nitems = [0, 1]")
    fail(notebook, cell(reads="config.LR"), 1)
    notebook.run("config.LR = 2")
    assert "`config.LR` from 1 to 2" in notebook.run(cell("--resume", reads="config.LR"))[0]


def test_a_shared_secret_is_not_stored_and_a_cycle_is_no_obstacle(notebook, folder):
    notebook.run("items = [dict(n=n, pin=987654, name='x' * 50) for n in range(2)]")
    notebook.run("ring = []; ring.append(ring)\nwide = [[0.5] * 1000] * 1000")
    notebook.run(cell(index="item['n']", reads="ring, len(wide)"))
    assert b"987654" not in next(folder.rglob("events.jsonl")).read_bytes()


def test_running_the_same_cells_after_a_restart_changes_nothing(notebook, folder):
    setup = """import torch
items, model, words, step = [0, 1], torch.nn.Linear(2, 2), {'a', 'b'}, lambda n: n + 1
class CFG: rate = 0.1
def helper(): return CFG.rate"""
    reads = "model, words, step, helper()"
    notebook.run(setup)
    fail(notebook, cell(reads=reads), 1)
    restarted = Notebook(folder)
    restarted.run(setup)
    assert restarted.run(cell("--resume", reads=reads)) == []


def test_a_trial_of_the_failed_item_does_not_hide_the_whole_run(notebook):
    notebook.run("items = [0, 1, 2]")
    fail(notebook, cell(), 2)
    notebook.run("items = [0]")
    fail(notebook, cell(), 0)
    notebook.run("items = [0, 1, 2]")
    notebook.run(cell("--resume"))
    assert ran(notebook) == ["2"]
    notebook.run("items = [8, 9]")
    with pytest.raises(UsageError, match="Drop --resume"):
        notebook.run(cell("--resume"))


def test_a_run_that_stored_only_its_labels_is_resumed_by_those(notebook, monkeypatch):
    notebook.run("items = [0, 1]")
    with monkeypatch.context() as patch:
        patch.setattr(description, "item_fields", lambda each: [])
        fail(notebook, cell(), 1)
    notebook.run(cell("--resume"))
    assert (ran(notebook), notebook.value("score")) == (["1"], [0, 10])
