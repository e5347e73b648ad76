"""Messages in frames that an agent can relay without reading them.

A frame is a header, a JSON body and raw bytes. The header names a topic (one set of ranks, or one
request) and a slot (one rank on that host). Nothing here unpickles.
"""

from __future__ import annotations

import dataclasses
import struct
from collections.abc import Callable
from typing import NamedTuple

from xla_magic.protocol.messages import Message, from_json, to_json

AGENT = -1
"""The slot of the agent itself."""
EVERY_SLOT = -2
CHUNK_BYTES = 1 << 20

_HEADER = struct.Struct("!IIIi")


class Frame(NamedTuple):
    topic: int
    slot: int
    body: bytes
    data: bytes

    @classmethod
    def of(cls, message: Message, topic: int = 0, slot: int = AGENT) -> Frame:
        return cls(topic, slot, to_json(message).encode(), getattr(message, "data", b""))

    def message(self) -> Message:
        message = from_json(self.body)
        if self.data:
            message = dataclasses.replace(message, data=self.data)  # type: ignore[type-var]
        return message

    def encode(self) -> bytes:
        header = _HEADER.pack(len(self.body), len(self.data), self.topic, self.slot)
        return b"".join((header, self.body, self.data))


class FrameSplitter:
    """Turns a byte stream, cut anywhere, back into frames."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[Frame]:
        self._pending += data
        frames = []
        start = 0
        with memoryview(self._pending) as view:
            while len(view) - start >= _HEADER.size:
                body_size, data_size, topic, slot = _HEADER.unpack_from(view, start)
                body_start = start + _HEADER.size
                data_start = body_start + body_size
                end = data_start + data_size
                if end > len(view):
                    break
                body = bytes(view[body_start:data_start])
                frames.append(Frame(topic, slot, body, bytes(view[data_start:end])))
                start = end
        del self._pending[:start]
        return frames


def read_frame(read: Callable[[int], bytes]) -> Frame:
    """Block for one frame, reading no further. Raise EOFError at the end of the stream."""

    def exactly(count: int) -> bytes:
        parts = []
        while count:
            parts.append(read(count))
            if not parts[-1]:
                raise EOFError
            count -= len(parts[-1])
        return b"".join(parts)

    body_size, data_size, topic, slot = _HEADER.unpack(exactly(_HEADER.size))
    return Frame(topic, slot, exactly(body_size), exactly(data_size))
