"""Kernels, clocks and memory gauges that the benchmarks share."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import psutil

from tests.kernel import Kernel

Figures = Iterator[tuple[str, str]]
MIB = 1 << 20
IMPORTS = "import numpy as np, torch, torch_xla\n"
ONE_OP = "(torch.ones(2, device='xla') + 1).sum().item()"
START_ENGINES = (
    "import ipyparallel\n"
    "client = ipyparallel.Cluster(n=8, log_level=40).start_and_connect_sync(activate=True)"
)


@contextlib.contextmanager
def new_kernel(*, ours: bool = True, env: dict[str, str] | None = None) -> Iterator[Kernel]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Kernel(folder, env={"PJRT_DEVICE": "CPU", **(env or {})}, load=ours) as kernel,
    ):
        try:
            yield kernel
        finally:
            for process in kernel.descendants():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def median_seconds(
    kernel: Kernel, cell: str, times: int = 11, pause: float = 1, before: str = ""
) -> float:
    """From the front end's request to the kernel's idle message, after one run to warm up."""
    seconds = []
    for _ in range(times + 1):
        if before:
            kernel.run(before)
        seconds.append(kernel.run(cell).seconds)
        time.sleep(pause)
    return statistics.median(seconds[1:])


def proportional_memory(processes: Iterable[psutil.Process]) -> int:
    """Their PSS, in which a page that several share counts once."""
    return sum(process.memory_full_info().pss for process in processes)


def allocated() -> int:
    """The machine's anonymous and shared memory, which leaves out cached files."""
    lines = map(str.split, Path("/proc/meminfo").read_text().splitlines())
    return sum(int(line[1]) * 1024 for line in lines if line[0] in ("AnonPages:", "Shmem:"))


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def beside(ours: float, theirs: float, unit: str = "s") -> str:
    return f"{ours:,.{3 if unit == 's' else 0}f} {unit}  ({ours / theirs:.2f}x)"
