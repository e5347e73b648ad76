"""What a job takes along besides the notebook's variables."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from xla_magic.protocol.ranks import Source
from xla_magic.serialization.assignments import Target


class Script(NamedTuple):
    argv: list[str]
    file: str | None


@dataclass
class Payload:
    """It goes through the same pickler as the variables, so what they share stays shared."""

    process_state: Mapping[str, Any] = field(default_factory=dict)
    function: Callable[..., object] | None = None
    args: tuple[object, ...] = ()
    script: Script | None = None
    """The program that called spawn(), if it is no notebook."""
    item_name: str = ""
    items: tuple[object, ...] = ()
    assignments: Mapping[Target, Any] = field(default_factory=dict)
    edited_definitions: Sequence[object] = ()
    """For kept ranks. Loading one updates the definition that is there."""
    submodules: Sequence[ModuleType] = ()
    """Loading one imports it."""
    changed_in_place: Mapping[str, bool] = field(default_factory=dict)
    """For kept ranks. Each with whether it is a model whose weights are as they were."""
    sources: Mapping[str, Source] = field(default_factory=dict)


class Field(NamedTuple):
    """Precedes a field of the Payload in the stream, as a name precedes a variable."""

    name: str
