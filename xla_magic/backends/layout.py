"""Decides which processes each host runs. Pure: options and facts in, plans out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from xla_magic import phrases
from xla_magic.backends import tpu_layout
from xla_magic.errors import UsageError
from xla_magic.machine import packages
from xla_magic.options import Options
from xla_magic.protocol.hosts import BackendName, DeviceName, HostFacts, ProcessPlan

MOST_CPU_RANKS = 64
"""For each host."""


@dataclass(frozen=True)
class Layout:
    hardware: str
    processes: list[list[ProcessPlan]]
    """By host."""
    devices: int
    """What --nprocs counts. Under SPMD that is more than the ranks."""
    warnings: list[str] = field(default_factory=list)

    @property
    def first(self) -> ProcessPlan:
        return self.processes[0][0]


def choose(options: Options, facts: HostFacts) -> tuple[BackendName, DeviceName]:
    wants_xla = "torch_xla" in facts.versions or options.spmd
    backend = options.backend
    if backend is None and options.device == "cuda":
        backend = "torch"
    if backend is None and facts.tpu and options.device != "cpu":
        backend = "torch" if "torch_tpu" in facts.versions and not wants_xla else "xla"
    backend = backend or ("xla" if wants_xla else "torch")
    if options.device:
        return backend, options.device
    if facts.tpu and (backend == "xla" or "torch_tpu" in facts.versions):
        return backend, "tpu"
    return backend, "cuda" if facts.gpus and backend == "torch" else "cpu"


def plan(options: Options, hosts: Sequence[HostFacts]) -> Layout:
    first = hosts[0]
    backend, device = choose(options, first)
    if device == "cuda" and (backend == "xla" or options.spmd):
        raise UsageError("torch_xla no longer runs on CUDA. Use --backend torch, without --spmd.")
    if device == "tpu" and not all(host.tpu for host in hosts):
        raise UsageError(
            "--device tpu: no TPU chips were found. On Kaggle or Colab, choose a TPU in the "
            "session's settings. To rehearse here, use --device cpu."
        )
    if problem := packages.problem(first.versions, backend, device):
        raise UsageError(f"{problem[0]}. Fix it with:\n    {problem[1]}")
    if device == "tpu":
        hardware, processes, devices = tpu_layout.plan(options, hosts, backend)
    else:
        processes, devices = _plan_evenly(options, hosts, backend, device)
        hardware = device.upper()
    if first.environment.env.get("XLA_USE_SPMD") == "1" and not options.spmd and devices > 1:
        raise UsageError(
            "SPMD is on in the notebook (XLA_USE_SPMD=1), and needs one process for each host. "
            "Add --spmd, or --env XLA_USE_SPMD=0 for separate ranks."
        )
    details = [
        "torch_xla" if backend == "xla" else "plain PyTorch",
        f"SPMD over {phrases.count(devices, 'device')}" if options.spmd else "",
        phrases.count(len(hosts), "host") if len(hosts) > 1 else "",
    ]
    hardware += f" ({', '.join(filter(None, details))})"
    return Layout(hardware, processes, devices, _warnings(options, hosts, backend, device))


def _plan_evenly(
    options: Options, hosts: Sequence[HostFacts], backend: BackendName, device: DeviceName
) -> tuple[list[list[ProcessPlan]], int]:
    total = options.nprocs or _default_count(hosts[0], device) * len(hosts)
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
    siblings = 1 if options.spmd else share
    env: dict[str, str | None] = {"CPU_NUM_DEVICES": str(share // siblings)}
    return [
        [
            ProcessPlan(
                backend,
                device,
                world_size=siblings * len(hosts),
                host=number,
                index=index,
                siblings=siblings,
                env=env if backend == "xla" else {},
                rank=number * siblings + index,
                spmd=options.spmd,
                address=host.address if len(hosts) > 1 else "127.0.0.1",
            )
            for index in range(siblings)
        ]
        for number, host in enumerate(hosts)
    ], total


def _default_count(host: HostFacts, device: DeviceName) -> int:
    if device == "cuda":
        return host.gpus
    text = host.environment.env.get("CPU_NUM_DEVICES", "").strip() or "2"
    if not text.isdecimal() or int(text) < 1:
        raise UsageError(f"CPU_NUM_DEVICES is {text!r}. Make it 1 or more, or give --nprocs.")
    return int(text)


def _warnings(
    options: Options, hosts: Sequence[HostFacts], backend: BackendName, device: DeviceName
) -> list[str]:
    first, found = hosts[0], []
    if backend == "torch" and not options.backend and "torch_xla" not in first.versions:
        found.append(
            "torch_xla is not installed, so this runs on plain PyTorch. --backend torch says so "
            f"for good; for XLA: {packages.INSTALL_PAIR}"
        )
    if device == "cpu" and not options.device:
        if first.tpu:
            found.append("This runs on CPU: plain PyTorch needs torch_tpu to use the TPU.")
        elif first.environment.env.get("PJRT_DEVICE") == "TPU":
            found.append("PJRT_DEVICE is TPU, but no TPU chips were found, so this runs on CPU.")
        elif first.gpus:
            found.append("This runs on CPU. For the GPUs, add --backend torch.")
    if device == "cpu" and options.spmd and len(hosts) > 1:
        found.append("On CPU, each host's SPMD mesh is its own: no tensor is shared between hosts.")
    return found
