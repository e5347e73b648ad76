"""Decides which processes each host runs, without touching a device.

A *layout* is the processes of one run. A *slot* is a place where a run fits, with its layout: for
`--nprocs 2`, a host of eight chips has four slots, so that four runs can go side by side.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from xla_magic import phrases
from xla_magic.backends import registry, topology
from xla_magic.backends.backend import Backend
from xla_magic.backends.request import DeviceRequest
from xla_magic.errors import UsageError
from xla_magic.protocol.hosts import STORE_PORTS, DeviceName, HostFacts, ProcessPlan, Tpu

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
    warnings: list[str] = field(default_factory=list)
    alternative: Processes | None = None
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


def plan(
    request: DeviceRequest, hosts: Sequence[HostFacts], first_node: int | None = None
) -> Layout:
    """Plan a run. On a TPU host that it shares, `first_node` says where its chips begin."""
    first = hosts[0]
    backend, device = registry.choose(request, first)
    if device == "tpu" and not all(host.tpu for host in hosts):
        raise UsageError(
            "--device tpu: no TPU chips were found. On Kaggle or Colab, choose a TPU in the "
            "session's settings. To rehearse here, use --device cpu."
        )
    if obstacle := backend.obstacle(first.versions, device):
        raise UsageError(f"{obstacle.why}. Fix it with:\n    {obstacle.fix}")
    if request.data_parallel and backend.supports_spmd:
        request = replace(request, spmd=True)
    elif request.data_parallel and device == "cpu":
        request = replace(request, nprocs=request.nprocs or len(hosts))
    if device == "tpu" and first.tpu:
        layout = _plan_on_tpu(request, hosts, backend, first.tpu, first_node)
    else:
        layout = _plan_evenly(request, hosts, backend, device)
    devices = layout.devices
    if request.data_parallel and not request.spmd and devices > 1:
        raise UsageError(
            f"--data-parallel needs torch_xla to split batches over {devices} devices, and this "
            f"run uses {backend.label}. Add --nprocs 1 to use one device. For all of them, drop "
            "the flag and use DistributedDataParallel (DDP) or Accelerate in the cell."
        )
    if first.environment.env.get("XLA_USE_SPMD") == "1" and not request.spmd and devices > 1:
        raise UsageError(
            "SPMD is on in the notebook (XLA_USE_SPMD=1), and needs one process for each host. "
            "Add --spmd, or --env XLA_USE_SPMD=0 for separate ranks."
        )
    details = [backend.label]
    if request.data_parallel:
        details.append(f"data parallel on {phrases.count(devices, 'device')}")
    elif request.spmd:
        details.append(f"SPMD over {phrases.count(devices, 'device')}")
    if len(hosts) > 1:
        details.append(phrases.count(len(hosts), "host"))
    hardware = f"{layout.hardware} ({', '.join(details)})"
    return replace(layout, hardware=hardware, warnings=_warnings(request, hosts, backend, device))


def rank_counts(backend: Backend, tpu: Tpu) -> list[int]:
    return backend.rank_counts(tpu.generation, topology.counts(tpu))


def _plan_on_tpu(
    request: DeviceRequest,
    hosts: Sequence[HostFacts],
    backend: Backend,
    tpu: Tpu,
    first_node: int | None,
) -> Layout:
    fits = rank_counts(backend, tpu)
    if not fits:
        able = next(other for other in registry.BACKENDS if "tpu" in other.devices)
        raise UsageError(
            f"{backend.label} does not support TPU {tpu.generation}. Use --device cpu, or an "
            f"environment with {able.label}."
        )
    chosen = topology.choose(request, hosts, fits, first_node)
    threads = 1 if request.spmd else min(topology.devices_per_node(tpu), chosen.devices)

    def processes_in(shape: topology.Topology) -> Processes:
        processes = _processes(request, hosts, shape.nodes, threads)
        for host, row in zip(hosts, processes, strict=True):
            for index, process in enumerate(row):
                placed = replace(process, chips=shape.nodes_of(host, process))
                row[index] = backend.on_tpu(placed, shape)
        return processes

    turned = chosen.turned()
    alternative = processes_in(turned) if turned else None
    return Layout(f"TPU {tpu.generation}", processes_in(chosen), chosen.devices, [], alternative)


def _plan_evenly(
    request: DeviceRequest, hosts: Sequence[HostFacts], backend: Backend, device: DeviceName
) -> Layout:
    if device == "cuda":
        usual = hosts[0].gpus
        most = min(host.gpus for host in hosts)
    else:
        usual = request.nprocs or _cpu_devices(hosts[0], default=2)
        most = _MOST_CPU_RANKS
    total = request.nprocs or usual * len(hosts)
    if device == "cuda" and not 0 < total <= most * len(hosts):
        way_out = f"--nprocs {most * len(hosts)} or " if most else ""
        raise UsageError(f"Found {phrases.count(most, 'GPU')} here. Use {way_out}--device cpu.")
    if total > most * len(hosts):
        raise UsageError(
            f"--nprocs {total} is too many: a host runs at most {most} ranks on CPU, each of them "
            "a process. Ask for fewer."
        )
    if total % len(hosts):
        fits = (total // len(hosts) + 1) * len(hosts)
        raise UsageError(
            f"--nprocs {total} does not divide evenly over {len(hosts)} hosts. Try --nprocs {fits}."
        )
    share = total // len(hosts)
    devices_per_process = share if request.spmd else 1
    processes = []
    for row in _processes(request, hosts, share):
        processes.append([backend.on_cpu_or_gpu(process, devices_per_process) for process in row])
    return Layout(device.upper(), processes, total)


def _processes(
    request: DeviceRequest, hosts: Sequence[HostFacts], per_host: int, threads: int = 1
) -> Processes:
    """Number this many processes on each host. Under SPMD, one takes the place of them all."""
    backend, device = registry.choose(request, hosts[0])
    siblings = 1 if request.spmd else per_host
    processes: Processes = [[] for _ in hosts]
    for position, host in enumerate(hosts):
        number = topology.worker(host, hosts) if device == "tpu" else position
        for index in range(siblings):
            process = ProcessPlan(
                backend.name,
                device,
                world_size=siblings * threads * len(hosts),
                host=number,
                index=index,
                siblings=siblings,
                env={},
                rank=number * siblings + index,
                threads=threads,
                spmd=request.spmd,
                address=host.address if len(hosts) > 1 else "127.0.0.1",
            )
            processes[position].append(process)
    return processes


def _cpu_devices(host: HostFacts, default: int) -> int:
    text = host.environment.env.get("CPU_NUM_DEVICES", "").strip() or str(default)
    if not text.isdecimal() or int(text) < 1:
        raise UsageError(f"CPU_NUM_DEVICES is {text!r}. Make it 1 or more, or give --nprocs.")
    return int(text)


def _warnings(
    request: DeviceRequest, hosts: Sequence[HostFacts], backend: Backend, device: DeviceName
) -> list[str]:
    first = hosts[0]
    texts = backend.warnings(request, first, device)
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


def plan_slots(request: DeviceRequest, hosts: Sequence[HostFacts]) -> list[Slot]:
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
