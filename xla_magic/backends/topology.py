"""Splits the chips of a host or a slice into processes, whatever the host has preset.

A *slice* is the TPUs of the hosts that start together. A *node* is a file in /dev that one process
opens, and a *device* is what one rank gets. Mostly, a chip is one node and one device. But a v2 or
v3 node has two devices, and a 7x chip has two nodes. *Bounds* are the sides of a grid, as libtpu
has them: the eight chips of a v5e host are (2, 4, 1).
"""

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
_POD_SHAPES: dict[int, Bounds] = {
    1: (1, 1, 1),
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
    """The part of a slice that a run uses."""

    tpu: Tpu
    hosts: int
    devices: int
    """How many devices it uses on all hosts together."""
    nodes: int
    """How many nodes it uses on each host."""
    chip_bounds: Bounds
    host_bounds: Bounds
    addresses: list[str]
    """HOST:PORT of each process, host by host."""
    first_node: int | None
    """Where its nodes begin on a host that it shares with other runs, or else None."""

    def nodes_of(self, host: HostFacts, process: ProcessPlan) -> list[str]:
        """Name the nodes that a process opens on its host."""
        assert host.tpu
        nodes = host.tpu.nodes[self.first_node :]
        if process.siblings > 1:
            return [nodes[process.index]]
        least = 2 if self.tpu.generation == "7x" else 1  # It opens the whole chip.
        return nodes[: max(self.nodes, least)]

    def without_other_hosts(self) -> dict[str, str]:
        """Give the variables that make one host of a pod a slice of its own."""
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
        """Swap the axes of two v5e or v6e chips, as only libtpu can tell along which they lie."""
        if self.tpu.generation not in ("v5e", "v6e") or self.nodes != 2 or self.hosts != 1:
            return None
        across, along, depth = self.chip_bounds
        return replace(self, chip_bounds=(along, across, depth))

    @property
    def bounds(self) -> Bounds:
        """The grid of all its devices, over all hosts."""
        chips = (a * b for a, b in zip(self.chip_bounds, self.host_bounds, strict=True))
        return (*chips, *_core_axis(self.tpu, self.nodes))


def counts(tpu: Tpu) -> list[int]:
    """List the numbers of ranks that one host can be split into."""
    per_node = devices_per_node(tpu)
    fits = {1, len(tpu.nodes) * per_node}
    return sorted(fits | {nodes * per_node for nodes in _SHAPES if nodes <= len(tpu.nodes)})


def choose(
    request: DeviceRequest, hosts: Sequence[HostFacts], fits: Sequence[int], first_node: int | None
) -> Topology:
    """Choose the chips for a request. `fits` is those of `counts` that the backend supports."""
    tpus = [host.tpu for host in hosts if host.tpu]
    tpu = tpus[0]
    devices = request.nprocs or len(tpu.nodes) * devices_per_node(tpu) * len(hosts)
    if request.spmd and tpu.generation == "7x":  # A process cannot own half a chip.
        fits = [count for count in fits if count > 1]
    if len(hosts) > 1:
        _check_slice(request, tpus, fits)
    elif devices not in fits:
        raise UsageError(
            f"--nprocs {devices} does not fit this host's TPU {tpu.generation}, which has "
            f"{phrases.count(max(fits), 'device')}. Use --nprocs {phrases.listed(fits, 'or')}, "
            f"or --device cpu to rehearse with {devices} ranks."
        )
    nodes = math.ceil(devices / len(hosts) / devices_per_node(tpu))
    processes_per_host = 1 if request.spmd else nodes
    ports = {worker(host, hosts): host.ports[first_node:][:processes_per_host] for host in hosts}
    names = tpu.workers if len(hosts) > 1 else ["localhost"]
    addresses = [f"{name}:{port}" for number, name in enumerate(names) for port in ports[number]]
    chips = nodes // math.prod(_core_axis(tpu, nodes))
    chip_bounds = _bounds(tpu.chip_bounds, chips, _SHAPES)
    host_bounds = _bounds(tpu.host_bounds, len(hosts), _POD_SHAPES)
    return Topology(
        tpu, len(hosts), devices, nodes, chip_bounds, host_bounds, addresses, first_node
    )


def worker(host: HostFacts, hosts: Sequence[HostFacts]) -> int:
    """Give the host's number in its slice. One host of a pod that works alone is number 0."""
    return host.tpu.worker if host.tpu and len(hosts) > 1 else 0


def as_text(bounds: Bounds) -> str:
    return ",".join(map(str, bounds))


def devices_per_node(tpu: Tpu) -> int:
    return 2 if tpu.generation in ("v2", "v3") else 1


def _core_axis(tpu: Tpu, nodes: int) -> Bounds:
    """Give the fourth axis of a 7x, whose chips have a node for each of their two cores."""
    return (2,) if tpu.generation == "7x" and nodes > 1 else ()


def _check_slice(request: DeviceRequest, tpus: Sequence[Tpu], fits: Sequence[int]) -> None:
    workers = tpus[0].workers
    if sorted(tpu.worker for tpu in tpus) != list(range(len(workers))):
        raise UsageError(
            f"These hosts are workers {', '.join(str(tpu.worker) for tpu in tpus)} of a slice of "
            f"{phrases.count(max(len(workers), 1), 'host')}. A TPU run needs every host of one "
            "slice exactly once (--hosts auto), or one alone (--hosts local)."
        )
    total = sum(len(tpu.nodes) * devices_per_node(tpu) for tpu in tpus)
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
