"""Finds in compiled code where it assigns, deletes or calls, and what it does that to."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import Any, Literal, NamedTuple

Path = tuple[tuple[Literal["name", "constant", "attribute", "item"], Any], ...]
"""An expression that only looks things up. It is empty for any other."""
_NAMES = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CLASSDEREF")
_CALLS = ("CALL", "CALL_METHOD", "CALL_FUNCTION", "CALL_KW", "CALL_FUNCTION_KW")
_IGNORED = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP", "RESUME")
SLICE: Path = (("constant", slice(None)),)


class Site(NamedTuple):
    action: Literal["name", "attribute", "item", "call"]
    owner: Path
    key: Any
    """A name, a path, or a call's arguments and the names among them."""
    is_sure: bool = False
    """Whether no jump goes past it."""


@functools.lru_cache(maxsize=4096)
def find(code: CodeType) -> dict[int, Site]:
    """By the offset of the instruction."""
    steps, stack, sites = list(dis.get_instructions(code)), _Stack(), {}
    keywords: tuple[str, ...] = ()
    reach, start = 0, None
    for step in steps:
        name, argument = step.opname, step.argval
        start = step.offset if start is None else start
        if name == "EXTENDED_ARG":  # A tracer is told of the first part only.
            continue
        if step.is_jump_target:
            stack.clear()
        site = None
        if name in ("STORE_NAME", "STORE_GLOBAL"):
            site = Site("name", stack.take(1)[0], argument)
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            site = Site("attribute", stack.take(1 + (name == "STORE_ATTR"))[-1], argument)
        elif name in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            *_, owner, key = stack.take(2 + (name == "STORE_SUBSCR"))
            site = Site("item", owner, key)
        elif name == "STORE_SLICE":
            _, owner, *bounds = stack.take(4)
            site = Site("item", owner, _slice(bounds))
        elif name == "KW_NAMES":
            keywords = code.co_consts[step.arg or 0]
        elif name in _CALLS:
            if name.endswith("_KW"):
                keywords = _constant(stack.take(1)[0]) or ()
            called, *arguments = stack.take(argument + 1)
            site, keywords = Site("call", called, (arguments, keywords)), ()
            stack.append(())
        else:
            _evaluate(step, stack)
        if site and (site.owner or site.action == "name"):
            sites[start] = sites[step.offset] = site._replace(is_sure=step.offset >= reach)
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            reach = max(reach, argument)
        elif name.startswith(("RETURN", "RAISE")):  # What follows may be a handler's.
            reach = len(code.co_code)
        start = None
    return sites


class _Stack(list[Path]):
    def take(self, count: int) -> list[Path]:
        return [self.pop() if self else () for _ in range(count)][::-1]


def _evaluate(step: dis.Instruction, stack: _Stack) -> None:
    name, argument = step.opname, step.argval
    if name in _IGNORED:
        return
    if name in _NAMES or "LOAD_FAST" in name:
        names = argument if isinstance(argument, tuple) else (argument,)
        if name.startswith("STORE"):
            stack.take(1)
            names = names[1:]
        stack.extend((("name", own),) for own in names)
    elif name == "LOAD_CONST":
        stack.append((("constant", argument),))
    elif name in ("LOAD_ATTR", "LOAD_METHOD"):
        (owner,) = stack.take(1)
        stack.append((*owner, ("attribute", argument)) if owner else ())
    elif name == "BINARY_SUBSCR":
        owner, key = stack.take(2)
        stack.append((*owner, ("item", key)) if owner and key else ())
    elif name == "BUILD_SLICE":
        stack.append(_slice(stack.take(argument)))
    elif name == "BUILD_MAP":
        keys = map(_constant, stack.take(2 * argument)[::2])
        stack.append((("constant", dict.fromkeys(keys)),))
    elif name == "BUILD_CONST_KEY_MAP":
        stack.append((("constant", dict.fromkeys(_constant(stack.take(argument + 1)[-1]) or ())),))
    elif name in ("BUILD_LIST", "BUILD_TUPLE", "BUILD_SET", "BUILD_STRING"):
        stack.take(argument)
        stack.append(())
    elif name.startswith(("BINARY_", "COMPARE_OP", "UNARY_")):
        stack.take(1 - dis.stack_effect(step.opcode, step.arg))
        stack.append(())
    else:
        stack.clear()


def _slice(bounds: list[Path]) -> Path:
    return SLICE if all(bound == (("constant", None),) for bound in bounds) else ()


def _constant(path: Path) -> Any:
    return path[0][1] if len(path) == 1 and path[0][0] == "constant" else None
