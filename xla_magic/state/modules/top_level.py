"""What a module's top-level code does that its values do not show.

A module usually travels as its values, and its code does not run in the ranks. That is wrong for
`RANK = int(os.environ["RANK"])`, or for `cv2.setNumThreads(0)`. Such a module is imported afresh.
"""

import ast
import importlib.util
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.integrations import registry
from xla_magic.state.code import facts
from xla_magic.state.edits import kinds
from xla_magic.state.edits.walk import Walk

_ASKS_FOR_RANK = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)|XLA_MAGIC_ATTEMPT"
    r"|(global|local|get|get_local|is_master)_ordinal\(\)|(get_|xrt_)?world_size\(\)"
    r"|(get_rank|global_runtime_device_count|process_index|getpid|gethostname)\(\)"
)
_DEFINES_OPERATORS = re.compile(
    r"(custom_op|Library|load_(library|inline)|register_(fake|autograd))\(\)"
)
_SETTINGS_ARE_CARRIED = frozenset(
    [
        "builtins",
        "io",
        "_io",
        "os",
        "posix",
        "pathlib",
        "shutil",
        "subprocess",
        "time",
        "gc",
        "sys",
        "random",
        "logging",
        "warnings",
        "json",
        "pickle",
        *registry.PACKAGES_WITH_ALL_SETTINGS,
    ]
)
"""A call into one of these changes only files, or state that ranks get anyway."""


class TopLevel:
    def __init__(self, source: bytes, module: ModuleType) -> None:
        nodes = []
        with suppress(SyntaxError, ValueError, RecursionError):
            nodes = list(Walk[ast.AST]([facts.parsed(source)], _run_at_once, limit=math.inf))
        functions = {node for node in nodes if isinstance(node, ast.FunctionDef)}
        self.words = _words(nodes)
        """Its strings and names, and its calls as `name()`. The functions that it calls count."""
        while called := {node for node in functions if f"{node.name}()" in self.words}:
            functions -= called
            self.words |= _words(node for function in called for node in ast.walk(function))
        self.asks_for_rank = any(map(_ASKS_FOR_RANK.fullmatch, self.words))
        self.defines_operators = any(map(_DEFINES_OPERATORS.fullmatch, self.words))
        self.imports = set(_imports(nodes, module.__package__ or ""))
        """Absolute names, some of which are no modules."""
        self.configures = set(_configured(nodes, vars(module))) - _SETTINGS_ARE_CARRIED
        """The libraries that it calls only for an effect, as in `cv2.setNumThreads(0)`."""


def _configured(nodes: list[ast.AST], space: Mapping[str, Any]) -> Iterator[str]:
    for node in nodes:
        if not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)):
            continue
        # A call that hands over the user's function or class is left out: that is found by looking.
        named = filter(kinds.is_code, map(space.get, _words(ast.walk(node))))
        if any(kinds.can_change(value) for value in named):
            continue
        root = space.get(re.split("[.(]", ast.unparse(node))[0])
        if isinstance(root, ModuleType) and not origins.is_users_module(root):
            yield root.__name__.partition(".")[0]
        elif isinstance(root, type | FunctionType | BuiltinFunctionType):
            yield str(root.__module__).partition(".")[0]


def _imports(nodes: list[ast.AST], package: str) -> Iterator[str]:
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                written = "." * node.level + (node.module or "")
                base = importlib.util.resolve_name(written, package)
                yield base
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _run_at_once(node: ast.AST) -> Iterable[ast.AST]:
    """Give the children of a node that run when the module is imported."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        return [*getattr(node, "decorator_list", ()), node.args]
    if isinstance(node, ast.If) and "__name__" in _words(ast.walk(node.test)):
        return node.orelse
    return ast.iter_child_nodes(node)


def _words(nodes: Iterable[ast.AST]) -> set[str]:
    words = set()
    for node in nodes:
        match node:
            case ast.Constant(str(word)):
                words.add(word)
            case ast.Name(word, ast.Load()) if not _ASKS_FOR_RANK.fullmatch(word):
                words.add(word)
            case ast.Call(ast.Name(word) | ast.Attribute(_, word)):
                words.add(f"{word}()")
    return words
