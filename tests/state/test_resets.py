"""Resets reach kept ranks from the code that ran, and reading that code changes nothing."""

import sys
from unittest import mock

import pytest

from tests.state.test_one_graph import SETUP, plainly
from xla_magic.errors import SpawnError
from xla_magic.state.edits import walk
from xla_magic.state.resets.reader import _Reader

K = "%%xla_spawn -n 1 --keep"
MOVE_ON = f"{K}\nepoch += 3; history.append(1); trainer.lr = 5; counts['n'] += 1; step()"
MOVE_ON += "; counts['a', 'b'] += 1; dotted.n = 1; frame['a'] = 1; grid += 1; table += 1"
MOVE_ON += "; bias += 1; rng.random(); model.train(); decay.last_epoch = 4"
LOOK = "epoch, history, trainer.lr, counts, weights(model), dotted, table, bias, rng.random()"
LOOK += ", model.head.training, decay.last_epoch"
HELPERS = """
epoch, first = 0, {name: weight.clone() for name, weight in model.state_dict().items()}
def restart():
    global epoch
    epoch = 0
def wipe(*lists):
    for entries in lists: entries.clear()
def start_over(hard=False):
    if hard: model.load_state_dict(first)
    restart()
class Run:
    def __init__(self, log): self.log = log
    def reset(self): self.log.clear()
class Longer(Run):
    def reset(self): super().reset()
run, longer, limit = Run(history), Longer(history), None
def guarded():
    if limit is not None and limit > 0: print(limit)
    restart()
def at_last():
    try:
        if unsure(): return
    finally: restart()
def unsure(): return os.getpid() > 0
def tidy(hard=False):
    if not hard: return
    restart()
def first_of(*lists):
    for entries in lists:
        if unsure(): break
        return
    history.clear()
counts['a', 'b'] = 0
many, deep = [*([] for _ in range(20)), history], [[[[[history]]]]]
runs, rows = [*(Run([]) for _ in range(20)), run], [{'n': n} for n in range(3000)]
class Guard(Run):
    def __enter__(self): self.log.clear()
    def __exit__(self, *error): restart()
class Settings:
    lr = property(None, lambda self, lr: setattr(trainer, 'lr', lr))
    def __setitem__(self, key, value): counts[key] = value
class Dotted(dict): __getattr__, __setattr__ = dict.get, dict.__setitem__
settings, dotted, frame, grid = Settings(), Dotted(n=0), pd.DataFrame({'a': [0]}), np.zeros((1, 1))
view, rng, bias = table[:], random.Random(0), torch.zeros(1)
rng_state, decay_state = rng.getstate(), decay.state_dict()
layers, by_name = nn.ModuleList(model.eval()), nn.ModuleDict({'head': model.head})
exec("def hidden(entries): entries.clear()\\ndef hidden_restart(): global epoch; epoch = trainer.n = 0")
wipe_history = __import__('functools').partial(wipe, history)
def descend(depth):
    if depth: descend(depth - 1)
    else: restart()
@__import__('dataclasses').dataclass
class Result:
    of: object
    lr: int = 1
def features(rows):
    rows = rows.copy(); rows['b'] = 1
    others = rows[rows.a > 0].reset_index(); others['c'] = 1
def strip(net):
    state = net.state_dict()
    for key in list(state): state[key.upper()] = state.pop(key)
class Scorer:
    def __init__(self, net): self.net, self.scores = net, {}
    def score(self):
        for n in range(99):
            output = self.net(torch.ones(2)).detach()
            output[output < 0] = 0
            self.scores[n] = output
names, tally = [*map(str, range(150)), 'n'], __import__('collections').Counter()
def warm_up():
    for n in range(16):
        for m in range(9): pass
def labelled(rows):
    some = rows[rows.a > 0]; some['b'] = 1
    both = pd.concat([rows, rows]); both['b'] = 1
    made = np.zeros(grid.shape); made[0] = 1
guesser = __import__('types').SimpleNamespace(predict=np.negative)
class Splitter:
    def split(self): restart()
def if_missing(tally):
    n = tally['missing']
    if not unsure(): n = 1
    if n == 0: restart()
"""
SURE = [
    "epoch = 0",
    "restart()",
    "wipe(history, counts)",
    "start_over()",
    "start_over(hard=True)",
    "run.reset()",
    "longer.reset()",
    "guarded()",
    "at_last()",
    "trainer.__dict__.update(lr=1)",
    "counts |= {'n': 0}",
    "[entries.clear() for entries in (history,)]",
    "with torch.no_grad(): trainer.lr = 1",
    "for name in ('n',): counts[name] = 0",
    "if trainer.model is model: history.clear()",
    "if not first: history.clear()",
    "def later(): restart()",
    "later = lambda: restart()",
    "for n in range(99): restart()",
    "for name in ('m', 'n'):\n    if name == 'm': continue\n    counts[name] = 0",
    "[entries.clear() for entries in (history, counts) if entries is history]",
    "try: unsure()\nfinally: history.clear()",
    "counts['a', 'b'] = 0",
    "if unsure(): tidy()",
    "try:\n    if not first: epoch = 0\nexcept OSError: pass",
    "epoch: int = 0",
    "first_name, *others = 'n', 'm'\ncounts.update({**{'n': 0}})",
    "vars(trainer)['lr'] = 1; getattr(history, 'clear')(); tags.update({1})",
    "wipe_history()",
    "for number, (key, _) in enumerate(list(counts.items())): counts[key] = 0",
    "from colorsys import ONE_THIRD",
    "layers[0].training = False; layers[-1].eval(); by_name['head'].eval()",
    "decay.load_state_dict(decay_state)",
    "Longer(history).reset()",
    "with Guard(history): pass",
    "settings.lr = 1; settings['n'] = 0; dotted.n = 0",
    "class Empty: history.clear()",
    "empty = history.clear\nempty(); dict.pop(counts, 'm', None)",
    "list.clear(history); nn.init.zeros_(bias.data); rng.setstate(rng_state)",
    "table *= 0",
    "view[:] = 0",
    "Result(trainer); features(frame); strip(model)",
    "if unsure(): dict(counts)['n'] = counts.copy()['n'] = 0",
    "if unsure(): Scorer(model).score()",
    "for weight in model.state_dict().values(): copy = weight.clone(); copy[copy > 0] = 0",
    "for row in rows:\n    for key in row: row[key] = 0",
    "squares = [n * n for n in range(9)]; total = sum(squares)",
    "for name in names: counts[name] = 0",
    "with torch.no_grad():\n    warm_up()\n    for name in ('m', 'n'): counts[name] = 0",
    "whole = np.int_(table); nn.utils.clip_grad_norm_(bias, 1)",
    "labelled(frame); words = names[unsure()].split()",
    "if unsure(): size = bias.abs(); size.div_(2)",
    "if unsure(): guess = guesser.predict(table); guess[guess < 0] = 0",
]


def last_warnings(notebook, cells):
    for cell in cells:
        assert notebook.run(cell) == []
    return notebook.run(f"{K} --out seen\nseen = repr(({LOOK}))")


@pytest.mark.parametrize("reset", SURE)
def test_what_surely_ran_or_did_not_needs_no_warning(notebook, folder, reset):
    cells = [SETUP, HELPERS, MOVE_ON, reset]
    warnings = last_warnings(notebook, cells)
    assert notebook.value("seen") == plainly(folder, cells, LOOK)
    assert [text for text in warnings if "replaced weights" not in text] == []


@pytest.mark.parametrize(
    ("reset", "name"),
    [
        ("if unsure(): epoch = 0", "epoch"),
        ("(lambda: restart())()", "epoch"),
        ("unsure() and restart()", "epoch"),
        ("while unsure(): history.clear(); break", "history"),
        ("if unsure():\n    def empty(log): log.clear()\n    empty(history)", "history"),
        ("if unsure():\n    for entries in many: entries.clear()", "history"),
        ("while history: history.pop()", "history"),
        ("many[-unsure()].clear()", "history"),
        ("while many: many.pop().clear()", "history"),
        ("runs[-unsure()].reset()", "history"),
        ("deep[unsure() - 1][0][0][0][0].clear()", "history"),
        ("for name in 'epoch'.split(): globals()[name] = 0", "epoch"),
        ("frame['a'] = 0", "frame"),
        ("frame.loc[0, 'a'] = 0", "frame"),
        ("grid[0][0] = 0", "grid"),
        ("{**dict(log=history)}['log'].clear()", "history"),
        ("hidden(history)", "history"),
        ("hidden_restart()", "epoch"),
        ("descend(3)", "epoch"),
        ("if_missing(tally)", "epoch"),
        ("first_of(history)", "history"),
        ("how = {'hard': False}\nif how: how['hard'] = True; tidy(**how)", "epoch"),
        ("if unsure():\n    for each in [] + [run]: each.reset()", "history"),
        ("n = 0\nwhile n < 2: ([], history)[n].clear(); n += 1", "history"),
        ("n = 0\nwhile n < 2:\n    if n == 1: epoch = 0\n    n += 1", "epoch"),
        ("try: trainer.lr = 1\nexcept OSError: pass", "trainer"),
        ("list(map(lambda entries: entries.clear(), [history]))", "history"),
    ],
)
def test_a_reset_that_may_have_run_is_named_and_the_advice_works(notebook, folder, reset, name):
    cells = [SETUP, HELPERS, MOVE_ON, reset]
    (warning,) = last_warnings(notebook, cells)
    assert f"add --in {name}" in warning
    look = {"trainer": "trainer.lr"}.get(name, name)
    notebook.run(f"{K} --in {name} --out seen\nseen = repr({look})")
    assert notebook.value("seen") == plainly(folder, cells, look)


def test_a_statement_that_fails_leaves_only_doubts(notebook):
    for cell in (SETUP, HELPERS, MOVE_ON):
        notebook.run(cell)
    with pytest.raises(ValueError, match="zero"):
        notebook.run("with torch.no_grad(): epoch = 0; range(0, 1, 0)")
    (warning,) = notebook.run(f"{K}\nepoch")
    assert "add --in epoch" in warning


@pytest.mark.parametrize(
    ("reset", "named"),
    [("random.seed(0)", "random.seed"), ("os.environ['MODE'] = 'a'", "MODE")],
)
def test_a_setting_in_doubt_is_named_once_the_ranks_have_moved_on(
    notebook, monkeypatch, reset, named
):
    monkeypatch.setenv("MODE", "a")
    notebook.run(f"import os, random\n{reset}")
    notebook.run(f"{K}\nos, random")
    for cell, count in (("random.random(); os.environ['MODE'] = 'b'", 0), ("pass", 1)):
        notebook.run(f"if os.getpid(): {reset}")
        warnings = notebook.run(f"{K}\n{cell}")
        assert [f"`{named}`" in text for text in warnings] == [True] * count


def test_a_librarys_way_to_seed_everything_is_a_reset(notebook):
    notebook.run("import random\nlibrary = {'__name__': 'json', 'random': random}")
    notebook.run("exec('def set_seed(n): random.seed(n)', library); set_seed = library['set_seed']")
    for _ in range(2):
        notebook.run("set_seed(0)")
        assert notebook.run(f"{K} --out drawn\ndrawn = random.random()") == []
        assert notebook.value("drawn") == notebook.value("random.Random(0).random()")


def test_a_function_whose_file_was_edited_is_read_from_its_code(notebook, folder):
    (folder / "tools.py").write_text("def tidy(entries): entries.clear()")
    notebook.run("from tools import tidy\nhistory = []")
    notebook.run(f"{K}\nhistory.append(1)")
    (folder / "tools.py").write_text("def tidy(entries): print('later')")
    notebook.run("tidy(history)")
    assert any("add --in history" in text for text in notebook.run(f"{K}\nhistory"))


def test_a_reset_outlasts_a_cell_that_cannot_load(notebook):
    notebook.run("history = []\nclass Broken:\n    def __reduce__(self): return int, ('x',)")
    notebook.run(f"{K}\nhistory.append(1)")
    notebook.run("history.clear(); broken = Broken()")
    with pytest.raises(SpawnError, match="could not be loaded"):
        notebook.run(f"{K}\nbroken")
    notebook.run(f"{K} --out seen\nseen = len(history)")
    assert notebook.value("seen") == 0


def test_a_doubt_is_no_matter_where_the_ranks_still_have_the_notebooks_value(notebook):
    cells = [SETUP, HELPERS, f"{K}\n{LOOK}", "if unsure(): epoch = 0; history.clear()"]
    assert last_warnings(notebook, cells) == []


def test_a_doubt_is_no_matter_where_only_pickling_has_made_a_difference(notebook):
    notebook.run("""import os, torch
class Cached:
    def __getstate__(self): return {}
held = [Cached(), torch.nn.LSTM(1, 1), torch.nn.LazyLinear(1)]
held[0].cache = 1""")
    notebook.run(f"{K}\nheld")
    notebook.run("if not os.getpid(): held = []")
    assert notebook.run(f"{K}\nheld") == []


def test_a_doubt_about_a_value_that_is_too_large_to_compare_says_so(notebook, monkeypatch):
    notebook.run("import os; rows = [[n] for n in range(99)]")
    notebook.run(f"{K}\nrows")
    notebook.run("if os.getpid(): rows[:] = rows")
    monkeypatch.setattr(walk, "LIMIT", 50)
    (warning,) = notebook.run(f"{K}\nrows")
    assert "too large to compare" in warning


def test_a_write_within_more_objects_than_are_searched_is_a_doubt_about_all(notebook, monkeypatch):
    notebook.run("import os; history = []; many = [[[]] for _ in range(99)] + [[history]]")
    notebook.run(f"{K}\nhistory.append(1)")
    with monkeypatch.context() as patch:
        patch.setattr(walk, "LIMIT", 50)
        notebook.run("many[-bool(os.getpid())][0].clear()")
    (warning,) = notebook.run(f"{K}\nhistory")
    assert "add --in history" in warning


@pytest.mark.parametrize("sent", ["pass", "rows"])
def test_a_long_loop_is_read_in_a_few_turns(notebook, sent):
    notebook.run("rows = [{'text': 'a'} for _ in range(3000)]")
    notebook.run(f"{K}\n{sent}")
    with mock.patch.object(_Reader, "_turn", autospec=True, side_effect=_Reader._turn) as turn:
        notebook.run("for n, row in enumerate(rows): row['text'] = row['text'].lower()")
        notebook.run("lengths = [len(row) for row in rows]")
    assert turn.call_count <= 4


def test_reading_a_statement_runs_none_of_the_users_code(notebook):
    notebook.run("""
calls = []
class Lazy:
    @property
    def part(self): calls.append('part'); return []
    def __getattr__(self, name):
        if name.startswith('_'): raise AttributeError(name)
        calls.append(name); return []
    def __bool__(self): calls.append('bool'); return True
    def __iter__(self): calls.append('iter'); return iter([[]])
lazy = Lazy()""")
    notebook.run(f"{K}\nlazy")
    notebook.run(
        "calls.clear()\nif lazy: lazy.part.clear(); lazy.other.clear()\nfor x in lazy: x.clear()"
    )
    assert notebook.value("calls") == ["bool", "part", "other", "iter"]


@pytest.mark.stacks
def test_ordinary_cells_run_untraced_beside_kept_ranks(kernel):
    kernel.run("import sys, threading, types\nbox, epoch = types.SimpleNamespace(), 0")
    kernel.run("%%xla_spawn -n 1 --keep\nbox; epoch += 1")
    kernel.run("""
def count():
    done = 0
    def work():
        nonlocal done
        for _ in range(500_000): done += 1
    thread = threading.Thread(target=work); thread.start()
    while thread.is_alive(): box.progress = done
    return done, sys.gettrace(), sys.getprofile()
counted = count()
def restart():
    global epoch
    epoch = 0""")
    assert kernel.value("counted") == (500_000, None, None)
    kernel.run("%%time\nrestart()")
    kernel.run("%%xla_spawn --keep\nepoch += 10")
    kernel.run("%timeit -n 1 -r 1 epoch = 0")
    kernel.attempt("%%capture\nimport not_installed\nepoch = 0")
    kernel.run("%%xla_spawn --keep --out epoch\nepoch += 10")
    assert kernel.value("epoch") == 20


def test_importing_a_module_runs_none_of_its_methods_and_holds_none_of_its_data(notebook, folder):
    (folder / "stock.py").write_text("""
import numpy as np
CALLS = []
class Odd:
    def __reduce__(self): CALLS.append('reduce'); return Odd, ()
class Stateful(dict):
    def __getstate__(self): CALLS.append('state'); return {}
    def items(self): CALLS.append('items'); return super().items()
ODD, STATEFUL, DATA, TABLE = Odd(), Stateful(a=1), np.zeros(9), {'rows': [np.zeros(9)]}
""")
    notebook.run(
        "import stock, weakref\nheld = weakref.ref(stock.DATA), weakref.ref(stock.TABLE['rows'][0])"
    )
    notebook.run("del stock.DATA, stock.TABLE")
    assert notebook.value("stock.CALLS, [data() for data in held]") == ([], [None, None])
    notebook.run("%%xla_spawn --out has\nhas = hasattr(stock, 'DATA'), stock.STATEFUL['a']")
    assert notebook.value("has") == (False, 1)
    assert "stock" not in sys.modules
