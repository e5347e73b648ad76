"""What a module's top-level code does that its values do not show.

A module usually travels as its values, and its code does not run in the ranks. That is wrong for
`RANK = int(os.environ["RANK"])`, or for `cv2.setNumThreads(0)`. Such a module is imported afresh.
"""

import ast
import importlib.util
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import origins
from xla_magic.diagnostics import suppress
from xla_magic.integrations import registry
from xla_magic.state.code import facts

_ASKS_FOR_RANK = frozenset(
    [
        "RANK",
        "LOCAL_RANK",
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        "XLA_MAGIC_ATTEMPT",
        "get_rank()",
        "get_world_size()",
        "world_size()",
        "xrt_world_size()",
        "global_ordinal()",
        "local_ordinal()",
        "get_ordinal()",
        "get_local_ordinal()",
        "is_master_ordinal()",
        "global_runtime_device_count()",
        "process_index()",
        "getpid()",
        "gethostname()",
    ]
)
_DEFINES_OPERATORS = frozenset(
    [
        "custom_op()",
        "Library()",
        "load_library()",
        "load_inline()",
        "register_fake()",
        "register_autograd()",
    ]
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
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class TopLevel:
    def __init__(self, source: bytes, package: str) -> None:
        tree = ast.Module([], [])
        with suppress(SyntaxError, ValueError, RecursionError):
            tree = facts.parsed(source)
        nodes = list(_outside_functions(tree))
        functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
        self.words = _words(nodes)
        """Its strings and names, and its calls as `name()`. The functions that it calls count."""
        entered: set[str] = set()
        while called := {name for name in functions if f"{name}()" in self.words} - entered:
            entered |= called
            self.words |= _words([node for name in called for node in ast.walk(functions[name])])
        self.imports = set(_imports(nodes, package))
        """Absolute names, some of which are no modules."""
        self._statements = [
            (_root(node.value.func), _words(list(ast.walk(node.value))))
            for node in nodes
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
        ]

    @property
    def asks_for_rank(self) -> bool:
        return bool(self.words & _ASKS_FOR_RANK)

    @property
    def defines_operators(self) -> bool:
        return bool(self.words & _DEFINES_OPERATORS)

    def configured_libraries(self, module: Mapping[str, Any]) -> set[str]:
        """Name the libraries that it calls only for an effect, as in `cv2.setNumThreads(0)`.

        A call that hands over the user's function or class is left out: that is found by looking.
        """
        libraries = {
            _library(module.get(root))
            for root, words in self._statements
            if not any(_is_users(module.get(word)) for word in words)
        }
        return libraries - _SETTINGS_ARE_CARRIED - {""}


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


def _outside_functions(tree: ast.AST) -> Iterator[ast.AST]:
    waiting = [tree]
    while waiting:
        node = waiting.pop()
        yield node
        if isinstance(node, _FUNCTIONS):
            waiting += [*getattr(node, "decorator_list", ()), node.args]
        elif isinstance(node, ast.If) and "__name__" in _words(list(ast.walk(node.test))):
            waiting += node.orelse
        else:
            waiting += ast.iter_child_nodes(node)


def _words(nodes: list[ast.AST]) -> set[str]:
    words = set()
    for node in nodes:
        match node:
            case ast.Constant(str(word)) | ast.Name("__file__" | "__name__" as word):
                words.add(word)
            case ast.Name(word, ast.Load()) if word not in _ASKS_FOR_RANK:
                words.add(word)
            case ast.Call(ast.Name(word) | ast.Attribute(_, word)):
                words.add(f"{word}()")
    return words


def _root(called: ast.expr) -> str:
    while isinstance(called, ast.Attribute | ast.Call):
        called = called.func if isinstance(called, ast.Call) else called.value
    return called.id if isinstance(called, ast.Name) else ""


def _is_users(value: Any) -> bool:
    return isinstance(value, type | FunctionType) and origins.is_users_definition(value)


def _library(value: object) -> str:
    if isinstance(value, ModuleType):
        return "" if origins.is_users_module(value) else value.__name__.partition(".")[0]
    is_definition = isinstance(value, type | FunctionType | type(len)) and not _is_users(value)
    return str(getattr(value, "__module__", "")).partition(".")[0] if is_definition else ""
