"""What the functions and methods of Python and of libraries write, and what some of them give."""

import builtins
import os
from collections.abc import Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from xla_magic import origins
from xla_magic.state import process_state
from xla_magic.state.code import cell_module
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.changes import EVERYTHING
from xla_magic.state.edits.parts import Step
from xla_magic.state.resets import values
from xla_magic.state.resets.values import Unknown
from xla_magic.state.resets.writes import ANY_VALUE, EMPTY

WHOLESALE = frozenset({"clear", "fill", "seed", "manual_seed"})
"""Methods that set all that their object holds."""
HARMLESS = frozenset(
    id(getattr(builtins, name))
    for name in ("print", "len", "isinstance", "int", "float", "str", "min", "max", "abs", "round")
)
"""The ids of functions that change nothing."""
_SEEDERS = ("set_seed", "seed_everything", "set_random_seed")
_WALKS = ("parameters", "named_parameters", "modules", "named_modules", "children", "buffers")
_TIMING_MAGICS = ("time", "timeit", "prun")
_MOST_ITEMS = 5000
"""A loop over more is read once for all its turns, and its writes are doubts."""


class CallSite(NamedTuple):
    function: Any
    owner: Any
    """What stands before the dot, if the call has one."""
    name: str
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]


def settings(call: CallSite) -> list[str]:
    """Name the parts of the process's state that the call sets, as `torch.manual_seed` does."""
    if type(call.function) is FunctionType and call.function.__name__ in _SEEDERS:
        return ["random", "numpy", "torch"]
    if call.name not in (*process_state.SETTER_NAMES, *WHOLESALE):
        return []
    return list(filter(None, map(process_state.setter_of, (call.function, call.owner))))


def stores(call: CallSite) -> Iterator[tuple[Any, Step, object]]:
    """Give each object that the call writes to, with the part and the value."""
    owner = call.owner
    name = call.name
    first, second, third = (*call.arguments, Unknown(), Unknown(), Unknown())[:3]
    if call.function is setattr or call.function is delattr:
        yield first, Step("attribute", second), third
    elif name == "clear":
        yield owner, EVERYTHING, EMPTY
    elif name == "requires_grad_":
        for tensor in _parts_of(owner, "parameters"):
            yield tensor, Step("attribute", "requires_grad"), ANY_VALUE
    elif name in WHOLESALE or (_is_in_place(name) and not kinds.is_model(owner)):
        yield owner, EVERYTHING, ANY_VALUE
    elif name in ("train", "eval") and (kinds.is_model(owner) or type(owner) is Unknown):
        for layer in _parts_of(owner, "modules"):
            yield layer, Step("attribute", "training"), ANY_VALUE
    elif name == "load_state_dict" and type(owner) is not Unknown and not kinds.is_model(owner):
        # Loading a model's weights shows in their versions. A scheduler has only numbers.
        for key, part in parts.read(owner).attributes.items():
            if type(part) in (*kinds.ATOMS, list) and (type(first) is not dict or key in first):
                yield owner, Step("attribute", key), ANY_VALUE
    elif issubclass(type(owner), dict | set | list | Unknown) or owner is os.environ:
        yield from _container_stores(call, first)


def _container_stores(call: CallSite, first: Any) -> Iterator[tuple[Any, Step, object]]:
    if call.name == "update":
        if type(first) is set:
            first = dict.fromkeys(first, ANY_VALUE)
        if not issubclass(type(first), dict):
            first = {Unknown(): ANY_VALUE} if call.arguments else {}
        for key, value in (*dict.items(first), *call.keywords.items()):
            yield call.owner, Step("item", Unknown() if key in ("*", "**") else key), value
    elif call.name in ("pop", "add", "discard") and not issubclass(type(call.owner), list):
        yield call.owner, Step("item", first), ANY_VALUE


def _is_in_place(name: str) -> bool:
    """torch marks a method that changes its tensor with an underscore, as in `zero_`."""
    return name.endswith("_") and not name.endswith("__") and name != "share_memory_"


def _parts_of(owner: Any, walk: str) -> list[Any]:
    return _walk(owner, walk) if _can_walk(owner) else [owner]


def _can_walk(owner: object) -> bool:
    """Say whether it is a model whose layers can be listed by torch's code alone."""
    if not kinds.is_model(owner):
        return False
    methods = (kinds.vars_of_class(type(owner), name) for name in _WALKS)
    return not any(map(origins.is_users_definition, methods))


def _walk(model: Any, name: str) -> list[Any]:
    return list(getattr(model, name)())


def result(call: CallSite) -> Any:
    """Give the value of a call that only lists or looks up. For any other, give None."""
    function, owner, _, arguments, _ = call
    kinds_given = {type(argument) for argument in arguments}
    if function is range and kinds_given == {int}:
        return range(*arguments)
    if function is getattr and len(arguments) > 1 and type(arguments[1]) is str:
        return values.attribute(*arguments[:2])
    if any(function is known for known in (enumerate, zip, list, tuple)):
        is_listed = kinds_given <= {*values.SEQUENCES} and not call.keywords
        if is_listed and all(len(argument) < _MOST_ITEMS for argument in arguments):
            return list(function(*arguments))
    if arguments or call.keywords:
        return None
    if call.name in ("items", "keys", "values") and type(owner) is dict:
        return list(getattr(owner, call.name)()) if len(owner) < _MOST_ITEMS else None
    if call.name in _WALKS and _can_walk(owner):
        return _walk(owner, call.name)
    return None


def is_launch(function: object, call: CallSite) -> bool:
    if call.name == "run_cell_magic":
        return any(type(first) is str and first == "xla_spawn" for first in call.arguments[:1])
    is_ours = isinstance(function, FunctionType) and origins.is_ours(function.__code__.co_filename)
    return is_ours and call.name == "spawn"


def code_within(call: CallSite) -> str | None:
    """Give the text that `exec` or a magic such as %%time is about to run."""
    texts = [argument for argument in call.arguments if type(argument) is str]
    if not texts or len(texts) < len(call.arguments):
        return None
    if call.function is exec:
        return texts[0]
    if call.name in ("run_cell_magic", "run_line_magic") and texts[0] in _TIMING_MAGICS:
        return cell_module.to_python(texts[-1])
    return None
