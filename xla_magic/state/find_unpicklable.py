"""Finds the part of a value that cannot be pickled, so that an error can name it."""

from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from xla_magic import phrases
from xla_magic.diagnostics import suppress
from xla_magic.state.edits.walk import Walk
from xla_magic.state.pickle.pickler import Pickler
from xla_magic.state.pickle.rank_dependent_objects import BuiltInKernel, is_refused


def find(name: str, value: object, new_pickler: Callable[[], Pickler]) -> tuple[str, object]:
    """Give the innermost part that fails, with its path, such as `config.hooks['lock']`.

    Among very many parts, the search ends early, and names the object that holds them.
    """
    tried = {id(value): value}
    while not is_refused(value):
        candidates = Walk(
            _parts(value), enters=lambda entry: id(entry[1]) not in tried, limit=20_000
        )
        for step, part in candidates:
            tried[id(part)] = part
            if _fails(part, new_pickler(), tried):
                name = step.replace("\0", name)
                value = part
                break
        else:
            break
    return name, value


def describe(path: str, part: object, error: BaseException) -> str:
    reason = phrases.shortened(str(error), 200)
    return f"`{path}` ({type(part).__name__}) cannot be pickled: {reason}"


def explain(path: str, part: object, error: Exception, variable: str = "") -> str:
    """Say why something cannot go to the ranks, and what to do. It may be within a variable."""
    if isinstance(error, BuiltInKernel):
        return (
            f"The {error} `{path}` was built in the notebook, where there is only one rank. "
            "It would act as that rank everywhere: create it in the cell."
        )
    way_out = "Create it in the cell"
    if variable:
        way_out += f", or leave it behind with --skip {variable}"
    if type(part).__module__.startswith(("kaggle_secrets", "google.colab")):
        way_out = "Read secrets in the notebook, and use the plain string in the cell"
    return f"{describe(path, part, error).rstrip('.')}.\n{way_out}."


def _fails(part: object, pickler: Pickler, seen: dict[int, object]) -> bool:
    # A part that merely points back at its parent is not the culprit.
    pickler.persistent_id = lambda met: 0 if met is not part and id(met) in seen else None
    try:
        pickler.dump(part)
    except Exception:  # A __reduce__ may raise anything.
        return True
    return False


def _parts(value: Any) -> Iterator[tuple[str, object]]:
    """Give each part with its path, in which a null stands for the path of `value`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield f"\0[{phrases.shortened(repr(key), 40)}]", item
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield f"\0[{index}]", item
    elif isinstance(value, MethodType):
        yield "\0.__self__", value.__self__
    elif isinstance(value, FunctionType):
        yield "\0.__defaults__", value.__defaults__
        yield "\0.__kwdefaults__", value.__kwdefaults__
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):
                yield f"\0.<closure>.{name}", cell.cell_contents
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(attributes.get("_modules"), dict):  # How torch.nn.Module holds its layers.
        attributes |= attributes.pop("_modules")
    for name in getattr(type(value), "__slots__", ()):
        attributes[name] = getattr(value, name, None)
    for name, item in attributes.items():
        if not (isinstance(value, type) and name in ("__dict__", "__weakref__", "_abc_impl")):
            yield f"\0.{name}", item
    if type(value).__module__ == "__main__":
        yield "type(\0)", type(value)
