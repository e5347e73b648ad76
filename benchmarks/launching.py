"""How long it takes to start ranks, to reach kept ones, and to stop."""

import importlib.util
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
    in_turns,
    median_seconds,
    new_kernel,
    proportional_memory,
    timed,
)
from tests.kernel import Kernel, on_virtual_tpu

LAUNCHER = f"from accelerate import notebook_launcher\ndef work(): {ONE_OP}\n"
NO_ROUTE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
START_RAY = f"""
import os, ray.train.torch
ray.init(num_cpus=9, include_dashboard=False, object_store_memory=10**8)
def work():
    {IMPORTS.strip()}
    return {ONE_OP}
"""
FIT = """
scaling = ray.train.ScalingConfig(num_workers=8)
where = ray.train.RunConfig(storage_path=os.getcwd())
trainer = ray.train.torch.TorchTrainer(work, scaling_config=scaling, run_config=where)
assert trainer.fit().return_value == 4
"""


def warm_launch() -> Figures:
    for ranks, pause in ((8, 1), (32, 3)):
        theirs, cell = (
            f"notebook_launcher(work, num_processes={ranks})",
            f"%%xla_spawn -n {ranks}\n{ONE_OP}",
        )
        with new_kernel(ours=False) as peer, new_kernel() as ours:
            peer.run(IMPORTS + LAUNCHER)
            ours.run(IMPORTS)
            contenders = {
                "notebook_launcher": timed(peer, theirs, pause),
                "ours": timed(ours, cell, pause),
                "ours, no pause": timed(ours, cell, pause, after=cell),
            }
            seconds = in_turns(*contenders.values(), turns=9 if ranks == 8 else 5)
        for label, own in zip(contenders, seconds, strict=True):
            yield f"{ranks} ranks: {label}", beside(own, seconds[0])


def other_launchers() -> Figures:
    """They start each rank from nothing. Ray gets a network with no route out."""
    with new_kernel(ours=False) as kernel:
        kernel.run(f"%%writefile work.py\n{IMPORTS}{ONE_OP}")
        cell = "import sys\n!{sys.executable} -m torch.distributed.run --nproc-per-node 8 work.py"
        yield "%%writefile and torchrun", f"{kernel.run(cell).seconds:.1f} s"
    if not importlib.util.find_spec("pyarrow"):
        yield "Ray Train", "skipped: it needs `pip install ray[train]`"
        return
    with new_kernel(ours=False, env={"RAY_USAGE_STATS_ENABLED": "0"}, prefix=NO_ROUTE) as kernel:
        yield "Ray Train: first result", f"{kernel.run(START_RAY + FIT).seconds:.1f} s"
        yield "Ray Train: the next", f"{kernel.run(FIT).seconds:.1f} s"
        kernel.run("ray.shutdown()")


def first_result() -> Figures:
    """From the first cell of a new kernel. The notebook imports torch_xla itself, as most do."""

    def total(*cells: str) -> list[float]:
        with new_kernel(ours=False) as kernel:
            return [kernel.run(cell).seconds for cell in cells]

    peers, ours, lean = [], [], []
    for _ in range(7):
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
    with new_kernel(ours=False) as other, new_kernel() as kernel:
        kernel.run(f"%%xla_spawn -n 8 --keep\n{IMPORTS}{ONE_OP}")
        first = other.run(START_ENGINES).seconds + other.run(f"%%px\n{IMPORTS}{ONE_OP};").seconds
        yield "first result: ipyparallel", f"{first:.1f} s"
        cells = timed(other, "%%px\nx = 1", 0.2), timed(kernel, "%%xla_spawn --keep\nx = 1", 0.2)
        peer, ours = in_turns(*cells, turns=31)
        yield "a trivial cell: %%px", f"{peer:.3f} s"
        yield "a trivial cell: ours", beside(ours, peer)
        processes = kernel.descendants()
        peer, ours = (proportional_memory(own) / MIB for own in (other.descendants(), processes))
        yield "memory outside the kernel: ipyparallel", f"{peer:,.0f} MiB"
        yield "memory outside the kernel: ours", beside(ours, peer, "MiB")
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
