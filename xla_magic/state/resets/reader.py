"""Reads one statement, and the user's functions that it calls, for what they write.

The reader goes through the code as Python would, with the notebook's real values. It follows a
condition that it can tell, and a short loop turn by turn. All else is read once as code that *may*
run. Where that one reading stands for many runs, as in a `while` loop, no condition can be told.
"""

import ast
import collections
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import CodeType, FunctionType, MethodType
from typing import Any

from xla_magic import diagnostics, origins
from xla_magic.state.code import facts
from xla_magic.state.edits import kinds
from xla_magic.state.edits.parts import Step
from xla_magic.state.resets import calls, effects
from xla_magic.state.resets.calls import MOST_STEPS, CallSite, Definition
from xla_magic.state.resets.certainty import MANY_TIMES, Jump
from xla_magic.state.resets.effects import SEQUENCES, SHORT, UNSET, Effects, Reading, Unknown
from xla_magic.state.resets.scope import InnerFunction, Scope
from xla_magic.state.resets.tracked import Tracked
from xla_magic.state.resets.writes import ANY_VALUE, Write

_FEW_STEPS = 100
"""The limit in place of MOST_STEPS for a loop that has touched none of the ranks' objects."""
_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR | inspect.CO_COROUTINE


def read(
    statement: ast.stmt | FunctionType, code: CodeType, namespace: dict[str, Any], tracked: Tracked
) -> Reading:
    """Read a statement of a cell, or the call of a function. `code` is the same, compiled."""
    match statement:
        case ast.Assign([ast.Name(name)]) if calls.uses_only_builtins(code, name, namespace):
            return Reading([[Write(Step("variable", name), is_sure=True)]], mentioned={name})
    reader = _Reader(Effects(namespace, tracked), namespace)
    try:
        if isinstance(statement, FunctionType):
            reader.call(CallSite.of(statement))
        else:
            reader.read(statement)
    except Exception as error:  # The statement is about to raise, or is nested too deeply.
        diagnostics.note_error(error)
        reader.doubt(code, namespace, Unknown())
    return reader.effects.reading


@dataclass
class _Reader(Scope):
    results: list[Any] = field(default_factory=list)
    """All that the scope may return."""
    callers: tuple[object, ...] = ()
    """The functions that are being read."""
    counts: collections.Counter[object] = field(default_factory=collections.Counter)
    """All scopes count here their "steps", and each function that is read past the limit."""
    definition_of: Callable[[CodeType], Definition | None] = field(
        default_factory=lambda: functools.cache(calls.definition_of)
    )

    def read(self, *nodes: Any) -> None:
        for node in nodes:
            self.counts["steps"] += 1
            if isinstance(node, ast.expr):
                self.evaluate(node)
            elif hasattr(node, "body") or isinstance(node, ast.Match):
                self._compound_statement(node)
            else:
                self._simple_statement(node)

    def doubt(self, code: CodeType, space: dict[str, Any], given: Unknown) -> None:
        self.effects.reading.mentioned |= facts.of_code(code).names
        for store in calls.possible_stores(code, space, given):
            self.effects.set(*store, is_sure=False)

    # Statements

    def _compound_statement(self, node: ast.AST) -> None:
        certainty = self.certainty
        match node:
            case ast.If(test, body, orelse):
                verdict = self.truth(self.evaluate(test))
                for branch in {True: [body], False: [orelse], None: [body, orelse]}[verdict]:
                    with certainty.maybe(when=verdict is None):
                        self.read(*branch)
            case ast.For() | ast.AsyncFor():
                self._loop(node)
            case ast.With() | ast.AsyncWith():
                self._with(node)
            case ast.Try():
                self._try(node)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                self.assign(ast.Name(name), InnerFunction(node, self))
            case ast.ClassDef():
                replace(self, locals=dict(self.locals or {})).read(*node.body)
            case ast.While(test, body, orelse):
                for _ in range(2):  # The second reading sees what the first may have changed.
                    with certainty.maybe(MANY_TIMES), certainty.until(ast.Break):
                        self._turn(None, None, [test, *body])
                with certainty.maybe():
                    if type(condition := self.evaluate(test)) in kinds.CONTAINERS:
                        self.call(self.method_call(condition, "clear"))  # It ends when it is empty.
                    self.read(*orelse)
            case _:
                with certainty.maybe():
                    self.read(*ast.iter_child_nodes(node))

    def _with(self, node: ast.With | ast.AsyncWith) -> None:
        managers = [self.evaluate(item.context_expr) for item in node.items]
        for item, manager in zip(node.items, managers, strict=True):
            self.assign(item.optional_vars, self.call(self.method_call(manager, "__enter__")))
        with self.certainty.maybe(when=any("suppress" in ast.unparse(item) for item in node.items)):
            self.read(*node.body)
        for manager in managers:
            self.call(self.method_call(manager, "__exit__", None, None, None))

    def _try(self, node: ast.Try) -> None:
        at_start = self.certainty.reasons
        try:  # An error that is caught may have cut the body short anywhere.
            with self.certainty.maybe(when=bool(node.handlers)):
                self.read(*node.body, *node.orelse)
            self.read(*node.handlers)
        finally:
            with self.certainty.as_at(at_start):
                self.read(*node.finalbody)

    def _loop(self, node: ast.For | ast.AsyncFor) -> None:
        """Read the turns one by one while they are sure and few, and then once for all the rest."""
        over = self.evaluate(node.iter)
        is_known = type(over) in (*SEQUENCES, dict) and self.effects.is_unchanged(over)
        with self.certainty.until(ast.Break):
            turns = 0
            if is_known:
                for member in over:
                    if not self.certainty.is_sure or (turns and self._is_long(over, turns, member)):
                        break
                    self._turn(node.target, member, node.body)
                    turns += 1
            if not is_known or turns < len(over):
                with self.certainty.maybe(MANY_TIMES):
                    self._turn(node.target, Unknown([over]), node.body)
        with self.certainty.maybe():
            self.read(*node.orelse)

    def _is_long(self, over: Any, turns: int, member: object) -> bool:
        """Say whether the rest of a loop would take too long to read turn by turn."""
        if type(over) is range and len(over) > SHORT:
            return True
        writes = self.effects.reading.stretches[-1]
        touched = {id(over), *Unknown([member]).sources, *(last.owner for last in writes[-SHORT:])}
        matters = len(over) <= SHORT or self.effects.tracked.graph.nodes.keys() & touched
        spent = max(self.counts["steps"], len(writes))
        return spent + len(over) - turns > (MOST_STEPS if matters else _FEW_STEPS)

    def _turn(self, target: ast.expr | None, member: object, body: list[Any]) -> None:
        self.assign(target, member)
        with self.certainty.until(ast.Continue):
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
                        self.assign(deleted, ANY_VALUE)
            case ast.Global(names):
                self.declared_global |= {*names}
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                for alias in aliases:
                    name = alias.asname or alias.name.partition(".")[0]
                    self.assign(ast.Name(name), effects.imported(node, alias))
            case ast.Return(ast.expr() as value) | ast.Expr(
                ast.Yield(ast.expr() as value) | ast.YieldFrom(value)
            ):
                self.results.append(self.evaluate(value))
            case ast.Expr(expression) | ast.Assert(expression):
                self.evaluate(expression)
        if isinstance(node, ast.Return | ast.Break | ast.Continue):
            raise Jump(type(node))

    def _assignment(self, targets: list[ast.expr], expression: ast.expr) -> None:
        value = self.evaluate(expression)
        for target in targets:
            is_global = isinstance(target, ast.Name) and target.id not in (self.locals or ())
            is_from_call = isinstance(expression, ast.Call)
            if is_global and is_from_call and self.evaluate(target) in self.effects.tracked:
                self.change(target)  # As in `model = model.eval()`, which is no new start.
            else:
                self.assign(target, value)

    def _augmented_assignment(self, node: ast.AugAssign) -> None:
        value = self.evaluate(node.value)
        if isinstance(node.op, ast.BitOr) and type(value) is dict:
            self.call(self.method_call(self.evaluate(node.target), "update", value))
        elif isinstance(node.op, ast.Mult) and type(value) in (int, float) and value == 0:
            self.call(self.method_call(self.evaluate(node.target), "fill", 0))
        self.change(node.target)

    def comprehension(self, node: Any) -> Unknown:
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
        with self.certainty.maybe(MANY_TIMES, when=has_no_call or type(node) is ast.GeneratorExp):
            scope.read(*body)
        return Unknown(scope.results)

    # Calls

    def call(self, call: CallSite) -> Any:
        if call.function is globals:
            return self.globals
        if call.function is vars and call.arguments:
            return self.effects.get(call.arguments[0], effects.DICTIONARY)
        if id(call.function) in calls.HARMLESS:
            return Unknown()
        plain = call.unwrapped()
        if call.is_launch():
            self.effects.reading.stretches.append([])
            self.effects.reading.has_unsure_launch |= not self.certainty.is_sure
        elif plain.is_worth_reading(self.effects.tracked):
            value = self._function(plain)
            return plain.arguments[0] if call.makes_instance() else value
        elif sources := call.code_within():
            # %timeit runs its code as a function, so the names that it sets are local.
            scope = replace(self, locals={}) if call.is_magic("timeit") else self
            scope.read(*facts.parsed(sources[-1]).body)
        elif (value := calls.result(call)) is not None:
            return value if self.effects.is_unchanged(call.owner) else Unknown([call.owner])
        else:
            self._library_call(call)
        self.effects.has_run_unknown = True
        return plain.arguments[0] if call.makes_instance() else call.unknown_result()

    def _library_call(self, call: CallSite) -> None:
        is_sure = self.certainty.is_sure
        for setting in calls.settings(call):
            self.effects.reading.stretches[-1].append(Write(Step("setting", setting), is_sure))
        for store in calls.stores(call):
            self.effects.set(*store, is_sure=is_sure)
        if issubclass(type(call.owner), kinds.CONTAINERS):
            self.effects.refilled[id(call.owner)] = call.owner
        # It may call any function that it gets, as `apply` does, with any of the other values.
        anything = Unknown([call.owner, *call.given()])
        callbacks = [*Unknown(call.given()).sources.values(), *call.possible_methods()]
        if call.owner is None or type(call.function) is InnerFunction:
            callbacks += Unknown([call.function]).sources.values()
        with self.certainty.maybe(MANY_TIMES):
            for callback in callbacks:
                if type(callback) is InnerFunction:
                    self._inner_function(callback, anything)
                elif type(callback) in (FunctionType, MethodType, functools.partial):
                    plain = CallSite.of(callback)._replace(keywords={Unknown(): anything})
                    if plain.unwrapped().is_worth_reading(self.effects.tracked):
                        self._function(plain.unwrapped())

    def _function(self, call: CallSite) -> Any:
        function = call.function
        code = function.__code__
        anything = Unknown(call.given())
        definition = None if self._count(code) > 1 else self.definition_of(code)
        if definition is None:
            self.doubt(code, function.__globals__, anything)
            return anything
        variables = dict.fromkeys([*code.co_varnames, *code.co_cellvars], UNSET)
        variables |= dict.fromkeys(_parameters(definition), anything)
        if not self.counts[code]:
            variables |= call.parameters()
        scope = replace(
            self,
            globals=function.__globals__,
            locals=variables,
            cells=dict(zip(code.co_freevars, function.__closure__ or (), strict=True)),
            is_users=origins.is_users_definition(function),
        )
        is_repeated = bool(self.counts[code] or code.co_flags & _RUNS_LATER)
        return scope._body(code, definition, is_repeated=is_repeated)

    def _inner_function(self, inner: InnerFunction, given: Unknown) -> None:
        if self._count(inner.definition) <= 1:
            parameters = dict.fromkeys(_parameters(inner.definition), given)
            variables = (inner.scope.locals or {}) | parameters
            scope = replace(inner.scope, locals=variables, callers=self.callers)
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
        self.certainty = self.certainty.within_call()
        self.results = []
        body = definition.body
        try:
            with self.certainty.maybe(MANY_TIMES, when=is_repeated):
                self.read(*body if isinstance(body, list) else [ast.Return(body)])
        except Jump:
            if ast.Return not in self.certainty.reasons:
                return self.results[0] if self.results else None
        return Unknown(self.results)


def _parameters(definition: Definition) -> list[str]:
    return [node.arg for node in ast.iter_child_nodes(definition.args) if type(node) is ast.arg]
