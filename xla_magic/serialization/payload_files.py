"""The file from which ranks load a job's values. Its large buffers may lie in other files."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import IO

from xla_magic.serialization.pickle_buffers import PickleBuffers

Link = tuple[str, list[int]]
"""The path of a file of buffers, and the place of each among all the segments."""


def write(file: IO[bytes], segments: Sequence[memoryview], links: Sequence[Link] = ()) -> None:
    """`segments` are the first ones, and `links` lead to the rest."""
    file.writelines(PickleBuffers([memoryview(json.dumps(links).encode()), *segments]).pieces())


def read(path: str) -> PickleBuffers:
    links, *segments = PickleBuffers.mapped(path).segments
    return joined(segments, json.loads(bytes(links)))


def joined(first: Sequence[memoryview], links: Sequence[Link]) -> PickleBuffers:
    segments = dict(enumerate(first))
    for path, places in links:
        segments.update(zip(places, PickleBuffers.mapped(path).segments, strict=True))
    return PickleBuffers([segments[place] for place in range(len(segments))])
