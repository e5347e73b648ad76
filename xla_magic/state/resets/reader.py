"""Reads one statement, and the user's functions that it calls, for what they write."""

import ast
import builtins
import functools
import inspect
import re
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

from xla_magic import diagnostics, origins
from xla_magic.state.code import facts
from xla_magic.state.edits import kinds
from xla_magic.state.edits.changes import EVERYTHING
from xla_magic.state.edits.parts import Step
from xla_magic.state.resets import calls, values
from xla_magic.state.resets.calls import CallSite
from xla_magic.state.resets.effects import Effects, Reading
from xla_magic.state.resets.flow import Flow, Scope
from xla_magic.state.resets.values import Definition, Unknown
from xla_magic.state.resets.writes import ANY_VALUE, Write

_RESETTING_METHOD = re.compile("reset|^set_|^zero_grad$")
"""A library's method is read if it has such a name, and the ranks have its object."""
_INERT_BUILTINS = vars(builtins).keys() - {"exec", "eval", "setattr", "delattr", "getattr"}
_RUNS_LATER = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR | inspect.CO_COROUTINE
_ABSENT = object()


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
        case ast.Assign([ast.Name(name)]) if _uses_only_builtins(code, name, namespace):
            return Reading([[Write("variable", name, is_sure=True)]], mentioned={name})
    reader = _Reader(Effects(namespace), is_tracked)
    try:
        if isinstance(statement, FunctionType):
            reader.call(CallSite(statement, None, "", [], {}), Scope(namespace))
        else:
            reader.block([statement], Scope(namespace))
    except Exception as error:  # The statement is about to raise, or is nested too deeply.
        diagnostics.note_error(error)
        reader.effects.doubt_code(code, namespace, [])
    return reader.effects.reading


def _uses_only_builtins(code: CodeType, target: str, namespace: dict[str, Any]) -> bool:
    """Such an assignment can write nothing else, which is much quicker to tell than to read."""
    names = {name for inner in facts.all_code(code) for name in inner.co_names} - {target}
    is_shadowed = not namespace.keys().isdisjoint(names)
    return names <= _INERT_BUILTINS and not is_shadowed and not callable(namespace.get(target))


class _Reader(Flow):
    def __init__(self, effects: Effects, is_tracked: Callable[[object], bool]) -> None:
        super().__init__(effects)
        self._is_tracked = is_tracked
        self._open: list[object] = []
        """The functions that are being read."""
        self._read_for_all: set[object] = set()
        self._definition_of = functools.cache(values.definition_of)

    # Statements

    def simple_statement(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.Assign(targets, expression):
                self._assignment(targets, expression, scope)
            case ast.AnnAssign(target, _, ast.expr() as expression):
                self._assignment([target], expression, scope)
            case ast.AugAssign(target, _, expression):
                self.evaluate(expression, scope)
                self._change(target, scope)
            case ast.Delete(targets):
                for deleted in targets:
                    if not isinstance(deleted, ast.Name):
                        self.assign(deleted, ANY_VALUE, scope)
            case ast.Global(names):
                scope.declared_global.update(names)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) if scope.locals is not None:
                scope.locals[name] = Unknown()
                self._inner_function(node, scope, Unknown(scope.locals.values()))
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                for alias in aliases:
                    name = alias.asname or alias.name.partition(".")[0]
                    self.assign(ast.Name(name), values.imported(node, alias), scope)
            case ast.Expr(expression) | ast.Assert(expression):
                self.evaluate(expression, scope)

    def _assignment(self, targets: list[ast.expr], expression: ast.expr, scope: Scope) -> None:
        value = self.evaluate(expression, scope)
        for target in targets:
            is_from_call = isinstance(target, ast.Name) and isinstance(expression, ast.Call)
            if is_from_call and self._is_tracked(self.evaluate(target, scope)):
                self._change(target, scope)  # As in `model = model.eval()`, which is no new start.
            else:
                self.assign(target, value, scope)

    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            fits = type(value) in (list, tuple) and len(value) == len(target.elts)
            for number, part in enumerate(target.elts):
                self.assign(part, value[number] if fits else Unknown([value]), scope)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, Unknown([value]), scope)
        elif place := self._place(target, scope):
            # A library also stores objects where they already are, as `model.cpu()` does.
            if scope.is_users or type(value) in kinds.ATOMS:
                self.effects.set(*place, value, is_sure=scope.is_sure)
        elif isinstance(target, ast.Name) and scope.locals is not None:
            if not scope.is_sure or scope.is_repeated:
                value = Unknown([value, scope.locals.get(target.id)])
            scope.locals[target.id] = value

    def _change(self, target: ast.expr, scope: Scope) -> None:
        """What builds on the old value is no reset. If it changes the value, that is seen."""
        if place := self._place(target, scope):
            self.effects.forget(*place)
        else:
            self.assign(target, Unknown([self.evaluate(target, scope)]), scope)

    def _place(self, target: ast.expr, scope: Scope) -> tuple[Any, Step] | None:
        """Give the object and the part that a target names, or None for a local variable."""
        match target:
            case ast.Attribute(owner, name):
                return self.evaluate(owner, scope), Step("attribute", name)
            case ast.Subscript(owner, ast.Slice(None, None, None)):
                return self.evaluate(owner, scope), EVERYTHING
            case ast.Subscript(owner, key):
                return self.evaluate(owner, scope), Step("item", self.evaluate(key, scope))
            case ast.Name(name) if name in scope.cells:
                return scope.cells[name], Step("attribute", "cell_contents")
            case ast.Name(name) if scope.locals is None or name in scope.declared_global:
                return scope.globals, Step("item", name)
        return None

    # Expressions

    def evaluate(self, node: ast.expr, scope: Scope) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._name(name, scope)
            case ast.Attribute() | ast.Subscript():
                return self.effects.get(*self._place(node, scope) or ())
            case ast.Call():
                return self.call(self._arguments(node, scope), scope)
            case ast.Tuple() | ast.List() | ast.Dict():
                return self._display(node, scope)
            case ast.NamedExpr(target, expression):
                self.assign(target, value := self.evaluate(expression, scope), scope)
                return value
            case ast.Lambda():
                self._inner_function(node, scope, Unknown((scope.locals or {}).values()))
                return Unknown()
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self._comprehension(node, scope)
        children = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        with scope.maybe(is_unsure=isinstance(node, ast.BoolOp | ast.IfExp)):
            operands = [self.evaluate(child, scope) for child in children]
        # Arithmetic makes new objects. These others may give one of their operands.
        is_choice = isinstance(node, ast.BoolOp | ast.IfExp | ast.Starred | ast.Await)
        return Unknown(operands if is_choice else ())

    def truth(self, node: ast.expr, scope: Scope) -> bool | None:
        match node:
            case ast.UnaryOp(ast.Not(), operand):
                verdict = self.truth(operand, scope)
                return None if verdict is None else not verdict
            case ast.Compare(left, [operation], [right]):
                value = values.compare(
                    self.evaluate(left, scope), operation, self.evaluate(right, scope)
                )
            case _:
                value = self.evaluate(node, scope)
        is_settled = not (self.effects.has_run_unknown or self.effects.is_refilled(value))
        is_plain = type(value) in kinds.ATOMS or (type(value) in kinds.CONTAINERS and is_settled)
        return bool(value) if is_plain and not scope.is_repeated else None

    def _name(self, name: str, scope: Scope) -> Any:
        if scope.locals and name in scope.locals:
            return scope.locals[name]
        if name in scope.cells:
            return self.effects.get_cell(scope.cells[name])
        self.effects.reading.mentioned.add(name)
        value = self.effects.get_global(scope.globals, name, vars(builtins).get(name, _ABSENT))
        return Unknown() if value is _ABSENT else value

    def _display(self, node: ast.Tuple | ast.List | ast.Dict, scope: Scope) -> Any:
        if isinstance(node, ast.Dict):
            keys = [self.evaluate(key, scope) if key else Unknown() for key in node.keys]
            keys = [key if type(key) in kinds.ATOMS else Unknown() for key in keys]
            return dict(
                zip(keys, [self.evaluate(part, scope) for part in node.values], strict=True)
            )
        members = [self.evaluate(part, scope) for part in node.elts]
        if any(isinstance(part, ast.Starred) for part in node.elts):
            return Unknown(members)
        return tuple(members) if isinstance(node, ast.Tuple) else members

    def _comprehension(self, node: Any, outer: Scope) -> Unknown:
        scope = outer.within(is_unsure=isinstance(node, ast.GeneratorExp))
        results: list[Any] = []

        def read_from(depth: int) -> None:
            if depth == len(node.generators):
                parts = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
                results.extend(self.evaluate(part, scope) for part in parts)
                return
            clause = node.generators[depth]

            def body() -> None:
                self.steps += 1
                with scope.maybe(is_unsure=bool(clause.ifs)):
                    for condition in clause.ifs:
                        self.evaluate(condition, scope)
                    read_from(depth + 1)

            over = self.evaluate(clause.iter, scope)
            is_for_values = not any(isinstance(part, ast.Call) for part in ast.walk(node))
            self.loop(clause.target, Unknown([over]) if is_for_values else over, body, scope)

        read_from(0)
        return Unknown(results)

    # Calls

    def _arguments(self, node: ast.Call, scope: Scope) -> CallSite:
        if isinstance(node.func, ast.Attribute):
            owner = self.evaluate(node.func.value, scope)
            name = node.func.attr
            function = self.effects.get(owner, Step("attribute", name))
        else:
            owner = None
            name = getattr(node.func, "id", "")
            function = self.evaluate(node.func, scope)
        nodes = [*node.args, *(keyword.value for keyword in node.keywords)]
        given = [
            Unknown() if isinstance(part, ast.Lambda) else self.evaluate(part, scope)
            for part in nodes
        ]
        for part in nodes:
            if isinstance(part, ast.Lambda):  # It may be called with any of the others.
                self._inner_function(part, scope, Unknown([owner, *given]))
        arguments = given[: len(node.args)]
        keywords: dict[str, Any] = {}
        if any(isinstance(argument, ast.Starred) for argument in node.args):
            arguments = [Unknown(arguments)]
            keywords["*"] = arguments[0]
        for keyword, value in zip(node.keywords, given[len(node.args) :], strict=True):
            if keyword.arg:
                keywords[keyword.arg] = value
            else:
                keywords.update(value if type(value) is dict else {"**": value})
        return CallSite(function, owner, name, arguments, keywords)

    def call(self, call: CallSite, scope: Scope) -> Any:
        function, arguments = values.unwrapped(call.function, list(call.arguments))
        if call.function is globals:
            return scope.globals
        if id(call.function) in calls.HARMLESS:
            return Unknown()
        if calls.is_launch(function, call):
            self.effects.launch(is_sure=scope.is_sure and not scope.is_repeated)
        elif self._is_to_be_read(function, call):
            return self._function(function, arguments, call, scope)
        elif (source := calls.code_within(call)) is not None:
            self.block(ast.parse(source).body, scope)
        elif (value := calls.result(call)) is not None:
            return Unknown([call.owner]) if self.effects.is_refilled(call.owner) else value
        else:
            self._library_call(call, scope)
        self.effects.has_run_unknown = True
        return Unknown([call.owner, *call.arguments, *call.keywords.values()])

    def _is_to_be_read(self, function: object, call: CallSite) -> bool:
        if not isinstance(function, FunctionType):
            return False
        if origins.is_users_definition(function):
            return True
        return bool(_RESETTING_METHOD.search(call.name)) and self._is_tracked(call.owner)

    def _library_call(self, call: CallSite, scope: Scope) -> None:
        for setting in calls.settings(call):
            self.effects.set_setting(setting, is_sure=scope.is_sure)
        for owner, step, value in calls.stores(call):
            self.effects.set(owner, step, value, is_sure=scope.is_sure)
        if type(call.owner) in kinds.CONTAINERS:
            self.effects.refill(call.owner)
        for argument in (*call.arguments, *call.keywords.values()):
            if type(argument) in (FunctionType, MethodType, functools.partial):
                with scope.maybe(is_repeated=True):  # The library may call it, as `apply` does.
                    given = [Unknown([call.owner, *call.arguments])]
                    function, given = values.unwrapped(argument, given)
                    if isinstance(function, FunctionType) and origins.is_users_definition(function):
                        self._function(function, given, call._replace(keywords={}), scope)

    def _function(
        self, function: FunctionType, given: list[Any], call: CallSite, outer: Scope
    ) -> Any:
        code = function.__code__
        is_for_all = code in self._open or self.is_tired
        anything = Unknown([*given, *call.keywords.values()])
        if is_for_all and code in self._read_for_all:
            self.effects.doubt_code(code, function.__globals__, [anything])
            return anything
        if is_for_all:
            self._read_for_all.add(code)
        if (definition := self._definition_of(code)) is None:
            self.effects.doubt_code(code, function.__globals__, [anything])
            return anything
        scope = Scope(
            function.__globals__,
            dict.fromkeys([*code.co_varnames, *code.co_cellvars], anything),
            dict(zip(code.co_freevars, function.__closure__ or (), strict=True)),
            is_users=origins.is_users_definition(function),
            is_conditional=not outer.is_sure or bool(code.co_flags & _RUNS_LATER),
            is_repeated=outer.is_repeated or is_for_all,
        )
        if scope.locals and not is_for_all:
            scope.locals.update(values.parameters(function, given, call.keywords))
        self._open.append(code)
        self._body(definition, scope)
        self._open.pop()
        is_told = len(scope.returned) == 1 and scope.has_jumped and not code.co_flags & _RUNS_LATER
        return scope.returned[0] if is_told else Unknown(scope.returned)

    def _inner_function(self, definition: Definition, outer: Scope, given: Unknown) -> None:
        """A function that the statement itself defines may be called at any time within it."""
        scope = outer.within(is_unsure=True, is_repeated=True)
        for node in ast.walk(definition.args):
            if isinstance(node, ast.arg) and scope.locals is not None:
                scope.locals[node.arg] = given
        self._body(definition, scope)

    def _body(self, definition: Definition, scope: Scope) -> None:
        if isinstance(definition, ast.Lambda):
            self.block([ast.Return(definition.body)], scope)
        else:
            self.block(definition.body, scope)
