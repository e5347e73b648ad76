"""Reads one statement, and the user's functions that it calls, for what they write.

The reader goes through the code as Python would, with the notebook's real values. It follows a
condition that it can tell, and a short loop turn by turn. All else is read once as code that *may*
run. Where that one reading stands for many runs, as in a `while` loop, no condition can be told.
"""

from __future__ import annotations

import ast
import collections
import contextlib
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any, NamedTuple

from xla_magic import diagnostics, origins
from xla_magic.state.code import facts
from xla_magic.state.edits import kinds
from xla_magic.state.edits.changes import EVERYTHING
from xla_magic.state.edits.parts import Step
from xla_magic.state.resets import calls, effects
from xla_magic.state.resets.calls import MOST_STEPS, CallSite, Definition
from xla_magic.state.resets.effects import SEQUENCES, SHORT, Effects, Listing, Reading, Unknown
from xla_magic.state.resets.writes import ANY_VALUE, Write

_RESETTING_METHOD = re.compile("reset|^set_|^zero_grad$")
"""A library's method is read if it has such a name, and the ranks have its object."""
_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR | inspect.CO_COROUTINE
_ONCE = ast.If
_MANY_TIMES = ast.While
"""These say how often some code may run, if it runs at all."""


def read(
    statement: ast.stmt | FunctionType,
    code: CodeType,
    namespace: dict[str, Any],
    is_tracked: Callable[[object], bool],
) -> Reading:
    """Read a statement of a cell, or the call of a function that takes no arguments.

    `code` is the same, compiled. `is_tracked` says whether the kept ranks have an object.
    """
    match statement:
        case ast.Assign([ast.Name(name)]) if calls.uses_only_builtins(code, name, namespace):
            return Reading([[Write(Step("variable", name), is_sure=True)]], mentioned={name})
    reader = _Reader(
        Effects(namespace), is_tracked, functools.cache(calls.definition_of), namespace
    )
    try:
        if isinstance(statement, FunctionType):
            reader.call(CallSite(statement, None, "", (), {}))
        else:
            reader.read(statement)
    except Exception as error:  # The statement is about to raise, or is nested too deeply.
        diagnostics.note_error(error)
        reader.doubt(code, namespace, Unknown())
    return reader.effects.reading


class _Jump(Exception):
    """A `return`, `break` or `continue` has been reached. The argument is its node's class."""


class _Inner(NamedTuple):
    """A function that the statement itself defines."""

    definition: Definition
    scope: _Reader


@dataclass
class _Reader:
    """Reads the code of one scope: the cell itself, a comprehension, or one call of a function."""

    effects: Effects
    is_tracked: Callable[[object], bool]
    definition_of: Callable[[CodeType], Definition | None]
    globals: dict[str, Any]
    locals: dict[str, Any] | None = None
    cells: dict[str, CellType] = field(default_factory=dict)
    declared_global: frozenset[str] = frozenset()
    unsure: frozenset[type] = frozenset()
    """Why this point may not be reached: a `_maybe` around it, or a jump that may be taken."""
    results: list[Any] = field(default_factory=list)
    """All that the scope may return."""
    is_users: bool = True
    callers: tuple[object, ...] = ()
    """The functions that are being read."""
    counts: collections.Counter[object] = field(default_factory=collections.Counter)
    """All scopes count here their "steps", and each function that is read past the limit."""

    def read(self, *nodes: Any) -> None:
        for node in nodes:
            self.counts["steps"] += 1
            if isinstance(node, ast.expr):
                self._evaluate(node)
            elif hasattr(node, "body") or isinstance(node, ast.Match):
                self._compound_statement(node)
            else:
                self._simple_statement(node)

    def doubt(self, code: CodeType, space: dict[str, Any], given: Unknown) -> None:
        self.effects.reading.mentioned |= facts.of_code(code).names
        for store in calls.possible_stores(code, space, given):
            self.effects.set(*store, is_sure=False)

    @contextlib.contextmanager
    def _until(self, jump: type, *, is_unsure: bool = False) -> Iterator[None]:
        """Read code that this kind of jump may leave. If it may, no other jump in it is sure."""
        before = self.unsure & {jump}
        if is_unsure:
            self.unsure |= {jump}
        try:
            yield
        except _Jump as taken:
            if taken.args[0] is not jump and jump not in self.unsure:
                raise
            self.unsure |= {taken.args[0]}
        finally:
            self.unsure = (self.unsure - {jump}) | before

    def _maybe(
        self, how_often: type = _ONCE, *, when: bool = True
    ) -> contextlib.AbstractContextManager[None]:
        """Read code that may not run."""
        return self._until(how_often, is_unsure=True) if when else contextlib.nullcontext()

    # Statements

    def _compound_statement(self, node: ast.AST) -> None:
        match node:
            case ast.If(test, body, orelse):
                verdict = self._truth(self._evaluate(test))
                for branch in {True: [body], False: [orelse], None: [body, orelse]}[verdict]:
                    with self._maybe(when=verdict is None):
                        self.read(*branch)
            case ast.For() | ast.AsyncFor():
                self._loop(node)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                for item in items:
                    self._assign(item.optional_vars, Unknown([self._evaluate(item.context_expr)]))
                with self._maybe(when=any("suppress" in ast.unparse(item) for item in items)):
                    self.read(*body)
            case ast.Try():
                self._try(node)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                self._assign(ast.Name(name), _Inner(node, self))
            case ast.While(test, body, orelse):
                for _ in range(2):  # The second reading sees what the first may have changed.
                    with self._maybe(_MANY_TIMES), self._until(ast.Break):
                        self._turn(None, None, [test, *body])
                with self._maybe():
                    self.read(*orelse)
            case _ if not isinstance(node, ast.ClassDef):
                with self._maybe():
                    self.read(*ast.iter_child_nodes(node))

    def _try(self, node: ast.Try) -> None:
        before = self.unsure
        try:  # An error that is caught may have cut the body short anywhere.
            with self._maybe(when=bool(node.handlers)):
                self.read(*node.body, *node.orelse)
            self.read(*node.handlers)
        finally:  # This part runs whichever jump was taken.
            jumps = self.unsure
            self.unsure = before
            try:
                self.read(*node.finalbody)
            finally:
                self.unsure |= jumps

    def _loop(self, node: ast.For | ast.AsyncFor) -> None:
        """Read the turns one by one while they are sure, and then once for all the rest."""
        over = self._evaluate(node.iter)
        is_known = type(over) in (*SEQUENCES, dict) and self.effects.is_unchanged(over)
        is_short = is_known and len(over) <= (SHORT if type(over) is range else MOST_STEPS)
        with self._until(ast.Break):
            turns = 0
            if is_known:
                for member in itertools.islice(over, None if is_short else 1):
                    writes = len(self.effects.reading.stretches[-1])
                    if self.unsure or max(self.counts["steps"], writes) > MOST_STEPS:
                        break
                    self._turn(node.target, member, node.body)
                    turns += 1
            if not is_known or turns < len(over):
                members = Listing(over if is_short else ())  # The ranks may have only these.
                with self._maybe(_MANY_TIMES):
                    self._turn(node.target, Unknown([over, members]), node.body)
        with self._maybe():
            self.read(*node.orelse)

    def _turn(self, target: ast.expr | None, member: object, body: list[Any]) -> None:
        self._assign(target, member)
        with self._until(ast.Continue):
            self.read(*body)

    def _simple_statement(self, node: ast.AST) -> None:
        match node:
            case ast.Assign(targets, expression):
                self._assignment(targets, expression)
            case ast.AnnAssign(target, _, ast.expr() as expression):
                self._assignment([target], expression)
            case ast.AugAssign():
                self._augmented_assignment(node)
            case ast.Delete(targets):
                for deleted in targets:
                    if not isinstance(deleted, ast.Name):
                        self._assign(deleted, ANY_VALUE)
            case ast.Global(names):
                self.declared_global |= {*names}
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                for alias in aliases:
                    name = alias.asname or alias.name.partition(".")[0]
                    self._assign(ast.Name(name), effects.imported(node, alias))
            case ast.Return() | ast.Break() | ast.Continue():
                self._jump(node)
            case ast.Expr(ast.Yield(ast.expr() as member) | ast.YieldFrom(member)):
                self.results.append(self._evaluate(member))
            case ast.Expr(expression) | ast.Assert(expression):
                self._evaluate(expression)

    def _jump(self, node: ast.Return | ast.Break | ast.Continue) -> None:
        if isinstance(node, ast.Return) and node.value:
            self.results.append(self._evaluate(node.value))
        raise _Jump(type(node))

    def _assignment(self, targets: list[ast.expr], expression: ast.expr) -> None:
        value = self._evaluate(expression)
        for target in targets:
            is_from_call = isinstance(target, ast.Name) and isinstance(expression, ast.Call)
            if is_from_call and self.is_tracked(self._evaluate(target)):
                self._change(target)  # As in `model = model.eval()`, which is no new start.
            else:
                self._assign(target, value)

    def _augmented_assignment(self, node: ast.AugAssign) -> None:
        value = self._evaluate(node.value)
        if isinstance(node.op, ast.BitOr) and type(value) is dict:
            self._library_call(CallSite(None, self._evaluate(node.target), "update", (value,), {}))
        self._change(node.target)

    def _assign(self, target: ast.expr | None, value: Any) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            fits = type(value) in SEQUENCES and len(value) == len(target.elts)
            for number, part in enumerate(target.elts):
                self._assign(part, value[number] if fits else Unknown([value]))
        elif isinstance(target, ast.Starred):
            self._assign(target.value, Unknown([value]))
        elif place := self._place(target):
            # A library also stores objects where they already are, as `model.cpu()` does.
            if self.is_users or type(value) in kinds.ATOMS:
                self.effects.set(*place, value, is_sure=not self.unsure)
        elif isinstance(target, ast.Name) and self.locals is not None:
            if self.unsure:
                value = Unknown([value, self.locals.get(target.id)])
            self.locals[target.id] = value

    def _change(self, target: ast.expr) -> None:
        """What builds on the old value is no reset. If it changes the value, that is seen."""
        if place := self._place(target):
            self.effects.blur(*place)
        else:
            self._assign(target, Unknown([self._evaluate(target)]))

    def _place(self, target: ast.expr | None) -> tuple[Any, Step] | None:
        """Give the object and the part that a target names, or None for a local variable."""
        match target:
            case ast.Attribute(owner, name):
                return self._evaluate(owner), Step("attribute", name)
            case ast.Subscript(owner, ast.Slice(None, None, None)):
                return self._evaluate(owner), EVERYTHING
            case ast.Subscript(owner, key):
                return self._evaluate(owner), Step("item", self._evaluate(key))
            case ast.Name(name) if name in self.cells:
                return self.cells[name], Step("attribute", "cell_contents")
            case ast.Name(name) if self.locals is None or name in self.declared_global:
                return self.globals, Step("item", name)
        return None

    # Expressions

    def _evaluate(self, node: ast.expr) -> Any:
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
                return self.call(self._arguments(node))
            case ast.Tuple(members) | ast.List(members):
                return self._sequence(members, tuple if isinstance(node, ast.Tuple) else list)
            case ast.Dict(keys, values):
                return self._dictionary(keys, values)
            case ast.NamedExpr(target, expression):
                value = self._evaluate(expression)
                self._assign(target, value)
                return value
            case ast.Lambda():
                return _Inner(node, self)
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self._comprehension(node)
        return self._operation(node)

    def _operation(self, node: ast.expr) -> Any:
        children = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        with self._maybe(when=isinstance(node, ast.BoolOp | ast.IfExp)):
            operands = [self._evaluate(child) for child in children]
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            verdict = self._truth(operands[0])
            return Unknown() if verdict is None else not verdict
        return effects.operation(node, operands)

    def _truth(self, value: Any) -> bool | None:
        """Give None if a condition with this value cannot be told."""
        is_settled = self.effects.is_unchanged(value) and not self.effects.has_run_unknown
        is_plain = type(value) in kinds.ATOMS or (type(value) in kinds.CONTAINERS and is_settled)
        return bool(value) if is_plain and _MANY_TIMES not in self.unsure else None

    def _sequence(self, nodes: list[ast.expr], kind: type) -> Any:
        members = kind(map(self._evaluate, nodes))
        return Unknown(members) if ast.Starred in map(type, nodes) else members

    def _dictionary(self, keys: list[ast.expr | None], values: list[ast.expr]) -> dict[Any, Any]:
        entries = {}
        for key_node, value_node in zip(keys, values, strict=True):
            key = self._evaluate(key_node) if key_node else Unknown()
            value = self._evaluate(value_node)
            if key_node is None and type(value) is dict and self.effects.is_unchanged(value):
                entries.update(value)
            else:
                entries[key if type(key) in kinds.ATOMS else Unknown()] = value
        return entries

    def _comprehension(self, node: Any) -> Unknown:
        """Read it as the loops that it stands for."""
        members = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        body: list[ast.stmt] = [ast.Expr(ast.Yield(member)) for member in members]
        for clause in reversed(node.generators):
            for condition in reversed(clause.ifs):
                body = [ast.If(condition, body, [])]
            body = [ast.For(clause.target, clause.iter, body, [])]
        scope = replace(self, locals=dict(self.locals or {}), results=[])
        # Without a call it writes nothing, so it is not worth reading turn by turn.
        has_no_call = ast.Call not in map(type, ast.walk(node))
        with scope._maybe(_MANY_TIMES, when=has_no_call or isinstance(node, ast.GeneratorExp)):
            scope.read(*body)
        return Unknown(scope.results)

    # Calls

    def _arguments(self, node: ast.Call) -> CallSite:
        match node.func:
            case ast.Attribute(ast.Call(ast.Name("super")), name) if "__class__" in self.cells:
                owner = next(iter((self.locals or {}).values()), None)
                function = effects.inherited(self.cells["__class__"].cell_contents, owner, name)
            case ast.Attribute(value, name):
                owner = self._evaluate(value)
                function = self.effects.get(owner, Step("attribute", name))
            case _:
                owner = None
                name = getattr(node.func, "id", "")
                function = self._evaluate(node.func)
        arguments = self._sequence(node.args, tuple)
        keys: list[Any] = [keyword.arg and ast.Constant(keyword.arg) for keyword in node.keywords]
        keywords = self._dictionary(keys, [keyword.value for keyword in node.keywords])
        if isinstance(arguments, Unknown):
            return CallSite(function, owner, name, (), keywords | {Unknown(): arguments})
        return CallSite(function, owner, name, arguments, keywords)

    def call(self, call: CallSite) -> Any:
        if call.function is globals:
            return self.globals
        if call.function is vars and call.arguments:
            return self.effects.get(call.arguments[0], effects.DICTIONARY)
        if id(call.function) in calls.HARMLESS:
            return Unknown()
        plain = call.unwrapped()
        is_resetting = _RESETTING_METHOD.search(call.name) and self.is_tracked(call.owner)
        if call.is_launch():
            self.effects.reading.stretches.append([])
            self.effects.reading.has_unsure_launch |= bool(self.unsure)
        elif _is_users(plain.function) or (is_resetting and type(plain.function) is FunctionType):
            return self._function(plain)
        elif sources := call.code_within():
            # %timeit runs its code as a function, so the names that it sets are local.
            scope = replace(self, locals={}) if call.is_magic("timeit") else self
            scope.read(*facts.parsed(sources[-1]).body)
        elif (value := calls.result(call)) is not None:
            return value if self.effects.is_unchanged(call.owner) else Unknown([call.owner])
        else:
            self._library_call(call)
        self.effects.has_run_unknown = True
        return Unknown([call.owner, *call.given()])

    def _library_call(self, call: CallSite) -> None:
        is_sure = not self.unsure
        for setting in calls.settings(call):
            self.effects.reading.stretches[-1].append(Write(Step("setting", setting), is_sure))
        for store in calls.stores(call):
            self.effects.set(*store, is_sure=is_sure)
        if issubclass(type(call.owner), kinds.CONTAINERS):
            self.effects.refilled[id(call.owner)] = call.owner
        # It may call any function that it gets, as `apply` does, with any of the other values.
        anything = Unknown([call.owner, *call.given()])
        callbacks = Unknown([*call.given(), *call.possible_methods()])
        if call.owner is None or type(call.function) is _Inner:
            callbacks = Unknown([call.function, callbacks])
        with self._maybe(_MANY_TIMES):
            for callback in callbacks.sources.values():
                if type(callback) is _Inner:
                    self._inner_function(callback, anything)
                elif type(callback) in (FunctionType, MethodType, functools.partial):
                    plain = CallSite(callback, None, "", (), {Unknown(): anything}).unwrapped()
                    if _is_users(plain.function):
                        self._function(plain)

    def _function(self, call: CallSite) -> Any:
        function = call.function
        code = function.__code__
        anything = Unknown(call.given())
        definition = None if self._count(code) > 1 else self.definition_of(code)
        if definition is None:
            self.doubt(code, function.__globals__, anything)
            return anything
        scope = replace(
            self,
            globals=function.__globals__,
            locals=dict.fromkeys([*code.co_varnames, *code.co_cellvars], anything),
            cells=dict(zip(code.co_freevars, function.__closure__ or (), strict=True)),
            is_users=origins.is_users_definition(function),
        )
        if scope.locals and not self.counts[code]:
            scope.locals.update(call.parameters())
        is_repeated = bool(self.counts[code] or code.co_flags & _RUNS_LATER)
        return scope._body(code, definition, is_repeated=is_repeated)

    def _inner_function(self, inner: _Inner, given: Unknown) -> None:
        if self._count(inner.definition) <= 1:
            parameters = ast.walk(inner.definition.args)
            values = {node.arg: given for node in parameters if isinstance(node, ast.arg)}
            scope = replace(inner.scope, locals=(inner.scope.locals or {}) | values)
            scope.callers = self.callers
            scope._body(inner.definition, inner.definition, is_repeated=True)

    def _count(self, function: object) -> int:
        """Count a call that is recursive, or past the limit. The first one stands for them all."""
        if function in self.callers or self.counts["steps"] > MOST_STEPS:
            self.counts[function] += 1
        return self.counts[function]

    def _body(self, function: object, definition: Definition, *, is_repeated: bool) -> Any:
        """Read a function in this new scope, and give what it returns."""
        self.callers += (function,)
        self.declared_global = frozenset()
        if self.unsure:  # The jumps that the caller may have taken are not this function's.
            self.unsure = (self.unsure & {_MANY_TIMES}) | {_ONCE}
        self.results = []
        body = definition.body
        try:
            with self._maybe(_MANY_TIMES, when=is_repeated):
                self.read(*body if isinstance(body, list) else [ast.Return(body)])
        except _Jump:
            if ast.Return not in self.unsure:
                return self.results[0] if self.results else None
        return Unknown(self.results)


def _is_users(function: object) -> bool:
    return type(function) is FunctionType and origins.is_users_definition(function)
