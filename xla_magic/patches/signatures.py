"""Checks that a replacement takes the calls that its target takes."""

from __future__ import annotations

import inspect
from inspect import Parameter
from typing import Any

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class SignatureError(Exception):
    """A target's parameters are not those that its patch was written for."""


def check(path: str, target: Any, replacement: Any, *, skipped: int = 0) -> None:
    """Raise SignatureError unless the two fit. Native functions have no signature to check.

    `skipped` counts the replacement's first parameters, which the caller does not fill.
    """
    if not (_is_python(target) and _is_python(replacement)):
        return
    theirs = list(inspect.signature(target).parameters.values())
    ours = list(inspect.signature(replacement).parameters.values())[skipped:]
    if not (_has_ours(theirs, ours) and _takes_theirs(theirs, ours)):
        names = ", ".join(parameter.name for parameter in theirs)
        raise SignatureError(f"{path} now takes ({names})")


def _is_python(function: Any) -> bool:
    is_routine = inspect.isfunction(function) or inspect.ismethod(function)
    return is_routine and not inspect.isbuiltin(inspect.unwrap(function))


def _has_ours(theirs: list[Parameter], ours: list[Parameter]) -> bool:
    """Say whether each parameter that the replacement names is in the place that it expects."""
    for index, parameter in enumerate(ours):
        if parameter.kind not in _POSITIONAL:
            break
        if index >= len(theirs):
            return parameter.default is not Parameter.empty
        other = theirs[index]
        if other.kind is Parameter.VAR_POSITIONAL:
            break
        kinds = (parameter.kind, other.kind)
        is_unnamed = other.name in ("self", "cls") or Parameter.POSITIONAL_ONLY in kinds
        if other.name != parameter.name and not is_unnamed:
            return False
    return True


def _takes_theirs(theirs: list[Parameter], ours: list[Parameter]) -> bool:
    """Say whether the replacement has room for each parameter that the target names."""
    if any(parameter.kind in _VARIADIC for parameter in ours):
        return True
    return len([parameter for parameter in theirs if parameter.kind not in _VARIADIC]) <= len(ours)
