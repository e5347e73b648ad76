"""Reads from the notebook's source which of its values would be the GPU, or would be on it.

The kernel has no GPU, so both of these come out as "cpu", and only the source tells them apart:

    class CFG:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        offload = "cpu"
    model = Net().to(CFG.device)

A *place* is a name with its owner, which is a class, a function, a module or a variable. The
notebook's own name is empty. Here, the result is

    {"CFG.device": "gpu", "CFG.offload": "host", ".model": "gpu"}
"""

import ast
import re
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from xla_magic.diagnostics import suppress
from xla_magic.state.code import facts
from xla_magic.state.code.cell_module import to_python

Meaning = Literal["gpu", "host", "has_gpu"]
"""The last is for an answer to the question whether there is a GPU."""
Places = dict[str, Meaning]
EXPORTED = "__gpu_places__"
"""An exported script has its values without their source, and so lists the places under this."""
CUDA = re.compile(r"cuda(:\d*)?")
_LEAVES_THE_GPU = {"numpy", "item", "tolist", "shape", "size", "numel", "dtype", "len", "load"}


def find(namespace: Mapping[str, Any], modules: Mapping[str, bytes]) -> Places:
    """Read the user's modules, which are given by name, and then the cells that have run."""
    sources: list[tuple[str, str | bytes]] = [*modules.items()]
    sources += [("", text) for text in facts.cell_texts(namespace)]
    reader = _Reader()
    for _ in range(3):  # A function is read before the calls that give its parameters a meaning.
        for module, source in sources:
            with suppress(SyntaxError, ValueError, RecursionError):
                reader.read(facts.parsed(source).body, [module.rpartition(".")[2]])
    return {**reader.places, **namespace.get(EXPORTED, {})}


def _last_name(node: ast.AST | None) -> str:
    """Give the `b` of `b`, `a.b` or `a["b"]`. For `a[i]`, give `a`."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
        case ast.Subscript(container):
            return _last_name(container)
    return ""


class _Reader:
    def __init__(self) -> None:
        self.places: Places = {}
        self._parameters: dict[str, list[str]] = {}
        """For each of the user's functions and classes, the parameters that a call fills."""
        self._scopes = [""]
        """The module, and then the classes and functions around what is being read."""

    def read(self, body: Iterable[ast.AST], scopes: list[str], *, is_sure: bool = True) -> None:
        """A statement that is sure to have run replaces what earlier ones said of a place."""
        for node in body:
            self._scopes = scopes
            match node:
                case ast.Assign(targets, value):
                    for target in targets:
                        self._assign(target, value, is_sure=is_sure)
                case ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, value, is_sure=is_sure)
                case ast.For(target, value):
                    self._assign(target, value, is_sure=False)
                    self.read(node.body, scopes, is_sure=False)
                case ast.Return(ast.expr() as value):
                    self._note(f"{scopes[-1]}.return", self._meaning(value))
                case ast.Expr(ast.Call() as call):
                    self._read_call(call, is_sure=is_sure)
                case ast.ClassDef(name):
                    fields = [part.target for part in node.body if isinstance(part, ast.AnnAssign)]
                    self._parameters[name] = list(map(_last_name, fields))
                    self.read(node.body, [*scopes, name], is_sure=False)
                case ast.FunctionDef():
                    self._read_function(node)
                case ast.ImportFrom(str(module), aliases):
                    for alias in aliases:
                        meaning = self.places.get(f"{module.rpartition('.')[2]}.{alias.name}")
                        self._note(f"{scopes[-1]}.{alias.asname or alias.name}", meaning)
                case ast.stmt() | ast.ExceptHandler():
                    self.read(ast.iter_child_nodes(node), scopes, is_sure=False)

    def _read_function(self, node: ast.FunctionDef) -> None:
        name = self._scopes[-1] if node.name == "__init__" else node.name
        arguments = node.args
        self._parameters[name] = [arg.arg for arg in arguments.args if arg.arg != "self"]
        defaults = [
            *zip(reversed(arguments.args), reversed(arguments.defaults), strict=False),
            *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
        ]
        for parameter, default in defaults:
            for place in (f"{name}.{parameter.arg}", f"{name}.{parameter.arg}="):
                self._note(place, self._meaning(default))
        self.read(node.body, [*self._scopes, name], is_sure=False)

    def _read_call(self, call: ast.Call, *, is_sure: bool) -> None:
        meaning = self._meaning(call)
        match call:
            case ast.Call(ast.Attribute(target, "to" | "cuda" | "cpu" | "append")) if meaning:
                self._note(self._place(target), meaning, is_sure=is_sure)
            case ast.Call(ast.Attribute(_, "add_argument"), [ast.Constant(str(option)), *_]):
                self._note(f"Namespace.{option.lstrip('-')}", meaning)
            case ast.Call(ast.Attribute(_, "run_cell_magic"), [magic, _, ast.Constant(str(body))]):
                if getattr(magic, "value", "") in ("time", "capture"):
                    self.read(facts.parsed(to_python(body)).body, self._scopes)

    def _assign(self, target: ast.expr, value: ast.expr, *, is_sure: bool) -> None:
        if isinstance(target, ast.Tuple):
            values = value.elts if isinstance(value, ast.Tuple) else [value] * len(target.elts)
            for inner_target, inner_value in zip(target.elts, values, strict=False):
                self._assign(inner_target, inner_value, is_sure=is_sure)
            return
        self._note(self._place(target), self._meaning(value), is_sure=is_sure)
        if isinstance(value, ast.Call):  # An instance has the places of its class.
            for place, meaning in list(self.places.items()):
                owner, _, name = place.partition(".")
                if owner == _last_name(value.func):
                    self._note(f"{_last_name(target)}.{name}", meaning)
        for key, part in _fields(value):
            self._assign(ast.Attribute(target, key), part, is_sure=is_sure)

    def _note(self, place: str, meaning: Meaning | None, *, is_sure: bool = False) -> None:
        if is_sure:
            self.places.pop(place, None)
        if meaning and self.places.get(place) != "gpu":
            self.places[place] = meaning

    def _place(self, node: ast.expr) -> str:
        match node:
            case ast.Attribute(ast.Name("self"), name) if len(self._scopes) > 1:
                return f"{self._scopes[1]}.{name}"
            case ast.Attribute(owner, name) | ast.Subscript(owner, ast.Constant(str(name))):
                return f"{_last_name(owner)}.{name}"
            case ast.Subscript(container):
                return self._place(container)
        return f"{self._scopes[-1]}.{_last_name(node)}"

    def _meaning(self, node: ast.AST | None) -> Meaning | None:
        match node:
            case ast.Constant("cpu") | ast.Attribute(_, "cpu"):
                return "host"
            case ast.Constant(str(text)) if CUDA.fullmatch(text):
                return "gpu"
            case ast.Name(name):
                for scope in reversed(self._scopes):
                    if f"{scope}.{name}" in self.places or name in self._parameters.get(scope, ()):
                        return self.places.get(f"{scope}.{name}")
            case ast.Call():
                return self._meaning_of_call(node)
            case ast.Attribute(owner) | ast.Subscript(owner):
                if _last_name(node) in _LEAVES_THE_GPU:
                    return None
                return self.places.get(self._place(node)) or self._strongest([owner])
            case ast.Compare(_, [ast.Eq()], [ast.Constant("cuda")]):
                return "has_gpu" if self._meaning(node.left) == "gpu" else None
            case ast.ListComp(part) | ast.DictComp(_, part):
                for loop in node.generators:
                    self._assign(loop.target, loop.iter, is_sure=False)
                return self._strongest([part])
            case ast.expr() if not _fields(node):
                return self._strongest(ast.iter_child_nodes(node))
        return None

    def _meaning_of_call(self, call: ast.Call) -> Meaning | None:
        name = _last_name(call.func)
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        if ast.unparse(call.func).endswith("cuda.is_available"):
            return "has_gpu"
        if name == "cuda":
            return "gpu"
        if name in self._parameters:
            arguments = dict(zip(self._parameters[name], call.args, strict=False))
            for parameter, argument in [*arguments.items(), *keywords.items()]:
                self._note(f"{name}.{parameter}", self._meaning(argument))
            return self.places.get(f"{name}.return")
        if name in _LEAVES_THE_GPU or _fields(call):
            return None
        return self._strongest([*call.args, *keywords.values()]) or self._strongest([call.func])

    def _strongest(self, nodes: Iterable[ast.AST]) -> Meaning | None:
        """Say where a value is that is made of these. Of two choices, a GPU would be taken."""
        meanings = set(map(self._meaning, nodes)) & {"gpu", "host"}
        return "gpu" if "gpu" in meanings else next(iter(meanings), None)


def _fields(node: ast.expr) -> list[tuple[str, ast.expr]]:
    """Give the named parts of a configuration such as `{"lr": 1}` or `Namespace(lr=1)`."""
    match node:
        case ast.Dict(keys, values):
            names = (str(getattr(key, "value", "")) for key in keys)
            return list(zip(names, values, strict=True))
        case ast.Call(called, [], keywords) if _last_name(called) != "to":
            return [(str(keyword.arg), keyword.value) for keyword in keywords]
    return []
