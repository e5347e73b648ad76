"""Awkward notebooks. A spawned cell must give the answer that an ordinary one gives."""

import itertools
import sys
import textwrap

import pytest

from tests.cells import TORCH

CONFIG = """
import numpy as np, os
open("imports", "a").write("+")
LR, FEATURES, WEIGHTS, TABLE = 1, ["a"], np.zeros(3), {"size": 9}
class Options:
    depth = 1
    def __init__(self): self.width = 1
options = Options()
def use_small_model():
    global LR
    LR, TABLE["size"] = 0.5, 2
def look(): return LR, FEATURES, WEIGHTS.tolist(), TABLE, Options.depth, vars(options)
"""
CHANGES = [
    "%%capture\nimport {m} as again\nagain.LR = 5",
    "%%time\nimport {m}\n{m}.LR = 5",
    "alias = {m}\nfor own in [alias]: own.LR = 6",
    "def put(module, **values): vars(module).update(values)\nput({m}, LR=7)",
    "from {m} import FEATURES, WEIGHTS\nFEATURES += ['b']; WEIGHTS += 2",
    "{m}.use_small_model()",
    "kind = type({m}.options); kind.depth = 4; del {m}.options.width",
]
REASONS_TO_IMPORT = {
    "by value": ("", ""),
    "lock": ("import threading\nLOCK = threading.Lock()\n", ""),
    "edited": ("", "NEW = 1\n"),
}
_numbers = itertools.count()


@pytest.fixture
def module(kernel):
    """Writes a module under a name that this kernel has not seen, and forgets it afterwards."""
    names = []

    def write(text, name=None):
        names.append(name := name or f"module_{next(_numbers)}")
        (kernel.folder / f"{name}.py").write_text(textwrap.dedent(text))
        kernel.run("__import__('importlib').invalidate_caches()")
        return name

    yield write
    kernel.run(f"for name in {names}: __import__('sys').modules.pop(name, None)")


def same_answer(kernel, expression, before="", flags=""):
    cell = kernel.run(f"%%xla_spawn -n 1 --out seen {flags}\n{before}\nseen = repr(({expression}))")
    assert "Warning" not in cell.text
    kernel.run(before or "pass")
    assert kernel.value("seen") == kernel.value(f"repr(({expression}))")
    return cell


@pytest.mark.parametrize("reason", REASONS_TO_IMPORT)
def test_a_module_is_as_the_notebook_left_it(kernel, module, reason):
    more, edit = REASONS_TO_IMPORT[reason]
    name = module(CONFIG + more)
    kernel.run(f"import {name}")
    module(CONFIG + more + edit, name)
    for change in CHANGES:
        kernel.run(change.format(m=name))
        same_answer(kernel, f"{name}.look()")
    same_answer(kernel, f"FEATURES is {name}.FEATURES, WEIGHTS is {name}.WEIGHTS")
    kernel.run(f"%%xla_spawn -n 1 --out new\nnew = hasattr({name}, 'NEW')")
    assert kernel.value("new") == bool(edit)
    assert ((kernel.folder / "imports").read_text() == "+") == (reason == "by value")


@pytest.mark.parametrize("reason", REASONS_TO_IMPORT)
def test_top_level_code_does_not_undo_later_state(kernel, module, reason):
    more, edit = REASONS_TO_IMPORT[reason]
    (kernel.folder / "inner").mkdir()
    base = module("LEVEL = 0\nSEEN = []")
    text = f"""
import os, random, torch, {base}
SPLIT = random.random()
torch.manual_seed(0); os.environ["STAGE"] = "import"; os.chdir("inner")
{base}.LEVEL = 1; {base}.SEEN.append("import")
def f(): return SPLIT, {base}.LEVEL, {base}.SEEN, os.environ["STAGE"], os.getcwd()
{more}"""
    name = module(text)
    kernel.run(f"import os, sys, torch\nsys.path.append(os.getcwd())\nimport {name}, {base}")
    module(text + edit, name)
    kernel.run(f"os.environ['STAGE'] = 'later'; {base}.LEVEL = 2")
    draw = f"torch.manual_seed(s)\nfrom {name} import f\nseen = torch.rand(1).item(), f()"
    kernel.run(f"%%xla_spawn -n 1 --each s=[1,2] --out seen\n{draw}")
    spawned = kernel.value("seen")
    for s in (1, 2):
        kernel.run(f"s = {s}\n{draw}")
        assert spawned[s - 1] == kernel.value("seen")
    kernel.run("sys.path.pop(); del os.environ['STAGE']")


def test_an_edit_reaches_the_modules_that_imported_from_it(kernel, module):
    base = module("LR = 1")
    user = module(f"from {base} import LR\nSCALE = 1\ndef rate(): return LR * SCALE")
    kernel.run(f"import {user}\n{user}.SCALE = 10")
    module("LR = 2", base)
    kernel.run(f"%%xla_spawn -n 1 --out seen\nseen = {user}.rate()")
    assert kernel.value("seen") == 20


def test_a_module_that_asks_for_its_rank_gets_the_ranks(kernel, module):
    name = module("import os\ndef _own(): return int(os.getenv('RANK', -1))\nOWN, LR = _own(), 1")
    kernel.run(f"import {name}\n{name}.LR = 5")
    kernel.run(f"%%xla_spawn -n 2 --gather seen\nseen = {name}.OWN, {name}.LR")
    assert kernel.value("seen") == [(0, 5), (1, 5)]


def test_a_module_that_is_imported_by_a_computed_name_has_the_changes(kernel, module):
    name = module(CONFIG)
    kernel.run(f"import {name}, importlib\n{name}.use_small_model(); {name}.WEIGHTS[0] = 3")
    same_answer(kernel, f"importlib.import_module({name!r}).look()")


@pytest.mark.parametrize("reason", REASONS_TO_IMPORT)
def test_an_imported_object_stays_its_modules_after_out(kernel, module, reason):
    more, edit = REASONS_TO_IMPORT[reason]
    name = module(CONFIG + more)
    kernel.run(f"import {name}\nfrom {name} import options, look")
    module(CONFIG + more + edit, name)
    kernel.run(f"%%xla_spawn -n 1 --out options,table\noptions.width = 8\ntable = {name}.TABLE")
    assert kernel.value(f"options is {name}.options, look()[-1]") == (True, {"width": 8})
    assert kernel.value(f"table is {name}.TABLE")
    same_answer(kernel, "look()")


def test_a_package_goes_whole_and_pickles_by_name_in_the_rank(kernel):
    package = kernel.folder / "parcel"
    package.mkdir()
    (package / "__init__.py").write_text("from . import nets\nfrom .registry import ALL")
    (package / "registry.py").write_text(
        "ALL = {}\ndef register(c):\n    assert c.__name__ not in ALL\n    ALL[c.__name__] = c\n    return c"
    )
    (package / "late.py").write_text("from .registry import ALL\nCOUNT = len(ALL)")
    (package / "nets.py").write_text("""
import contextlib, dataclasses, enum, functools, typing, torch
from .registry import register
T = typing.TypeVar("T")
class Mode(enum.IntFlag):
    A, B = 1, 2
@dataclasses.dataclass(slots=True, frozen=True)
class Size(typing.Generic[T]):
    n: int = 2
    tags: list = dataclasses.field(default_factory=list)
@functools.singledispatch
def show(x): return "any"
@show.register
def _(x: Size): return "size"
@contextlib.contextmanager
def opened(): yield DEFAULT
@register
class Net(torch.nn.Linear):
    def __init__(self): super().__init__(DEFAULT.n, 1)
    @torch.no_grad()
    def peek(self): return torch.is_grad_enabled(), Mode.A | Mode.B
DEFAULT = Size()
open("imports", "a").write("+")
""")
    kernel.run("import parcel, pickle, dataclasses\nnet = parcel.ALL['Net']()")
    same_answer(
        kernel,
        "net.peek(), type(pickle.loads(pickle.dumps(net))) is parcel.nets.Net, parcel.late.COUNT, "
        "parcel.nets.show(size), dataclasses.asdict(size), hasattr(size, '__dict__')",
        "import parcel.late\nwith parcel.nets.opened() as size: pass",
    )
    assert (kernel.folder / "imports").read_text() == "+"
    kernel.run("import sys\nfor n in [*sys.modules]: n.startswith('parcel') and sys.modules.pop(n)")


@pytest.mark.parametrize(
    "awkward",
    [
        "class Odd(Exception):\n    def __init__(self, a, b): super().__init__(a)\nVALUE = Odd(1, 2)",
        "class Odd:\n    def __new__(cls, a): return super().__new__(cls)\nVALUE = Odd(1)",
        "import tempfile\nVALUE = tempfile.TemporaryDirectory()",
        "import typing\nVALUE = typing.NewType('VALUE', int)",
        "VALUE = (n for n in range(3))",
        "import torch\n@torch.library.custom_op(__name__ + '::twice', mutates_args=())\n"
        "def VALUE(x: torch.Tensor) -> torch.Tensor: return x * 2",
    ],
)
def test_a_module_with_something_that_no_pickle_brings_back_still_works(kernel, module, awkward):
    name = module(f"LR = 1\n{awkward}")
    kernel.run(f"import {name}\n{name}.LR = 5")
    same_answer(kernel, f"{name}.LR, type({name}.VALUE).__name__")


LIBRARY = """
import collections
_entrypoints, _module_of, _by_module = {}, {}, collections.defaultdict(set)
SUFFIXES, VERBOSE = [".png"], False
class Registry:
    def __init__(self): self._map = {}
    def register(self, kind): self._map[kind.__name__] = kind; return kind
LOSSES = Registry()
def register_model(make):
    _entrypoints[make.__name__], _module_of[make.__name__] = make, make.__module__
    _by_module["all"].add(make.__name__)
    return make
def set_verbose(on):
    global VERBOSE
    VERBOSE = on
def look():
    made = {name: (make(), _module_of[name]) for name, make in _entrypoints.items()}
    return made, sorted(_by_module["all"]), [*LOSSES._map], SUFFIXES, VERBOSE
"""


def test_what_was_put_into_libraries_arrives_and_leaves(new_kernel, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/zoo.py").write_text(LIBRARY)
    (tmp_path / "my_models.py").write_text("""
import torch, zoo
@zoo.register_model
def from_module(): return 1
plain = torch.nn.ReLU.forward
torch.nn.ReLU.forward = lambda self, x: plain(self, x) + 1
""")
    (tmp_path / "my_settings.py").write_text("import zoo\nzoo.set_verbose(True)")
    kernel = new_kernel()
    kernel.run(f"""{TORCH}
sys.path.append(os.path.abspath("site-packages"))
import builtins, zoo, my_models, my_settings
SIZE = 2
@zoo.register_model
def from_notebook(): return SIZE
@zoo.LOSSES.register
class Focal: pass
zoo.SUFFIXES.append(".heic")
from zoo import SUFFIXES
plain_abs, plain_gelu = abs, F.gelu
builtins.abs, nn.Tanh = (lambda x: plain_abs(x)), nn.Sigmoid
for owner in [F]: owner.gelu = lambda x: plain_gelu(x) + SIZE
""")
    look = "zoo.look(), SUFFIXES is zoo.SUFFIXES, nn.ReLU()(torch.zeros(1)), nn.Tanh, F.gelu(torch.zeros(1)), abs(-1), abs.__name__"
    same_answer(kernel, look)
    same_answer(kernel, look, flags="--keep")
    kernel.run("F.gelu, SIZE = plain_gelu, 3")
    same_answer(kernel, look, flags="--keep")


def test_logging_warnings_printing_and_arguments_arrive(new_kernel):
    kernel = new_kernel()
    kernel.run(f"""{TORCH}
import logging, logging.handlers, warnings, pandas as pd
class Memory(logging.Handler):
    def __init__(self): super().__init__(); self.lines = []
    def emit(self, record): self.lines.append(self.format(record))
memory = Memory(); memory.setFormatter(logging.Formatter("%(name)s: %(message)s"))
logging.getLogger("mine.deep").addHandler(memory); logging.getLogger("mine").setLevel(5)
logging.getLogger("mine").addHandler(logging.handlers.RotatingFileHandler("mine.log"))
logging.getLogger("mine.deep").addFilter(lambda record: record.msg != "filtered")
logging.getLogger("torch.nn").setLevel(logging.ERROR); logging.disable(logging.DEBUG)
warnings.simplefilter("error", pd.errors.PerformanceWarning)
torch.set_printoptions(precision=1); sys.argv = ["train.py", "--lr", "3"]
def look():
    log = logging.getLogger("mine.deep")
    log.debug("off"); log.info("on"); log.info("filtered")
    try: warnings.warn("slow", __import__("pandas").errors.PerformanceWarning)
    except Warning as error: raised = str(error)
    return memory.lines, logging.getLogger("torch.nn").level, raised, torch.ones(1) / 3, sys.argv
""")
    same_answer(kernel, "look()")
    kernel.run("""@pd.api.extensions.register_dataframe_accessor("twice")
class Twice:
    def __init__(self, frame): self.frame = frame
    def total(self): return 2 * int(self.frame.sum().sum())""")
    same_answer(kernel, "pd.DataFrame({'a': [1, 2]}).twice.total()")
    assert (kernel.folder / "mine.log").read_text() == "on\non\n"


OBJECTS = {
    "enum with attributes": (
        "import enum\nclass Net(enum.Enum):\n    SMALL, LARGE, TINY = (1, 2), (3, 4), (1, 2)\n"
        "    def __init__(self, depth, width): self.depth = depth\nNet.SMALL.note = 'x'",
        "Net.LARGE.depth, Net.TINY is Net.SMALL, Net.SMALL.note, [*Net], Net((3, 4))",
    ),
    "enum with its own constructor": (
        "import enum\nclass Label(int, enum.Enum):\n    def __new__(cls, n, text):\n"
        "        own = int.__new__(cls, n); own._value_, own.text = n, text; return own\n"
        "    CAT = 1, 'cat'",
        "Label(1).text, Label.CAT + 1",
    ),
    "subclass registry": (
        "class Base:\n    names = []\n    def __init_subclass__(cls, tag): Base.names.append(tag)\n"
        "class A(Base, tag='a'): pass\nclass B(Base, tag='b'): pass",
        "A, Base.names, sorted(own.__name__ for own in Base.__subclasses__()), "
        "type('C', (Base,), {}, tag='c') and Base.names",
    ),
    "metaclass registry": (
        "SEEN = []\nclass Meta(type):\n    def __new__(meta, name, bases, own):\n"
        "        SEEN.append(own['key']); return super().__new__(meta, name, bases, own)\n"
        "class A(metaclass=Meta): key = 'a'",
        "A.key, SEEN, type(A)",
    ),
    "caches": (
        "import functools\n@functools.cache\ndef fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\n"
        "@functools.lru_cache(2, typed=True)\ndef twice(a): return 2 * a\nfib(9); twice(3)",
        "fib(60), twice(3.0), twice.cache_parameters(), twice.__wrapped__(1)",
    ),
    "hooks and gradients": (
        "w = torch.ones(2, requires_grad=True); p = nn.Parameter(torch.ones(1))\n"
        "handle = w.register_hook(lambda g: g * 3)\n"
        "p.register_post_accumulate_grad_hook(lambda own: own.grad.mul_(2) is None or None)\n"
        "(w.sum() + p).backward()\n"
        "def again(): (w.sum() + p).backward(); handle.remove(); w.sum().backward(); return w.grad, p.grad",
        "w.grad.clone(), again()",
    ),
    "nan as a key": (
        "own = float('nan'); codes, seen = {np.nan: 1, own: 2}, [np.nan]",
        "codes[np.nan], codes[own], np.nan in seen",
    ),
    "locals": (
        "resume = 1",
        "'resume' in locals(), 'resume' in vars(), 'resume' in dir(), 'no' in dir()",
    ),
    "views": (
        "whole = np.arange(6.); left, right = whole[:4], whole[2:][::-1]; t = torch.from_numpy(left)",
        "left.fill(9), t.add_(1), right",
    ),
    "slots": (
        "class P:\n    __slots__ = 'x', '__y'\n    def __init__(self): self.x = self.__y = 1\n"
        "    def y(self): return self.__y\np = P()",
        "p.x, p.y(), hasattr(p, '__dict__')",
    ),
    "markers": (
        "import dataclasses\n@dataclasses.dataclass\nclass C: a: int",
        "dataclasses.fields(C)[0].default is dataclasses.MISSING",
    ),
}


@pytest.mark.parametrize("case", OBJECTS)
def test_awkward_objects_give_the_notebooks_answer(notebook, case):
    setup, expression = OBJECTS[case]
    notebook.run(TORCH + setup)
    assert notebook.run(f"%%xla_spawn --out answer\nanswer = repr(({expression}))") == []
    assert notebook.value("answer") == notebook.value(f"repr(({expression}))")


@pytest.mark.stacks
def test_what_depends_on_the_version_of_python_gives_the_notebooks_answer(kernel):
    for case in ("caches", "enum with attributes", "enum with its own constructor"):
        kernel.run(OBJECTS[case][0])
        same_answer(kernel, OBJECTS[case][1])


def test_a_shell_escape_in_a_function_expands_its_names(kernel):
    kernel.run(
        "path, unused = 'data', (n for n in ())\ndef show(unused=1):\n    !echo {path}/x $path/y $unused"
    )
    kernel.run("%%xla_spawn -n 1\nshow()\ndef own():\n    !echo {path.upper()}\nown()")
    assert kernel.value("xla_magic.last_run().ranks[0].output.split()") == [
        "data/x",
        "data/y",
        "1",
        "DATA",
    ]


@pytest.mark.parametrize("mode", ["w+", "r+", "a+", "wb+"])
def test_writes_to_an_open_file_reach_it(notebook, folder, mode):
    (folder / "notes").touch()
    notebook.run(
        f"file = open('notes', {mode!r}); text = lambda s: s.encode() if 'b' in file.mode else s"
    )
    notebook.run("file.write(text('a'))")
    assert notebook.run("%%xla_spawn -n 2\nfile.write(text(str(rank))); file.flush()") == []
    assert (folder / "notes").read_text() == "a01"


def test_the_notebook_writes_on_after_the_ranks(kernel):
    kernel.run("file = open('notes', 'w+'); file.write('a')")
    kernel.run("%%xla_spawn -n 1\nfile.write('b')")
    kernel.run("file.write('c'); file.close()")
    assert (kernel.folder / "notes").read_text() == "abc"


def test_what_cannot_be_carried_is_named_in_one_warning(notebook):
    notebook.run(
        TORCH + "import tempfile\nnet, scratch = nn.Linear(1, 1), tempfile.TemporaryFile('w+')"
    )
    notebook.run(
        f"frozen, large = {{'ids': {{id(net.bias)}}}}, [{sys.maxsize >> 17}, 2**46, id(os)]"
    )
    assert notebook.run("%%xla_spawn\nnet, large") == []
    (warning,) = notebook.run("%%xla_spawn\nnet, frozen, scratch")
    assert "`frozen` holds the id() of objects" in warning
    assert "writes to it are lost" in warning
