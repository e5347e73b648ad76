"""Turns --hosts into transports."""

import importlib.util
import json
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from xla_magic import phrases, settings
from xla_magic.controller.hosts import transports
from xla_magic.controller.hosts.transports import Transport
from xla_magic.errors import UsageError
from xla_magic.protocol.hosts import Environment, Tpu

_NAME = re.compile(r"\w[\w.@:%-]*")


def find(spec: str, tpu: Tpu | None, notebook: Environment) -> list[Transport]:
    """Find the hosts that `spec` names. This may run gcloud or Ray, which takes some seconds."""
    if spec == "local" or (spec == "auto" and not (tpu and len(tpu.workers) > 1)):
        return [transports.local(notebook)]
    if spec == "auto" and tpu:
        return _own_slice(tpu, notebook)
    if spec == "ray":
        return _ray_nodes(notebook)
    if spec.startswith("gcloud:"):
        return _gcloud_workers(spec.removeprefix("gcloud:"), notebook)
    names = [_checked(name.strip()) for name in spec.split(",")]
    if len(set(names)) < len(names):
        raise UsageError(f"--hosts names a host twice: {spec}")
    return [
        transports.local(notebook) if name == "local" else transports.ssh(name, notebook)
        for name in names
    ]


def from_within(spec: str, peers: Mapping[str, str], here: Environment) -> list[Transport]:
    """Find the hosts for a detached run's controller, which is on the first of the `peers`."""
    first, *others = peers
    ways = [transports.this_host(first, peers[first], here)]
    if others and (spec == "ray" or (spec == "auto" and importlib.util.find_spec("ray"))):
        by_name = {transport.name: transport for transport in _ray_nodes(here)}
        if missing := [name for name in peers if name not in by_name]:
            raise UsageError(f"Ray does not show {phrases.listed(missing)} there.")
        return ways + [by_name[name] for name in others]
    for worker, name in enumerate(others, 1):
        if spec.startswith("gcloud:"):
            fallback = _internal_gcloud(spec.removeprefix("gcloud:"), worker, peers[name], here)
            ways.append(replace(transports.ssh(peers[name], here, fallback), name=name))
        else:
            ways.append(transports.ssh(name, here))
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
            ways.append(transports.local(notebook))
        else:
            ways.append(transports.ssh(_checked(host), notebook, fallback))
    return ways


def _internal_gcloud(text: str, worker: int, address: str, notebook: Environment) -> Transport:
    name, place = _gcloud_place(text)
    return transports.gcloud(name, worker, [*place, "--internal-ip"], notebook, address)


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
        transports.gcloud(name, worker, place, notebook, endpoint.get("ipAddress", ""))
        for worker, endpoint in enumerate(endpoints)
    ]


def _ray_nodes(notebook: Environment) -> list[Transport]:
    if not importlib.util.find_spec("ray"):
        raise UsageError("--hosts ray needs Ray, at the cluster's version: pip install ray")
    nodes = _ask(
        transports.ray_bridge(notebook),
        notebook,
        "No Ray cluster answered",
        "Start one with `ray start`, or set RAY_ADDRESS.",
    )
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
    return [transports.ray(node["id"], node["address"], notebook) for node in nodes]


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
