"""The checks of `%xla_doctor --check`, which try what only real hardware can confirm.

They run in a process of their own, in a temporary folder. So the notebook's variables, kept ranks
and runs stay as they are. A check gives a sentence on what it saw, or raises an error. The process
reads a `Machine` from stdin, prints a row for each check, and exits with 1 if any has failed.
"""

import contextlib
import functools
import io
import os
import pickle
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from xla_magic import api, phrases, settings, system
from xla_magic.backends import self_test
from xla_magic.backends.backend import Backend
from xla_magic.client import session
from xla_magic.errors import SpawnError, UsageError
from xla_magic.ipython import redaction
from xla_magic.protocol.hosts import Tpu

_RUN_SECONDS = 120
_ALONE_SECONDS = 45


class Skipped(Exception):
    """The machine does not allow a check. The message says why."""


@dataclass
class Machine:
    hosts: str
    """The value of --hosts."""
    programs: list[str]
    """For each host, the program that reaches it, such as ssh. For this host it is empty."""
    backend: Backend
    tpu: Tpu | None
    obstacle: str
    """Why no rank may start now, if that is so."""
    env: dict[str, str]

    def spawn(self, function: Callable[..., Any], *args: object, **options: Any) -> Any:
        if self.obstacle:
            raise Skipped(self.obstacle)
        options = {"hosts": self.hosts, "display": "none", "timeout": _RUN_SECONDS, **options}
        return api.spawn(function, args, **options)

    def train(self, folder: str = "", last_step: int = self_test.STEPS, **options: Any) -> Any:
        if not self.obstacle:  # An optimizer imports this, which would take each rank seconds.
            session.current().warm_up(["torch._dynamo"])
        return self.spawn(self_test.train, folder, last_step, "data_parallel" in options, **options)

    def rank_counts(self) -> list[int]:
        if not self.tpu:
            raise Skipped("there is no TPU")
        return self.backend.rank_counts(self.tpu)

    def one_host(self) -> str:
        if len(self.programs) > 1 and all(self.programs):
            raise Skipped("it needs a notebook that runs on one of the hosts")
        return "local" if len(self.programs) > 1 else self.hosts


def _launch(machine: Machine, **options: Any) -> str:
    ranks = phrases.count(len(machine.spawn(self_test.compute, **options)), "rank")
    return f"an all-reduce is right with {ranks} on {api.runs()[-1].hardware}"


def _after_signal(number: signal.Signals, machine: Machine) -> str:
    machine.rank_counts()
    try:
        machine.spawn(self_test.die, number.value)
    except SpawnError as error:
        if number.name not in str(error):
            raise
    began = time.monotonic()
    machine.spawn(self_test.compute)
    return f"the next run took {phrases.duration(time.monotonic() - began)} from start to end"


def _subset(count: int, machine: Machine) -> str:
    if count not in machine.rank_counts()[:-1]:
        raise Skipped(f"this host cannot be split into parts of {count} devices")
    return _launch(machine, nprocs=count, hosts=machine.one_host())


def _side_by_side(machine: Machine) -> str:
    parts = machine.rank_counts()[:-1]
    is_7x = machine.tpu and machine.tpu.generation == "7x"
    if not parts or not machine.backend.shares_a_host or is_7x:
        raise Skipped("this host takes one job at a time")
    options = {"nprocs": parts[-1], "hosts": machine.one_host(), "each": {"job": range(2)}}
    machine.spawn(self_test.meet_other_job, os.path.abspath("jobs"), parallel=True, **options)
    return f"two jobs of {phrases.count(parts[-1], 'rank')} ran at the same time"


def _colab(machine: Machine) -> str:
    if machine.env.get("COLAB_TPU_1VM") != "1":
        raise Skipped("this is not a TPU runtime of Colab")
    return f"with Colab's variables, {_launch(machine, device='tpu')}"


def _data_parallel(machine: Machine) -> str:
    if not machine.backend.supports_spmd:
        raise Skipped("it needs torch_xla")
    machine.train(data_parallel=True)
    return f"the weights are right on {api.runs()[-1].hardware}"


def _checkpoint(machine: Machine) -> str:
    folder = os.path.abspath("checkpoint")
    try:
        machine.train(folder, self_test.STEPS - 2)
    except SpawnError as error:
        if not isinstance(error.__cause__, InterruptedError):
            raise
    if self_test.STEPS in machine.train(folder):
        raise SpawnError("The training began again, and did not go on from its checkpoint.")
    return "a failed training went on from its save, to the right weights"


def _verify(machine: Machine) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as verdict:
        machine.train(verify=True)
    if not verdict.getvalue().startswith("Verified"):
        raise SpawnError(verdict.getvalue())
    return verdict.getvalue()


def _gcloud(machine: Machine) -> str:
    if "gcloud" not in machine.programs:
        raise Skipped("no host is reached by gcloud. --hosts gcloud:NAME does that")
    api.shell("true", machine.hosts)  # An agent is sent to its host through stdin.
    command = ["gcloud", "compute", "tpus", "tpu-vm", "ssh", "--help"]
    manual = subprocess.run(command, capture_output=True, timeout=_RUN_SECONDS, check=False).stdout
    needs = "does not need" if b"--tunnel-through-iap" in manual else "needs"
    return f"gcloud forwards stdin. By its help, --tunnel-through-iap {needs} `gcloud alpha`"


def _missing_host(machine: Machine) -> str:
    """Start this host's part of a pod alone. That takes plain torch_xla, since we refuse to."""
    if not (machine.tpu and len(machine.tpu.workers) > 1 and machine.backend.supports_spmd):
        raise Skipped("it needs a pod with torch_xla")
    if machine.obstacle or all(machine.programs):
        raise Skipped(machine.obstacle or "it needs a notebook that runs on one of the hosts")
    command = [sys.executable, "-c", "import torch_xla; torch_xla.launch(print)"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, start_new_session=True) as alone:
        try:
            said = alone.communicate(timeout=_ALONE_SECONDS)[1].decode(errors="replace")
        except subprocess.TimeoutExpired:
            return f"a host that starts alone still waits after {_ALONE_SECONDS} s"
        finally:
            system.kill_group(alone.pid)
    return f"a host that starts alone ends with: {''.join(said.splitlines()[-1:])}"


CHECKS: dict[str, Callable[[Machine], str]] = {
    "launch": _launch,
    "relaunch": _launch,  # It comes right after a clean exit.
    "4-ranks": functools.partial(_subset, 4),
    "2-ranks": functools.partial(_subset, 2),
    "side-by-side": _side_by_side,
    "colab": _colab,
    "data-parallel": _data_parallel,
    "checkpoint": _checkpoint,
    "verify": _verify,
    "gcloud": _gcloud,
    "after-sigterm": functools.partial(_after_signal, signal.SIGTERM),
    "after-sigkill": functools.partial(_after_signal, signal.SIGKILL),
    "missing-host": _missing_host,
}
"""Those that may leave the chips busy come last."""


def _row(name: str, machine: Machine) -> tuple[str, str]:
    began = time.monotonic()
    try:
        seen = CHECKS[name](machine).strip()
    except Skipped as reason:
        return "skipped", str(reason)
    except Exception as error:  # Whatever goes wrong, the other checks still run.
        lines = [line for line in str(error).splitlines() if "%xla_logs" not in line]
        return "FAILED", "\n".join(lines) or repr(error)
    return "passed", f"{seen} ({phrases.duration(time.monotonic() - began)})"


def line(name: str, result: str, text: str) -> str:
    lines = redaction.without_secrets(text).splitlines()
    return f"  {name:14} {result:8} " + f"\n{'':26}".join(lines)


def _report(machine: Machine) -> bool:
    """Print the rows of the checks that the command line names, and say whether any failed."""
    counts = dict.fromkeys(("passed", "FAILED", "skipped"), 0)
    seen: dict[str, str] = {}
    for name in sys.argv[1:]:
        result, text = _row(name, machine)
        counts[result] += 1
        if result == "FAILED" and seen.setdefault(text, name) != name:
            text = f"the same error as in {seen[text]}"
        print(line(name, result, text), flush=True)
    print(", ".join(f"{count} {result}" for result, count in counts.items()))
    return counts["FAILED"] > 0


def main() -> None:
    machine: Machine = pickle.load(sys.stdin.buffer)
    # Other hosts get the variables that have changed since the start, as they do from the kernel.
    os.environ.clear()
    os.environ.update(machine.env)
    with tempfile.TemporaryDirectory(prefix="xla-check-", ignore_cleanup_errors=True) as folder:
        os.environ.update({"TMPDIR": folder, settings.CACHE_GB.name: "0"})
        os.chdir(folder)
        try:
            sys.exit(_report(machine))
        finally:
            if any(machine.programs) and not machine.obstacle:
                with contextlib.suppress(SpawnError, UsageError):
                    api.shell(f"rm -rf {shlex.quote(folder)}", machine.hosts)
            session.current().close()
