"""The variables of one scope, and the values that its expressions will have."""

import abc
import ast
from dataclasses import dataclass, field
from types import CellType
from typing import Any, NamedTuple

from xla_magic.state.edits import kinds
from xla_magic.state.edits.changes import EVERYTHING
from xla_magic.state.edits.parts import Step
from xla_magic.state.resets import calls, effects
from xla_magic.state.resets.calls import CallSite, Definition
from xla_magic.state.resets.certainty import MANY_TIMES, Certainty
from xla_magic.state.resets.effects import SEQUENCES, UNSET, Effects, Unknown


class InnerFunction(NamedTuple):
    """A function that the statement itself defines."""

    definition: Definition
    scope: Any


@dataclass
class Scope(abc.ABC):
    """The cell itself, a class's body, a comprehension, or one call of a function."""

    effects: Effects
    globals: dict[str, Any]
    locals: dict[str, Any] | None = None
    cells: dict[str, CellType] = field(default_factory=dict)
    declared_global: frozenset[str] = frozenset()
    certainty: Certainty = field(default_factory=Certainty)
    is_users: bool = True

    @abc.abstractmethod
    def call(self, call: CallSite) -> Any:
        """Read a call, and give its value."""

    @abc.abstractmethod
    def comprehension(self, node: Any) -> Unknown: ...

    def assign(self, target: ast.expr | None, value: Any) -> None:
        is_sure = self.certainty.is_sure
        if isinstance(target, ast.Tuple | ast.List):
            fits = type(value) in SEQUENCES and len(value) == len(target.elts)
            for number, part in enumerate(target.elts):
                self.assign(part, value[number] if fits else Unknown([value]))
        elif isinstance(target, ast.Starred):
            self.assign(target.value, Unknown([value]))
        elif place := self._place(target):
            if setter := calls.setter(*place, value):
                self.call(setter)
            # A library also stores objects where they already are, as `model.cpu()` does.
            if self.is_users or type(value) in kinds.ATOMS:
                self.effects.set(*place, value, is_sure=is_sure)
        elif isinstance(target, ast.Name) and self.locals is not None:
            old = self.locals.get(target.id, UNSET)
            self.locals[target.id] = value if is_sure or old is UNSET else Unknown([value, old])

    def change(self, target: ast.expr) -> None:
        """What builds on the old value is no reset. If it changes the value, that is seen."""
        if place := self._place(target):
            self.effects.blur(*place)
        else:
            self.assign(target, Unknown([self.evaluate(target)]))

    def _place(self, target: ast.expr | None) -> tuple[Any, Step] | None:
        """Give the object and the part that a target names, or None for a local variable."""
        match target:
            case ast.Attribute(owner, name):
                return self.evaluate(owner), Step("attribute", name)
            case ast.Subscript(owner, ast.Slice(None, None, None)):
                return self.evaluate(owner), EVERYTHING
            case ast.Subscript(owner, key):
                return self.evaluate(owner), Step("item", self.evaluate(key))
            case ast.Name(name) if name in self.cells:
                return self.cells[name], Step("attribute", "cell_contents")
            case ast.Name(name) if self.locals is None or name in self.declared_global:
                return self.globals, Step("item", name)
        return None

    def evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name) if self.locals and name in self.locals:
                return self.locals[name]
            case ast.Name(name) if name not in self.cells:
                return self.effects.get_global(self.globals, name)
            case ast.Name() | ast.Attribute() | ast.Subscript():
                return self.effects.get(*self._place(node) or ())
            case ast.Call():
                return self.call(self._call_site(node))
            case ast.Tuple(members) | ast.List(members):
                return self._sequence(members, tuple if isinstance(node, ast.Tuple) else list)
            case ast.Dict(keys, values):
                return self._dictionary(keys, values)
            case ast.NamedExpr(target, expression):
                value = self.evaluate(expression)
                self.assign(target, value)
                return value
            case ast.Lambda():
                return InnerFunction(node, self)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self.comprehension(node)
        return self._operation(node)

    def truth(self, value: Any) -> bool | None:
        """Give None if a condition with this value cannot be told."""
        is_settled = self.effects.is_unchanged(value) and not self.effects.has_run_unknown
        is_plain = type(value) in kinds.ATOMS or (type(value) in kinds.CONTAINERS and is_settled)
        return bool(value) if is_plain and MANY_TIMES not in self.certainty.reasons else None

    def _operation(self, node: ast.expr) -> Any:
        children = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        with self.certainty.maybe(when=isinstance(node, ast.BoolOp | ast.IfExp)):
            operands = [self.evaluate(child) for child in children]
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            verdict = self.truth(operands[0])
            return Unknown() if verdict is None else not verdict
        return effects.operation(node, operands)

    def _sequence(self, nodes: list[ast.expr], kind: type) -> Any:
        members = kind(map(self.evaluate, nodes))
        return Unknown(members) if ast.Starred in map(type, nodes) else members

    def _dictionary(self, keys: list[ast.expr | None], values: list[ast.expr]) -> dict[Any, Any]:
        entries = {}
        for key_node, value_node in zip(keys, values, strict=True):
            key = self.evaluate(key_node) if key_node else Unknown()
            value = self.evaluate(value_node)
            if key_node is None and type(value) is dict and self.effects.is_unchanged(value):
                entries.update(value)
            else:
                entries[key if type(key) in kinds.ATOMS else Unknown()] = value
        return entries

    def method_call(self, owner: object, name: str, *arguments: object) -> CallSite:
        function = self.effects.get(owner, Step("attribute", name))
        return CallSite(function, owner, name, arguments, {})

    def _call_site(self, node: ast.Call) -> CallSite:
        match node.func:
            case ast.Attribute(ast.Call(ast.Name("super")), name) if "__class__" in self.cells:
                owner = next(iter((self.locals or {}).values()), None)
                function = effects.inherited(self.cells["__class__"].cell_contents, owner, name)
                call = CallSite(function, owner, name, (), {})
            case ast.Attribute(owner_node, name):
                call = self.method_call(self.evaluate(owner_node), name)
            case _:
                call = CallSite.of(self.evaluate(node.func), getattr(node.func, "id", ""))
        arguments = self._sequence(node.args, tuple)
        keys: list[Any] = [keyword.arg and ast.Constant(keyword.arg) for keyword in node.keywords]
        keywords = self._dictionary(keys, [keyword.value for keyword in node.keywords])
        if isinstance(arguments, Unknown):
            return call._replace(keywords=keywords | {Unknown(): arguments})
        return call._replace(arguments=arguments, keywords=keywords)
