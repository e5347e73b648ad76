"""Decides which processes each host runs, and cuts hosts into slots for runs side by side. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from xla_magic import phrases
from xla_magic.backends import registry, topology
from xla_magic.backends.backend import Backend
from xla_magic.backends.request import DeviceRequest
from xla_magic.errors import UsageError
from xla_magic.protocol.hosts import STORE_PORTS, DeviceName, HostFacts, ProcessPlan, Tpu

MOST_CPU_RANKS = 64
"""For each host."""
_CPU_DEVICES = 8
"""As many as a Kaggle TPU has, so that a rehearsal runs the same items together."""


@dataclass(frozen=True)
class Layout:
    hardware: str
    processes: list[list[ProcessPlan]]
    """By host."""
    devices: int
    """What --nprocs counts. Under SPMD that is more than the ranks."""
    warnings: list[str] = field(default_factory=list)
    alternative: list[list[ProcessPlan]] | None = None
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


def plan(request: DeviceRequest, hosts: Sequence[HostFacts]) -> Layout:
    first = hosts[0]
    backend, device = registry.choose(request, first)
    if device == "tpu" and not all(host.tpu for host in hosts):
        raise UsageError(
            "--device tpu: no TPU chips were found. On Kaggle or Colab, choose a TPU in the "
            "session's settings. To rehearse here, use --device cpu."
        )
    if obstacle := backend.obstacle(first.versions, device):
        raise UsageError(f"{obstacle.why}. Fix it with:\n    {obstacle.fix}")
    alternative = None
    if device == "tpu" and first.tpu:
        processes, alternative, devices = _plan_on_tpu(request, hosts, backend, first.tpu)
        hardware = f"TPU {first.tpu.generation}"
    else:
        processes, devices = _plan_evenly(request, hosts, backend, device)
        hardware = device.upper()
    if first.environment.env.get("XLA_USE_SPMD") == "1" and not request.spmd and devices > 1:
        raise UsageError(
            "SPMD is on in the notebook (XLA_USE_SPMD=1), and needs one process for each host. "
            "Add --spmd, or --env XLA_USE_SPMD=0 for separate ranks."
        )
    details = [
        backend.label,
        f"SPMD over {phrases.count(devices, 'device')}" if request.spmd else "",
        phrases.count(len(hosts), "host") if len(hosts) > 1 else "",
    ]
    hardware += f" ({', '.join(filter(None, details))})"
    return Layout(
        hardware, processes, devices, _warnings(request, hosts, backend, device), alternative
    )


def rank_counts(backend: Backend, tpu: Tpu) -> list[int]:
    return backend.rank_counts(tpu.generation, topology.counts(tpu))


def _plan_on_tpu(
    request: DeviceRequest, hosts: Sequence[HostFacts], backend: Backend, tpu: Tpu
) -> tuple[list[list[ProcessPlan]], list[list[ProcessPlan]] | None, int]:
    if not (fits := rank_counts(backend, tpu)):
        able = next(other for other in registry.BACKENDS if "tpu" in other.devices)
        raise UsageError(
            f"{backend.label} does not support TPU {tpu.generation}. Use --device cpu, or an "
            f"environment with {able.label}."
        )
    shape, processes, devices = topology.split(request, hosts, backend.name, fits)

    def completed(shape: topology.Topology) -> list[list[ProcessPlan]]:
        return [[backend.on_tpu(process, shape) for process in row] for row in processes]

    turned = shape.turned()
    return completed(shape), completed(turned) if turned else None, devices


def _plan_evenly(
    request: DeviceRequest, hosts: Sequence[HostFacts], backend: Backend, device: DeviceName
) -> tuple[list[list[ProcessPlan]], int]:
    total = request.nprocs or _default_count(hosts[0], device) * len(hosts)
    most = min(host.gpus for host in hosts) if device == "cuda" else MOST_CPU_RANKS
    if device == "cuda" and not 0 < total <= most * len(hosts):
        way_out = f"--nprocs {most * len(hosts)} or " if most else ""
        raise UsageError(f"Found {phrases.count(most, 'GPU')} here. Use {way_out}--device cpu.")
    if total > most * len(hosts):
        raise UsageError(
            f"--nprocs {total} is too many: a host runs at most {most} ranks on CPU, each of them "
            "a process. Ask for fewer."
        )
    if total % len(hosts):
        fits = total + -total % len(hosts)
        raise UsageError(
            f"--nprocs {total} does not divide evenly over {len(hosts)} hosts. Try --nprocs {fits}."
        )
    share = total // len(hosts)
    siblings = 1 if request.spmd else share
    processes = [
        [
            ProcessPlan(
                backend.name,
                device,
                world_size=siblings * len(hosts),
                host=number,
                index=index,
                siblings=siblings,
                env={},
                rank=number * siblings + index,
                spmd=request.spmd,
                address=host.address if len(hosts) > 1 else "127.0.0.1",
            )
            for index in range(siblings)
        ]
        for number, host in enumerate(hosts)
    ]
    own = share // siblings
    return [[backend.on_cpu_or_gpu(process, own) for process in row] for row in processes], total


def _default_count(host: HostFacts, device: DeviceName) -> int:
    return host.gpus if device == "cuda" else cpu_devices(host, 2)


def cpu_devices(host: HostFacts, default: int) -> int:
    text = host.environment.env.get("CPU_NUM_DEVICES", "").strip() or str(default)
    if not text.isdecimal() or int(text) < 1:
        raise UsageError(f"CPU_NUM_DEVICES is {text!r}. Make it 1 or more, or give --nprocs.")
    return int(text)


def _warnings(
    request: DeviceRequest, hosts: Sequence[HostFacts], backend: Backend, device: DeviceName
) -> list[str]:
    first = hosts[0]
    found = backend.warnings(request, first, device)
    if device == "cpu" and not request.device:
        if first.tpu:
            found.append(
                "This runs on CPU, since TorchTPU is not installed. For the TPU, drop --backend."
            )
        elif first.environment.env.get("PJRT_DEVICE") == "TPU":
            found.append("PJRT_DEVICE is TPU, but no TPU chips were found, so this runs on CPU.")
        elif first.gpus:
            found.append("This runs on CPU. For the GPUs, add --backend torch.")
    if device == "cpu" and request.spmd and len(hosts) > 1:
        found.append("On CPU, each host's SPMD mesh is its own: no tensor is shared between hosts.")
    return found


@dataclass(frozen=True)
class Slot:
    hosts: tuple[int, ...]
    """Indices into the run's hosts."""
    layout: Layout
    devices: tuple[str, ...]
    """On each of them."""


def plan_slots(request: DeviceRequest, hosts: Sequence[HostFacts]) -> list[Slot]:
    """The first is where a run goes if all are free. Hosts take turns, so that all are used."""
    if request.parallel:
        request = replace(request, nprocs=request.nprocs or 1)
    elif len(hosts) > 1:
        whole = plan(request, hosts)
        chips = {chip for row in whole.processes for own in row for chip in own.chips}
        return [Slot(tuple(range(len(hosts))), whole, tuple(chips))]
    by_host = [_of_host(request, host, number) for number, host in enumerate(hosts)]
    return [slot for turn in zip(*by_host, strict=False) for slot in turn]


def _of_host(request: DeviceRequest, host: HostFacts, number: int) -> list[Slot]:
    first = plan(request, [host])
    chips = tuple(chip for own in first.processes[0] for chip in own.chips)
    if first.first.device != "tpu" or not host.tpu:
        size, devices = first.devices, _gpus_or_cpus(request, host, first)
    elif first.backend.shares_a_host and host.tpu.generation != "7x":  # Its chips have two nodes.
        size, devices = len(chips), host.tpu.nodes
    else:
        return [Slot((number,), first, tuple(host.tpu.nodes))]
    starts = range(0, len(devices) - size + 1, size)[:STORE_PORTS]
    if len(starts) < 2:
        return [Slot((number,), first, tuple(devices))]
    return [
        Slot((number,), _moved(request, host, first, start, own), own)
        for start in starts
        for own in [tuple(devices[start : start + size])]
    ]


def _gpus_or_cpus(request: DeviceRequest, host: HostFacts, first: Layout) -> list[str]:
    env = host.environment.env
    if first.first.device == "cuda":
        visible = env.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(host.gpus)))
        return [own.strip() for own in visible.split(",")][: host.gpus]
    count = cpu_devices(host, _CPU_DEVICES) if request.parallel else 0
    return [f"cpu:{index}" for index in range(min(count, MOST_CPU_RANKS))]


def _moved(
    request: DeviceRequest, host: HostFacts, first: Layout, start: int, devices: tuple[str, ...]
) -> Layout:
    """`first` on the devices from `start` on, with ports of its own."""
    device = first.first.device
    if device == "cpu" or (device == "cuda" and not start):
        return first

    def move(process: ProcessPlan) -> ProcessPlan:
        if device == "cuda":
            return replace(process, env=process.env | {"CUDA_VISIBLE_DEVICES": ",".join(devices)})
        own = range(len(devices)) if process.spmd else [process.index]
        env = {
            "TPU_VISIBLE_CHIPS": ",".join(str(start + index) for index in own),
            "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        }
        return replace(process, env=process.env | env, chips=[devices[index] for index in own])

    own = plan(request, [replace(host, ports=host.ports[start:])])
    turned = own.alternative and [list(map(move, own.alternative[0]))]
    return replace(own, processes=[list(map(move, own.processes[0]))], alternative=turned)
