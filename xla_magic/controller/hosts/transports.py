"""How to reach a host. Every transport is a command whose stdin and stdout lead to an agent."""

from __future__ import annotations

import functools
import io
import shlex
import sys
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from xla_magic.machine import boot
from xla_magic.protocol.hosts import Environment

_AGENT = "xla_magic.agent.main"
_GREETING = "xla-magic-agent-ready"
_OPENING = "xla-magic-bootstrap"
# gcloud runs a command again when ssh drops. The second one reads the middle of our stream instead
# of the opening line, and exits with a code that gcloud does not retry.
_FIRST_STAGE = (
    f"import os,sys;os.write(1,b{_GREETING!r});f=open(0,'rb',0,closefd=False);"
    f"f.readline({len(_OPENING) + 1})==b'{_OPENING}\\n' or sys.exit(3);exec(eval(f.readline()))"
)
_SECOND_STAGE = """
import io, tempfile, zipfile
if sys.version_info[:2] != {version}:
    sys.exit("wrong Python: %d.%d at %s" % (sys.version_info[:2] + (sys.executable,)))
data = b""
while len(data) < {size}:
    data += f.read({size} - len(data)) or sys.exit(3)
with tempfile.TemporaryDirectory(prefix="xla-magic-", ignore_cleanup_errors=True) as folder:
    zipfile.ZipFile(io.BytesIO(data)).extractall(folder)
    sys.path[0] = folder
    from {entry} import main
    main(is_remote=True)
"""


@dataclass(frozen=True)
class Transport:
    name: str
    command: tuple[str, ...]
    by_hand: str = ""
    """How the user can run a command there. It is empty for this machine."""
    peer: str = ""
    """The name by which other hosts know it, if there is one."""
    fallback: Transport | None = None
    entry: str = _AGENT
    """The module whose `main` runs on the other host."""

    @property
    def is_local(self) -> bool:
        return not self.by_hand

    @property
    def greeting(self) -> bytes:
        return b"" if self.is_local else _GREETING.encode()

    def bootstrap(self) -> bytes:
        code = _own_code()
        stage = _SECOND_STAGE.format(
            version=tuple(sys.version_info[:2]), size=len(code), entry=self.entry
        )
        return f"{_OPENING}\n{stage!r}\n".encode() + code


def local(notebook: Environment, entry: str = _AGENT) -> Transport:
    path = boot.without_folder(notebook.path, notebook.cwd)
    return Transport("local", tuple(boot.command(entry, path)))


def this_host(name: str, peer: str, notebook: Environment) -> Transport:
    """Reach the host that a detached run's controller is on, as if it were a remote one."""
    return Transport(name, ("sh", "-c", start_agent(notebook)), by_hand="sh -c", peer=peer)


def ssh(host: str, notebook: Environment, fallback: Transport | None = None) -> Transport:
    options = ("-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=10")
    return Transport(
        host,
        ("ssh", *options, "--", host, start_agent(notebook)),
        by_hand=f"ssh {shlex.quote(host)}",
        peer=host.rpartition("@")[2],
        fallback=fallback,
    )


def gcloud(
    name: str, worker: int, place: Sequence[str], notebook: Environment, address: str = ""
) -> Transport:
    extra = shlex.split(notebook.env.get("XLA_MAGIC_GCLOUD_FLAGS", ""))
    track = ["alpha"] if "--tunnel-through-iap" in extra else []
    base = ["gcloud", *track, "compute", "tpus", "tpu-vm", "ssh", name, f"--worker={worker}"]
    base += [*place, *extra]
    return Transport(
        f"{name}:{worker}",
        (*base, "--quiet", "--ssh-flag=-oBatchMode=yes", f"--command={start_agent(notebook)}"),
        by_hand=f"{shlex.join(base)} --command",
        peer=address,
    )


def ray(node: str, address: str, notebook: Environment) -> Transport:
    return Transport(
        address,
        tuple(ray_bridge(notebook, node, start_agent(notebook))),
        by_hand="%xla_sh --hosts ray",
        peer=address,
    )


def ray_bridge(notebook: Environment, *arguments: str) -> list[str]:
    path = boot.without_folder(notebook.path, notebook.cwd)
    return boot.command("xla_magic.controller.hosts.ray_bridge", path, *arguments)


def start_agent(notebook: Environment) -> str:
    """Write a shell command that starts the Python most like this one. It holds no secret."""
    chosen = notebook.env.get("XLA_MAGIC_PYTHON")
    same = f"python{sys.version_info.major}.{sys.version_info.minor}"
    pythons = shlex.join([chosen] if chosen else [sys.executable, same, "python3"])
    script = (
        f'for p in {pythons}; do command -v "$p" >/dev/null && '
        f'exec "$p" -c {shlex.quote(_FIRST_STAGE)}; done; echo no Python found >&2; exit 127'
    )
    return f"sh -c {shlex.quote(script)}"


@functools.cache
def _own_code() -> bytes:
    import cloudpickle

    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for package in (Path(boot.ROOT, "xla_magic"), Path(cloudpickle.__file__).parent):
            for path in package.rglob("*.py"):
                archive.write(path, path.relative_to(package.parent))
    return packed.getvalue()
