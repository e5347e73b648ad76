"""Typed messages, and their form as JSON.

A message's fields are read back by their annotations, so modules that define messages must not
postpone them with `from __future__ import annotations`.
"""

import dataclasses
import enum
import functools
import json
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Union, get_args, get_origin

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # Python has it from 3.11 on, and only type checkers need it.
    dataclass_transform = lambda **_: lambda kind: kind  # noqa: E731

TAG = "@"
_TYPES: dict[str, type["Message"]] = {}
_SCALARS: dict[object, type | tuple[type, ...]] = {
    str: str,
    int: int,
    bool: bool,
    float: (int, float),
}


class StrEnum(str, enum.Enum):
    """Python has its own from 3.11 on."""

    def __str__(self) -> str:
        return str(self.value)


class UnknownMessage(ValueError):
    """Its tag belongs to no message of this version."""


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Message:
    """A record that crosses a process boundary or goes on disk. A subclass is a frozen dataclass.

    A field named `data` holds bytes and travels beside the JSON. The tag is the class's name
    unless one is given, as it must be for anything that is stored.

    All share the methods below, since having `dataclass` generate them for each class would add a
    tenth of a second to the start of every process.
    """

    tag: ClassVar[str]

    def __init_subclass__(cls, tag: str = "") -> None:
        cls.tag = tag or cls.__name__
        cls.__doc__ = cls.__doc__ or cls.tag  # Else `dataclass` makes one up, which is slow.
        _TYPES[cls.tag] = dataclasses.dataclass(eq=False, repr=False)(cls)

    def __setattr__(self, name: str, value: object) -> None:
        if name in self.__dict__:
            raise dataclasses.FrozenInstanceError(f"cannot assign to field {name!r}")
        self.__dict__[name] = value

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        declared: Any = dataclasses.fields(self)  # type: ignore[arg-type]
        shown = [f"{field.name}={vars(self)[field.name]!r}" for field in declared if field.repr]
        return f"{type(self).__name__}({', '.join(shown)})"


def to_json(value: object) -> str:
    return _ENCODER.encode(value)


def openings(*kinds: type[Message]) -> tuple[bytes, ...]:
    """Give the first bytes of these messages as JSON, by which they can be told undecoded."""
    return tuple(f'{{"{TAG}":"{kind.tag}"'.encode() for kind in kinds)


def from_json(text: str | bytes) -> Message:
    return decode(json.loads(text if isinstance(text, str) else text.decode()))


def decode(fields: Any) -> Message:
    """Build the message in a JSON object. Fields that this version does not know are skipped.

    Raises:
        UnknownMessage: A later version may know it.
        ValueError: It is damaged.
    """
    try:
        kind: Any = _TYPES.get(fields[TAG])
        if kind is None:
            raise UnknownMessage(fields[TAG])
        message: Message = _decoder(kind)(fields)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError("a malformed message") from error
    return message


def _as_dict(message: Message) -> dict[str, object]:
    fields: dict[str, object] = {TAG: message.tag, **vars(message)}
    fields.pop("data", None)
    return fields


_ENCODER = json.JSONEncoder(default=_as_dict, separators=(",", ":"), check_circular=False)


@functools.cache
def _decoder(annotation: Any) -> Callable[[Any], Any]:
    """Make the function that turns a JSON value into a value of the annotated type."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin in (Union, types.UnionType):
        present = _decoder(arguments[0])
        return lambda value: None if value is None else present(value)
    if origin in (list, tuple):
        if arguments[0] in _SCALARS:  # A run logs millions of numbers.
            return origin  # type: ignore[no-any-return]
        item = _decoder(arguments[0])
        return lambda values: origin(map(item, values))
    if origin is dict:
        item = _decoder(arguments[1])
        return lambda values: {key: item(value) for key, value in values.items()}
    if origin is Literal:
        return _decoder(str)
    if annotation in _SCALARS:
        return functools.partial(_checked, _SCALARS[annotation])
    if annotation is Message:
        return decode
    if issubclass(annotation, enum.Enum):
        return annotation  # type: ignore[no-any-return]
    declared: Any = dataclasses.fields(annotation)
    decoders = {field.name: _decoder(field.type) for field in declared if field.name != "data"}

    def decode_record(given: dict[str, Any]) -> Any:
        return annotation(**{name: decoders[name](given[name]) for name in given.keys() & decoders})

    return decode_record


def _checked(kind: type | tuple[type, ...], value: object) -> object:
    if not isinstance(value, kind):
        raise TypeError(f"{type(value).__name__} is not {kind}")
    return value


def shared_fields(source: Any, target: type[Message]) -> dict[str, Any]:
    """Give the values of those fields of `source` that `target` has too, by the same name."""
    names = vars(source).keys() & target.__annotations__.keys()
    return {name: getattr(source, name) for name in names}
