"""Turns --hosts into transports. A transport is a command whose stdin and stdout lead to an agent.

That of another host starts a bare Python there, which greets us, and is then sent xla_magic.
"""

from __future__ import annotations

import functools
import importlib.util
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from xla_magic import phrases, settings
from xla_magic.errors import UsageError
from xla_magic.machine import boot
from xla_magic.protocol.hosts import Environment, Tpu

_NAME = re.compile(r"\w[\w.@:%-]*")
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


def find(spec: str, tpu: Tpu | None, notebook: Environment) -> list[Transport]:
    """Find the hosts that `spec` names. This may run gcloud or Ray, which takes some seconds."""
    if spec == "auto":
        return _own_slice(tpu, notebook) if tpu and len(tpu.workers) > 1 else [local(notebook)]
    if spec == "ray":
        return _ray_nodes(notebook)
    if spec.startswith("gcloud:"):
        return _gcloud_workers(spec.removeprefix("gcloud:"), notebook)
    names = [_checked(name.strip()) for name in spec.split(",")]
    if len(set(names)) < len(names):
        raise UsageError(f"--hosts names a host twice: {spec}")
    return [local(notebook) if name == "local" else ssh(name, notebook) for name in names]


def from_within(spec: str, peers: Mapping[str, str], here: Environment) -> list[Transport]:
    """Find the hosts for a detached run's controller, which is on the first of the `peers`.

    It reaches its own host as if that were a remote one.
    """
    first, *others = peers
    ways = [Transport(first, ("sh", "-c", start_agent(here)), "sh -c", peers[first])]
    if others and (spec == "ray" or (spec == "auto" and importlib.util.find_spec("ray"))):
        by_name = {transport.name: transport for transport in _ray_nodes(here)}
        if missing := [name for name in peers if name not in by_name]:
            raise UsageError(f"Ray does not show {phrases.listed(missing)} there.")
        return ways + [by_name[name] for name in others]
    for worker, name in enumerate(others, 1):
        if spec.startswith("gcloud:"):
            fallback = _internal_gcloud(spec.removeprefix("gcloud:"), worker, peers[name], here)
            ways.append(replace(ssh(peers[name], here, fallback), name=name))
        else:
            ways.append(ssh(name, here))
    return ways


def _checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise UsageError(
            f"{name!r} is not a host name. --hosts takes auto, local, ray, gcloud:NAME, or ssh "
            "host names such as a,b."
        )
    return name


def _own_slice(tpu: Tpu, notebook: Environment) -> list[Transport]:
    in_cluster = notebook.env.get("RAY_ADDRESS") or notebook.env.get("KUBERNETES_SERVICE_HOST")
    if in_cluster and importlib.util.find_spec("ray"):
        return _ray_nodes(notebook)
    has_gcloud = tpu.gcloud_name and shutil.which("gcloud", path=notebook.env.get("PATH"))
    ways = []
    for worker, host in enumerate(tpu.workers):
        fallback = _internal_gcloud(tpu.gcloud_name, worker, host, notebook) if has_gcloud else None
        if worker == tpu.worker:
            ways.append(local(notebook))
        else:
            ways.append(ssh(_checked(host), notebook, fallback))
    return ways


def _internal_gcloud(text: str, worker: int, address: str, notebook: Environment) -> Transport:
    name, place = _gcloud_place(text)
    return gcloud(name, worker, [*place, "--internal-ip"], notebook, address)


def _gcloud_place(text: str) -> tuple[str, list[str]]:
    """Split NAME/ZONE/PROJECT into the name and gcloud's flags for the rest."""
    name, *rest = map(_checked, text.split("/", 2))
    return name, [
        flag + value for flag, value in zip(("--zone=", "--project="), rest, strict=False)
    ]


def _gcloud_workers(text: str, notebook: Environment) -> list[Transport]:
    name, place = _gcloud_place(text)
    describe = ["gcloud", "compute", "tpus", "tpu-vm", "describe", name.rpartition("@")[2], *place]
    node = _ask(
        [*describe, "--quiet", "--format=json"],
        notebook,
        f"gcloud could not describe {name}",
        "Check `gcloud auth list`, and name the zone: --hosts gcloud:NAME/ZONE/PROJECT.",
    )
    endpoints = node.get("networkEndpoints", [])
    if node.get("state", "READY") != "READY" or not endpoints:
        raise UsageError(f"The TPU {name} is {node.get('state')}, not READY. Start it, or wait.")
    return [
        gcloud(name, worker, place, notebook, endpoint.get("ipAddress", ""))
        for worker, endpoint in enumerate(endpoints)
    ]


def _ray_nodes(notebook: Environment) -> list[Transport]:
    if not importlib.util.find_spec("ray"):
        raise UsageError("--hosts ray needs Ray, at the cluster's version: pip install ray")
    path = boot.without_folder(notebook.path, notebook.cwd)
    bridge = boot.command("xla_magic.controller.hosts.ray_bridge", path)
    way_out = "Start one with `ray start`, or set RAY_ADDRESS."
    nodes = _ask(bridge, notebook, "No Ray cluster answered", way_out)
    slices = sorted({node["slice"] for node in nodes if node["chips"]})
    wanted = notebook.env.get("TPU_NAME", "")
    if len(slices) > 1 and wanted not in slices:
        raise UsageError(
            f"The Ray cluster has the TPU slices {phrases.listed(slices)}. Choose one by setting "
            "os.environ['TPU_NAME']."
        )
    if slices:
        wanted = wanted if wanted in slices else slices[0]
        nodes = [node for node in nodes if node["chips"] and node["slice"] == wanted]
    else:
        nodes = [node for node in nodes if node["cores"]] or nodes
    ways = []
    for node in nodes:
        command = (*bridge, node["id"], start_agent(notebook))
        ways.append(Transport(node["address"], command, "%xla_sh --hosts ray", node["address"]))
    return ways


def no_answer(notebook: Environment) -> str:
    limit = settings.REACH_SECONDS
    return f"no answer in {limit.get(notebook.env):g} s (if it is only slow, raise {limit.name})"


def _ask(command: Sequence[str], notebook: Environment, what: str, way_out: str) -> Any:
    try:
        done = subprocess.run(
            command,
            env=notebook.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=settings.REACH_SECONDS.get(notebook.env),
            start_new_session=True,
            check=False,
        )
        if done.returncode == 0:
            return json.loads(done.stdout)
        reason = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])
    except subprocess.TimeoutExpired:
        reason = no_answer(notebook)
    except FileNotFoundError:
        raise UsageError(f"{command[0]} is not installed, or is not on PATH.") from None
    except ValueError:
        reason = "its answer is not JSON"
    raise UsageError(f"{what}: {reason}\n{way_out}")
