"""The files that ranks map: a job's values, and the user's modules as they were at the launch."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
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


def write_sources(file: IO[bytes], sources: Mapping[str, bytes]) -> None:
    segments = [json.dumps(list(sources)).encode(), *sources.values()]
    file.writelines(PickleBuffers([memoryview(segment) for segment in segments]).pieces())


def read_sources(path: str) -> dict[str, memoryview]:
    paths, *sources = PickleBuffers.mapped(path).segments
    return dict(zip(json.loads(bytes(paths)), sources, strict=True))
