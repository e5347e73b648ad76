"""What a job takes along besides the notebook's variables, and the files that ranks map."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import IO, Any, NamedTuple

from xla_magic.protocol.ranks import Source
from xla_magic.state.edits.changes import Change
from xla_magic.state.edits.parts import Route, Step
from xla_magic.state.modules.library_changes import Place
from xla_magic.state.modules.overlays import Overlay
from xla_magic.state.pickle.buffers import PickleBuffers
from xla_magic.state.resets.writes import Doubt

Link = tuple[str, list[int]]
"""The path of a file of buffers, and the place of each among all the segments."""


class Script(NamedTuple):
    argv: list[str]
    file: str | None


class Adoption(NamedTuple):
    """Tells a rank where it has the counterpart of one of the notebook's objects."""

    key: int
    parent: int | None
    step: Step
    class_name: str


class Sample(NamedTuple):
    """The first bytes of a parameter as the notebook last had it."""

    key: int
    data: bytes
    dtype: Any


@dataclass
class Lookups:
    """For kept ranks, to be done before anything loads. Objects go by their ids in the notebook."""

    stale: Sequence[int] = ()
    adoptions: Sequence[Adoption] = ()
    routes: Mapping[int, list[Route]] = field(default_factory=dict)
    """To each changed object, in case the rank has put another in its place."""
    overwritten: Mapping[str, list[Sample]] = field(default_factory=dict)
    """By variable."""
    doubts: Sequence[Doubt] = ()


@dataclass
class Payload:
    """It goes through the same pickler as the variables, so what they share stays shared."""

    process_state: Mapping[str, Any] = field(default_factory=dict)
    function: Callable[..., object] | None = None
    args: tuple[object, ...] = ()
    script: Script | None = None
    """The program that called spawn(), if it is no notebook."""
    item_names: tuple[str, ...] = ()
    items: tuple[tuple[object, ...], ...] = ()
    """Each has a value for each name."""
    sources: Mapping[str, Source] = field(default_factory=dict)

    import_conditions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For each of the user's modules that a rank may import."""
    imports: Sequence[str] = ()
    """What the modules that go by value have imported."""
    loaded_only: Sequence[object] = ()
    """Loading them is all: a module is imported, a subclass exists."""
    submodules: Sequence[ModuleType] = ()
    overlays: Sequence[Overlay] = ()
    library_objects: Sequence[tuple[Place, Any]] = ()
    """Copies of the objects that were imported from libraries."""
    library_changes: dict[Place, Any] = field(default_factory=dict)
    library_undone: Sequence[Place] = ()

    lookups: Lookups | None = None
    changes: Mapping[int, Change] = field(default_factory=dict)
    objects: Mapping[int, Any] = field(default_factory=dict)
    """The objects that the notebook follows, by their ids there."""
    adoptions: Sequence[Adoption] = ()
    forgotten: Sequence[int] = ()


class Field(NamedTuple):
    """Precedes a field of the Payload in the stream, as a name precedes a variable."""

    name: str


class Global(NamedTuple):
    """Precedes a variable of one of the user's modules."""

    module: str
    name: str


def write_file(file: IO[bytes], segments: Sequence[memoryview], links: Sequence[Link] = ()) -> None:
    """`segments` are the first ones, and `links` lead to the rest."""
    file.writelines(PickleBuffers([memoryview(json.dumps(links).encode()), *segments]).pieces())


def read_file(path: str) -> PickleBuffers:
    links, *segments = PickleBuffers.mapped(path).segments
    return joined(segments, json.loads(bytes(links)))


def joined(first: Sequence[memoryview], links: Sequence[Link]) -> PickleBuffers:
    segments = dict(enumerate(first))
    for path, places in links:
        segments.update(zip(places, PickleBuffers.mapped(path).segments, strict=True))
    return PickleBuffers([segments[place] for place in range(len(segments))])


def write_sources(file: IO[bytes], sources: Mapping[str, bytes]) -> None:
    segments = [json.dumps(list(sources)).encode(), *sources.values()]
    file.writelines(PickleBuffers([memoryview(segment) for segment in segments]).pieces())


def read_sources(path: str) -> dict[str, memoryview]:
    paths, *sources = PickleBuffers.mapped(path).segments
    return dict(zip(json.loads(bytes(paths)), sources, strict=True))
