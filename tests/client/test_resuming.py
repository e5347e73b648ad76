"""--resume: which items run again, and what is said of the values that have changed since."""

import functools
import shutil

import pytest

from tests.in_process import Notebook
from xla_magic import SpawnError, UsageError
from xla_magic.client import description
from xla_magic.ipython import run_commands
from xla_magic.state import digests
from xla_magic.store import history
from xla_magic.views import dashboard, run_lists, scores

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
        ("torch.manual_seed(n) and torch.nn.Linear(1, n)", "item.out_features"),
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


def compared(notebook):
    with notebook.entered():
        return run_lists.comparison(list(notebook.session.runs.newest_first())[1::-1], {})


CHANGES = {
    "function": ("def inner(): return {}\ndef x(): return inner()", "`inner`"),
    "decorated": ("@torch.no_grad()\ndef x(): return {}", "`x`"),
    "default": ("def x(rate={}): return rate", "`x`"),
    "method": ("class x(torch.nn.Module):\n def forward(self): return {}", "`x`"),
    "constructor": ("class x:\n def __init__(self): self.n = {}", "`x`"),
    "instance": ("class A:\n def f(self): return {}\nx = A()", "`x`"),
    "weights": ("torch.manual_seed({})\nx = torch.nn.Linear(2, 2)", "`x` (its weights or layers)"),
    "large": ("x = torch.zeros(5 << 20)\nx[-1] = {}", "`x`"),
    "long": ("x = ['text'] * 400_000 + ['{}']", "`x`"),
    "frame": ("import pandas\nx = pandas.DataFrame(dict(a=['b', '{}'], c=[0.5, 1]))", "`x`"),
    "inherited": ("class A: rate = {}\nclass x(A): same = 5", "`x.rate` from 1 to 2"),
    "of its class": ("class Config: rate = {}\nx = Config()", "`x.rate` from 1 to 2"),
    "environment": ("os.environ['RATE'] = '{}'\ndef x(): return os.environ['RATE']", "$RATE"),
}


@pytest.mark.parametrize(("setting", "named"), CHANGES.values(), ids=CHANGES)
def test_resuming_and_comparing_name_the_same_change(notebook, monkeypatch, setting, named):
    monkeypatch.setenv("RATE", "0")
    notebook.run(f"import os, torch\nitems = [0, 1]\n{setting.format(1)}")
    fail(notebook, cell(reads="x"), 1)
    notebook.run(setting.format(2))
    (warning,) = notebook.run(cell("--resume", reads="x"))
    assert f"ran: {named}. " in warning
    text = compared(notebook)["text/plain"]
    assert f"this changed: {named}. " in text and "mixes experiments" in text
    assert "same cell" not in text


@pytest.mark.parametrize(
    ("flags", "reads", "named"),
    [("--env SEED=2", "", "--env SEED"), ("-n 1", "", "--nprocs"), ("", "0", "the cell")],
)
def test_a_changed_flag_or_cell_is_named(notebook, flags, reads, named):
    notebook.run("items = [0, 1]")
    fail(notebook, cell(reads="# A comment changes nothing."), 1)
    assert f"ran: {named}. " in notebook.run(cell(f"--resume {flags}", reads=reads))[0]


def test_an_edited_file_is_named_however_deep_it_is_imported(notebook, folder):
    (folder / "outer.py").write_text("import os, parcel")
    (folder / "unused.py").write_text("")
    (folder / "parcel").mkdir()
    (folder / "parcel/__init__.py").write_text("from . import inner")
    (folder / "parcel/inner.py").write_text("RATE = 1")
    notebook.run("items = [0, 1]")
    fail(notebook, cell(reads="import outer"), 1)
    (folder / "parcel/inner.py").write_text("RATE = 10")
    (folder / "unused.py").write_text("RATE = 10")
    (warning,) = notebook.run(cell("--resume", reads="import outer"))
    assert "ran: the file parcel/inner.py. " in warning


def test_an_edited_item_still_matches_and_is_named(notebook):
    setup = "def first(): return {}\ndef second(): return 1\nitems = [first, second]"
    notebook.run(setup.format("0"))
    fail(notebook, cell(index="item()"), 1)
    notebook.run(setup.format("int()"))
    assert "ran: `item`. " in notebook.run(cell("--resume", "item()"))[0]
    assert ran(notebook) == ["1"]


def test_each_finished_item_is_compared_with_what_it_ran_with(notebook):
    notebook.run("items, x = [0, 1, 2], 1")
    fail(notebook, cell(reads="x"), 1)
    notebook.run("x = 2")
    fail(notebook, cell("--resume", reads="x"), 2)
    notebook.run("x = 1")
    assert "ran: `x` from 2 to 1. " in notebook.run(cell("--resume", reads="x"))[0]


def test_a_comparison_says_what_it_has_not_compared(notebook, monkeypatch):
    monkeypatch.setattr(description, "_MOST_READ", 500)
    notebook.run("rows, token, rate = [[n] for n in range(1000)], 'abc', 0.5")
    for _ in range(2):
        notebook.run("%%xla_spawn --out accuracy\nrows, token\naccuracy = rate")
    text = compared(notebook)["text/plain"]
    assert "ran the same cell" in text and text.splitlines()[3].split() == [
        "accuracy",
        "0.5",
        "0.5",
    ]
    assert "Not compared: values whose names suggest a secret, `rows`, libraries" in text


LOGGING = """from xla_magic.protocol.events import Logged
from xla_magic.worker import context
context.find().channel.send(Logged({'loss': [9, item + rank]}, {'loss': [1, 2]}, {'loss': [1, 2]}))"""


@pytest.mark.parametrize("flags", ["--retries 1", "--parallel -n 1"])
def test_scores_stay_whole_through_resumes_restarts_and_pruning(notebook, folder, flags):
    notebook.run("items = [0, 1, 2, 3]")
    fail(notebook, cell(f"--keep-going {flags}", reads=LOGGING), 1, 2)
    assert scores.of(notebook.session.last_run())["score"].text == "15 ± 21 (2 of 4 items)"
    for bad in ([2], []):
        earlier = notebook.session.last_run().directory
        notebook = Notebook(folder)
        notebook.run("items = [3, 2, 1, 0]")
        resuming = cell(f"--keep-going --resume {flags}", reads=LOGGING)
        if bad:
            fail(notebook, resuming, *bad)
        else:
            notebook.run(resuming)
        shutil.rmtree(earlier)
    live = notebook.session.last_run()
    half = (live.world_size - 1) / 2
    for run in (live, history.load(live.directory)):
        assert scores.of(run)["score"].text == "15 ± 13 (4 items)"
        assert scores.of(run)["loss"].by_item == {n: 3 - n + half for n in range(4)}
        assert "● item=0" in dashboard.overview(run) and 0 < run.elapsed < 60
        assert "s before --resume" in run_lists.listing([run])["text/plain"]


def test_a_grid_has_a_score_for_each_setting_and_a_gathered_one_is_called_a_mean(notebook):
    for _ in range(2):
        notebook.run(
            "%%xla_spawn -n 2 --each a=['x','yy'] --each b=[1,3] --gather n\nn = len(a) * b"
        )
    run = notebook.session.last_run()
    assert scores.of_grid(run) == ["a='x': n 2 ± 1.4 (2 items)", "a='yy': n 4 ± 2.8 (2 items)"]
    text = compared(notebook)["text/plain"]
    assert f"{run.id}, a='x': n 2 ± 1.4" in text and "n (mean of ranks)  3 ± 2.2" in text


def test_recovering_after_two_failures_counts_what_it_brings(notebook, folder, capsys):
    notebook.run("items = range(5)")
    fail(notebook, cell("--keep-going"), 1, 3)
    for kernel in (notebook, Notebook(folder)):
        with kernel.entered():
            run_commands.recover("", kernel.namespace)
        assert "3 of 5 items" in capsys.readouterr().out
        assert kernel.value("score") == [0, None, 20, None, 40]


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
    setup = """import dataclasses, enum, functools, logging, pathlib, re, numpy, pandas, torch
torch.manual_seed(0)
@dataclasses.dataclass
class Settings:
    sizes: list = dataclasses.field(default_factory=list)
    @functools.cached_property
    def total(self): return sum(self.sizes)
class Mode(enum.Enum): FAST = 1
class Net(torch.nn.Linear):
    def forward(self, x): return super().forward(x)
optimizer = torch.optim.Adam(Net(2, 2).parameters())
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.ones(4)), shuffle=True)
others = [Settings(), Mode.FAST, Net(1, 1), pathlib.Path('a'), re.compile('a'), numpy.float32(1)]
others += [pandas.DataFrame({'a': ['b']}), logging.getLogger('a'), functools.partial(max, 1)]
items, model, words, step = [0, 1], torch.nn.Linear(2, 2), {'a', 'b'}, lambda n: n + 1
class CFG: rate = 0.1
def helper(): return CFG.rate"""
    reads = "model, words, step, helper(), Settings, optimizer, loader, others"
    notebook.run(setup)
    fail(notebook, cell(reads=reads), 1)
    restarted = Notebook(folder)
    restarted.run(setup)
    assert restarted.run(cell("--resume", reads=reads)) == []
    assert "Not compared: libraries and" in restarted.session.last_run().notices[0].text


def test_what_a_librarys_wrapper_remembers_is_no_change():
    wrapper = functools.singledispatch(lambda n: n)
    before = digests.Digests(1000).of(wrapper)
    wrapper(1)
    assert digests.Digests(1000).of(wrapper) == before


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
