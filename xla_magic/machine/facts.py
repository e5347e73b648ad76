"""What there is to know about this host before a run, found without opening a device."""

import functools
import glob
import os
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterable, Mapping

from xla_magic import phrases, system
from xla_magic.diagnostics import suppress
from xla_magic.machine import tpu
from xla_magic.protocol.hosts import STORE_PORTS, Environment, Holder, HostFacts, Probe

LEAVING = "leaving"
"""The mark of an agent whose kernel has gone, while its ranks clean up. See `system.marked`."""
DETACHED = "detached "
"""The mark of a detached run's controller. The run's id follows it."""
_SECRET = re.compile(r"(?i)((?:token|secret|passw|key|auth|credential)[\w.-]*[= ])\S+|(://)[^/ ]+@")
WATCHED = (
    "torch",
    "torch_xla",
    "torch_tpu",
    "libtpu",
    "numpy",
    "jax",
    "tensorflow",
    "ipython",
    "ipykernel",
    "ipywidgets",
    "cloudpickle",
    "lightning",
    "accelerate",
    "transformers",
    "ray",
    "tqdm",
    "rich",
)
_INFO_FOLDER = re.compile(r"(\w+)-([^-]+).*\.(?:dist|egg)-info")


def gather(environment: Environment, peer: str = "") -> HostFacts:
    host_tpu = tpu.find(environment.env)
    nodes = host_tpu.nodes if host_tpu else []
    return HostFacts(
        name=socket.gethostname(),
        address=_address_facing(peer) if peer else "127.0.0.1",
        python=f"{sys.version_info.major}.{sys.version_info.minor}",
        executable=sys.executable,
        versions=installed(environment.folders),
        tpu=host_tpu,
        gpus=count_gpus(environment.env),
        holders=[_holder(node, pid) for node, pid in system.holders(nodes)],
        ports=system.free_ports(STORE_PORTS + len(nodes)),
        memory=system.available_memory(),
        shared_memory=system.shared_memory_space()[1],
        environment=environment,
    )


def of_agent(probe: Probe) -> HostFacts:
    """Gather the facts on another host. Ranks work in the notebook's directory if it is there."""
    cwd = probe.cwd if os.path.isdir(probe.cwd) else os.getcwd()
    path = [entry for entry in sys.path if entry]
    return gather(Environment({**os.environ, **probe.env}, cwd, [*path, cwd]), probe.peer)


def _holder(node: str, pid: int) -> Holder:
    marks = system.marks_above(pid)
    run = next((mark.removeprefix(DETACHED) for mark in marks if mark.startswith(DETACHED)), "")
    return Holder(node, pid, _without_secrets(system.command_line(pid)), LEAVING in marks, run)


def _address_facing(peer: str) -> str:
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((peer, 9))  # Picks a route, and sends nothing.
        return str(probe.getsockname()[0])
    # The peer's name may be one that only the notebook's ssh knows.
    match os.environ.get("SSH_CONNECTION", "").split():
        case [_, _, server_address, _]:
            return server_address
    with suppress(OSError):
        return socket.gethostbyname(socket.gethostname())
    return "127.0.0.1"


def _without_secrets(command: str) -> str:
    if "xla_magic.worker.fork_server" in command:
        return f"{command.split()[0]} (a rank of xla_magic, perhaps kept by another notebook)"
    return phrases.shortened(_SECRET.sub(r"\1\2***", command), 160)


def installed(path: Iterable[str]) -> dict[str, str]:
    """Read the WATCHED versions from folder names, since a launch must import nothing for this."""
    versions: dict[str, str] = {}
    for folder in filter(os.path.isdir, path):
        with suppress(OSError):
            for entry in os.listdir(folder):
                match = entry.endswith("-info") and _INFO_FOLDER.fullmatch(entry)
                if match and match[1].lower() in WATCHED:
                    versions.setdefault(match[1].lower(), match[2])
    return versions


def minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def release(version: str) -> tuple[int, ...]:
    """Turn "2.9.0+cpu" into (2, 9), for comparing."""
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def count_gpus(env: Mapping[str, str]) -> int:
    present = len(glob.glob("/dev/nvidia[0-9]*"))
    if not present and os.path.exists("/dev/dxg"):
        present = _count_gpus_under_wsl(env.get("PATH", ""))
    if "CUDA_VISIBLE_DEVICES" not in env:
        return present
    names = env["CUDA_VISIBLE_DEVICES"].split(",")
    return min(present, len([name for name in names if name.strip() not in ("", "-1")]))


@functools.cache
def _count_gpus_under_wsl(path: str) -> int:
    """Ask the driver, since under WSL one device node stands for all GPUs of any maker."""
    if tool := shutil.which("nvidia-smi", path=f"{path}:/usr/lib/wsl/lib"):
        with suppress(OSError, subprocess.SubprocessError):
            listed = subprocess.run([tool, "-L"], capture_output=True, timeout=10, check=True)
            return sum(line.startswith(b"GPU ") for line in listed.stdout.splitlines())
    return 0
