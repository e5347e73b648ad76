"""Messages between the controller and a host's agent."""

import os
from collections.abc import Mapping
from dataclasses import field
from typing import Literal

from xla_magic.protocol.messages import Message

STORE_PORTS = 8
"""How many of a host's free ports are for torch's store. Attempts take turns, as exits are slow."""
DeviceName = Literal["tpu", "cpu", "cuda"]


class Environment(Message):
    """The environment, directory and import path that a cell runs in."""

    env: dict[str, str]
    cwd: str
    path: list[str]

    def with_variables(self, variables: Mapping[str, str]) -> "Environment":
        return Environment({**self.env, **variables}, self.cwd, self.path)

    @property
    def folders(self) -> list[str]:
        """The import path, with its relative entries resolved."""
        return [os.path.normpath(os.path.join(self.cwd, entry)) for entry in self.path]


class Warm(Message):
    """Asks for a fork server to be made ready for ranks in this environment."""

    backend: str
    package: str
    """The backend's package, which the error names if importing it fails."""
    environment: Environment
    modules: list[str] = field(default_factory=list)


class DeviceRequest(Message):
    """What a run asks of the hardware, by these flags. None leaves the choice to the hosts."""

    nprocs: int | None = None
    device: DeviceName | None = None
    backend: str | None = None
    spmd: bool = False
    data_parallel: bool = False
    parallel: bool = False


class ProcessPlan(Message):
    """One rank process. It holds two ranks on TPU v2 and v3, and one elsewhere."""

    backend: str
    device: DeviceName
    world_size: int
    host: int
    index: int
    """Its place among this host's processes."""
    siblings: int
    """How many processes this host runs."""
    env: dict[str, str | None]
    """Changes to the notebook's environment. None removes a variable."""
    rank: int | None
    """This is None where the rank is known only once the device is open."""
    threads: int = 1
    spmd: bool = False
    address: str = "127.0.0.1"
    """Where the other hosts reach this one."""
    chips: list[str] = field(default_factory=list)


class Start(Message):
    warm: Warm
    processes: list[ProcessPlan]


class Started(Message):
    pid: int


class StartFailed(Message):
    text: str


class Signal(Message):
    name: str
    process: int


class Traced(Message):
    """Text from the process's faulthandler: after a crash, or when asked by a signal."""

    data: bytes = b""


class Exited(Message):
    code: int | None
    """This is negative for a signal, and None if the fork server died and took the code with it."""
    evidence: str = ""
    """What the system says of a death by signal."""


class Chunk(Message):
    """Part of a long run of bytes: variables, results or files."""

    data: bytes = b""


class Reply(Message):
    """Ends a request. A link that is lost ends each of its topics with one that is not `ok`."""

    text: str = ""
    ok: bool = True


class Taken(Message):
    """Says that one answer to a request has been dealt with, so that the agent may send another."""


class Hold(Message):
    """Keeps the chunks sent on this topic for ranks to map. The reply is their path."""


class Forget(Message):
    """Ends a topic: frees what it holds, and kills what it runs."""


class Extract(Message):
    """Unpacks the tar file sent on this topic. With no folder, into a new temporary one."""

    folder: str = ""


class Archive(Message):
    """Asks for the files that match, as a tar file in chunks."""

    folder: str
    patterns: list[str]


class ReadFolder(Message):
    """Asks for what is new in a detached run's folder. The reply has a text while the run lives."""

    folder: str
    sizes: dict[str, int] | None
    """The size of each file that the asker has already. With None, no FolderPiece is sent."""
    stops: bool = False
    removes: bool = False


class FolderPiece(Message):
    name: str
    offset: int
    data: bytes = b""


class Shell(Message):
    command: str
    folder: str


class Diagnostics(Message):
    """Lines for the run's debug.log."""

    lines: list[str]


class Ping(Message):
    """Proof of life. Each side gives up on a link that is silent for `patience` seconds."""

    patience: float


class Probe(Message):
    """Asks for HostFacts."""

    cwd: str
    env: dict[str, str]
    """What the notebook has changed in its environment."""
    peer: str = ""
    """Another host, to learn which of this host's addresses faces it."""


class Holder(Message):
    """A process that has a chip's device node open."""

    node: str
    pid: int
    command: str
    is_leaving: bool = False
    """Whether it is a rank whose kernel has gone, and which is cleaning up."""
    detached_run: str = ""
    """The id of the detached run that it is a rank of."""


class Tpu(Message):
    """The TPU chips of one host, and what it was told about its slice."""

    generation: str
    nodes: list[str]
    """A device node for each PCI function."""
    accelerator_type: str = ""
    chip_bounds: str = ""
    host_bounds: str = ""
    worker: int = 0
    workers: list[str] = field(default_factory=list)
    gcloud_name: str = ""
    """NAME/ZONE/PROJECT, where the metadata server gives them."""


class HostFacts(Message):
    name: str
    address: str
    python: str
    executable: str
    versions: dict[str, str]
    tpu: Tpu | None
    gpus: int
    holders: list[Holder]
    ports: list[int]
    memory: int
    shared_memory: int | None
    environment: Environment
