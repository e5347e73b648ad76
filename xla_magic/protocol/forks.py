"""Messages between an agent and its fork server."""

from xla_magic.protocol.hosts import Environment, ProcessPlan
from xla_magic.protocol.messages import Message


class Preload(Message):
    """Asks for these modules to be imported. Answered by Imported."""

    modules: list[str]
    folders: list[str]
    """The server adds these to its import path first."""
    cwd: str


class Imported(Message):
    """What all the server's imports so far depended on."""

    reads: list[str]
    """The environment variables that they looked at."""
    writes: dict[str, str]
    packages: list[str]
    started_cuda: str = ""
    """The module whose import started CUDA, if any. No fork of this server can then use CUDA."""


class Fork(Message):
    """Asks for a rank process. Answered by Started or StartFailed.

    It comes with descriptors: a trace pipe, a cleanup pipe, then each rank's output and channel.
    """

    plan: ProcessPlan
    environment: Environment
    writes: dict[str, str]
    """What importing would have added to this environment's variables."""


class UsesSharedMemory(Message):
    """Sent on the cleanup pipe: torch keeps files for this process, which the agent removes."""

    pid: int
    folder: str = ""
    """The folder of torch's manager of these files, once there is one."""


class Leftover(Message):
    """Sent on the cleanup pipe: a file or a folder in /dev/shm for the agent to remove."""

    path: str


class Reaped(Message):
    pid: int
    code: int
