"""How long it takes to start ranks, to reach kept ones, and to stop."""

import statistics
import tempfile
import time

from benchmarks.measuring import (
    IMPORTS,
    MIB,
    ONE_OP,
    START_ENGINES,
    Figures,
    beside,
    cpu_seconds,
    median_seconds,
    new_kernel,
    proportional_memory,
)
from tests.kernel import Kernel, on_virtual_tpu

LAUNCHER = f"from accelerate import notebook_launcher\ndef work(): {ONE_OP}\n"


def warm_launch() -> Figures:
    for ranks, pause in ((8, 1), (32, 3)):
        with new_kernel(ours=False) as kernel:
            kernel.run(IMPORTS + LAUNCHER)
            peer = median_seconds(kernel, f"notebook_launcher(work, num_processes={ranks})", 9)
        yield f"{ranks} ranks: notebook_launcher", f"{peer:.3f} s"
        with new_kernel() as kernel:
            kernel.run(f"{IMPORTS}import os")
            for label, spares, seconds in (
                ("none forked ahead", 0, pause),
                ("forked ahead", 1, pause),
                ("no pause between cells", 1, 0),
            ):
                kernel.run(f"os.environ['XLA_MAGIC_SPARE_RANKS'] = '{spares}'")
                ours = median_seconds(kernel, f"%%xla_spawn -n {ranks}\n{ONE_OP}", 9, seconds)
                yield f"{ranks} ranks: ours, {label}", beside(ours, peer)
    with new_kernel(ours=False) as kernel:
        kernel.run(f"%%writefile work.py\n{IMPORTS}{ONE_OP}")
        cell = "import sys\n!{sys.executable} -m torch.distributed.run --nproc-per-node 8 work.py"
        yield "8 ranks: %%writefile and torchrun", f"{kernel.run(cell).seconds:.1f} s"


def first_result() -> Figures:
    """From the first cell of a new kernel. The notebook imports torch_xla itself, as most do."""

    def total(*cells: str) -> list[float]:
        with new_kernel(ours=False) as kernel:
            return [kernel.run(cell).seconds for cell in cells]

    peers, ours, lean = [], [], []
    for _ in range(3):
        peers.append(total(IMPORTS + LAUNCHER, "notebook_launcher(work, num_processes=8)"))
        ours.append(total("%load_ext xla_magic", IMPORTS, f"%%xla_spawn -n 8\n{ONE_OP}"))
        lean.append(total("%load_ext xla_magic", f"%%xla_spawn -n 8\n{IMPORTS}{ONE_OP}"))
    peer = statistics.median(map(sum, peers))
    yield "notebook_launcher", f"{peer:.3f} s"
    yield "ours", beside(statistics.median(map(sum, ours)), peer)
    yield (
        "ours, importing in the spawned cell only",
        beside(statistics.median(map(sum, lean)), peer),
    )
    yield "%load_ext alone", f"{statistics.median(seconds[0] for seconds in ours):.3f} s"


def kept_ranks() -> Figures:
    with new_kernel(ours=False) as kernel:
        first = kernel.run(START_ENGINES).seconds + kernel.run(f"%%px\n{IMPORTS}{ONE_OP};").seconds
        peer = median_seconds(kernel, "%%px\nx = 1", 31, 0.2)
        peer_memory = proportional_memory(kernel.descendants()) / MIB
    yield "first result: ipyparallel", f"{first:.1f} s"
    yield "a trivial cell: %%px", f"{peer:.3f} s"
    with new_kernel() as kernel:
        kernel.run(f"%%xla_spawn -n 8 --keep\n{IMPORTS}{ONE_OP}")
        ours = median_seconds(kernel, "%%xla_spawn --keep\nx = 1", 31, 0.2)
        yield "a trivial cell: ours", beside(ours, peer)
        yield "memory outside the kernel: ipyparallel", f"{peer_memory:,.0f} MiB"
        processes = kernel.descendants()
        yield (
            "memory outside the kernel: ours",
            beside(proportional_memory(processes) / MIB, peer_memory, "MiB"),
        )
        before = cpu_seconds(processes)
        time.sleep(10)
        yield (
            "CPU time of our processes in 10 idle seconds",
            f"{cpu_seconds(processes) - before:.2f} s",
        )


def stopping() -> Figures:
    deaf = "import signal, time\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\n"
    with new_kernel() as kernel:
        for label, first in (("asleep", "import time\n"), ("ignoring signals", deaf)):
            kernel.attempt(
                f"%%xla_spawn -n 8\n{first}time.sleep(0.5)\n"
                "if rank == 5: open('at', 'w').write(str(time.time())); 1 / 0\ntime.sleep(600)"
            )
            late = time.time() - float((kernel.folder / "at").read_text())
            yield f"from a fault to its report, the others {label}", f"{late:.2f} s"
            cell = kernel.start(f"%%xla_spawn -n 8\n{first}time.sleep(600)")
            time.sleep(2)
            began = time.monotonic()
            kernel.interrupt()
            kernel.finish(cell)
            yield (
                f"from an interrupt to the prompt, the ranks {label}",
                f"{time.monotonic() - began:.2f} s",
            )


def side_by_side() -> Figures:
    """Eight items of one second on the virtual Kaggle host."""
    cell = "%%xla_spawn --each fold=range(8) --nprocs 1 {}\nimport time\ntime.sleep(1)"
    with (
        tempfile.TemporaryDirectory() as folder,
        Kernel(folder, on_virtual_tpu("kaggle")) as kernel,
    ):
        together, in_turn = (
            median_seconds(kernel, cell.format(flag), times, 0)
            for flag, times in (("--parallel", 3), ("", 1))
        )
    yield "in turn", f"{in_turn:.1f} s"
    yield "with --parallel", beside(together, in_turn)
