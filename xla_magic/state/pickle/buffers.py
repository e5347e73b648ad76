"""The bytes of a set of values: one pickle stream, with large buffers laid out beside it.

A rank maps the whole privately, so arrays on one host share pages until someone writes to them.
Layout: the number of segments, each segment's size, then the segments, each aligned.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from xla_magic import system

LARGE_BYTES = 1 << 16
"""Smaller buffers stay in the pickle stream."""
_ALIGNMENT = 64
Fills = dict[int, Callable[[], object]]
"""What fills each buffer, by its address. Such a buffer has data only while it is being sent."""


@dataclass(frozen=True)
class PickleBuffers:
    segments: Sequence[memoryview]
    """The pickle stream, then the buffers that it refers to."""
    fills: Fills = field(default_factory=dict)

    def pieces(self, limit: int = 1 << 30) -> Iterator[bytes | memoryview]:
        sizes = [segment.nbytes for segment in self.segments]
        header = memoryview(struct.pack(f"!{len(sizes) + 1}Q", len(sizes), *sizes))
        for segment in (header, *self.segments):
            address = 0
            if self.fills and segment.nbytes and not segment.readonly:
                address = ctypes.addressof(ctypes.c_char.from_buffer(segment))
            if address in self.fills:
                self.fills[address]()
            for start in range(0, segment.nbytes, limit):
                yield segment[start : start + limit]
            if address in self.fills:
                system.discard_pages(address, segment.nbytes)
            if padding := -segment.nbytes % _ALIGNMENT:
                yield bytes(padding)

    @classmethod
    def within(cls, whole: bytearray | memoryview) -> PickleBuffers:
        (count,) = struct.unpack_from("!Q", whole)
        view = memoryview(whole)
        end = 8 * (count + 1)
        segments = []
        for size in struct.unpack_from(f"!{count}Q", whole, 8):
            start = end + -end % _ALIGNMENT
            end = start + size
            segments.append(view[start:end])
        return cls(segments)

    @classmethod
    def mapped(cls, path: str, start: int = 0) -> PickleBuffers:
        with open(path, "rb") as file:
            whole = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return cls.within(memoryview(whole)[start:])
