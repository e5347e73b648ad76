"""The events that build a Run. All but Output are stored in its folder, so they are a format:
add fields with defaults, and never rename one. See docs/run-folders.md."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from xla_magic.protocol.wire import Message

FORMAT_VERSION = 1

RunState = Literal["starting", "running", "succeeded", "failed", "stopped"]
RankState = Literal["starting", "running", "waiting", "done", "failed", "stopped", "idle"]


@dataclass(frozen=True)
class RunBegan(Message):
    format: int
    hardware: str
    world_size: int
    items: list[str] = field(default_factory=list)
    """With --each, a label for each item."""


@dataclass(frozen=True)
class AttemptBegan(Message):
    item: int
    number: int
    folder: str
    """Where its logs are, relative to the run's folder."""
    ranks: list[int]


@dataclass(frozen=True)
class AttemptEnded(Message):
    state: RunState


@dataclass(frozen=True)
class RunEnded(Message):
    state: RunState
    report: str = ""


@dataclass(frozen=True)
class Notice(Message):
    text: str
    level: Literal["status", "note", "warning"] = "warning"
    """A status holds only until the next one, which may be empty."""


@dataclass(frozen=True)
class RankChanged(Message):
    state: RankState
    host: str = ""


@dataclass(frozen=True)
class Output(Message):
    data: bytes = b""


@dataclass(frozen=True)
class Shown(Message):
    """Rich output from display(): MIME types to text, or to base64 for images."""

    bundle: dict[str, str]


@dataclass(frozen=True)
class Logged(Message):
    values: dict[str, list[float]]


@dataclass(frozen=True)
class Bar(Message):
    label: str
    done: float
    total: float | None
    rate: float | None
    unit: str = "it"
    postfix: str = ""


@dataclass(frozen=True)
class Health(Message):
    steps: int = 0
    compilations: int = 0
    compile_seconds: float = 0
    fallbacks: list[str] = field(default_factory=list)
    device_memory: int | None = None
    device_memory_limit: int | None = None


@dataclass(frozen=True)
class Pulse(Message):
    """A rank's progress, sent a few times a second while it changes."""

    bars: list[Bar] = field(default_factory=list)
    health: Health = Health()
    memory: int = 0
