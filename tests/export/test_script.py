"""A script computes what its cell did, and reads as the notebook does."""

import random
import re

import pytest

from tests.cells import TORCH
from tests.state import test_true_state
from xla_magic.export import command
from xla_magic.state.modules import sending

SCALED = "def scaled(by): return lambda f: lambda *args: by * f(*args)\n"
# The set-up, an expression for the cell, and what the script must have as text.
CASES = {
    "literals": (
        "import argparse, types\nlr, name, shape, sizes = 1e-3, 'a\"b\\n', (3,), {'a': [1, None], 2: {3}}\n"
        "args, where, kind, top = argparse.Namespace(n=range(2)), pathlib.Path('a'), torch.bfloat16, float('inf')",
        "lr, name, shape, sizes, args, where, kind, top",
        [
            "lr = 0.001",
            "shape = (3,)",
            "argparse.Namespace(n=range(0, 2))",
            "kind = torch.bfloat16",
        ],
    ),
    "shared lists": (
        "import types\nsizes = [1]; config = {'sizes': sizes, 'own': []}; rows = [[0]] * 2\n"
        "box = nn.Identity(); box.own = config['own']; loop = []; loop.append(loop)",
        "sizes is config['sizes'], box.own is config['own'], rows[0] is rows[1], loop[0] is loop",
        ['"own": []'],
    ),
    "a model and its optimizer": (
        "class Net(nn.Linear):\n    # A comment.\n    def twice(self, x): return scale * self(x)\n"
        "scale, net = 2, Net(1, 1); sgd = torch.optim.SGD(net.parameters(), 1)",
        "net.twice(torch.ones(1)).backward(), sgd.step(), net.weight.tolist(), type(net) is Net",
        ["class Net(nn.Linear):\n    # A comment.", 'net = saved["net"]', "scale = 2"],
    ),
    "a configuration that was computed and changed": (
        "import random\ntable = (n for n in ())\nbase = 4\nclass CFG:\n    epochs = 3\n    lr = base / 8\n"
        "    seed = random.random()\n    rows = len([*table])\n    class data:\n        size = 1\n"
        "del base; CFG.epochs = 5; CFG.extra = [1]; CFG.data.size = 9",
        "CFG.epochs, CFG.lr, CFG.seed, CFG.rows, CFG.extra, CFG.data.size",
        ["    epochs = 5\n    lr = 0.5", "        size = 9", "CFG.extra = [1]"],
    ),
    "defaults that were taken earlier": (
        "lr = 1\ndef f(a=lr, *, b=lr + 1, c=nn.ReLU, d=[]): d.append(1); return a, b, c, len(d)\nf(); lr = 7",
        "f(), lr",
        ["def f(a=1, *, b=2, c="],
    ),
    "a dataclass": (
        "from dataclasses import dataclass, field\n@dataclass\nclass C:\n    a: int = 1\n"
        "    b: list = field(default_factory=list)\nc = C(2); C.a = 5",
        "c, C(), C.a",
        ["@dataclass\nclass C:", "c = C(a=2, b=[])", "from dataclasses import dataclass, field"],
    ),
    "a dataclass within another, and an optimizer that has been used": (
        "from dataclasses import dataclass, field\n@dataclass\nclass Data: size: int = 1\n"
        "@dataclass\nclass C: data: Data = field(default_factory=Data)\n"
        "class Lion(torch.optim.SGD):\n    @torch.no_grad()\n    def step(self): return 1\n"
        "lion = Lion([torch.ones(1)])",
        "C(), lion.step()",
        ["class C: data: Data = field(default_factory=Data)", "class Lion(torch.optim.SGD):"],
    ),
    "a class that was defined again": (
        "class A:\n    def f(self): return 1 + 2\nold = A()\nclass B(A): pass\n"
        "class A:\n    def f(self): return 1 - 2",
        "old.f(), A().f(), B().f(), isinstance(old, A)",
        ["return 1 + 2", "return 1 - 2"],
    ),
    "a registry": (
        "MODELS = {}\ndef register(f): MODELS[f.__name__] = f; return f\n"
        "@register\ndef small(): return 1\n@register\ndef large(): return 2",
        "small(), MODELS['large'](), MODELS['small'] is small",
        ["@register\ndef small", "@register\ndef large"],
    ),
    "a registry that is an object": (
        "class Registry(dict):\n    def add(self, f): self[f.__name__] = f; return f\n"
        "MODELS = Registry()\n@MODELS.add\ndef small(): return 1",
        "MODELS['small'] is small, small()",
        ["class Registry(dict):"],
    ),
    "decorators, lambdas and closures": (
        "def twice(f): return lambda: 2 * f()\n@twice\ndef one(): return 1\n"
        "@torch.no_grad()\ndef off(): return torch.is_grad_enabled()\n"
        "half = lambda x: x / n\nn, alias, made = 2, off, twice(one)\nsteps = [lambda: 1, lambda: 2]",
        "one(), off(), half(1), alias is off, made(), [f() for f in steps]",
        ["@twice\ndef one", "@torch.no_grad()\ndef off", "half = lambda x: x / n"],
    ),
    "a method that was added later": (
        "class A:\n    def f(self): return 1\ndef g(self): return 2\nA.f = A.g = g",
        "A().f(), A().g()",
        ["A.f = g"],
    ),
    "a default and an attribute that are variables too": (
        "log, sizes = [], [1]\ndef note(x, into=log): into.append(x)\nclass CFG: sizes = sizes",
        "note(1), log, CFG.sizes is sizes",
        ["def note(x, into=[])"],
    ),
    "a library's function that was put into a class": (
        "class CFG: act = torch.nn.functional.relu\nCFG.act = torch.nn.functional.silu",
        "CFG.act(torch.ones(1))",
        ["class CFG: act = torch.nn.functional.silu"],
    ),
    "a base that holds its subclass": (
        "class Base:\n    default = None\nclass Child(Base): pass\nBase.default = Child",
        "Child.default is Child",
        ["class Child(Base)", "Base.default = Child"],
    ),
    "a decorator that counts": (
        "COUNT, NAMES = 0, []\ndef count(f):\n    global COUNT\n    COUNT += 1; NAMES.append(f.__name__); return f\n"
        "@count\ndef one(): return 1",
        "one(), COUNT, NAMES",
        ["@count\ndef one"],
    ),
    "defaults of a method in a block, of a repeated one, and of a named tuple": (
        "import typing\nlr = 1\nclass A(typing.NamedTuple):\n    a: int = lr\n"
        "    if True:\n        def f(self, a=lr): return a\n"
        "    def g(self, a=0): pass\n    def g(self, a=lr): return a\nlr = 2",
        "A(), A().f(), A().g()",
        ["a: int = 1"],
    ),
    "methods that were wrapped, borrowed or added": (
        "class A:\n    def f(self): return 1\n    def g(self): return 1\n    def h(self): return 1\n"
        "class B:\n    def g(self): return 3\n"
        "A.f, A.g, A.p = (lambda f: lambda a: 2 * f(a))(A.f), B.g, property(lambda a: 4)",
        "A().f(), A().g(), A().h(), A().p",
        ["class A:"],
    ),
    "attributes that are one list, or a long one": (
        f"class CFG:\n    a = [1]\n    b = a\n    names = {[*range(600)]}",
        "CFG.a is CFG.b, CFG.names",
        ["598, 599]"],
    ),
    "modules from a package": (
        "from os import path\nfrom torch import optim",
        "path.sep, optim.SGD",
        ["from os import path", "from torch import optim"],
    ),
    "a definition within a block": (
        "if True:\n    def f():\n        return '''a\n    b'''",
        "f()",
        ["def f():\n    return"],
    ),
    "arguments and values that cannot have changed": (
        SCALED + "import enum\nk, LOG = 2, []\n@scaled(k)\ndef one(): return 1\n"
        "def logged(f): return lambda: LOG.append(1) or f()\n@logged\ndef two(): return 2\n"
        "class Size(enum.Enum):\n    A = k\n    B = enum.auto()\n"
        "class Net(nn.Module):\n    @property\n    def lr(self): return 1\n"
        "    @lr.setter\n    def lr(self, new): pass\n"
        "lr, LOG = 5, [0]; torch.note = 1; del torch.note; from torch import nn",
        "one(), two(), LOG, [*Size], Net().lr",
        ["@scaled(k)\ndef one", "@logged\ndef two", "    A = k", "class Net(nn.Module)"],
    ),
    "members that were deleted, or are private": (
        "class CFG:\n    lr = 1\n    wd = 2\ndel CFG.wd\n"
        "class A:\n    __x = 1\n    def _f(self): return 1\n"
        "A._new, A._A__x, A._f = 3, 7, (lambda f: lambda a: f(a) + 1)(A._f)",
        "hasattr(CFG, 'wd'), A._new, A._A__x, A()._f()",
        ["A._new = 3"],
    ),
    "functions of libraries in the place of a class's own": (
        "class A(nn.Module):\n    f = lambda x: 1\n    g = staticmethod(torch.relu)\n"
        "    def forward(self, x): return 1\n"
        "A.f, A.g, A.forward = abs, staticmethod(torch.tanh), nn.Identity.forward",
        "A.f(-4), A().g(torch.ones(1)), A()(5)",
        ["class A(nn.Module):"],
    ),
    "classes with no methods and several sources": (
        "import enum\nif True:\n    class A(nn.ReLU): pass\nelse:\n    class A(nn.Tanh): pass\n"
        "class E(enum.Enum): X = 1\nold = E.X\nclass E(enum.Enum): X = 2\n"
        "class CFG: n = 1\nfirst = CFG\nclass CFG: m = 2",
        "A()(torch.ones(1)), old, E.X, first.__name__, hasattr(first, 'm'), CFG.m",
        ["class E(enum.Enum): X = 2", "class CFG: m = 2"],
    ),
    "wrappers with state": (
        "import functools\ndef memo(f):\n    seen = {}\n    return lambda x: seen.setdefault(x, f(x))\n"
        "def count(f, n=0):\n    def wrapper():\n        nonlocal n; n += f(); return n\n    return wrapper\n"
        "@memo\ndef first(x): return k\n@count\ndef one(): return 1\nk = 1; first(0); k = 2; one()\n"
        "@functools.singledispatch\ndef show(x): return 0\nshow.register(int, lambda x: 1)",
        "first(0), one(), show(1), show('a')",
        [],
    ),
    "variables with the names of built-in classes": (
        "empty, few, top = set(), range(3), float('inf'); set = range = float = 1",
        "empty, few, top, set, range, float",
        ["builtins.set()"],
    ),
    "more literals, and values that have none": (
        "import enum\nclass Mode(enum.Enum): A = 1\n"
        "mode, few, rate, text = Mode.A, [*range(40)], np.float32(0.5), 'a' * 3000\n"
        "from dataclasses import dataclass, field\n@dataclass(frozen=True)\nclass Key:\n"
        "    a: tuple = field(default=(1,))\ntable = {Key(): len}",
        "mode, few, rate, text, table, table[Key()]",
        ['mode = Mode["A"]', "    0, 1, 2,", "float32(0.5)", 'text = saved["text"]'],
    ),
    "definitions that need each other, or what is gone": (
        "class Base: pass\nclass Child(Base): pass\nBase.default = Child\n"
        "def f(g=None): return g\nf.__defaults__ = ([f],)\n"
        "same = lambda f: f\n@same\ndef h(): return 1\ndel same",
        "Base.default.__name__, f()[0] is f, h()",
        ["class Child(Base)"],
    ),
    "a subclass that has no source": (
        "class Base: pass\nheld = type('Child', (Base,), {})",
        "[kind.__name__ for kind in Base.__subclasses__()]",
        [],
    ),
    "the script's own names": (
        "saved, main, os, xla_magic = torch.ones(1), 2, 3, 4\nwhere = pathlib.Path('a'); pathlib = 5",
        "saved, main, os, xla_magic, where, pathlib",
        ["def main_2(rank):"],
    ),
}
CASES |= {name: (*case, []) for name, case in test_true_state.OBJECTS.items()}


@pytest.mark.parametrize("case", CASES)
def test_a_script_gives_the_cells_answer(notebook, export, case):
    setup, expression, texts = CASES[case]
    notebook.run(TORCH + setup)
    notebook.run(f"%%xla_spawn --out answer\nanswer = repr(({expression}))")
    script = export()
    assert script.run()["answer"] == notebook.value("answer")
    assert [text for text in texts if text not in script.text] == []


CHANGES = {  # How a value is read, and how it then changes.
    "k": "k = 3",
    "k + 0": "def bump():\n    global k\n    k += 1\nbump()",
    "0 + k": "globals()['k'] = 3",
    "CFG.k": "CFG.k = 3",
    "table['k']": "table.update(k=3)",
    "next(numbers)": "pass",
}
DEFINITIONS = [
    "@scaled({})\ndef f(): return 1",
    "def by_global(f): return scaled({})(f)\n@by_global\ndef f(): return 1",
    "def noted(f):\n    f.note = {}\n    return f\n@noted\ndef f(): return f.note",
    "class A:\n    @scaled({})\n    def g(self): return 1\ndef f(): return A().g()",
    "class Size(enum.Enum):\n    A = {}\ndef f(): return Size.A.value",
    "@dataclasses.dataclass\nclass A:\n    n: int = dataclasses.field(default={})\ndef f(): return A().n",
    "class A:\n    if {} == 2:\n        def g(self): return 2\n    else:\n        def g(self): return 3\n"
    "def f(): return A().g()",
]


@pytest.mark.parametrize("read", CHANGES)
def test_a_definition_keeps_the_value_that_it_was_made_with(notebook, export, read):
    notebook.run(f"import dataclasses, enum, itertools\n{SCALED}class CFG: k = 2")
    notebook.run("k, table, numbers = 2, {'k': 2}, itertools.repeat(2)")
    for number, definition in enumerate(DEFINITIONS):  # Each gets names of its own.
        notebook.run(re.sub(r"\b[fA]\b", rf"\g<0>{number}", definition.format(read)))
    notebook.run(f"{CHANGES[read]}\nnumbers = itertools.repeat(3)")
    calls = ", ".join(f"f{number}()" for number in range(len(DEFINITIONS)))
    notebook.run(f"%%xla_spawn --out answer\nanswer = [{calls}]")
    assert export().run()["answer"] == [2] * len(DEFINITIONS)


@pytest.mark.parametrize(
    "cell",
    [
        'text = """a\n  b"""\nanswer = f"""{text}\nc"""',
        "answer = 'a\u2028b'",
        "from __future__ import annotations\ndef f(a: later): pass\nanswer = f.__annotations__",
        "from math import *\nanswer: float = floor(2.5)",
        "import asyncio\nanswer = await asyncio.sleep(0, 3)",
        "rank = 5\nclass A:\n    def f(self): return later\nlater = rank\nanswer = A().f(), A.__qualname__",
        "for answer in range(3): pass\nwith open(__file__ if 0 else '/dev/null') as file: del file",
    ],
)
def test_a_cell_means_the_same_as_a_function(notebook, export, cell):
    expected = {"__name__": "__main__"}
    exec(cell.replace("await asyncio.sleep(0, 3)", "3"), expected)
    notebook.run(f"%%xla_spawn --out answer\n{cell}")
    assert export().run()["answer"] == expected["answer"]


def test_with_no_inputs_kept_a_script_has_the_present_values_and_says_so(
    notebook, export, monkeypatch
):
    monkeypatch.setenv("XLA_MAGIC_KEEP_INPUTS", "0")
    for cell in ("lr = 1", "%%xla_spawn\nlr", "lr = 2"):
        notebook.run(cell)
    script = export()
    assert "lr = 2" in script.text and "present values" in script.warnings[0]


def test_the_values_are_those_of_the_launch(notebook, export):
    notebook.run(TORCH + "model, lr = nn.Linear(1, 1), 1\ndef f(): return 1")
    notebook.run("%%xla_spawn --out model\nmodel.bias.data += lr + f()")
    notebook.run("lr = 5\ndef f(): return 2")
    script = export()
    assert script.run()["model"].bias.equal(notebook.value("model.bias"))
    assert "train.inputs has `model` (" in script.notes


@pytest.mark.parametrize("more", ["", "import threading\nLOCK = threading.Lock()\n"])
def test_the_users_modules_are_imported_and_given_the_notebooks_changes(
    notebook, export, folder, more
):
    (folder / "config.py").write_text(
        f"{test_true_state.CONFIG}import random\nSPLIT = random.random()\n{more}"
    )
    notebook.run(
        "import config, random\nfrom config import options, FEATURES, look\nrandom.random()"
    )
    notebook.run(
        "config.use_small_model(); FEATURES += ['b']; config.WEIGHTS += 2; config.Options.depth = 4"
    )
    notebook.run("options.width = [3]; other = config.Options()")
    notebook.run(
        "%%xla_spawn --out answer\nanswer = repr((look(), config.SPLIT, options is config.options, "
        "FEATURES is config.FEATURES, type(other) is config.Options))"
    )
    notebook.run("config.LR, config.TABLE['size'], options.width = 1, 9, 7")  # After the launch.
    script = export()
    assert script.run()["answer"] == notebook.value("answer")
    assert "this changes `config.LR`" in script.text and "It imports your config." in script.notes


def test_a_module_that_a_cell_imports_with_a_star_has_the_notebooks_changes(
    notebook, export, folder, monkeypatch
):
    monkeypatch.setattr(sending, "UNNEEDED_BYTES", 0)
    (folder / "config.py").write_text("LR = 1")
    notebook.run("import config\nconfig.LR = 5")
    notebook.run("%%xla_spawn --out answer\nfrom config import *\nanswer = LR")
    assert export().run()["answer"] == 5


def test_a_cell_that_did_not_compile_is_no_source(notebook, export):
    notebook.run("def f(): return 1")
    notebook.namespace["_ih"].append("def f(): return 2\nreturn")
    notebook.run("class A: n = 1\ndef g(): return A.n + f()")
    notebook.namespace["_ih"].append("class A:\n    n = 1\n    return")
    notebook.run("%%xla_spawn --out answer\nanswer = g()")
    assert export().run()["answer"] == 2


def test_a_call_of_spawn_is_made_again(notebook, export):
    notebook.run("import xla_magic\ndef add(rank, a, b): return a + b[0]")
    notebook.run("xla_magic.spawn(add, args=(1, [2]))")
    assert export().run()["returned"] == [3]


def test_a_module_from_another_folder_is_found_and_many_changes_are_counted(
    notebook, export, folder
):
    (folder / "elsewhere").mkdir()
    (folder / "config.py").write_text("")
    notebook.run("import config\nfor n in range(11): setattr(config, f'N{n}', n)")
    notebook.run("%%xla_spawn --out answer\nanswer = config.N10")
    with notebook.entered():
        run = notebook.session.last_run()
        command.export(notebook.session, run, "elsewhere/train.py", notebook.namespace)
    text = (folder / "elsewhere/train.py").read_text()
    assert f'sys.path.insert(0, "{folder}")' in text and "3 more" in text


def test_the_flags_become_options(notebook, export):
    notebook.run("class CFG: lr = 0")
    notebook.run(
        "%%xla_spawn -n 1 --each fold=range(2) --each CFG.lr=[0.1,'a'] --env A=b --timeout 1m --display none\npass"
    )
    launch = "".join(export().text.partition("xla_magic.spawn(")[2].split())
    assert (
        launch
        == 'main,nprocs=1,env={"A":"b"},each={"fold":range(0,2),"CFG.lr":[0.1,"a"]},timeout=60.0,)'
    )


def test_the_calls_in_a_script_of_format_1_still_reach_kept_ranks(notebook, export):
    notebook.run("import random\nrng, log = random.Random(0), []")
    notebook.run("%%xla_spawn --keep\nlog.append(rng.random())")
    script = export()
    script.text += """
def changes():
    log.clear()
    saved.replace(rng, __import__('random').Random(1))
saved.pass_on(changes)
def look(rank): return log, rng.random()
(seen,) = xla_magic.spawn(look, keep=True)
"""
    script.path.write_text(script.text)
    assert script.run()["seen"] == ([], random.Random(1).random())


def test_a_module_that_the_notebook_left_alone_gets_no_edits(notebook, export, folder):
    (folder / "nets.py").write_text("""
import abc, dataclasses, enum, functools, re, torch, numpy as np
class Mode(enum.Enum): A = 1
@dataclasses.dataclass
class Size:
    n: int = 2
    tags: list = dataclasses.field(default_factory=list)
class Net(torch.nn.Linear, abc.ABC):
    @property
    def wide(self, extra=[]): return super().extra_repr()
@functools.cache
def make(): return Net(1, 1)
SIZE, NET, WORDS, TABLE = Size(), Net(1, 1), re.compile("a"), {Mode.A: (np.ones(2), {1}), Net: 1}
""")
    notebook.run("import nets")
    notebook.run("%%xla_spawn\nnets.NET")
    assert "replay" not in export().text
