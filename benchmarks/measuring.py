"""Kernels, clocks and memory gauges that the benchmarks share."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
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
def new_kernel(
    *, ours: bool = True, env: dict[str, str] | None = None, prefix: Sequence[str] = ()
) -> Iterator[Kernel]:
    with (
        tempfile.TemporaryDirectory() as folder,
        Kernel(folder, prefix, env={"PJRT_DEVICE": "CPU", **(env or {})}, load=ours) as kernel,
    ):
        try:
            yield kernel
        finally:
            for process in kernel.descendants():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def median_seconds(kernel: Kernel, cell: str, times: int = 11, pause: float = 1) -> float:
    """From the front end's request to the kernel's idle message, after one run to warm up."""
    return in_turns(timed(kernel, cell, pause), turns=times)[0]


def in_turns(*contenders: Callable[[], float], turns: int) -> list[float]:
    """The median of each, after a turn to warm up. A slow minute thus falls on all alike."""
    seconds = [[measure() for measure in contenders] for _ in range(turns + 1)]
    return list(map(statistics.median, zip(*seconds[1:], strict=True)))


def timed(kernel: Kernel, cell: str, pause: float, *, after: str = "") -> Callable[[], float]:
    """For `in_turns`. The cell `after` runs just before this one, and is not timed."""

    def measure() -> float:
        if after:
            kernel.run(after)
        seconds = kernel.run(cell).seconds
        time.sleep(pause)
        return seconds

    return measure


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


def slower_by(bare: Sequence[float], ours: Sequence[float]) -> str:
    """Give the median of the pairs' ratios, and two that enclose it with 95% confidence."""
    ratios = sorted(second / first - 1 for first, second in zip(bare, ours, strict=True))
    margin = round(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5) - 1
    low = ratios[margin]
    high = ratios[-1 - margin]
    return f"{statistics.median(ratios):+.1%} (95%: {low:+.1%} to {high:+.1%})"
