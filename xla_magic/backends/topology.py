"""Splits the chips of a host or a slice into processes, whatever the host has preset.

A *slice* is the TPUs of the hosts that start together. A *node* is a file in /dev that one process
opens, and a *device* is what one rank gets. Mostly, a chip is one node and one device. But a v2 or
v3 node has two devices, and a 7x chip has two nodes. *Bounds* are the sides of a grid, as libtpu
has them: the eight chips of a v5e host are (2, 4, 1).
"""

import copy
import math
from collections.abc import Sequence

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.protocol.hosts import DeviceRequest, HostFacts, ProcessPlan, Tpu

Bounds = tuple[int, ...]
Hosts = Sequence[HostFacts]


class Topology:
    """The part of a slice that a run uses. Making one refuses a request that does not fit.

    `fits` is those of `counts` that the backend supports. On a host that the run shares with
    others, its nodes begin at `first_node`.
    """

    def __init__(
        self, request: DeviceRequest, hosts: Hosts, fits: list[int], first_node: int | None
    ) -> None:
        self._tpus = [host.tpu for host in hosts if host.tpu]
        self.tpu = tpu = self._tpus[0]
        self.first_node = first_node
        self.devices = _count_devices(request, self._tpus, fits)
        self.nodes = math.ceil(self.devices / len(hosts) / devices_per_node(tpu))
        """How many nodes it uses on each host."""
        self._cores = (2,) if tpu.generation == "7x" and self.nodes > 1 else ()
        """The fourth axis of a 7x, whose chips have a node for each of their two cores."""
        self.chip_bounds = _bounds(tpu.chip_bounds, self.nodes // math.prod(self._cores))
        # Two hosts may lie along any axis.
        self.host_bounds = _bounds(tpu.host_bounds, len(hosts), may_guess=len(hosts) != 2)
        names = tpu.workers if len(hosts) > 1 else ["localhost"]
        self.addresses: list[str] = []
        """HOST:PORT of each process, host by host."""
        for number, position in enumerate(sorted(range(len(hosts)), key=self.worker)):
            ports = hosts[position].ports[first_node:][: 1 if request.spmd else self.nodes]
            self.addresses += [f"{names[number]}:{port}" for port in ports]

    def worker(self, position: int) -> int:
        """Give a host's number in its slice. One host of a pod that works alone is number 0."""
        return self._tpus[position].worker if len(self._tpus) > 1 else 0

    def nodes_of(self, position: int, process: ProcessPlan) -> list[str]:
        """Name the nodes that a process opens on the host at this position."""
        nodes = self._tpus[position].nodes[self.first_node :]
        if process.siblings > 1:
            return [nodes[process.index]]
        least = 2 if self.tpu.generation == "7x" else 1  # It opens the whole chip.
        return nodes[: max(self.nodes, least)]

    def without_other_hosts(self) -> dict[str, str]:
        """Give the variables that make one host of a pod a slice of its own."""
        if len(self._tpus) > 1 or len(self.tpu.workers) <= 1:
            return {}
        return {
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_ACCELERATOR_TYPE": self.tpu.accelerator_type,
            "TPU_HOST_BOUNDS": "1,1,1",
            "TPU_CHIPS_PER_HOST_BOUNDS": as_text(self.chip_bounds),
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_WORKER_ID": "0",
        }

    @property
    def may_be_turned(self) -> bool:
        """Only libtpu can tell along which axis two v5e or v6e chips lie."""
        return self.tpu.generation in ("v5e", "v6e") and self.nodes == 2 and len(self._tpus) == 1

    def turned(self) -> "Topology":
        across, along, depth = self.chip_bounds
        turned = copy.copy(self)
        turned.chip_bounds = (along, across, depth)
        return turned

    @property
    def bounds(self) -> Bounds:
        """The grid of all its devices, over all hosts."""
        chips = (a * b for a, b in zip(self.chip_bounds, self.host_bounds, strict=True))
        return (*chips, *self._cores)


def counts(tpu: Tpu) -> list[int]:
    """List the numbers of ranks that one host can be split into."""
    fits = {1, len(tpu.nodes) * devices_per_node(tpu)}
    for nodes in (1, 2, 4, 8):
        if nodes < len(tpu.nodes):
            fits.add(nodes * devices_per_node(tpu))
    return sorted(fits)


def as_text(bounds: Bounds) -> str:
    return ",".join(map(str, bounds))


def devices_per_node(tpu: Tpu) -> int:
    return 2 if tpu.generation in ("v2", "v3") else 1


def _count_devices(request: DeviceRequest, tpus: Sequence[Tpu], fits: list[int]) -> int:
    """Say how many devices the run gets: a part of one host, or the whole of a slice."""
    tpu = tpus[0]
    total = sum(len(other.nodes) * devices_per_node(other) for other in tpus)
    devices = request.nprocs or total
    if request.spmd and tpu.generation == "7x":  # A process cannot own half a chip.
        fits = [count for count in fits if count > 1]
    if len(tpus) == 1:
        if devices not in fits:
            raise UsageError(
                f"--nprocs {devices} does not fit this host's TPU {tpu.generation}, which has "
                f"{phrases.count(max(fits), 'device')}. Use --nprocs {phrases.listed(fits, 'or')}, "
                f"or --device cpu to rehearse with {devices} ranks."
            )
    elif sorted(other.worker for other in tpus) != list(range(len(tpu.workers))):
        raise UsageError(
            f"These hosts are workers {', '.join(str(other.worker) for other in tpus)} of a slice "
            f"of {phrases.count(max(len(tpu.workers), 1), 'host')}. A TPU run needs every host of "
            "one slice exactly once (--hosts auto), or one alone (--hosts local)."
        )
    elif any(len(other.nodes) != len(tpu.nodes) for other in tpus):
        counts = phrases.listed([len(other.nodes) for other in tpus])
        raise UsageError(f"The hosts of a slice must be alike, but these show {counts} chips.")
    elif devices != total:
        raise UsageError(
            f"--nprocs {devices} does not fit this slice, whose {len(tpus)} hosts have {total} "
            f"devices and start together. Use --nprocs {total}, or --hosts local with "
            f"--nprocs {phrases.listed(fits, 'or')}."
        )
    return devices


def _bounds(announced: str, count: int, *, may_guess: bool = True) -> Bounds:
    """Trust what the host announces only if it adds up: Colab announces four chips for one.

    The usual grid is flat and as square as can be. For v2 and v3, the metadata gives no other.
    """
    sides = [int(part) for part in announced.split(",") if part.strip().isdecimal()]
    if len(sides) == 3 and math.prod(sides) == count:
        return tuple(sides)
    if count.bit_count() != 1 or not may_guess:
        raise UsageError(
            f"The TPU's shape is unknown: {announced!r} does not describe {count} parts. Set "
            "TPU_HOST_BOUNDS and TPU_CHIPS_PER_HOST_BOUNDS, or use --hosts local --nprocs 1."
        )
    across = 2 ** (int(math.log2(count)) // 2)
    return across, count // across, 1
