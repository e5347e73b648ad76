"""Tells whether a definition's source may give something else when a script runs it again.

`definitions` puts the launch's values in for defaults and attributes. Other values leave no such
trace. After `@retry(times=N)`, nothing says what `N` was then. So if it may be another number now,
the source is not used, and the function goes into the side file, where it is as the ranks got it.
"""

import ast
import dis
import enum
from collections.abc import Callable, Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import origins
from xla_magic.export.definitions import Outline, called, is_wrapper, reads
from xla_magic.export.history import closure_of, functions_in
from xla_magic.export.source_text import Definition, Function, in_scope
from xla_magic.state.code import facts
from xla_magic.state.edits.kinds import can_change


def may_differ(
    outline: Outline,
    left_out: Collection[ast.AST],
    changed: set[str],
    value_of: Callable[[str], object],
) -> bool:
    """The expressions in `left_out` are replaced. The variables in `changed` may have been set."""
    inputs: set[str] = set()
    for node, value in outline.made:
        computed = list(_arguments(node))
        if isinstance(node, ast.ClassDef):
            lines = [line for line in node.body if not isinstance(line, Definition)]
            # A field's factory is only called later, so its settings do not matter here.
            factories = [k for k in ast.walk(node) if getattr(k, "arg", "") == "default_factory"]
            inputs.update(*(_names(line, {*left_out, *factories}) for line in lines))
            if isinstance(value, enum.EnumMeta):
                computed += lines
        elif is_wrapper(node, value):
            if _has_state(value):
                return True
            inputs.update(_read_by_decorators(node, value, value_of))
        inputs.update(*(_names(part, left_out) for part in computed))
        for part in in_scope(computed):
            if isinstance(part, ast.Call) and not ast.unparse(part.func).endswith("auto"):
                return True
    whole = outline.made[0][0]
    # `@lr.setter` reads no variable.
    methods = {node.name for node in ast.walk(whole) if isinstance(node, Function)}
    if any(_holds_settings(value_of(name)) for name in inputs - methods):
        return True
    suspects = ((inputs | _names(whole, left_out)) - methods) & changed
    return not all(isinstance(value_of(name), ModuleType) for name in suspects)


def _names(node: ast.AST, left_out: Collection[ast.AST]) -> set[str]:
    return {name for name, use in reads(node, left_out) if use != "annotation"}


def _arguments(node: ast.AST) -> Iterator[ast.AST]:
    """Give a class's keywords, and the arguments of a definition's decorators."""
    yield from getattr(node, "keywords", ())
    for decorator in getattr(node, "decorator_list", ()):
        if isinstance(decorator, ast.Call):
            yield from (*decorator.args, *decorator.keywords)


def _read_by_decorators(
    node: Any, wrapper: object, value_of: Callable[[str], object]
) -> Iterator[str]:
    """Name what the user's decorators read as they wrap. The wrapper reads its globals later."""
    later = {function.__code__ for function in functions_in(wrapper)}
    names = [name for decorator in node.decorator_list for name in _names(decorator, ())]
    codes = [function.__code__ for name in names for function in called(value_of(name))]
    for code in codes:
        if code not in later:
            yield from facts.named_by(code, "LOAD_GLOBAL")
            codes += facts.inner_code(code)


def _has_state(wrapper: object) -> bool:
    """Say whether it may have changed since it was made, as a counter of calls does."""
    if type(wrapper) is not FunctionType:
        return origins.is_users_definition(type(wrapper))
    public = [part for name, part in vars(wrapper).items() if name[0] != "_"]
    if not origins.is_users_definition(wrapper):
        return any(map(can_change, public))  # torch only sets a flag on an optimizer's `step`.
    has_nonlocal = dis.opmap["STORE_DEREF"] in wrapper.__code__.co_code[::2]
    return bool(public) or has_nonlocal or any(map(_holds_settings, closure_of(wrapper)))


def _holds_settings(value: object) -> bool:
    """Say whether it is the user's and can change in place, as a list or `class CFG` can."""
    if isinstance(value, type):
        public = [part for name, part in vars(value).items() if name[0] != "_"]
        return can_change(value) and not all(hasattr(part, "__get__") for part in public)
    return origins.is_users_module(value) or (can_change(value) and not any(functions_in(value)))
