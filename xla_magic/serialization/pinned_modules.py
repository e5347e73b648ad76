"""The source of the user's modules as it was at the launch, in one file that ranks map."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import IO

from xla_magic.serialization.pickle_buffers import PickleBuffers


def write(file: IO[bytes], sources: Mapping[str, bytes]) -> None:
    segments = [json.dumps(list(sources)).encode(), *sources.values()]
    file.writelines(PickleBuffers([memoryview(segment) for segment in segments]).pieces())


def read(path: str) -> dict[str, memoryview]:
    paths, *sources = PickleBuffers.mapped(path).segments
    return dict(zip(json.loads(bytes(paths)), sources, strict=True))
