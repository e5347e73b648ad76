"""Where a rank's time goes. `Profiled` is stored with a run, so it is part of the format."""

from dataclasses import field
from typing import NamedTuple

from xla_magic.protocol.messages import Message, StrEnum

PARTS = {
    "compiling": "compiling",
    "device": "waiting for the device",
    "input": "waiting for input",
    "peers": "waiting for other ranks",
    "fallback": "CPU fallbacks",
    "python": "Python",
}
IN_TRAINING = "Python, in the model or its optimizer"
"""This is the detail of plain Python that is known to load no data."""


class Kind(StrEnum):
    """What a rank spent some time on. RECOMPILE to GENERATE are reasons for compiling again."""

    COMPILE = "compile"
    RECOMPILE = "recompile"
    """The reason is not known."""
    SHAPE = "shape"
    LAST_BATCH = "last batch"
    NUMBER = "number"
    PATH = "path"
    NO_SYNC = "no sync"
    GENERATE = "generate"
    READ = "read"
    DEVICE = "device"
    INPUT = "input"
    PEERS = "peers"
    SLOW_RANK = "slow rank"
    FALLBACK = "fallback"
    HOST = "host"
    PYTHON = "python"
    PROMPT = "prompt"


FIXES: dict[str, str] = {
    Kind.RECOMPILE: "Keep the shapes and the operations the same from step to step.",
    Kind.SHAPE: "Pad to a fixed length, or mask values in place of leaving them out. "
    "A tokenizer or its collator takes pad_to_multiple_of=128.",
    Kind.NO_SYNC: "End each step with torch_xla.sync(), or take the batches from MpDeviceLoader.",
    Kind.LAST_BATCH: "The last batch is short. Give the DataLoader drop_last=True, or pad it.",
    Kind.NUMBER: "Give the number as a tensor on the device, or slice before .to(device).",
    Kind.PATH: "Do the same operations in every step, choose by torch.where, and sync each step.",
    Kind.GENERATE: "Generate on the CPU, or in a loop of your own on a fixed, padded length.",
    Kind.READ: "To see the value, use xla_magic.log(loss=loss). To decide by it, use torch.where "
    "in place of `if`. Or read it after torch_xla.sync().",
    Kind.INPUT: "Give the DataLoader more num_workers, or prepare the samples once, beforehand.",
    Kind.SLOW_RANK: "Share this work evenly among the ranks, or move it out of the loop.",
    Kind.FALLBACK: "Use operations of fixed shape, like torch.where, or do it before .to(device).",
    Kind.HOST: "Move it out of the loop, or into the DataLoader's workers.",
}
_TRAINER_FIXES: dict[str, str] = {
    Kind.SHAPE: "Give the Trainer a data_collator that pads, with pad_to_multiple_of=128.",
    Kind.LAST_BATCH: "The last batch is short. Set dataloader_drop_last=True in the arguments.",
    Kind.READ: "Set a higher logging_steps in the arguments.",
    Kind.INPUT: "Set dataloader_num_workers in the arguments, or prepare the samples beforehand.",
    Kind.HOST: "",
}
"""The loop and the DataLoader of transformers' Trainer are not the user's to change."""


def fix_for(kind: str, *, is_trainers: bool) -> str:
    usual = FIXES.get(kind, "")
    return _TRAINER_FIXES.get(kind, usual) if is_trainers else usual


class Cost(Message, tag="Cost"):
    where: str
    code: str
    kind: str
    """A value of Kind. It is stored as text, since later versions may know more."""
    seconds: float
    count: int = 0
    detail: str = ""
    is_trainers: bool = False
    """Whether the line calls transformers' Trainer."""


class Profiled(Message, tag="Profiled"):
    """A rank's costliest lines so far."""

    seconds: float = 0
    steps: int = 0
    costs: list[Cost] = field(default_factory=list)
    prompt_seconds: float = 0
    """The time at input() and in the debugger, which is in neither `seconds` nor `costs`."""


class TraceFile(Message):
    """A piece of a file for XProf."""

    name: str
    data: bytes = b""


Line = tuple[str, int]
"""A file's path, and a line's number."""
NOWHERE: Line = ("", 0)


class GraphChange(NamedTuple):
    """What made a graph differ from the one before, so that it was compiled again."""

    kind: Kind
    detail: str = ""
    lines: tuple[Line, ...] = ()
    """The lines that may be to blame, the likeliest first. Some may be a library's."""
