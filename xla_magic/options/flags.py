"""Every flag of %%xla_spawn. Its parsing, help, completion and spawn() option come from here."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from xla_magic import settings
from xla_magic.backends import registry
from xla_magic.backends.request import DeviceRequest
from xla_magic.checks import mistakes
from xla_magic.errors import UsageError
from xla_magic.options import value_types as takes
from xla_magic.options.value_types import Each, ValueType
from xla_magic.protocol.hosts import DeviceName
from xla_magic.protocol.messages import shared_fields
from xla_magic.protocol.ranks import GIVEN_NAMES

DisplayName = Literal["auto", "widget", "html", "text", "none"]
_RANKS = "Ranks"
_DATA = "Variables and files"
_CELLS = "Across cells"
_LONG = "Long runs"
_WATCHING = "Watching runs"
_TROUBLE = "When things go wrong"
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


@dataclass(frozen=True)
class Flag:
    option: str
    """Its name in Options and in spawn()."""
    type: ValueType
    example: str
    section: str
    help: str
    short: str = ""

    @property
    def name(self) -> str:
        return self.option.rstrip("_").replace("_", "-")


def _flag(default: object, *declaration: Any, short: str = "") -> Any:
    """Declare a field of Options. `declaration` is its Flag's type, example, section and help."""
    metadata = {"flag": (*declaration, short)}
    return dataclasses.field(default_factory=lambda: default, metadata=metadata)


# fmt: off
@dataclass(frozen=True)
class Options:
    nprocs: int | None = _flag(
        None, takes.Count(1, ("None", "auto")), "N", _RANKS,
        "How many, over all hosts. Default: every device, or 2 on CPU.", short="n")
    device: DeviceName | None = _flag(
        None, takes.Choice(get_args(DeviceName)), "NAME", _RANKS,
        "tpu, cpu or cuda. Default: what the machine has.")
    backend: str | None = _flag(
        None, takes.Choice(registry.FLAG_VALUES), "NAME", _RANKS,
        f"{' or '.join(registry.FLAG_VALUES)}. Default: xla where torch_xla is installed.")
    spmd: bool = _flag(
        False, takes.Switch(), "", _RANKS,
        "One process for each host, with all its devices and SPMD on.")
    data_parallel: bool = _flag(
        False, takes.Switch(), "", _RANKS,
        "The cell is written for one GPU. Split each batch over all cores.")
    hosts: str = _flag(
        "auto", takes.Hosts(), "WHICH", _RANKS,
        "auto, local, a,b (ssh), gcloud:NAME or ray.")
    out: tuple[str, ...] = _flag(
        (), takes.VariableNames(), "a,b", _DATA,
        "Bring rank 0's values into the notebook, tensors on CPU.")
    gather: tuple[str, ...] = _flag(
        (), takes.VariableNames(), "a,b", _DATA,
        "Bring every rank's, as a list in rank order.")
    in_: tuple[str, ...] = _flag(
        (), takes.VariableNames(), "a,b", _DATA,
        "Send these, although the cell does not seem to use them.")
    skip: tuple[str, ...] = _flag(
        (), takes.VariableNames(), "a,b", _DATA,
        "Do not send these.")
    env: Mapping[str, str] = _flag(
        {}, takes.Assignments(), "KEY=VALUE", _DATA,
        "Set a variable in the ranks. Repeatable.")
    put: tuple[str, ...] = _flag(
        (), takes.Paths(), "PATH", _DATA,
        "Copy files to every host first.")
    fetch: tuple[str, ...] = _flag(
        (), takes.Paths(), "PATH", _DATA,
        "Copy files from the hosts afterwards.")
    keep: bool = _flag(
        False, takes.Switch(), "", _CELLS,
        "Leave the ranks alive. Later --keep cells continue in them.")
    ranks: tuple[int, ...] | None = _flag(
        None, takes.Ranks(), "0,2-3", _CELLS,
        "With --keep: run on these ranks only.")
    each: Each | None = _flag(
        None, takes.Items(), "x=range(5)", _CELLS,
        "One run for each item. Results become lists.")
    parallel: bool = _flag(
        False, takes.Switch(), "", _CELLS,
        "With --each: run items side by side, on --nprocs devices each.")
    keep_going: bool = _flag(
        False, takes.Switch(), "", _CELLS,
        "With --each: go on after an item has failed.")
    background: bool = _flag(
        False, takes.Switch(), "", _CELLS,
        "Return at once. %xla_wait joins the run.")
    time_limit: float | None = _flag(
        None, takes.Seconds(0.001), "8.5h", _LONG,
        "Save and end without an error by then.")
    detach: bool = _flag(
        False, takes.Switch(), "", _LONG,
        "As --background, and the run outlives the kernel.")
    resume: bool | str = _flag(
        False, takes.OptionalRun(), "[RUN]", _LONG,
        "With --each: run only the items that have not finished.")
    name: str | None = _flag(
        None, takes.RunName(), "NAME", _WATCHING,
        "Name the run, for %xla_runs and wherever its id works.")
    track: tuple[str, ...] = _flag(
        (), takes.Choices(("tensorboard", "wandb")), "WHICH", _WATCHING,
        "Forward the logged numbers to tensorboard or wandb.")
    trace: bool = _flag(
        False, takes.Switch(), "", _WATCHING,
        "Record a few steps for XProf.")
    verify: int = _flag(
        0, takes.OptionalCount(3), "[STEPS]", _TROUBLE,
        "Only compare the first steps (3) with those of one plain CPU process.")
    debug: bool = _flag(
        False, takes.Switch(), "", _TROUBLE,
        "Open pdb on the rank that failed.")
    timeout: float | None = _flag(
        None, takes.Seconds(0.001), "SECONDS", _TROUBLE,
        "Stop the run, showing where each rank was.")
    grace: float | None = _flag(
        None, takes.Seconds(0), "SECONDS", _TROUBLE,
        "Time that ranks get to clean up before they are killed.")
    retries: int = _flag(
        0, takes.Count(0), "N", _TROUBLE,
        "Start fresh ranks after a failure, up to N times.")
    ignore: tuple[str, ...] = _flag(
        (), takes.Choices(mistakes.NAMES), "a,b", _TROUBLE,
        "Leave out the warnings of these names.")
    no_monitor: bool = _flag(
        False, takes.Switch(), "", _TROUBLE,
        "Turn off the profiler and the checks for mistakes.")
    display: DisplayName = _flag(
        "auto", takes.Choice(get_args(DisplayName)), "MODE", _TROUBLE,
        "auto, widget, html, text or none.")

    def __post_init__(self) -> None:
        for flag in FLAGS.values():
            value = getattr(self, flag.option)
            if value is None:
                continue
            try:
                object.__setattr__(self, flag.option, flag.type.checked(f"--{flag.name}", value))
            except (TypeError, AttributeError):
                given = f"{flag.option}={value!r}"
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


# fmt: on
_DECLARED = (Flag(field.name, *field.metadata["flag"]) for field in dataclasses.fields(Options))
FLAGS = {flag.name: flag for flag in _DECLARED}


def help_page() -> str:
    sections: dict[str, list[str]] = {}
    for flag in FLAGS.values():
        short = f"-{flag.short}, " if flag.short else ""
        usage = f"{short}--{flag.name} {flag.example}"
        sections.setdefault(flag.section, []).append(f"    {usage:19} {flag.help}")
    return "\n\n".join("\n".join([f"{title}::", "", *rows]) for title, rows in sections.items())
