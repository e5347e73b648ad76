"""Cuts hosts into slots: sets of devices that can each hold a world of their own. Pure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from xla_magic.backends import layout
from xla_magic.backends.layout import Layout
from xla_magic.backends.request import DeviceRequest
from xla_magic.protocol.hosts import STORE_PORTS, HostFacts, ProcessPlan

_CPU_DEVICES = 8
"""As many as a Kaggle TPU has, so that a rehearsal runs the same items together."""


@dataclass(frozen=True)
class Slot:
    hosts: tuple[int, ...]
    """Indices into the run's hosts."""
    layout: Layout
    devices: tuple[str, ...]
    """On each of them."""


def plan(request: DeviceRequest, hosts: Sequence[HostFacts]) -> list[Slot]:
    """The first is where a run goes if all are free. Hosts take turns, so that all are used."""
    if request.parallel:
        request = replace(request, nprocs=request.nprocs or 1)
    elif len(hosts) > 1:
        whole = layout.plan(request, hosts)
        chips = {chip for row in whole.processes for own in row for chip in own.chips}
        return [Slot(tuple(range(len(hosts))), whole, tuple(chips))]
    by_host = [_of_host(request, host, number) for number, host in enumerate(hosts)]
    return [slot for turn in zip(*by_host, strict=False) for slot in turn]


def _of_host(request: DeviceRequest, host: HostFacts, number: int) -> list[Slot]:
    first = layout.plan(request, [host])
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
    count = layout.cpu_devices(host, _CPU_DEVICES) if request.parallel else 0
    return [f"cpu:{index}" for index in range(min(count, layout.MOST_CPU_RANKS))]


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

    own = layout.plan(request, [replace(host, ports=host.ports[start:])])
    turned = own.alternative and [list(map(move, own.alternative[0]))]
    return replace(own, processes=[list(map(move, own.processes[0]))], alternative=turned)
