"""libtpu's topology variables for each process, whatever the notebook's host has preset."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.options import Options
from xla_magic.protocol.hosts import BackendName, HostFacts, ProcessPlan, Tpu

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


def plan(
    options: Options, hosts: Sequence[HostFacts], backend: BackendName
) -> tuple[str, list[list[ProcessPlan]], int]:
    """The hardware's name, each host's processes, and the number of devices in use."""
    tpus = [host.tpu for host in hosts if host.tpu]
    tpu = tpus[0]
    threads = 2 if tpu.generation in ("v2", "v3") else 1
    name = f"TPU {tpu.generation}"
    if backend == "torch" and tpu.generation in ("v2", "v3", "v4"):
        raise UsageError(f"torch_tpu does not support {name}. Use --backend xla.")
    if len(hosts) > 1:
        _check_slice(options, tpus, threads)
    devices = options.nprocs or len(tpu.nodes) * threads * len(hosts)
    if len(hosts) == 1 and devices not in (fits := counts(tpu, backend)):
        raise UsageError(
            f"--nprocs {devices} does not fit this host's {name}, which has "
            f"{phrases.count(max(fits), 'device')}. Use --nprocs {phrases.listed(fits, 'or')}, "
            f"or --device cpu to rehearse with {devices} ranks."
        )
    nodes = -(-devices // len(hosts) // threads)
    threads = 1 if options.spmd else min(threads, devices)
    siblings = 1 if options.spmd else nodes
    names = tpu.workers if len(hosts) > 1 else ["localhost"]
    addresses = [
        f"{names[one.worker if len(hosts) > 1 else 0]}:{port}"
        for one, host in sorted(zip(tpus, hosts, strict=True), key=lambda pair: pair[0].worker)
        for port in host.ports[:siblings]
    ]
    shared = _shared_env(tpu, nodes, len(hosts), addresses, options.spmd, backend)
    processes = []
    for number, (one, host) in enumerate(zip(tpus, hosts, strict=True)):
        worker = one.worker if len(hosts) > 1 else 0
        row = []
        for index in range(siblings):
            own = range(nodes) if options.spmd else [index]
            task = worker * siblings + index
            env = {
                "TPU_VISIBLE_CHIPS": ",".join(map(str, own)),
                "TPU_PROCESS_PORT": str(host.ports[index]),
                "CLOUD_TPU_TASK_ID": str(task),
            }
            if options.spmd and nodes == len(one.nodes):
                env["TPU_VISIBLE_CHIPS"] = ""
            unset: dict[str, str | None] = {key: value or None for key, value in env.items()}
            row.append(
                ProcessPlan(
                    backend,
                    "tpu",
                    world_size=siblings * threads * len(hosts),
                    host=worker if len(hosts) > 1 else number,
                    index=index,
                    siblings=siblings,
                    env=shared | unset if backend == "xla" else shared,
                    rank=None if backend == "xla" else task,
                    threads=threads,
                    spmd=options.spmd,
                    address=host.address if len(hosts) > 1 else "127.0.0.1",
                    chips=[one.nodes[chip] for chip in own],
                )
            )
        processes.append(row)
    return name, processes, devices


def counts(tpu: Tpu, backend: BackendName = "xla") -> list[int]:
    """The numbers of ranks that one host can be split into."""
    per_node = 2 if tpu.generation in ("v2", "v3") else 1
    fits = {1, len(tpu.nodes) * per_node}
    fits |= {nodes * per_node for nodes in _SHAPES if nodes <= len(tpu.nodes)}
    if backend == "torch":  # torch_tpu's own table has no entry for these.
        fits -= {1} if tpu.generation == "7x" else {2} if tpu.generation != "v5p" else set()
    return sorted(fits)


def _check_slice(options: Options, tpus: Sequence[Tpu], threads: int) -> None:
    workers = tpus[0].workers
    if sorted(one.worker for one in tpus) != list(range(len(workers))):
        raise UsageError(
            f"These hosts are workers {', '.join(str(one.worker) for one in tpus)} of a slice of "
            f"{phrases.count(max(len(workers), 1), 'host')}. A TPU run needs every host of one "
            "slice exactly once (--hosts auto), or one alone (--hosts local)."
        )
    total = sum(len(one.nodes) for one in tpus) * threads
    if options.nprocs not in (None, total):
        raise UsageError(
            f"--nprocs {options.nprocs} does not fit this slice, whose {len(tpus)} hosts have "
            f"{total} devices and start together. Use --nprocs {total}, or --hosts local with "
            f"--nprocs {phrases.listed(counts(tpus[0]), 'or')}."
        )


def _shared_env(
    tpu: Tpu, nodes: int, hosts: int, addresses: list[str], spmd: bool, backend: BackendName
) -> dict[str, str | None]:
    cores = (2,) if tpu.generation == "7x" and nodes > 1 else ()  # Each core is a PCI function.
    chips = _bounds(tpu.chip_bounds, nodes // math.prod(cores), _SHAPES)
    grid = _bounds(tpu.host_bounds, hosts, {1: (1, 1, 1), **_OLD_PODS})
    whole = (*(a * b for a, b in zip(chips, grid, strict=True)), *cores)
    env: dict[str, str | None]
    if backend == "torch":
        return {
            "TORCH_TPU_TOPOLOGY": _text(whole),
            "TORCH_TPU_SLICEBUILDER_ADDRESSES": ",".join(addresses),
            "TPU_PROCESS_ADDRESSES": None,
            "CLOUD_TPU_TASK_ID": None,
        }
    env = {
        "TPU_PROCESS_BOUNDS": _text(grid if spmd else whole),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": _text(chips if spmd else (1, 1, 1)),
        "TPU_PROCESS_ADDRESSES": ",".join(addresses),
    }
    if hosts == 1 and len(tpu.workers) > 1:  # One host of a pod, on its own.
        env |= {
            "TPU_SKIP_MDS_QUERY": "1",
            "TPU_ACCELERATOR_TYPE": tpu.accelerator_type,
            "TPU_HOST_BOUNDS": "1,1,1",
            "TPU_CHIPS_PER_HOST_BOUNDS": _text(chips),
            "TPU_WORKER_HOSTNAMES": "localhost",
            "TPU_WORKER_ID": "0",
        }
    return env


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


def _text(bounds: Bounds) -> str:
    return ",".join(map(str, bounds))
