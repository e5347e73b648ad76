"""Kept ranks and the notebook have one graph of objects, and a result changes it in place."""

import gc
import weakref

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.cells import TORCH
from tests.export.conftest import Exported
from tests.in_process import Notebook, Process
from xla_magic.errors import SpawnError
from xla_magic.state.edits import walk

K = "%%xla_spawn -n 2 --keep"
SETUP = f"""{TORCH}
import collections, random, types, pandas as pd
torch.manual_seed(0)
model = nn.Sequential(collections.OrderedDict(body=nn.Linear(2, 2), head=nn.Linear(2, 1)))
adam = torch.optim.Adam(model.parameters(), 1.0)
decay = torch.optim.lr_scheduler.StepLR(adam, 1, 0.5)
trainer = types.SimpleNamespace(model=model, lr=1)
history, counts, tags, table = [], {{'n': 0}}, set(), np.zeros(3)
def step():
    adam.zero_grad(); model(torch.ones(2)).sum().backward(); adam.step()
def weights(net): return [own.tolist() for own in net.parameters()]
"""
STORIES = {
    "a scheduler that arrives later": (
        [f"{K}\nstep()", f"{K}\nfor _ in range(3): decay.step()"],
        "adam.param_groups[0]['lr'], decay.get_last_lr()",
    ),
    "a sampler that arrives later": (
        [
            "sampler = DistributedSampler(range(8), 1, 0); loader = DataLoader(range(8), sampler=sampler)",
            f"{K}\nlen(loader)",
            f"{K}\nsampler.set_epoch(3)",
        ],
        "loader.sampler.epoch",
    ),
    "an attribute beside the weights": (
        [f"{K}\ntrainer.model.head.bias.data += 1", "trainer.lr = 2"],
        "trainer.lr, weights(trainer.model)",
    ),
    "a new head": (
        [f"{K}\nstep()", "torch.manual_seed(1); model.head = nn.Linear(2, 3)"],
        "weights(model)",
    ),
    "a new rate": (
        [f"{K}\nstep()", "for group in adam.param_groups: group['lr'] = 0.1", f"{K}\nstep()"],
        "weights(model), [own['step'] for own in adam.state.values()]",
    ),
    "a new rate after the ranks loaded a state": (
        [
            f"{K}\nstep(); adam.load_state_dict(adam.state_dict())",
            "adam.param_groups[0]['lr'] = 0.1",
        ],
        "adam.param_groups[0]['lr'], len(adam.state)",
    ),
    "clearing what is empty": (
        [
            f"{K}\nhistory.append(1); counts['k'] = 1; tags.add(1)",
            "history.clear(); counts.pop('k', 0); tags.discard(1)",
        ],
        "history, counts, tags",
    ),
    "other ways to reset": (
        [
            f"{K}\nhistory.append(1); counts['n'] += 1; trainer.lr = 5; table += 1",
            "del history[:]; counts.update(n=0); table[:] = 0\n"
            "def reset(own, name): setattr(own, name, 1)\nreset(trainer, 'lr')",
        ],
        "history, counts, trainer.lr, table",
    ),
    "a reset that does not run": (
        [
            "epoch = 0",
            f"{K}\nepoch += 1; history.append(1)",
            "if not counts: epoch = 0; history.clear()",
        ],
        "epoch, history",
    ),
    "a reset after a long loop": (
        ["epoch = 0", f"{K}\nepoch += 1", "exec('for _ in range(99_999): pass\\nepoch = 0')"],
        "epoch",
    ),
    "eval again": (["model.eval()", f"{K}\nmodel.train()", "model.eval()"], "model.head.training"),
    "both append": ([f"{K}\nhistory.append(1)", "history.append(2)"], "history"),
    "a list that the ranks replaced": (
        ["old = history", f"{K}\nold; history = [1]", "history.append(2)"],
        "history, old",
    ),
    "an alias that outlives its name": (
        [f"{K}\nhistory.append(1)", "later = history; history = []", f"{K}\nhistory.append(2)"],
        "later, history",
    ),
    "an object that only the ranks' objects hold": (
        [f"{K}\nbox = [counts]", "counts['n'] = 4"],
        "box",
    ),
    "a state dict taken later": (
        [f"{K}\nstep()", "state = model.state_dict()"],
        "state['head.bias']",
    ),
    "a frame and a generator": (
        [
            "frame, rng = pd.DataFrame({'a': [1]}), random.Random(0); both = frame, [rng]",
            f"{K}\nboth[1][0].random()",
            "frame['b'] = 2; rng.seed(0)",
        ],
        "both[0].to_dict(), both[0] is frame, both[1][0].random()",
    ),
    "a model made in the ranks": (
        [
            f"{K} --out net\nnet = nn.Linear(1, 1); nn.init.ones_(net.weight); nn.init.ones_(net.bias)",
            f"{K}\nnet.bias.data += 1",
            "sgd = torch.optim.SGD(net.parameters(), 1); net.eval()",
            f"{K}\nnet(torch.ones(1)).backward(); sgd.step()",
        ],
        "weights(net), net.training",
    ),
    "a class made in the ranks": (
        [
            f"{K} --out Made,made\nclass Made:\n    def f(self): return counts['n']\nmade = Made()",
            "other = Made()",
            f"{K}\ncounts['n'] = 3",
        ],
        "other.f(), type(other) is type(made) is Made",
    ),
    "freezing": (
        [f"{K}\nstep()", "model.body.requires_grad_(False)", f"{K}\nstep()"],
        "weights(model)",
    ),
    "another order, and parts that are deleted": (
        [
            "class Slots:\n    __slots__ = 'a', 'b'\n    level = 1\nslots = Slots(); slots.a = counts['m'] = 1",
            f"{K}\nslots; counts['m'] = 2",
            "counts['n'] = counts.pop('n'); del slots.a, Slots.level",
        ],
        "counts, hasattr(slots, 'a'), hasattr(slots, 'level')",
    ),
    "what holds a frame and cannot change": (
        [
            "import functools\nframe = pd.DataFrame({'a': [1]})\n"
            "held = [functools.partial(list, frame), torch.return_types.max([frame, 0])]",
            f"{K}\nheld, frame",
            "frame['b'] = 2",
        ],
        "held[0](), list(held[1].values)",
    ),
    "a column of the ranks' weights": (
        [f"{K}\nstep()", "column = model.body.weight.detach()[:, 1]"],
        "column",
    ),
    "a closure's state": (
        [
            "def counter():\n    n, by = 0, 1\n    def bump():\n        nonlocal n; n += by; return n\n"
            "    def set_by(new):\n        nonlocal by; by = new\n    return bump, set_by\nbump, set_by = counter()",
            f"{K}\nbump()",
            "set_by(10)",
        ],
        "bump()",
    ),
}


def plainly(folder, cells, expression):
    plain = Process(folder)
    for cell in cells:
        plain.run(cell.split("\n", 1)[1] if cell.startswith("%%") else cell)
    return plain.value(f"repr(({expression}))")


@pytest.mark.parametrize("story", STORIES)
def test_kept_cells_and_their_script_compute_what_ordinary_ones_would(
    notebook, folder, monkeypatch, story
):
    cells, expression = STORIES[story]
    cells = [SETUP, *cells]
    warnings = [text for cell in cells for text in notebook.run(cell)]
    warnings += notebook.run(f"{K} --gather seen\nseen = repr(({expression}))")
    assert notebook.value("seen") == [plainly(folder, cells, expression)] * 2
    assert warnings == []
    monkeypatch.setenv("XLA_MAGIC_TAKEOVER", "0")
    script = Exported(notebook, with_secrets=False)
    if story == "a list that the ranks replaced":
        assert "the notebook changed `history` after a kept cell had set it" in script.warnings[0]
    else:
        assert (script.run()["seen"], script.warnings) == (notebook.value("seen"), [])


@pytest.mark.parametrize(
    "change",
    [
        "model.head.bias.data.fill_(3)",
        "model.head.bias.detach().numpy()[0] = 3",
        "model = nn.Linear(1, 1)",
    ],
)
@pytest.mark.parametrize(
    ("cell", "is_lost"), [("\nstep()", True), (" --out model\nstep()", False), ("\nmodel", False)]
)
def test_a_change_that_discards_training_wins_with_a_warning(notebook, change, cell, is_lost):
    for code in (SETUP, K + cell, change):
        notebook.run(code)
    warnings = notebook.run(f"{K} --out seen\nseen = weights(model)[-1]")
    assert notebook.value("seen == weights(model)[-1]")
    assert ["replaced weights that the kept ranks had trained" in text for text in warnings] == [
        True
    ] * is_lost


def test_a_change_that_has_nowhere_to_go_is_named(notebook):
    for code in (SETUP, f"{K}\nhistory = torch.tensor(history)", "history.append(1)"):
        notebook.run(code)
    assert "add --in history" in notebook.run(f"{K}\nhistory")[0]


def test_a_change_that_cannot_be_pickled_leaves_the_others(notebook):
    for code in (SETUP, f"{K}\ntrainer", "trainer.lr, trainer.items = 3, (n for n in ())"):
        notebook.run(code)
    (warning,) = notebook.run(f"{K} --out lr\nlr = trainer.lr")
    assert "`trainer.items` cannot be pickled" in warning
    assert notebook.value("lr") == 3


def test_items_and_hidden_state_that_cannot_be_pickled_are_named(notebook):
    notebook.run(f"{SETUP}frame = pd.DataFrame({{'a': [None]}}); by_layer = {{model: []}}")
    notebook.run(f"{K}\nby_layer, frame")
    notebook.run("by_layer[model].append(n for n in ()); frame.loc[0, 'a'] = (n for n in ())")
    said = " ".join(notebook.run(f"{K}\nassert frame.a[0] is None and not by_layer[model]"))
    assert "`by_layer[...]`" in said and "`frame`" in said


def test_an_entry_beyond_the_end_of_the_ranks_list_is_appended(notebook):
    for code in ("sizes = [1, 2]", f"{K}\nsizes.pop()", "sizes[1] = 3"):
        notebook.run(code)
    notebook.run(f"{K} --out seen\nseen = sizes.copy()")
    assert notebook.value("seen") == [1, 3]


def test_a_scripted_model_and_a_librarys_new_class_stay_the_ranks_own(notebook):
    notebook.run(TORCH + "net = torch.jit.script(nn.Linear(1, 1))")
    notebook.run("first = type('Made', (), {'__module__': 'json'})()")
    notebook.run(f"{K}\nfirst; net.bias.data.fill_(3)")
    notebook.run("net.eval(); second = type(first)()")
    notebook.run(
        f"{K} --out seen\nseen = net.training, net.bias.item(), type(first) is type(second)"
    )
    assert notebook.value("seen") == (False, 3, True)


def test_what_the_notebook_has_dropped_is_freed_on_both_sides(notebook, host):
    notebook.run(TORCH + "data = np.zeros(3)")
    notebook.run(f"{K}\ndata")
    both = [weakref.ref(side.namespace["data"]) for side in (notebook, host.ranks[0])]
    notebook.run("data = np.ones(3)")
    notebook.run(f"{K}\ndata")
    gc.collect()
    assert [reference() for reference in both] == [None, None]


@pytest.mark.parametrize("keep", ["", "--keep"])
def test_whatever_holds_a_result_has_it(notebook, folder, keep):
    more = "frame = pd.DataFrame({'a': [1]}); held = {'net': model, 'data': (frame, table)}; outer = nn.Sequential(model.head)"
    cell = f"%%xla_spawn {keep} --out model,frame,table\nstep(); frame['b'] = 2; table += 1; model.note = [model]"
    look = "weights(held['net']), weights(outer), held['data'][0].to_dict(), held['data'][1], model.note[0] is trainer.model, model.head.bias.grad"
    for code in (SETUP, more, cell):
        notebook.run(code)
    assert notebook.value(f"repr(({look}))") == plainly(folder, [SETUP, more, cell], look)


def test_a_search_for_what_holds_a_frame_says_if_it_is_cut_short(notebook, monkeypatch, capsys):
    notebook.run("import pandas\nframe, rows = pandas.DataFrame(), [[] for _ in range(99)]")
    monkeypatch.setattr(walk, "LIMIT", 50)
    notebook.run("%%xla_spawn --out frame\nframe['a'] = [1]")
    assert "may still hold the old one" in capsys.readouterr().err


def test_a_class_that_came_back_follows_the_notebooks_globals(notebook):
    notebook.run("scale, options = 1, {'k': 1}")
    notebook.run(
        "%%xla_spawn --out Net\nown = 5\nclass Net:\n    def f(self): return scale, options['k'], own, later"
    )
    notebook.run("scale = 2; options['k'] = 3; later = 4")
    assert notebook.value("Net().f()") == (2, 3, 5, 4)
    notebook.run("%%xla_spawn --out seen\nscale = 7\nseen = Net().f()")
    notebook.run("own = 6")
    assert notebook.value("seen, Net().f()") == ((7, 3, 5, 4), (2, 3, 6, 4))


SHARED = """
import torch
class Box:
    level = 0
    def __init__(self): self.table, self.log, self.data = {}, [], torch.zeros(2)
    def put(self, value): self.x = value
ROOT, LEVEL = Box(), 0
def set_level(value):
    global LEVEL
    LEVEL = value
def dump(value, seen):
    if isinstance(value, int): return value
    if id(value) in seen: return f"see {seen[id(value)]}"
    seen[id(value)] = len(seen)
    if isinstance(value, torch.Tensor): return value.tolist()
    if isinstance(value, list): return [dump(item, seen) for item in value]
    own = value if isinstance(value, dict) else vars(value)
    return {key: dump(own[key], seen) for key in sorted(own)}
"""
START = "import shared\nfrom shared import Box, ROOT as c\na, b, n = Box(), Box(), 0\na.link, b.link, c.link = b, c, a"
BOXES = st.sampled_from(["a", "b", "c", "a.link", "b.link", "c.link.link", "shared.ROOT"])
# The notebook cannot read what the ranks did, so its statements only write.
WRITES = [
    "{p}.x = {v}",
    "{p}.put({v})",
    "{p}.table['k{v}'] = {v}",
    "{p}.table.pop('k{v}', None)",
    "{p}.table.clear()",
    "{p}.table['box'] = {q}",
    "{p}.log.append({v})",
    "{p}.log.append({q})",
    "{p}.log.clear()",
    "{p}.data.fill_({v})",
    "{p}.data.data[:] = {v}",
    "n = {v}",
    "shared.LEVEL = {v}",
    "shared.set_level({v})",
    "Box.level = {v}",
]
IN_NOTEBOOK = [
    *WRITES,
    "{p}.link = {q}",
    "a = {q}",
    "b, b.link = Box(), {q}",
    "{p}.log = []",
    "{p}.table = {q}.table",
]
IN_RANKS = [
    *WRITES,
    "n += 1",
    "{p}.data += 1",
    "{p}.table['own'] = Box()",
    "shared.LEVEL += 1",
    "{p}.x = len({q}.log)",
]


def statements(forms):
    line = st.builds(
        lambda form, p, q, v: form.format(p=p, q=q, v=v),
        st.sampled_from(forms),
        BOXES,
        BOXES,
        st.integers(0, 1),
    )
    return st.lists(line, min_size=1, max_size=4).map("\n".join)


KEPT = st.builds(
    "%%xla_spawn --keep {}\n{}".format,
    st.sampled_from(["", "", "--out a", "--out b,c"]),
    statements(IN_RANKS),
)


FAILING = statements(IN_RANKS).map("%%xla_spawn --keep\n{}\n1 / 0".format)
LOOK = "shared.dump([a, b, c, n, shared.ROOT, shared.LEVEL, Box.level], {})"
ANY_FIXTURE = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def run_generated(folder, cells, is_imported_afresh):
    """Run the cells in a notebook, and check the ranks' state against that of ordinary cells."""
    (folder / "shared.py").write_text(SHARED + "GENERATOR = (n for n in ())" * is_imported_afresh)
    notebook = Notebook(folder)
    gc.freeze()  # Else each rank would look through the objects of all earlier examples.
    cells = [START, *(cell + "\na, b, c" * ("--out" in cell) for cell in cells)]
    for cell in (*cells, f"%%xla_spawn --keep --out seen\nseen = repr(({LOOK}))"):
        if cell.endswith("1 / 0"):
            with pytest.raises(SpawnError, match="ZeroDivisionError"):
                notebook.run(cell)
        else:
            assert notebook.run(cell) == []
    expected = plainly(folder, [cell.removesuffix("1 / 0") for cell in cells], LOOK)
    assert notebook.value("seen") == expected
    return notebook, expected


@settings(ANY_FIXTURE, max_examples=50)
@given(st.lists(statements(IN_NOTEBOOK) | KEPT | FAILING, min_size=2, max_size=10), st.booleans())
def test_any_sequence_of_cells_computes_what_ordinary_ones_would(folder, cells, is_imported_afresh):
    run_generated(folder, cells, is_imported_afresh)


@settings(ANY_FIXTURE, max_examples=20, phases=[Phase.generate])  # Shrinking takes minutes.
@given(st.lists(statements(IN_NOTEBOOK) | KEPT, min_size=2, max_size=8), st.booleans())
def test_the_script_of_any_sequence_does_so_too(folder, monkeypatch, cells, is_imported_afresh):
    monkeypatch.setenv("XLA_MAGIC_TAKEOVER", "0")
    notebook, expected = run_generated(folder, cells, is_imported_afresh)
    script = Exported(notebook, with_secrets=False)
    assert (script.run()["seen"], script.warnings) == (expected, [])


def test_a_librarys_closure_that_came_back_holds_the_notebooks_model(notebook):
    notebook.run(SETUP)
    notebook.run("%%xla_spawn --out model\nmodel.quietly = torch.no_grad()(model.forward)")
    cells = "[cell.cell_contents for cell in model.quietly.__closure__]"
    assert notebook.value(f"model.forward in {cells}")
