"""Splits the chips of a host or a slice into processes, whatever the host has preset."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from xla_magic import phrases
from xla_magic.backends.request import DeviceRequest
from xla_magic.errors import UsageError
from xla_magic.protocol.hosts import HostFacts, ProcessPlan, Tpu

Bounds = tuple[int, ...]
_SHAPES: dict[int, Bounds] = {1: (1, 1, 1), 2: (1, 2, 1), 4: (2, 2, 1), 8: (2, 4, 1)}
_OLD_PODS: dict[int, Bounds] = {
    4: (2, 2, 1),
    8: (2, 4, 1),
    16: (4, 4, 1),
    32: (4, 8, 1),
    64: (8, 8, 1),
    128: (8, 16, 1),
    256: (16, 16, 1),
}
"""Host bounds by host count for v2 and v3, whose metadata gives none."""


@dataclass(frozen=True)
class Topology:
    """The part of a slice that a run uses. Bounds are the sides of a grid, as libtpu has them."""

    tpu: Tpu
    hosts: int
    nodes: int
    """Device nodes in use on each host."""
    chip_bounds: Bounds
    host_bounds: Bounds
    addresses: list[str]
    """HOST:PORT of each process, host by host."""

    @property
    def visible_chips(self) -> list[int]:
        """For one process that owns all the nodes. libtpu counts chips, and a 7x chip has two."""
        return list(range(math.prod(self.chip_bounds)))

    def without_other_hosts(self) -> dict[str, str]:
        """Variables that make one host of a pod a slice of its own."""
        if self.hosts > 1 or len(self.tpu.workers) <= 1:
            return {}
        return {
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_ACCELERATOR_TYPE": self.tpu.accelerator_type,
            "TPU_HOST_BOUNDS": "1,1,1",
            "TPU_CHIPS_PER_HOST_BOUNDS": as_text(self.chip_bounds),
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_WORKER_ID": "0",
        }

    def turned(self) -> Topology | None:
        """Two chips of a v5e or v6e lie along either axis, and only libtpu can tell which."""
        if self.tpu.generation not in ("v5e", "v6e") or self.nodes != 2 or self.hosts != 1:
            return None
        across, along, depth = self.chip_bounds
        return replace(self, chip_bounds=(along, across, depth))

    @property
    def bounds(self) -> Bounds:
        """Of all the devices."""
        chips = (a * b for a, b in zip(self.chip_bounds, self.host_bounds, strict=True))
        return (*chips, *_core_axis(self.tpu, self.nodes))


def counts(tpu: Tpu) -> list[int]:
    """The numbers of ranks that one host can be split into."""
    per_node = _devices_a_node(tpu)
    fits = {1, len(tpu.nodes) * per_node}
    return sorted(fits | {nodes * per_node for nodes in _SHAPES if nodes <= len(tpu.nodes)})


def split(
    request: DeviceRequest, hosts: Sequence[HostFacts], backend: str, fits: Sequence[int]
) -> tuple[Topology, list[list[ProcessPlan]], int]:
    """Also gives each host's processes, and how many devices they use. `fits` is from `counts`."""
    tpus = [host.tpu for host in hosts if host.tpu]
    tpu, is_pod = tpus[0], len(hosts) > 1
    devices = request.nprocs or len(tpu.nodes) * _devices_a_node(tpu) * len(hosts)
    if request.spmd and tpu.generation == "7x":  # A process cannot own half a chip.
        fits = [count for count in fits if count > 1]
    if is_pod:
        _check_slice(request, tpus, fits)
    elif devices not in fits:
        raise UsageError(
            f"--nprocs {devices} does not fit this host's TPU {tpu.generation}, which has "
            f"{phrases.count(max(fits), 'device')}. Use --nprocs {phrases.listed(fits, 'or')}, "
            f"or --device cpu to rehearse with {devices} ranks."
        )
    nodes = -(-devices // len(hosts) // _devices_a_node(tpu))
    threads = 1 if request.spmd else min(_devices_a_node(tpu), devices)
    siblings = 1 if request.spmd else nodes
    opened = max(nodes, 2) if tpu.generation == "7x" else nodes
    workers = [own.worker if is_pod else 0 for own in tpus]
    names = tpu.workers if is_pod else ["localhost"]
    addresses = [
        f"{names[worker]}:{port}"
        for worker, host in sorted(zip(workers, hosts, strict=True), key=lambda pair: pair[0])
        for port in host.ports[:siblings]
    ]
    processes = [
        [
            ProcessPlan(
                backend,
                "tpu",
                world_size=siblings * threads * len(hosts),
                host=worker,
                index=index,
                siblings=siblings,
                env={},
                rank=worker * siblings + index,
                threads=threads,
                spmd=request.spmd,
                address=host.address if is_pod else "127.0.0.1",
                chips=own.nodes[:opened] if siblings == 1 else [own.nodes[index]],
            )
            for index in range(siblings)
        ]
        for worker, own, host in zip(workers, tpus, hosts, strict=True)
    ]
    chips = _bounds(tpu.chip_bounds, nodes // math.prod(_core_axis(tpu, nodes)), _SHAPES)
    grid = _bounds(tpu.host_bounds, len(hosts), {1: (1, 1, 1), **_OLD_PODS})
    return Topology(tpu, len(hosts), nodes, chips, grid, addresses), processes, devices


def as_text(bounds: Bounds) -> str:
    return ",".join(map(str, bounds))


def _devices_a_node(tpu: Tpu) -> int:
    return 2 if tpu.generation in ("v2", "v3") else 1


def _core_axis(tpu: Tpu, nodes: int) -> Bounds:
    """Each of a 7x chip's two cores is a device node of its own."""
    return (2,) if tpu.generation == "7x" and nodes > 1 else ()


def _check_slice(request: DeviceRequest, tpus: Sequence[Tpu], fits: Sequence[int]) -> None:
    workers = tpus[0].workers
    if sorted(tpu.worker for tpu in tpus) != list(range(len(workers))):
        raise UsageError(
            f"These hosts are workers {', '.join(str(tpu.worker) for tpu in tpus)} of a slice of "
            f"{phrases.count(max(len(workers), 1), 'host')}. A TPU run needs every host of one "
            "slice exactly once (--hosts auto), or one alone (--hosts local)."
        )
    total = sum(len(tpu.nodes) * _devices_a_node(tpu) for tpu in tpus)
    if request.nprocs not in (None, total):
        raise UsageError(
            f"--nprocs {request.nprocs} does not fit this slice, whose {len(tpus)} hosts have "
            f"{total} devices and start together. Use --nprocs {total}, or --hosts local with "
            f"--nprocs {phrases.listed(fits, 'or')}."
        )


def _bounds(announced: str, count: int, usual: dict[int, Bounds]) -> Bounds:
    """Trust what the host announces only if it adds up: Colab announces four chips for one."""
    parts = announced.split(",")
    if len(parts) == 3 and all(part.strip().isdecimal() for part in parts):
        bounds = tuple(map(int, parts))
        if math.prod(bounds) == count:
            return bounds
    if count not in usual:
        raise UsageError(
            f"The TPU's shape is unknown: {announced!r} does not describe {count} parts. Set "
            "TPU_HOST_BOUNDS and TPU_CHIPS_PER_HOST_BOUNDS, or use --hosts local --nprocs 1."
        )
    return usual[count]
