"""Finds this host's TPU chips and its place in a slice, without opening anything."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path

from xla_magic import system
from xla_magic.protocol.hosts import Tpu

_PCI = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
_GENERATIONS = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0063": "v5e",
    "0x0062": "v5p",
    "0x006f": "v6e",
    "0x0076": "7x",
}
_V2_SUBSYSTEM = "0x004e"
_METADATA_SECONDS = 2


def find(env: Mapping[str, str]) -> Tpu | None:
    generation, nodes = chips()
    if not nodes:
        return None
    metadata = {}
    if not env.get("TPU_SKIP_MDS_QUERY"):
        metadata = _metadata(env.get("GCE_METADATA_HOST") or "metadata.google.internal")

    def fact(variable: str, *keys: str) -> str:
        """Take the variable's value, or else that of the first key that the metadata has."""
        return env.get(variable) or next(filter(None, map(metadata.get, keys)), "")

    worker = fact("TPU_WORKER_ID", "WORKER_ID", "agent-worker-number")
    place = [metadata.get(key, "") for key in ("NODE_ID", "ZONE", "CONSUMER_PROJECT_ID")]
    return Tpu(
        generation,
        list(nodes),
        accelerator_type=fact("TPU_ACCELERATOR_TYPE", "ACCELERATOR_TYPE", "accelerator-type"),
        chip_bounds=fact(
            "TPU_CHIPS_PER_HOST_BOUNDS", "CHIPS_PER_HOST_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS"
        ),
        host_bounds=fact("TPU_HOST_BOUNDS", "HOST_BOUNDS", "TPU_PROCESS_BOUNDS"),
        worker=int(worker) if worker.isdecimal() else 0,
        workers=parse_workers(fact("TPU_WORKER_HOSTNAMES", "worker-network-endpoints")),
        gcloud_name="/".join(place) if all(place) else "",
    )


def parse_workers(text: str) -> list[str]:
    """List a slice's hosts. They come as bare names, or in the older form name:id:address."""
    entries = [entry.strip().split(":") for entry in text.split(",") if entry.strip()]
    return [parts[2] if len(parts) > 2 else parts[0] for parts in entries]


@functools.cache
def chips() -> tuple[str, tuple[str, ...]]:
    """Return the generation, and a device node for each chip that this process may open."""
    generation = ""
    nodes: list[str] = []
    for device in sorted(_PCI.glob("*")):
        kind = _GENERATIONS.get(system.read(device / "device").strip())
        if not kind or system.read(device / "vendor").strip() != _GOOGLE:
            continue
        is_v2 = system.read(device / "subsystem_device").strip() == _V2_SUBSYSTEM
        generation = "v2" if kind == "v3" and is_v2 else kind
        group = device / "iommu_group"
        if generation in ("v2", "v3", "v4") or not group.is_symlink():
            nodes.append(f"/dev/accel{len(nodes)}")
        else:
            nodes.append(f"/dev/vfio/{os.path.basename(os.readlink(group))}")
    # A container may list more chips than it was given. With no node at all, libtpu says why.
    return generation, tuple(filter(os.path.exists, nodes)) or tuple(nodes)


@functools.cache
def _metadata(host: str) -> dict[str, str]:
    """Ask the metadata server. The variables that it lists under "tpu-env" become keys too."""
    import http.client

    values: dict[str, str] = {}
    for key in ("tpu-env", "worker-network-endpoints", "agent-worker-number", "accelerator-type"):
        try:
            server = http.client.HTTPConnection(host, timeout=_METADATA_SECONDS)
            path = f"/computeMetadata/v1/instance/attributes/{key}"
            server.request("GET", path, headers={"Metadata-Flavor": "Google"})
            with server.getresponse() as response:
                if response.status == http.client.OK:
                    values[key] = response.read().decode(errors="replace").strip()
            server.close()
        except (OSError, http.client.HTTPException):
            break
    variables = re.findall(r"^(\w+): *'?([^'\n]*)'?$", values.pop("tpu-env", ""), re.MULTILINE)
    return values | dict(variables)
