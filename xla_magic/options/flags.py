"""Every flag of %%xla_spawn. Its parsing, completion and option of spawn() follow from here."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from xla_magic import settings
from xla_magic.backends import registry
from xla_magic.errors import UsageError
from xla_magic.options import value_types as takes
from xla_magic.options.value_types import DisplayName as DisplayName
from xla_magic.protocol.hosts import DeviceName, DeviceRequest
from xla_magic.protocol.messages import shared_fields
from xla_magic.protocol.ranks import GIVEN_NAMES

HELP = """\
Ranks::

    -n, --nprocs N      How many, over all hosts. Default: every device, or 2 on CPU.
    --device NAME       tpu, cpu or cuda. Default: what the machine has.
    --backend NAME      xla or torch. Default: xla where torch_xla is installed.
    --spmd              One process for each host, with all its devices and SPMD on.
    --data-parallel     The cell is written for one GPU. Split each batch over all cores.
    --hosts WHICH       auto, local, a,b (ssh), gcloud:NAME or ray.

Variables and files::

    --out a,b           Bring rank 0's values into the notebook, tensors on CPU.
    --gather a,b        Bring every rank's, as a list in rank order.
    --in a,b            Send these, although the cell does not seem to use them.
    --skip a,b          Do not send these.
    --env KEY=VALUE     Set a variable in the ranks. Repeatable.
    --put PATH          Copy files to every host first.
    --fetch PATH        Copy files from the hosts afterwards.

Across cells::

    --keep              Leave the ranks alive. Later --keep cells continue in them.
    --ranks 0,2-3       With --keep: run on these ranks only.
    --each x=range(5)   One run for each item. Results become lists.
    --parallel          With --each: run items side by side, on --nprocs devices each.
    --keep-going        With --each: go on after an item has failed.
    --background        Return at once. %xla_wait joins the run.

Long runs::

    --time-limit 8.5h   Save and end without an error by then.
    --detach            As --background, and the run outlives the kernel.
    --resume [RUN]      With --each: run only the items that have not finished.

Watching runs::

    --name NAME         Name the run, for %xla_runs and wherever its id works.
    --track WHICH       Forward the logged numbers to tensorboard or wandb.
    --trace             Record a few steps for XProf.

When things go wrong::

    --verify [STEPS]    Only compare the first steps (3) with those of one plain CPU process.
    --debug             Open pdb on the rank that failed.
    --timeout SECONDS   Stop the run, showing where each rank was.
    --grace SECONDS     Time that ranks get to clean up before they are killed.
    --retries N         Start fresh ranks after a failure, up to N times.
    --ignore a,b        Leave out the warnings of these names.
    --no-monitor        Turn off the profiler and the checks for mistakes.
    --display MODE      auto, widget, html, text or none."""
_EXCLUSIVE = (
    ("keep", "each", "every item gets fresh ranks"),
    ("keep", "retries", "a retry starts fresh ranks, which lack the kept variables"),
    ("keep", "detach", "kept ranks end with their kernel"),
    ("debug", "detach", "a detached run has no input box for the debugger"),
    ("debug", "background", "a background run has no input box for the debugger"),
    ("debug", "parallel", "items that run side by side have no input box for the debugger"),
    ("trace", "no_monitor", "the monitor picks the steps to record"),
    ("debug", "retries", "the debugger stops at the first failure"),
    ("verify", "keep", "the plain process would lack the kept variables"),
    ("verify", "each", "it compares one run. Set one item's value in the notebook instead"),
    ("verify", "detach", "the comparison ends within its cell"),
    ("verify", "background", "the comparison ends within its cell"),
)


def _flag(default: object, check: Callable[[str, Any], object]) -> Any:
    return dataclasses.field(default_factory=lambda: default, metadata={"check": check})


@dataclass(frozen=True)
class Options:
    """The checked values of a run's flags. HELP says what each means."""

    nprocs: int | None = _flag(None, takes.rank_count)
    device: DeviceName | None = _flag(None, takes.choice)
    backend: str | None = _flag(None, takes.choice)
    spmd: bool = _flag(False, takes.switch)
    data_parallel: bool = _flag(False, takes.switch)
    hosts: str = _flag("auto", takes.hosts)
    out: tuple[str, ...] = _flag((), takes.names)
    gather: tuple[str, ...] = _flag((), takes.names)
    in_: tuple[str, ...] = _flag((), takes.names)
    skip: tuple[str, ...] = _flag((), takes.names)
    env: Mapping[str, str] = _flag({}, takes.assignments)
    put: tuple[str, ...] = _flag((), takes.paths)
    fetch: tuple[str, ...] = _flag((), takes.paths)
    keep: bool = _flag(False, takes.switch)
    ranks: tuple[int, ...] | None = _flag(None, takes.ranks)
    each: takes.Each | None = _flag(None, takes.grid)
    parallel: bool = _flag(False, takes.switch)
    keep_going: bool = _flag(False, takes.switch)
    background: bool = _flag(False, takes.switch)
    time_limit: float | None = _flag(None, takes.seconds)
    detach: bool = _flag(False, takes.switch)
    resume: bool | str = _flag(False, takes.run)
    name: str | None = _flag(None, takes.run_name)
    track: tuple[str, ...] = _flag((), takes.choices)
    trace: bool = _flag(False, takes.switch)
    verify: int = _flag(0, takes.steps)
    debug: bool = _flag(False, takes.switch)
    timeout: float | None = _flag(None, takes.seconds)
    grace: float | None = _flag(None, functools.partial(takes.seconds, least=0))
    retries: int = _flag(0, takes.count)
    ignore: tuple[str, ...] = _flag((), takes.choices)
    no_monitor: bool = _flag(False, takes.switch)
    display: DisplayName = _flag("auto", takes.choice)

    def __post_init__(self) -> None:
        for name, option in FLAGS.items():
            value = getattr(self, option)
            if value is None:
                continue
            try:
                object.__setattr__(self, option, CHECKS[name](f"--{name}", value))
            except (TypeError, AttributeError):
                given = f"{option}={value!r}"
                raise UsageError(f"spawn() cannot use {given}. See help(spawn).") from None
        self._check_combinations()
        object.__setattr__(self, "background", self.background or self.detach)

    @property
    def results(self) -> tuple[str, ...]:
        return (*self.out, *self.gather)

    @property
    def given_names(self) -> tuple[str, ...]:
        """The variables that each rank sets by itself."""
        if not self.each:
            return tuple(GIVEN_NAMES)
        return (*GIVEN_NAMES, *(name for name in self.each.names if "." not in name))

    @property
    def overrides(self) -> dict[str, str]:
        """The environment variables that the flags set in the ranks."""
        return {**self.env, settings.MONITOR.name: "0"} if self.no_monitor else dict(self.env)

    @property
    def devices(self) -> DeviceRequest:
        return DeviceRequest(**shared_fields(self, DeviceRequest))

    def _check_combinations(self) -> None:
        if both := set(self.out) & set(self.gather):
            raise UsageError(f"`{min(both)}` is in both --out and --gather. Choose one.")
        if both := set(self.in_) & set(self.skip):
            raise UsageError(f"`{min(both)}` is in both --in and --skip. Choose one.")
        for name in GIVEN_NAMES:
            if self.each and name in self.each.names:
                raise UsageError(f"--each cannot set `{name}`, which each rank is given.")
        if self.resume and not self.each:
            raise UsageError(
                "--resume goes on with the items of --each. For a training loop, use "
                "xla_magic.Checkpoint, which resumes by itself."
            )
        if (self.parallel or self.keep_going) and not self.each:
            flag = "--parallel" if self.parallel else "--keep-going"
            raise UsageError(f"{flag} is for the items of --each. Add that, or drop {flag}.")
        if self.ranks is not None and not self.keep:
            raise UsageError("--ranks picks among kept ranks, so it needs --keep.")
        for first, second, reason in _EXCLUSIVE:
            if getattr(self, first) and getattr(self, second):
                other = second.replace("_", "-")
                raise UsageError(f"--{first} cannot be combined with --{other}: {reason}.")
        registry.candidates(self.devices)


_FIELDS = {field.name: field for field in dataclasses.fields(Options)}
FLAGS = {option.rstrip("_").replace("_", "-"): option for option in _FIELDS}
"""For each flag, its name in Options and in spawn()."""
CHECKS = {name: _FIELDS[option].metadata["check"] for name, option in FLAGS.items()}
