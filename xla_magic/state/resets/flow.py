"""Follows the control flow of code that is being read, to know which statements are sure to run."""

from __future__ import annotations

import abc
import ast
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import CellType
from typing import Any

from xla_magic.state.resets import values
from xla_magic.state.resets.effects import Effects
from xla_magic.state.resets.values import Unknown

_MOST_STEPS = 4000
"""After this many, loops and functions are read only once more, and their writes are doubts."""


@dataclass
class Scope:
    """The names of one call of a function, or of the cell itself, and how far it has come."""

    globals: dict[str, Any]
    locals: dict[str, Any] | None = None
    cells: dict[str, CellType] = field(default_factory=dict)
    declared_global: set[str] = field(default_factory=set)
    is_users: bool = True
    is_conditional: bool = False
    """Whether the code that is being read is within something that may not run."""
    is_repeated: bool = False
    """Whether it stands for many turns of a loop, so that no condition in it can be told."""
    jumps: set[type[ast.stmt]] = field(default_factory=set)
    """The kinds of `return`, `break` and `continue` that may have been taken."""
    has_jumped: bool = False
    returned: list[Any] = field(default_factory=list)

    @property
    def is_sure(self) -> bool:
        return not (self.is_conditional or self.jumps)

    def within(self, *, is_unsure: bool, is_repeated: bool = False) -> Scope:
        """Give the scope of a comprehension or a function that is defined in this one."""
        return Scope(
            self.globals,
            dict(self.locals or {}),
            self.cells,
            is_users=self.is_users,
            is_conditional=is_unsure or not self.is_sure,
            is_repeated=is_repeated or self.is_repeated,
        )

    @contextlib.contextmanager
    def maybe(self, *, is_unsure: bool = True, is_repeated: bool = False) -> Iterator[None]:
        before = self.is_conditional, self.is_repeated
        self.is_conditional |= is_unsure
        self.is_repeated |= is_repeated
        try:
            yield
        finally:
            self.is_conditional, self.is_repeated = before
            self.has_jumped &= not is_unsure


class Flow(abc.ABC):
    def __init__(self, effects: Effects) -> None:
        self.effects = effects
        self.steps = 0

    @property
    def is_tired(self) -> bool:
        return self.steps > _MOST_STEPS

    @abc.abstractmethod
    def evaluate(self, node: ast.expr, scope: Scope) -> Any: ...

    @abc.abstractmethod
    def assign(self, target: ast.expr, value: Any, scope: Scope) -> None: ...

    @abc.abstractmethod
    def truth(self, node: ast.expr, scope: Scope) -> bool | None:
        """Give None if the condition cannot be told."""

    @abc.abstractmethod
    def simple_statement(self, node: ast.stmt, scope: Scope) -> None: ...

    def block(self, body: Sequence[ast.stmt], scope: Scope) -> None:
        for node in body:
            if not scope.has_jumped:
                self.steps += 1
                self._statement(node, scope)

    def loop(self, target: ast.expr, over: Any, body: Callable[[], None], scope: Scope) -> None:
        """Read a short loop turn by turn. Read any other once, for all its turns."""
        outer_jumps = scope.jumps
        scope.jumps = outer_jumps & {ast.Return}
        is_known = type(over) in (*values.SEQUENCES, dict) and not self.effects.is_refilled(over)
        turns = len(over) if is_known else 0
        is_numbers = type(over) is range and turns > 16
        with scope.maybe(is_unsure=bool(outer_jumps)):
            done = 0
            while done < turns < _MOST_STEPS and not (self.is_tired or is_numbers):
                over = over if done else list(over)
                self.assign(target, over[done], scope)
                body()
                done += 1
                if scope.has_jumped and ast.Continue not in scope.jumps:
                    break
                scope.has_jumped = False
                scope.jumps.discard(ast.Continue)
            else:
                if done < turns or not is_known:
                    with scope.maybe(is_unsure=not is_known, is_repeated=True):
                        self.assign(target, Unknown([over]), scope)
                        body()
        scope.has_jumped &= scope.jumps == {ast.Return}
        scope.jumps = outer_jumps | (scope.jumps & {ast.Return})

    def _statement(self, node: ast.stmt, scope: Scope) -> None:
        match node:
            case ast.If():
                self._branch(node, scope)
            case ast.For(target, iterable, body) | ast.AsyncFor(target, iterable, body):
                over = self.evaluate(iterable, scope)
                self.loop(target, over, lambda: self.block(body, scope), scope)
                with scope.maybe():
                    self.block(node.orelse, scope)
            case ast.While():
                self._while(node, scope)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                self._with(items, body, scope)
            case ast.Return() | ast.Break() | ast.Continue():
                if isinstance(node, ast.Return) and node.value:
                    scope.returned.append(self.evaluate(node.value, scope))
                scope.jumps.add(type(node))
                scope.has_jumped = True
            case ast.Match(subject, cases):
                self.evaluate(subject, scope)
                self._each_maybe([case.body for case in cases], scope)
            case _ if hasattr(node, "finalbody"):
                self._try(node, scope)
            case _:
                self.simple_statement(node, scope)

    def _branch(self, node: ast.If, scope: Scope) -> None:
        verdict = self.truth(node.test, scope)
        if verdict is None:
            self._each_maybe([node.body, node.orelse], scope)
        else:
            self.block(node.body if verdict else node.orelse, scope)

    def _while(self, node: ast.While, scope: Scope) -> None:
        outer_jumps = set(scope.jumps)
        if self.truth(node.test, scope) is not False:
            with scope.maybe(is_repeated=True):
                self.block(node.body, scope)
        scope.jumps = outer_jumps | (scope.jumps & {ast.Return})
        self._each_maybe([node.orelse], scope)

    def _with(self, items: list[ast.withitem], body: list[ast.stmt], scope: Scope) -> None:
        for entry in items:
            manager = self.evaluate(entry.context_expr, scope)
            if entry.optional_vars:
                self.assign(entry.optional_vars, Unknown([manager]), scope)
        hides_errors = any("suppress" in ast.unparse(entry.context_expr) for entry in items)
        with scope.maybe(is_unsure=hides_errors):
            self.block(body, scope)

    def _try(self, node: Any, scope: Scope) -> None:
        """An error that is caught may have cut the body short anywhere."""
        outer_jumps = set(scope.jumps)
        with scope.maybe(is_unsure=bool(node.handlers)):
            self.block([*node.body, *node.orelse], scope)
        self._each_maybe([handler.body for handler in node.handlers], scope)
        inner_jumps = scope.jumps
        has_jumped = scope.has_jumped
        scope.jumps = outer_jumps
        scope.has_jumped = False
        self.block(node.finalbody, scope)
        scope.jumps |= inner_jumps
        scope.has_jumped |= has_jumped

    def _each_maybe(self, bodies: Sequence[Sequence[ast.stmt]], scope: Scope) -> None:
        for body in bodies:
            with scope.maybe():
                self.block(body, scope)
