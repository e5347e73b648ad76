"""The kernel's costs as a pod grows. Everything in the kernel is real; the hosts are simulated."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.measuring import Figures, cpu_seconds, median_seconds, new_kernel

RANKS_A_HOST = 4
EVENTS_A_RANK = 600


def scale() -> Figures:
    host = shlex.join([sys.executable, str(Path(__file__).with_name("simulated_host.py"))])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "ssh").write_text(f"#!/bin/sh\nexec {host}\n")
        Path(folder, "ssh").chmod(0o755)
        for hosts in (8, 16, 32, 64):
            with new_kernel(env={"PATH": f"{folder}:{os.environ['PATH']}"}) as kernel:
                kernel.run(
                    "%%xla_spawn -n 1\n1"
                )  # So that the local fork server is done importing.
                names = ",".join(f"10.0.0.{number + 1}" for number in range(hosts))
                ranks = hosts * RANKS_A_HOST
                magic = f"%%xla_spawn --hosts {names} -n {ranks} --display widget\n"
                first = kernel.run(f"{magic}0").seconds
                again = median_seconds(kernel, f"{magic}0", 3, 0.2)
                before = cpu_seconds([psutil.Process(kernel.pid)])
                kernel.run(f"{magic}{EVENTS_A_RANK}")
                spent = cpu_seconds([psutil.Process(kernel.pid)]) - before
            each = spent / (ranks * EVENTS_A_RANK) * 1e6
            yield (
                f"{hosts} hosts, {ranks} ranks",
                (f"first cell {first:.2f} s, later {again:.2f} s, {each:.0f} µs an event"),
            )
