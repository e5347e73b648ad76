"""What the latest runs were started with, in memory only.

%xla_export writes its script from this, and an array that has not changed is not copied again.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from xla_magic import system
from xla_magic.state.payload import Link, joined
from xla_magic.state.pickle.buffers import PickleBuffers

_OWN_BLOCK_BYTES = 8 << 20
_MOST_OWN_BLOCKS = 32
_MOST_BLOCKS, _MOST_LAUNCHES = 100, 500


class Block:
    """A file of buffers that never changes, and lasts as long as anything refers to it."""

    def __init__(self, buffers: Sequence[memoryview]) -> None:
        shared = system.SharedFile()
        weakref.finalize(self, _close, shared, os.getpid())
        shared.file.writelines(PickleBuffers(buffers).pieces())
        shared.file.flush()
        self.path, self.size = shared.path, shared.file.tell()


@dataclass(frozen=True)
class Inputs:
    """A run's pickled values."""

    stream: memoryview
    blocks: list[tuple[Block, list[int]]]

    @property
    def links(self) -> list[Link]:
        return [(block.path, places) for block, places in self.blocks]

    def buffers(self) -> PickleBuffers:
        return joined([self.stream], self.links)


@dataclass(frozen=True)
class Launch:
    source: str
    """The cell's module, or nothing for a function."""
    compiler_flags: int
    flags: dict[str, Any]
    """As `description.flags` gives them."""
    inputs: Inputs | None
    earlier: Sequence[str] = ()
    """The runs that the same kept ranks had before it."""


class Launches:
    def __init__(self) -> None:
        self._launches: dict[str, Launch] = {}
        self._blocks = weakref.WeakValueDictionary[bytes, Block]()
        self._size, self._room = 0, 0.0

    def get(self, run: str) -> Launch | None:
        return self._launches.get(run)

    def store(self, buffers: PickleBuffers, share: float) -> Inputs | None:
        """None if they would take more than this share of the free memory."""
        segments = buffers.segments
        self._room = share * (system.available_memory() + self._size)
        if sum(own.nbytes for own in segments) > self._room:
            return None
        blocks = []
        for places in _groups(segments):
            group = [segments[place] for place in places]
            key = _digest(group)
            block = self._blocks[key] = self._blocks.get(key) or Block(group)
            blocks.append((block, places))
        return Inputs(segments[0], blocks)

    def add(self, run: str, launch: Launch) -> None:
        """The oldest go, until the rest fit."""
        newest, blocks, size = dict[str, Launch](), set[Block](), 0
        for name, own in reversed([*self._launches.items(), (run, launch)][-_MOST_LAUNCHES:]):
            if own.inputs:
                size += own.inputs.stream.nbytes + _add_new(blocks, own.inputs.blocks)
            if newest and (size > self._room or len(blocks) > _MOST_BLOCKS):
                break
            newest[name], self._size = own, size
        self._launches = dict(reversed(newest.items()))

    def clear(self) -> None:
        self._launches, self._size = {}, 0


def _add_new(known: set[Block], blocks: Collection[tuple[Block, list[int]]]) -> int:
    """Gives their bytes."""
    known.update(new := {block for block, _ in blocks} - known)
    return sum(block.size for block in new)


def _groups(segments: Sequence[memoryview]) -> list[list[int]]:
    """The largest buffers go alone, so that a change to another leaves their blocks of use."""
    places = sorted(range(1, len(segments)), key=lambda place: -segments[place].nbytes)
    alone = [own for own in places[:_MOST_OWN_BLOCKS] if segments[own].nbytes >= _OWN_BLOCK_BYTES]
    rest = sorted(places[len(alone) :])
    return [[place] for place in alone] + [rest] * bool(rest)


def _digest(buffers: Sequence[memoryview]) -> bytes:
    digest = xxhash.xxh3_128(repr([own.nbytes for own in buffers]).encode())
    for buffer in buffers:
        digest.update(buffer)
    return digest.digest()


def _close(shared: system.SharedFile, owner: int) -> None:
    if os.getpid() == owner:  # A fork of the kernel must not remove the file.
        shared.close()
