"""What the latest runs were started with, in memory only.

%xla_export writes its script from this, and an array that has not changed is not copied again.
"""

import os
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from xla_magic import system
from xla_magic.state.payload import Link, joined
from xla_magic.state.pickle.buffers import PickleBuffers

_LARGE_BUFFER_BYTES = 8 << 20
_MOST_LARGE_BUFFERS = 32
_MOST_BLOCKS = 100
_MOST_LAUNCHES = 500


class Block:
    """A file of buffers that never changes, and lasts as long as anything refers to it."""

    def __init__(self, buffers: Sequence[memoryview]) -> None:
        shared = system.SharedFile()
        weakref.finalize(self, _close, shared, os.getpid())
        shared.file.writelines(PickleBuffers(buffers).pieces())
        shared.file.flush()
        self.path = shared.path
        self.size = shared.file.tell()


@dataclass(frozen=True)
class Inputs:
    """A run's pickled values: its first segments, and blocks with the places of the rest."""

    first: Sequence[memoryview]
    blocks: Sequence[tuple[Block, list[int]]] = ()

    @property
    def links(self) -> list[Link]:
        return [(block.path, places) for block, places in self.blocks]

    def buffers(self) -> PickleBuffers:
        return joined(self.first, self.links)


@dataclass(frozen=True)
class Launch:
    source: str
    """The cell's module, or nothing for a function."""
    compiler_flags: int
    flags: dict[str, Any]
    """The flags, as `description.flags` gives them."""
    inputs: Inputs | None
    earlier: Sequence[str] = ()
    """The runs that the same kept ranks had before it."""


class Launches:
    def __init__(self) -> None:
        self._launches: dict[str, Launch] = {}
        self._blocks = weakref.WeakValueDictionary[bytes, Block]()
        self._size = 0
        self._room = 0.0

    def get(self, run: str) -> Launch | None:
        return self._launches.get(run)

    def store(self, buffers: PickleBuffers, share: float, free: int) -> Inputs | None:
        """Copy the buffers into blocks, unless they take more than this share of `free` memory."""
        segments = buffers.segments
        self._room = share * (free + self._size)
        if sum(segment.nbytes for segment in segments) > self._room:
            return None
        blocks = []
        for places in _groups(segments):
            group = [segments[place] for place in places]
            key = _digest(group)
            block = self._blocks[key] = self._blocks.get(key) or Block(group)
            blocks.append((block, places))
        return Inputs(segments[:1], blocks)

    def add(self, run: str, launch: Launch) -> None:
        """Remember the launch, and forget the oldest ones until the rest fit."""
        self._launches[run] = launch
        blocks: set[Block] = set()
        size = 0
        for age, (name, known) in enumerate(reversed(list(self._launches.items()))):
            if known.inputs:
                new_blocks = {block for block, _ in known.inputs.blocks} - blocks
                blocks |= new_blocks
                size += known.inputs.first[0].nbytes + sum(block.size for block in new_blocks)
            if age and (size > self._room or len(blocks) > _MOST_BLOCKS or age >= _MOST_LAUNCHES):
                del self._launches[name]
            else:
                self._size = size

    def clear(self) -> None:
        self._launches = {}
        self._size = 0


def _groups(segments: Sequence[memoryview]) -> list[list[int]]:
    """Group the buffers into blocks. Large ones go alone, so that each can be reused alone."""
    places = sorted(range(1, len(segments)), key=lambda place: -segments[place].nbytes)
    largest = places[:_MOST_LARGE_BUFFERS]
    groups = [[place] for place in largest if segments[place].nbytes >= _LARGE_BUFFER_BYTES]
    if rest := sorted(places[len(groups) :]):
        groups.append(rest)
    return groups


def _digest(buffers: Sequence[memoryview]) -> bytes:
    digest = xxhash.xxh3_128(repr([buffer.nbytes for buffer in buffers]).encode())
    for buffer in buffers:
        digest.update(buffer)
    return digest.digest()


def _close(shared: system.SharedFile, owner: int) -> None:
    if os.getpid() == owner:  # A fork of the kernel must not remove the file.
        shared.close()
