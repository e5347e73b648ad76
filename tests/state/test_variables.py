import psutil
import pytest

from tests.cells import IMPORTS, PROBLEM, TORCH
from xla_magic import UsageError
from xla_magic.state.packing import check_fit
from xla_magic.state.planning import PackedVariables


def test_only_what_the_cell_uses_is_sent(notebook):
    notebook.run("used, unused, extra, skipped, inner = range(5)\ndef helper(): return inner")
    notebook.run(
        "%%xla_spawn -n 1 --out here --in extra --skip skipped\n"
        "helper(), used, lambda: skipped\n"
        "here = [n for n in 'used unused extra skipped inner'.split() if n in globals()]"
    )
    assert notebook.value("here") == ["used", "extra", "inner"]


@pytest.mark.parametrize(
    "methods",
    [
        "def __getstate__(self): return 1\n    def __setstate__(self, _): self.__init__()",
        "def __reduce__(self): return Guard, ()",
    ],
    ids=["setstate", "reduce"],
)
def test_code_that_runs_as_an_object_loads_sees_the_notebooks_variables(notebook, methods):
    notebook.run(f"""import threading
sizes = dict(pool=3)
def new_lock(): return threading.Lock()
class Guard:
    def __init__(self): self.lock, self.size = new_lock(), sizes['pool']
    {methods}
a_guard = Guard()""")
    notebook.run("%%xla_spawn -n 1 --out seen\nseen = a_guard.lock.locked(), a_guard.size")
    assert notebook.value("seen") == (False, 3)


@pytest.mark.stacks
def test_helpers_see_the_ranks_globals(kernel):
    kernel.run(
        "import functools\nscale, count = 1, 0\n"
        "@functools.lru_cache\ndef cached(): return scale\n"
        "class Box:\n"
        "    @property\n    def where(self): return str(device), rank\n"
        "    @staticmethod\n    def bump():\n        global count\n        count += 1\n"
        "box = Box()"
    )
    kernel.run(
        "%%xla_spawn -n 2 --gather seen\nscale = 7\nbox.bump()\nseen = cached(), box.where, count"
    )
    assert kernel.value("seen, count") == ([(7, ("xla:0", n), 1) for n in range(2)], 0)


def test_submodules_and_star_imports_arrive(kernel):
    kernel.run("import xml.dom.minidom\nfrom math import *")
    cell = kernel.run(
        "%%xla_spawn -n 1\nxml.dom.minidom.parseString('<a/>').firstChild.tagName, floor(pi)"
    )
    assert "('a', 3)" in cell.text


def test_a_name_that_analysis_missed_suggests_the_flag(kernel):
    kernel.run("hidden = 1")
    assert "--in hidden" in kernel.fail("%%xla_spawn -n 1\neval('hid' + 'den')").error


@pytest.mark.stacks
def test_results_are_instances_of_the_notebooks_own_untouched_classes(notebook):
    notebook.run(
        "import dataclasses, enum, typing\n"
        "class Kind(enum.Enum):\n    A = 1\n"
        "class Pair(typing.NamedTuple):\n    a: int\n"
        "@dataclasses.dataclass\nclass Config:\n    kind: Kind\n    lr: float = 0.1\n"
        "    def show(self): return self.lr\n"
        "config, show = Config(Kind.A), Config.show"
    )
    notebook.run(
        "%%xla_spawn -n 2 --out config,fields --gather pairs,made\n"
        "config, pairs = dataclasses.replace(config, lr=0.5), Pair(rank)\n"
        "fields = list(dataclasses.asdict(config))\nConfig.show = None\n"
        "class Made: pass\nmade = Made()"
    )
    assert notebook.value("config == Config(Kind.A, 0.5), Config.show is show") == (True, True)
    assert notebook.value("fields, [type(item) is Pair for item in pairs]") == (
        ["kind", "lr"],
        [True] * 2,
    )
    assert notebook.value("type(made[0]) is type(made[1])")


@pytest.mark.stacks
def test_an_optimizer_and_tied_weights_survive_the_trip_and_the_move(kernel):
    kernel.run(IMPORTS)
    kernel.run(
        "model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))\nmodel[1].weight = model[0].weight\n"
        "optimizer = torch.optim.Adam(model.parameters(), 0.1)\n"
        "model(torch.ones(2)).sum().backward(); optimizer.step()\n"
        "before = model[0].weight.detach().clone()"
    )
    kernel.run(
        "%%xla_spawn -n 2 --out model,optimizer\nmodel = model.to(device)\noptimizer.zero_grad()\n"
        "model(torch.ones(2, device=device)).sum().backward()\nxm.optimizer_step(optimizer)"
    )
    kernel.run("weight = model[0].weight")
    assert kernel.value("weight is model[1].weight is optimizer.param_groups[0]['params'][0]")
    assert kernel.value("type(weight) is nn.Parameter, weight.equal(before)") == (True, False)
    assert kernel.value("int(optimizer.state[weight]['step'])") == 2


def test_every_dtype_goes_there_and_back(kernel):
    kernel.run(IMPORTS)
    kernel.run(
        "names = 'bfloat16 float16 float32 float64 int8 uint8 int16 int32 int64 bool complex64'\n"
        "sent = [(torch.arange(70_000) % 3).to(getattr(torch, name)) for name in names.split()]\n"
        "odd = [torch.empty(0), torch.eye(3).to_sparse(), torch.arange(6).view(2, 3).t()[1:],\n"
        "       torch.ones(2).to(torch.float8_e4m3fn)]\n"
        "arrays = [np.arange(70_000).astype('M8[s]'), np.arange(70_000)[::2], np.array(['é'])]"
    )
    kernel.run(
        "%%xla_spawn -n 1 --out back,odd_back,arrays_back\n"
        "back, odd_back, arrays_back = [item.to(device) for item in sent], odd, arrays"
    )
    assert kernel.value("all(a.dtype == b.dtype and a.equal(b) for a, b in zip(sent, back))")
    assert kernel.value("repr(odd) == repr(odd_back)")
    assert kernel.value(
        "all(a.dtype == b.dtype and (a == b).all() for a, b in zip(arrays, arrays_back))"
    )


def test_a_value_over_two_gib_goes_there_and_back(kernel):
    if psutil.virtual_memory().available < 12 << 30:
        pytest.skip("needs 12 GiB of free memory")
    kernel.run("import numpy as np\nbig = np.zeros(2**31 + 8, np.uint8); big[-1] = 5")
    kernel.run("%%xla_spawn -n 1 --out big\nbig[-1] += 1")
    assert kernel.value("len(big), int(big[-1]), big.flags.writeable") == (2**31 + 8, 6, True)


def test_large_data_is_one_mapping_that_each_rank_may_write_to(kernel):
    kernel.run(IMPORTS + "import pandas as pd, psutil")
    kernel.run(
        "array = np.ones(10**6); tensor = torch.ones(10**6); frame = pd.DataFrame({'a': array * 2})"
    )
    kernel.run(
        "%%xla_spawn -n 2 --gather seen\n"
        "spans = [[int(n, 16) for n in item.addr.split('-')]\n"
        "         for item in psutil.Process().memory_maps(False) if 'xla-magic' in item.path]\n"
        "starts = array.ctypes.data, tensor.data_ptr(), frame['a'].values.ctypes.data\n"
        "array[0] = tensor[0] = rank\nxm.rendezvous('written')\n"
        "seen = [any(a <= item < b for a, b in spans) for item in starts], float(array[0] + tensor[0])"
    )
    assert kernel.value("seen") == [([True] * 3, 0), ([True] * 3, 2)]


def test_a_payload_that_cannot_fit_names_the_largest_variables():
    packed = PackedVariables(
        sizes={"small": (10, 0), "texts": (1 << 30, 0), "images": (0, 2 << 30)}
    )
    check_fit(packed, 1, 5 << 30)
    with pytest.raises(UsageError, match=r"`texts` \(9.0 GiB\), `images` \(2.0 GiB\)"):
        check_fit(packed, 8, 5 << 30)


@pytest.mark.stacks
def test_an_unpicklable_value_is_named_by_its_path_in_both_directions(kernel):
    kernel.run(
        "import threading, types\nconfig = types.SimpleNamespace(hooks={'lock': threading.Lock()})"
    )
    assert "`config.hooks['lock']`" in kernel.fail("%%xla_spawn\nconfig", "UsageError").error
    cell = kernel.fail("%%xla_spawn --out bad,good\nbad, good = [1, (n for n in ())], 2")
    assert "`bad[1]` (generator)" in cell.error
    assert kernel.value("xla_magic.last_run().results, 'good' in globals()") == ({"good": 2}, False)


def test_every_rank_starts_from_the_notebooks_generators_and_defaults(kernel):
    draw = "random.random(), shuffled(), float(np.random.rand()), float(torch.rand(()))"
    kernel.run(
        IMPORTS + "import random\nfrom random import sample\n"
        "def shuffled(): return sample(range(9), 9)\n"
        "random.seed(1); np.random.seed(2); torch.manual_seed(3)\n"
        "torch.set_default_dtype(torch.float64); torch.set_float32_matmul_precision('medium')\n"
        "cudnn = torch.backends.cudnn; cudnn.benchmark = True"
    )
    try:
        kernel.run(
            f"%%xla_spawn -n 3 --gather drawn --out mode\ndrawn = {draw}\n"
            "mode = str(torch.ones(1).dtype), torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark"
        )
        assert kernel.value("drawn") == [kernel.value(draw)] * 3
        assert kernel.value("mode") == ("torch.float64", "medium", True)
    finally:
        kernel.run(
            "torch.set_default_dtype(torch.float32); torch.set_float32_matmul_precision('highest')\n"
            "cudnn.benchmark = False"
        )


def test_a_sampler_built_in_the_kernel_is_rebuilt_for_each_rank(notebook):
    notebook.run(TORCH + "data = list(range(8))")
    notebook.run(
        "loader = DataLoader(data, 8, sampler=DistributedSampler(data, 1, 0, shuffle=False))"
    )
    notebook.run("%%xla_spawn -n 4 --gather own\nown = next(iter(loader)).tolist()")
    assert notebook.value("own") == [[0, 4], [1, 5], [2, 6], [3, 7]]


def test_a_model_saved_whole_in_a_rank_loads_in_the_notebook(kernel):
    kernel.run(IMPORTS + PROBLEM)
    kernel.run("%%xla_spawn -n 1\ntorch.save(model, 'model.pt')")
    assert kernel.value("type(torch.load('model.pt', weights_only=False)) is Net")


def test_modules_of_a_class_of_their_own_arrive_as_the_ranks(kernel):
    kernel.run(
        "import torch, torch._dynamo\nfrom torch.backends import cudnn\naten = torch.ops.aten\n"
        "def seed_everything(): torch.backends.mkldnn.enabled; cudnn.deterministic = True"
    )
    kernel.run(
        "%%xla_spawn -n 1 --out seen\nseed_everything()\ntorch._dynamo.config.verbose\n"
        "seen = torch.backends.cudnn.deterministic, aten is torch.ops.aten"
    )
    assert kernel.value("seen") == (True, True)


def test_names_in_strings_are_found_or_get_the_hint(kernel):
    kernel.run("import pandas as pd\nframe, limit, resume = pd.DataFrame({'a': [1, 3]}), 2, 'x'")
    kernel.run("def large(): return len(frame.query('a > @limit'))")
    kernel.run("%%xla_spawn -n 1 --out seen\nseen = large(), 'resume' in globals()")
    assert kernel.value("seen") == (1, True)
    assert "--in resume" in kernel.fail("%%xla_spawn -n 1\nglobals()['RESUME'.lower()]").error
    assert "--in" not in kernel.fail("%%xla_spawn -n 1\n{}['resume']").error


def test_what_variables_share_stays_shared_there_and_back(notebook):
    notebook.run(TORCH + "base = torch.arange(70_000.)\nview, pair = base[5:], [base, {'b': base}]")
    notebook.run("%%xla_spawn --out base,view,pair\nview[0] = -1\nassert pair[0] is base")
    assert notebook.value("pair[0] is pair[1]['b'] is base, float(base[5])") == (True, -1)
    assert notebook.value("view.untyped_storage().data_ptr() == base.data_ptr()")


def test_a_function_is_rebuilt_on_the_ranks_globals(notebook):
    notebook.run("scale = 1\ndef scaled(): return scale * rank")
    notebook.run("%%xla_spawn -n 3 --gather seen\nscale = 10\nseen = scaled()")
    assert notebook.value("seen, scale") == ([0, 10, 20], 1)


@pytest.mark.parametrize(
    ("value", "path"),
    [
        ("nn.Sequential(nn.Identity()); held[0].lock = lock", "held.0.lock"),
        ("(lambda own: lambda: own)(lock)", "held.<closure>.own"),
        ("torch.no_grad()((lambda own: lambda: own)(lock))", "held.<closure>.func.<closure>.own"),
        ("Exception(); held.lock = lock", "held.lock"),
        ("type('Box', (), {'locks': (1, lock)})()", "held.__class__.locks[1]"),
        ("[{'first': [1]}]; held[0]['second'] = [held, lock]", "held[0]['second'][1]"),
    ],
)
def test_the_error_leads_to_the_part_that_cannot_be_pickled(notebook, value, path):
    notebook.run(f"{TORCH}import threading\nlock = threading.Lock()\nheld = {value}")
    with pytest.raises(UsageError) as caught:
        notebook.run("%%xla_spawn\nheld")
    assert str(caught.value).startswith(f"`{path}` (lock) cannot be pickled")


def test_a_part_that_only_a_pickle_leads_to_is_blamed_on_its_variable(notebook):
    notebook.run(
        "class Odd:\n    def __reduce__(self): return list, ((n for n in ()),)\nodd = Odd()"
    )
    with pytest.raises(UsageError, match=r"`odd` \(Odd\) cannot be pickled"):
        notebook.run("%%xla_spawn\nodd")


def test_a_function_may_read_hundreds_of_globals(notebook):
    names = [f"v{number}" for number in range(300)]
    notebook.run(f"{' = '.join(names)} = 1\ndef total(): return sum([{', '.join(names)}])")
    notebook.run("%%xla_spawn --out seen\nseen = total()")
    assert notebook.value("seen") == 300


def test_a_cell_that_is_too_deep_to_compile_is_refused(notebook):
    with pytest.raises(UsageError, match="not valid Python"):
        notebook.run("%%xla_spawn\n" + "-" * 50_000 + "1")


def test_an_unpicklable_variable_that_the_cell_may_set_first_is_left_behind(notebook):
    notebook.run("import threading\nlock = threading.Lock()")
    notebook.run("%%xla_spawn --out x\nif rank == 0: lock = 5\nx = lock")
    assert notebook.value("x") == 5
    with pytest.raises(UsageError, match=r"`lock` \(lock\) cannot be pickled"):
        notebook.run("%%xla_spawn\nlock.acquire()")
