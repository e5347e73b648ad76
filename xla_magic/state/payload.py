"""What a job takes along besides the notebook's variables, and the files that ranks map.

A job's pickle has a key and a value in turn. The key `lr` stands for a variable, `config:LR` for a
global of one of the user's modules, and `:args` for a field of the Payload.
"""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import IO, Any, NamedTuple

from xla_magic.data_parallel.places import Places
from xla_magic.protocol.ranks import Source
from xla_magic.state.edits.editing import Edit
from xla_magic.state.edits.parts import Route
from xla_magic.state.pickle.buffers import PickleBuffers
from xla_magic.state.resets.writes import Doubt

Link = tuple[str, list[int]]
"""The path of a file of buffers, and the place of each among all the segments."""


class Sample(NamedTuple):
    """The first bytes of a parameter as the notebook last had it."""

    key: int
    data: bytes
    dtype: Any


@dataclass
class Payload:
    """It goes through the same pickler as the variables, so what they share stays shared.

    Each field that is set is one entry of the stream, and a rank reads them in this order.
    """

    process_state: dict[str, Any] = field(default_factory=dict)
    function: Callable[..., object] | None = None
    args: tuple[object, ...] = ()
    script: tuple[list[str], str | None] | None = None
    """The arguments and the file of the program that called spawn(), if it is no notebook."""
    item_names: tuple[str, ...] = ()
    items: tuple[tuple[object, ...], ...] = ()
    """Each has a value for each name."""
    sources: Mapping[str, Source] = field(default_factory=dict)
    gpu_places: Places = field(default_factory=dict)
    """For --data-parallel, where the notebook meant the GPU."""

    # Modules.
    import_conditions: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The generators and the directory before the import of each module that a rank may import."""
    imports: Sequence[str] = ()
    """The libraries that the modules which go by value have imported."""
    modules: Sequence[ModuleType] = ()
    """The user's modules that go by value. They arrive empty, and their globals follow."""
    subclasses: Sequence[type] = ()
    """These must exist because the cell asks a class for its subclasses."""
    submodules: Sequence[ModuleType] = ()
    needed_modules: Sequence[str] = ()
    """The user's modules that a rank imports afresh before the cell begins."""
    module_edits: dict[str, list[Edit]] = field(default_factory=dict)
    library_objects: Sequence[Edit] = ()
    """These join what the notebook has imported from libraries with the rank's own."""
    library_edits: Sequence[Edit] = ()
    library_undone: Sequence[Route] = ()

    # The table of counterparts, whose keys are the ids of the objects in the notebook.
    stale: Sequence[int] = ()
    """The keys that an earlier cell added before it failed to load."""
    returned: Sequence[Edit] = ()
    """These lead to the objects that the ranks have made, and that the notebook now has too."""
    objects: Mapping[int, Any] = field(default_factory=dict)
    """These objects are in the pickle, and are to be entered into the table."""
    imported: Sequence[Edit] = ()
    """These lead to more objects for the table, which a rank has from its own imports."""
    forgotten: Sequence[int] = ()

    # For kept ranks.
    edits: Sequence[Edit] = ()
    overwritten: Mapping[str, list[Sample]] = field(default_factory=dict)
    """For each variable, some of the weights that this payload replaces."""
    doubts: Sequence[Doubt] = ()

    def entries(self) -> dict[str, object]:
        return {f":{name}": value for name, value in vars(self).items() if callable(value) or value}


def write_file(file: IO[bytes], header: object, segments: Iterable[bytes | memoryview]) -> None:
    """Write buffers after a header in JSON, which says what they are."""
    views = [memoryview(segment) for segment in (json.dumps(header).encode(), *segments)]
    file.writelines(PickleBuffers(views).pieces())


def read_file(path: str) -> PickleBuffers:
    """Read a job's pickle. The file has its first segments, and links to the rest as its header."""
    if not path:
        return PickleBuffers([memoryview(b"")])
    links, *segments = PickleBuffers.mapped(path).segments
    return joined(segments, json.loads(bytes(links)))


def joined(first: Sequence[memoryview], links: Sequence[Link]) -> PickleBuffers:
    segments = dict(enumerate(first))
    for path, places in links:
        segments.update(zip(places, PickleBuffers.mapped(path).segments, strict=True))
    return PickleBuffers([segments[place] for place in range(len(segments))])


def read_sources(path: str) -> dict[str, memoryview]:
    """Read the texts of the user's modules. The file has their paths as its header."""
    paths, *sources = PickleBuffers.mapped(path).segments
    return dict(zip(json.loads(bytes(paths)), sources, strict=True))
