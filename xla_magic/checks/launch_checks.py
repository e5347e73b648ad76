"""What can be seen to be wrong with a run before it starts: warnings, and refusals."""

import importlib.util
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from xla_magic import phrases, settings
from xla_magic.checks import mistakes, precheck
from xla_magic.errors import UsageError
from xla_magic.options.flags import Options
from xla_magic.protocol.events import Notice
from xla_magic.protocol.ranks import GIVEN_NAMES
from xla_magic.state.code.facts import cell_texts
from xla_magic.state.code.program import Program
from xla_magic.state.kept import SyncState
from xla_magic.state.pack_request import PackedVariables

_DEVICE = re.compile(r"(cpu|cuda|mps|xla|tpu|xpu)(:\d+)?|-?\d+|None")


def check_inputs(program: Program, options: Options, env: Mapping[str, str]) -> None:
    if options.detach and (options.results or program.call) and not settings.STORE_RESULTS.get(env):
        raise UsageError(
            f"A detached run returns its results through its folder, but "
            f"{settings.STORE_RESULTS.name} is 0. Unset that, or save them in the cell and drop "
            "--out and --gather."
        )
    for tracker in options.track:
        if not importlib.util.find_spec(tracker):
            raise UsageError(f"--track {tracker} needs that package. Run: %pip install {tracker}")
    if options.each:
        for path in options.each.names:
            if "." in path:
                _check_attribute(path, program.namespace)
    for name in options.in_:
        if name not in program.namespace:
            known = phrases.suggestion(name, program.namespace)
            raise UsageError(f"--in {name}: the notebook has no such variable.{known}")


def _check_attribute(path: str, namespace: Mapping[str, Any]) -> None:
    """Refuse a misspelt path such as CFG.lr, which --each would set and nothing would read."""
    owner: Any = namespace
    for name in path.split("."):
        is_entry = isinstance(owner, Mapping) and name in owner
        if not is_entry and (owner is namespace or not hasattr(owner, name)):
            known = owner if isinstance(owner, Mapping) else dir(owner)
            near = phrases.suggestion(name, map(str, known))
            raise UsageError(f"--each {path}: the notebook has no `{name}` there.{near}")
        owner = owner[name] if is_entry else getattr(owner, name)


def check_results(
    program: Program, options: Options, packed: PackedVariables, sync_state: SyncState | None
) -> None:
    if program.names.dynamic or program.call or {"globals", "exec"} & packed.helper_reads:
        return
    settable = {*program.names.binds, *packed.sizes, *_set_in_ranks(options, packed, sync_state)}
    for flag, names in (("--out", options.out), ("--gather", options.gather)):
        for name in names:
            if name not in program.names.binds and _is_notebooks_class(program.namespace.get(name)):
                raise UsageError(
                    f"{flag} {name}: the notebook's classes stay untouched, so nothing would come "
                    f"back. Return what you need in a variable, such as `lr = {name}.lr`."
                )
            if name not in settable:
                hint = phrases.suggestion(name, settable)
                raise UsageError(f"{flag} {name}: the cell never sets `{name}`.{hint}")


def _set_in_ranks(options: Options, packed: PackedVariables, kept: SyncState | None) -> set[str]:
    """Give the names that the ranks may have, besides the notebook's and the cell's."""
    names = {*options.given_names, *packed.helper_writes}
    if kept:
        names.update(kept.in_ranks)
    return names


def _is_notebooks_class(value: object) -> bool:
    return isinstance(value, type) and value.__module__ == "__main__"


def warnings(
    program: Program,
    options: Options,
    packed: PackedVariables,
    sync_state: SyncState | None,
    world_size: int,
) -> Iterator[Notice]:
    if not {"globals", "exec"} & packed.helper_reads:
        yield from precheck.undefined_names(program, _set_in_ranks(options, packed, sync_state))
    if packed.helper_writes.isdisjoint(options.results):
        yield from precheck.lost_results(program, options, world_size)
    yield from _hidden_names(program, options, packed)
    if "torch" in sys.modules:
        sent = {name: program.namespace[name] for name in packed.sizes}
        unreturned = {name: value for name, value in sent.items() if name not in options.results}
        yield from _in_shared_memory(program, unreturned)
        yield from _schedulers_left_behind(options, packed, sent)


def _hidden_names(program: Program, options: Options, packed: PackedVariables) -> Iterator[Notice]:
    """Warn of each notebook variable that the cell reads, and that a name such as `rank` hides."""
    if options.data_parallel:  # The cell then gets the notebook's own.
        return
    for name in GIVEN_NAMES:
        is_read = name in packed.wanted and name not in (*options.in_, *options.skip)
        if not is_read or name not in program.namespace:
            continue
        value = program.namespace[name]
        # The rank's device is meant to take the place of the one that a notebook has chosen.
        is_device = name == "device" and _DEVICE.fullmatch(str(value))
        if not is_device:
            yield mistakes.HIDDEN_NAME.warning(name=name)


def _in_shared_memory(program: Program, sent: dict[str, Any]) -> Iterator[Notice]:
    """Warn of tensors that the user has put into shared memory for the ranks to write to."""
    torch = sys.modules["torch"]
    if not any("share_memory_" in text for text in cell_texts(program.namespace)):
        return  # A loader's batch is in shared memory too, and is harmless.
    if program.call:
        sent = sent | {f"args[{number}]": value for number, value in enumerate(program.call[1])}
    for name, value in sent.items():
        is_dense = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
        if is_dense and value.is_shared():
            yield mistakes.LOST_SHARED_MEMORY.warning(name=name)


def _schedulers_left_behind(
    options: Options, packed: PackedVariables, sent: dict[str, Any]
) -> Iterator[Notice]:
    """Warn of each scheduler that the cell may step, and whose optimizer returns without it."""
    if options.keep or options.each:
        return
    for name in sorted(sent.keys() - {*options.results}):
        if not issubclass(type(sent[name]), sys.modules["torch"].optim.lr_scheduler.LRScheduler):
            continue
        if id(sent[name]) not in packed.originals.nodes:
            for out in options.out:
                if sent.get(out) is sent[name].optimizer:
                    yield mistakes.SCHEDULER_NOT_RETURNED.warning(optimizer=out, name=name)
