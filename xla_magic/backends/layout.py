"""Decides which processes each host runs, without touching a device.

A *layout* is the processes of one run. A *slot* is a place where a run fits, with its layout: for
`--nprocs 2`, a host of eight chips has four slots, so that four runs can go side by side.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from xla_magic import phrases
from xla_magic.backends import registry, topology
from xla_magic.backends.backend import Backend
from xla_magic.backends.topology import Hosts, Topology
from xla_magic.errors import UsageError
from xla_magic.protocol.hosts import STORE_PORTS, DeviceName, DeviceRequest, HostFacts, ProcessPlan

_MOST_CPU_RANKS = 64
"""The limit for each host."""
_CPU_DEVICES = 8
"""As many as a Kaggle TPU has, so that a rehearsal runs the same items together."""
Processes = list[list[ProcessPlan]]
"""Each host's processes."""


@dataclass(frozen=True)
class Layout:
    hardware: str
    processes: Processes
    devices: int
    """What --nprocs counts. Under SPMD that is more than the ranks."""
    warnings: list[str]
    alternative: Processes | None
    """The same processes with the chips turned, for when libtpu rejects their mesh."""

    def turned(self) -> Layout:
        if self.alternative is None:
            return self
        return replace(self, processes=self.alternative, alternative=self.processes)

    @property
    def first(self) -> ProcessPlan:
        return self.processes[0][0]

    @property
    def backend(self) -> Backend:
        return registry.named(self.first.backend)


def plan(request: DeviceRequest, hosts: Hosts, first_node: int | None = None) -> Layout:
    """Plan a run. On a TPU host that it shares, `first_node` says where its chips begin."""
    first = hosts[0]
    backend, device = registry.choose(request, first)
    _check_backend(backend, device, hosts)
    if request.data_parallel and backend.supports_spmd:
        request = replace(request, spmd=True)
    elif request.data_parallel and device == "cpu":
        request = replace(request, nprocs=request.nprocs or len(hosts))
    if device == "tpu" and first.tpu:
        chips = Topology(request, hosts, backend.rank_counts(first.tpu), first_node)
        devices = chips.devices
        hardware = f"TPU {first.tpu.generation}"
    else:
        chips = None
        devices = _count_devices(request, hosts, device)
        hardware = device.upper()
    if devices > 1 and not request.spmd:
        _check_separate_ranks(request, first, backend, devices)
    details = [backend.label]
    if request.spmd or request.data_parallel:
        mode = "data parallel on" if request.data_parallel else "SPMD over"
        details.append(f"{mode} {phrases.count(devices, 'device')}")
    if len(hosts) > 1:
        details.append(phrases.count(len(hosts), "host"))
    share = devices // len(hosts)
    processes = _processes(request, hosts, share, chips)
    alternative = None
    if chips and chips.may_be_turned:
        alternative = _processes(request, hosts, share, chips.turned())
    warnings = _warnings(request, hosts, backend, device)
    return Layout(f"{hardware} ({', '.join(details)})", processes, devices, warnings, alternative)


def _check_backend(backend: Backend, device: DeviceName, hosts: Hosts) -> None:
    tpu = hosts[0].tpu
    if device == "tpu" and not all(host.tpu for host in hosts):
        raise UsageError(
            "--device tpu: no TPU chips were found. On Kaggle or Colab, choose a TPU in the "
            "session's settings. To rehearse here, use --device cpu."
        )
    if obstacle := backend.obstacle(hosts[0].versions, device):
        raise UsageError(f"{obstacle.why}. Fix it with:\n    {obstacle.fix}")
    if device == "tpu" and tpu and not backend.rank_counts(tpu):
        raise UsageError(
            f"{backend.label} does not support TPU {tpu.generation}. Use --device cpu, or an "
            "environment with torch_xla."
        )


def _check_separate_ranks(
    request: DeviceRequest, host: HostFacts, backend: Backend, devices: int
) -> None:
    if request.data_parallel:
        raise UsageError(
            f"--data-parallel needs torch_xla to split batches over {devices} devices, and this "
            f"run uses {backend.label}. Add --nprocs 1 to use one device. For all of them, drop "
            "the flag and use DistributedDataParallel (DDP) or Accelerate in the cell."
        )
    if host.environment.env.get("XLA_USE_SPMD") == "1":
        raise UsageError(
            "SPMD is on in the notebook (XLA_USE_SPMD=1), and needs one process for each host. "
            "Add --spmd, or --env XLA_USE_SPMD=0 for separate ranks."
        )


def _count_devices(request: DeviceRequest, hosts: Hosts, device: DeviceName) -> int:
    """Say how many GPUs or CPU devices the run gets. Each host gives the same number."""
    if device == "cuda":
        total = request.nprocs or hosts[0].gpus * len(hosts)
        most = min(host.gpus for host in hosts)
        if not 0 < total <= most * len(hosts):
            way_out = f"--nprocs {most * len(hosts)} or " if most else ""
            raise UsageError(f"Found {phrases.count(most, 'GPU')} here. Use {way_out}--device cpu.")
    else:
        total = request.nprocs or _cpu_devices(hosts[0], default=2) * len(hosts)
        if total > _MOST_CPU_RANKS * len(hosts):
            raise UsageError(
                f"--nprocs {total} is too many: a host runs at most {_MOST_CPU_RANKS} ranks on "
                "CPU, each of them a process. Ask for fewer."
            )
    if total % len(hosts):
        fits = (total // len(hosts) + 1) * len(hosts)
        raise UsageError(
            f"--nprocs {total} does not divide evenly over {len(hosts)} hosts. Try --nprocs {fits}."
        )
    return total


def _processes(
    request: DeviceRequest, hosts: Hosts, share: int, chips: Topology | None
) -> Processes:
    """Plan the processes for `share` devices on each host. Under SPMD, one process has them all."""
    backend, device = registry.choose(request, hosts[0])
    ranks = 1 if request.spmd else share
    threads = min(topology.devices_per_node(chips.tpu), ranks) if chips else 1
    siblings = ranks // threads
    processes: Processes = [[] for _ in hosts]
    for position, host in enumerate(hosts):
        number = chips.worker(position) if chips else position
        for index in range(siblings):
            process = ProcessPlan(
                backend.name,
                device,
                world_size=ranks * len(hosts),
                host=number,
                index=index,
                siblings=siblings,
                env={"CPU_NUM_DEVICES": str(share // ranks)} if device == "cpu" else {},
                rank=number * siblings + index,
                threads=threads,
                spmd=request.spmd,
                address=host.address if len(hosts) > 1 else "127.0.0.1",
            )
            if chips:
                process = replace(process, chips=chips.nodes_of(position, process))
                process = backend.on_tpu(process, chips)
            processes[position].append(process)
    return processes


def _cpu_devices(host: HostFacts, default: int) -> int:
    text = host.environment.env.get("CPU_NUM_DEVICES", "").strip() or str(default)
    if not text.isdecimal() or int(text) < 1:
        raise UsageError(f"CPU_NUM_DEVICES is {text!r}. Make it 1 or more, or give --nprocs.")
    return int(text)


def _warnings(
    request: DeviceRequest, hosts: Hosts, backend: Backend, device: DeviceName
) -> list[str]:
    first = hosts[0]
    texts = []
    if not request.backend:
        texts += backend.warnings_as_default(first)
    if device == "cpu" and not request.device:
        if first.tpu:
            texts.append(
                "This runs on CPU, since TorchTPU is not installed. For the TPU, drop --backend."
            )
        elif first.environment.env.get("PJRT_DEVICE") == "TPU":
            texts.append("PJRT_DEVICE is TPU, but no TPU chips were found, so this runs on CPU.")
        elif first.gpus:
            texts.append("This runs on CPU. For the GPUs, add --backend torch.")
    if device == "cpu" and request.spmd and len(hosts) > 1:
        texts.append("On CPU, each host's SPMD mesh is its own: no tensor is shared between hosts.")
    return texts


@dataclass(frozen=True)
class Slot:
    hosts: tuple[int, ...]
    """Indices into the run's hosts."""
    layout: Layout
    devices: tuple[str, ...]
    """The devices that it takes on each of those hosts."""


def plan_slots(request: DeviceRequest, hosts: Hosts) -> list[Slot]:
    """List the slots in the order to try them. Hosts take turns, so that all are used."""
    if request.parallel:
        request = replace(request, nprocs=request.nprocs or 1)
    elif len(hosts) > 1:
        whole = plan(request, hosts)
        chips = {chip for row in whole.processes for process in row for chip in process.chips}
        return [Slot(tuple(range(len(hosts))), whole, tuple(chips))]
    by_host = [_slots_of_host(request, host, number) for number, host in enumerate(hosts)]
    return [slot for turn in zip(*by_host, strict=False) for slot in turn]


def _slots_of_host(request: DeviceRequest, host: HostFacts, number: int) -> list[Slot]:
    alone = plan(request, [host])
    device = alone.first.device
    if device == "tpu" and host.tpu:
        devices = host.tpu.nodes
        size = sum(len(process.chips) for process in alone.processes[0])
        if not alone.backend.shares_a_host or host.tpu.generation == "7x":
            size = len(devices)  # On 7x, two runs could else get the two nodes of one chip.
    else:
        devices = _gpus_or_cpus(request, host, device)
        size = alone.devices
    starts = range(0, len(devices) - size + 1, size)[:STORE_PORTS]
    if len(starts) < 2:
        return [Slot((number,), alone, tuple(devices))]
    slots = []
    for start in starts:
        taken = tuple(devices[start : start + size])
        layout = alone
        if device == "tpu":
            layout = plan(request, [host], first_node=start)
        elif device == "cuda" and start:
            env = alone.first.env | {"CUDA_VISIBLE_DEVICES": ",".join(taken)}
            moved = [replace(process, env=env) for process in alone.processes[0]]
            layout = replace(alone, processes=[moved])
        slots.append(Slot((number,), layout, taken))
    return slots


def _gpus_or_cpus(request: DeviceRequest, host: HostFacts, device: DeviceName) -> list[str]:
    """Name the devices that runs take turns on. CPUs count only under --parallel."""
    if device == "cuda":
        visible = host.environment.env.get("CUDA_VISIBLE_DEVICES")
        names = visible.split(",") if visible else map(str, range(host.gpus))
        return [name.strip() for name in names][: host.gpus]
    count = _cpu_devices(host, _CPU_DEVICES) if request.parallel else 0
    return [f"cpu:{index}" for index in range(min(count, _MOST_CPU_RANKS))]
