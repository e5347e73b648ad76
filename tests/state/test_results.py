"""What --out means for the notebook's other variables."""

import pytest

from tests.cells import IMPORTS, PROBLEM, RUN_SCRIPT, TORCH
from tests.in_process import Notebook
from xla_magic import stable
from xla_magic.client import results
from xla_magic.errors import SpawnError, UsageError
from xla_magic.state.pickle.unpickling import UnpickleContext
from xla_magic.state.results import unpack

STEP = """
model.to(device)
sgd.zero_grad()
F.cross_entropy(model(X.to(device)), Y.to(device)).backward()
xm.optimizer_step(sgd, barrier=True)
"""


def test_a_cell_that_is_run_again_trains_on_with_the_notebooks_optimizer(kernel):
    kernel.run(IMPORTS + PROBLEM + "sgd = torch.optim.SGD(model.parameters(), 0.5)")
    for _ in range(3):
        assert "Warning" not in kernel.run(f"%%xla_spawn -n 2 --out model{STEP}").text
    assert kernel.value("distance(model)") < 1e-4


def test_a_scheduler_that_would_keep_the_old_optimizer_is_named(kernel):
    kernel.run(IMPORTS + PROBLEM + "sgd = torch.optim.SGD(model.parameters(), 0.5)")
    kernel.run("decay = torch.optim.lr_scheduler.StepLR(sgd, 1)")
    cell = kernel.run(f"%%xla_spawn -n 1 --out model,sgd,decay{STEP}decay.step()")
    assert "Warning" not in cell.text
    cell = kernel.run(f"%%xla_spawn -n 1 --out model,sgd{STEP}decay.step()")
    assert "`decay` will still hold the old one. Add `decay` to --out." in cell.text


def test_layers_lists_and_schedulers_follow_a_result(kernel):
    kernel.run(IMPORTS + PROBLEM + "sgd = torch.optim.SGD(model.parameters(), 0.5)")
    kernel.run("decay = torch.optim.lr_scheduler.StepLR(sgd, 1)")
    kernel.run("head, bias, every = model.out, model.out.bias, list(model.parameters())")
    kernel.run(f"%%xla_spawn -n 1 --out model,sgd{STEP}")
    same = "head is model.out, bias is head.bias, every[-1] is bias, decay.optimizer is sgd"
    assert kernel.value(same) == (True,) * 4


def test_a_layer_of_another_model_stays_that_models(notebook):
    notebook.run(TORCH + PROBLEM + "base, head = model, model.out")
    notebook.run("%%xla_spawn -n 1 --out model\nmodel = copy.deepcopy(model)")
    assert notebook.value("head is base.out, head is model.out") == (True, False)


def test_the_optimizer_of_a_parametrized_layer_follows_it(kernel):
    kernel.run(IMPORTS + "layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))")
    kernel.run("sgd = torch.optim.SGD(layer.parameters())")
    kernel.run("%%xla_spawn -n 1 --out layer\nlayer.to(device)")
    assert kernel.value("sgd.param_groups[0]['params'][0] is layer.bias")


def test_parameters_stay_the_same_objects_on_the_device(kernel):
    kernel.run(IMPORTS + PROBLEM + "every = list(model.parameters())")
    kernel.run("every[0].register_hook(lambda grad: grad * 0)")
    kernel.run("""%%xla_spawn -n 1 --out norms
model.to(device)
F.cross_entropy(model(X.to(device)), Y.to(device)).backward()
norms = [float(item.grad.norm()) for item in every]""")
    kernel.run("F.cross_entropy(model(X), Y).backward()")
    expected = kernel.value("[float(item.grad.norm()) for item in every]")
    assert expected[0] == 0 < expected[1]
    assert kernel.value("norms") == pytest.approx(expected, abs=1e-5)


def test_a_notebook_class_is_no_result(kernel):
    kernel.run("class CFG:\n    lr = 0.1")
    assert "stay untouched" in kernel.fail("%%xla_spawn --out CFG\nCFG.lr = 3", "UsageError").error


def test_a_parameters_hooks_go_there_and_back(notebook):
    notebook.run(TORCH + "net = nn.Linear(1, 1)\nnet.bias.register_hook(lambda grad: grad * 5);")
    grad = "float(torch.autograd.grad(net(torch.ones(1)), net.bias)[0])"
    notebook.run(f"%%xla_spawn -n 1 --out net,seen\nseen = {grad}")
    assert notebook.value(f"seen, {grad}") == (5, 5)


def test_models_that_torch_will_not_pickle_train_and_come_back(kernel):
    kernel.run(f"""{IMPORTS}
from torch.nn.utils import parametrizations
@torch.jit.script
def mish(x): return x * torch.tanh(F.softplus(x))
torch.manual_seed(0)
models = [
    nn.Sequential(parametrizations.weight_norm(nn.Linear(3, 4)), nn.Linear(4, 1)),
    nn.Sequential(parametrizations.spectral_norm(nn.Linear(3, 4)), nn.Linear(4, 1)),
    torch.jit.script(nn.Sequential(nn.Linear(3, 4), nn.Dropout().eval(), nn.Linear(4, 1))),
    torch.jit.trace(nn.Sequential(nn.Linear(3, 1)), torch.ones(1, 3)),
]
x, optimizers = torch.randn(8, 3), [torch.optim.SGD(model.parameters(), 0.1) for model in models]
def train(device):
    for model, optimizer in zip(models, optimizers):
        model.to(device)
        for _ in range(2):
            optimizer.zero_grad()
            (mish(model(x.to(device))) - 1).square().mean().backward()
            optimizer.step()
    return list(models)
""")
    kernel.run("%%xla_spawn -n 1 --out back\nback = train(device)")
    kernel.run("""for returned, model in zip(back, train('cpu'), strict=True):
    assert returned is not model
    torch.testing.assert_close(returned.state_dict(), model.state_dict())
    torch.testing.assert_close(returned(x), model(x))""")


def test_home_made_configuration_objects_go_there_and_back(notebook):
    notebook.run("""
class Wrapper:
    def __init__(self, **values): self.values = values
    def __getattr__(self, key): return self.values[key]
class Dotted(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__
class Own(dict):
    def __init__(self, **values):
        super().__init__(values)
        self.__dict__ = self
wrapper, dotted, own = Wrapper(a=1), Dotted(a=2), Own(a=3)
""")
    notebook.run("%%xla_spawn -n 1 --out wrapper,dotted,own\nown.a += wrapper.a + dotted.a")
    assert notebook.value("wrapper.a, dotted.a, own['a'], vars(own) is own") == (1, 2, 6, True)


@pytest.mark.parametrize(
    ("flags", "source"), [("-n 1 --each fold=range(3) --out", "fold"), ("-n 3 --gather", "rank")]
)
def test_a_class_keeps_the_values_of_the_item_or_rank_that_defined_it(notebook, flags, source):
    notebook.run(f"%%xla_spawn {flags} made\nclass Settings: number = {source}\nmade = Settings()")
    assert notebook.value("[settings.number for settings in made]") == [0, 1, 2]


@pytest.mark.parametrize(
    "definition",
    [
        "class Base: number = rank\nclass Settings(Base): pass",
        "class Settings:\n    number = property(lambda self, own=rank: own)",
        "class Settings:\n    number, deep = rank, []\n    for _ in range(400): deep = [deep]",
    ],
)
def test_a_class_keeps_its_ranks_values_wherever_it_holds_them(notebook, definition):
    notebook.run(f"%%xla_spawn -n 2 --gather made\n{definition}\nmade = Settings()")
    assert notebook.value("[settings.number for settings in made]") == [0, 1]


@pytest.mark.parametrize(
    ("first", "second", "use"),
    [
        ("square", "square.T", "int(held[0, 1])"),
        (
            "reprlib.recursive_repr('a')",
            "reprlib.recursive_repr('b')",
            "held.__closure__[0].cell_contents",
        ),
    ],
)
def test_a_function_keeps_a_global_that_only_looks_like_the_notebooks(notebook, first, second, use):
    notebook.run("import numpy, reprlib\nsquare = numpy.arange(4).reshape(2, 2)")
    notebook.run(f"held = {second}\nexpected = {use}\nheld = {first}")
    notebook.run(f"%%xla_spawn -n 1 --out look\nheld = {second}\ndef look(): return {use}")
    assert notebook.value("look() == expected")


def test_a_function_keeps_the_globals_of_its_item(notebook):
    notebook.run("%%xla_spawn -n 1 --each fold=range(3) --out show\ndef show(): return fold")
    assert notebook.value("[function() for function in show]") == [0, 1, 2]


def test_a_class_that_is_alike_on_all_ranks_is_one_class(notebook):
    notebook.run("import abc, dataclasses, enum, logging\nclass Base(abc.ABC): ranks = []")
    notebook.run("""%%xla_spawn -n 3 --gather made
Base.ranks.append(rank)
Mode = enum.Enum('Mode', 'TRAIN TEST')
@dataclasses.dataclass
class Settings(Base):
    sizes, names, log = [1], {'a', 'b'}, logging.getLogger('train')
    mode: Mode = Mode.TRAIN
    losses: list = dataclasses.field(default_factory=list)
    def show(self): return super().__repr__(), rank
made = Settings()""")
    assert notebook.value("len(set(map(type, made)))") == 1


@pytest.mark.parametrize("flags", ["", "--each fold=[0]"])
@pytest.mark.parametrize(
    "change", ["net.bias.data.fill_(9)", "net.bias = None", "table[0] = 9", "losses.append(9)"]
)
def test_a_runs_results_stay_as_it_gave_them(notebook, flags, change):
    notebook.run(TORCH + "import xla_magic\nnet = nn.Linear(1, 1)")
    notebook.run(
        f"%%xla_spawn -n 1 {flags} --out net,table,losses\n"
        "net.bias.data.fill_(1); table, losses = np.zeros(1), [2]"
    )
    notebook.run(
        "def look(values):\n"
        f"    net, table, losses = (values[name]{'[0]' * bool(flags)} for name in ('net', 'table', 'losses'))\n"
        "    return net.bias.tolist(), table.tolist(), losses\nrun = xla_magic.last_run()"
    )
    assert notebook.value("run.results['net'] is net")
    unpack = "[0], ".join(["net", "table", "losses[0]"]) if flags else "net, table, losses"
    notebook.run(f"net, table, losses = {unpack}\n{change}")
    assert notebook.value("look(run.results)") == ([1], [0], [2])
    for _ in range(2):
        notebook.run("run.owner.recover(globals())")
        assert notebook.value("look(globals())") == ([1], [0], [2])
        notebook.run(f"net, table, losses = {unpack}\n{change}")


@pytest.mark.parametrize(
    ("value", "change"),
    [
        ("[2]", "made.append(9)"),
        ("np.zeros(2)", "made[0] = 9"),
        ("nn.Linear(1, 1)", "made.bias.data.fill_(9)"),
        ("pd.DataFrame({'a': [1]})", "made.loc[0, 'a'] = 9"),
    ],
)
def test_a_changed_result_that_was_too_large_to_keep_is_named(
    notebook, monkeypatch, capsys, value, change
):
    monkeypatch.setattr(results, "_MOST_KEPT_BYTES", 0)
    notebook.run(TORCH + "import pandas as pd, xla_magic")
    notebook.run(f"%%xla_spawn -n 1 --out made\nmade = {value}")
    notebook.run("repr(made); xla_magic.last_run().results")
    assert "Warning" not in capsys.readouterr().err
    notebook.run(f"{change}; xla_magic.last_run().results")
    assert "`made` has been changed in the notebook" in capsys.readouterr().err


def test_a_result_of_too_many_objects_to_watch_is_loaded_again(notebook, monkeypatch):
    monkeypatch.setattr(results, "_MOST_WATCHED_OBJECTS", 5)
    notebook.run("%%xla_spawn -n 1 --out rows\nrows = [[n] for n in range(9)]")
    notebook.run("import xla_magic\nrows[-1].clear()")
    assert notebook.value("xla_magic.last_run().results['rows'][-1]") == [8]


def test_a_result_that_can_be_neither_watched_nor_loaded_again_is_named(
    notebook, monkeypatch, capsys
):
    monkeypatch.setattr(results, "_MOST_WATCHED_OBJECTS", 5)
    monkeypatch.setattr(results, "_MOST_KEPT_BYTES", 0)
    notebook.run("%%xla_spawn -n 1 --out rows,few\nrows = [[n] for n in range(9)]; few = [[1]]")
    assert "Warning" not in capsys.readouterr().err
    notebook.run("import xla_magic\nxla_magic.last_run().results")
    (warning,) = capsys.readouterr().err.splitlines()
    assert "`rows` has too many parts to tell whether" in warning


def test_a_changed_result_that_was_too_large_to_keep_comes_from_the_runs_folder(
    notebook, monkeypatch
):
    monkeypatch.setattr(results, "_MOST_KEPT_BYTES", 0)
    notebook.run("%%xla_spawn -n 1 --each n=[2] --out losses\nlosses = [n]")
    notebook.run("import xla_magic\nlosses[0].append(9)")
    assert notebook.value("xla_magic.last_run().results") == {"losses": [[2]]}


def test_a_large_result_outlasts_its_runs_folder(notebook, monkeypatch, capsys):
    monkeypatch.setattr(results, "_MOST_KEPT_BYTES", 0)
    monkeypatch.setattr(results, "_MOST_WATCHED_OBJECTS", 1)
    notebook.run("%%xla_spawn -n 1 --each n=[2] --out losses\nlosses = [n]")
    notebook.run("import shutil, xla_magic\nrun = xla_magic.last_run()")
    notebook.run("shutil.rmtree(run.directory)")
    assert notebook.value("run.results") == {"losses": [[2]]}
    assert "`losses` has too many parts" in capsys.readouterr().err


def test_a_change_to_a_result_that_holds_a_lock_is_noticed(notebook):
    notebook.run("""import threading, xla_magic
class Guarded:
    def __init__(self, n): self.n, self.lock = n, threading.Lock()
    def __reduce__(self): return Guarded, (self.n,)""")
    notebook.run("%%xla_spawn --out held\nheld = Guarded(1)")
    notebook.run("held.n = 2")
    assert notebook.value("xla_magic.last_run().results['held'].n") == 1


def test_an_array_that_cannot_take_its_new_data_is_replaced(notebook):
    notebook.run(TORCH + "grown, fixed = np.zeros(1), np.zeros(1); fixed.flags.writeable = False")
    notebook.run("held = [grown, fixed]")
    notebook.run("%%xla_spawn --out grown,fixed\ngrown.shape = 1, 1; fixed")
    assert notebook.value("held[0] is grown, held[1] is fixed, grown.shape") == (True, True, (1, 1))


def test_a_nan_that_comes_back_is_still_its_own_key(notebook):
    notebook.run("%%xla_spawn --out key,codes\nkey = float('nan'); codes = {key: 1}")
    assert notebook.value("codes[key]") == 1


def test_a_damaged_pickle_of_results_is_named():
    _, problems = unpack(bytearray(b"damaged"), UnpickleContext())
    assert "could not be loaded" in problems["results"]


def test_a_result_that_cannot_be_made_in_the_notebook_loses_no_other(notebook):
    notebook.run("class Broken:\n    def __reduce__(self): return int, ('x',)")
    with pytest.raises(SpawnError, match="`bad` could not be loaded"):
        notebook.run("%%xla_spawn --out bad,good\nbad, good = [Broken(), 1], [2]")
    assert notebook.value("__import__('xla_magic').last_run().results") == {"good": [2]}


def test_a_stored_result_names_the_class_that_it_needs(notebook, folder):
    notebook.run("class CFG: rate = 1")
    notebook.run("%%xla_spawn --each n=[0] --out made\nmade = CFG()")
    with pytest.raises(UsageError, match=r"needs `CFG`\. Run the cell that defines it"):
        Notebook(folder).run("import xla_magic\nxla_magic.runs()[0].results")


def test_a_cache_of_the_first_release_has_its_remembered_calls():
    cached = stable.find("cached_functions._cached")({"maxsize": 2, "typed": False})
    stable.find("cached_functions._fill_cache")(cached, ({"__wrapped__": abs}, [((1,), {}, 5)]))
    assert (cached(1), cached(-2)) == (5, 2)


@pytest.mark.parametrize("holder", ["(net, 1)", "{'model': net}", "functools.partial(print, net)"])
def test_a_result_may_reach_the_cell_inside_another_variable(notebook, holder):
    notebook.run(f"{TORCH}import functools\nnet, other = nn.Linear(1, 1), [0]\nheld = {holder}")
    cell = "\nparts = held.values() if isinstance(held, dict) else getattr(held, 'args', held)\nnext(iter(parts)).bias.data.fill_(3)"
    assert notebook.run(f"%%xla_spawn -n 1 --out net{cell}") == []
    assert notebook.value("net.bias.item()") == 3
    with pytest.raises(UsageError, match="never sets `other`"):
        notebook.run(f"%%xla_spawn -n 1 --out other{cell}")


def test_weights_can_be_loaded_again_and_again_after_gradients_came_back(kernel):
    kernel.run(
        TORCH + "import copy\nnet = nn.Linear(2, 1)\nfirst = copy.deepcopy(net.state_dict())"
    )
    kernel.run(
        "%%xla_spawn -n 1 --keep --out net\nnet.to(device)(torch.ones(2, device=device)).backward()"
    )
    for _ in range(3):
        kernel.run("net.load_state_dict(first)")
        cell = kernel.run(
            "%%xla_spawn --keep --out seen\n"
            "seen = net.bias.item(), net.bias.grad.item(), net.bias.grad.device == net.bias.device == device"
        )
        assert "Warning" not in cell.text
        assert kernel.value("seen == (first['bias'].item(), 1, True)")
    kernel.run("%xla_export train.py\n%xla_stop\nexpected = seen")
    kernel.run(RUN_SCRIPT)
    assert kernel.value("torch.load('train.results.pt', weights_only=False)['seen'] == expected")
