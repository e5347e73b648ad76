"""What can be seen to be wrong with a run before it starts: warnings, and refusals."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from xla_magic import phrases, settings
from xla_magic.checks import precheck
from xla_magic.checks.mistakes import Mistake
from xla_magic.errors import UsageError
from xla_magic.options.flags import Options
from xla_magic.protocol.events import Notice
from xla_magic.protocol.ranks import GIVEN_NAMES
from xla_magic.state.code.program import Program
from xla_magic.state.kept import SyncState
from xla_magic.state.modules.vocabulary import cell_texts
from xla_magic.state.pack_request import PackedVariables


def check_inputs(program: Program, options: Options, env: Mapping[str, str]) -> None:
    if options.detach and (options.results or program.call) and not settings.STORE_RESULTS.get(env):
        raise UsageError(
            f"A detached run returns its results through its folder, but "
            f"{settings.STORE_RESULTS.name} is 0. Unset that, or save them in the cell and drop "
            "--out and --gather."
        )
    for tracker in (own for own in options.track if not importlib.util.find_spec(own)):
        raise UsageError(f"--track {tracker} needs that package. Run: %pip install {tracker}")
    for path in (own for own in (options.each.names if options.each else ()) if "." in own):
        _check_attribute(path, program.namespace)
    for name in options.in_:
        if name not in program.namespace:
            known = phrases.suggestion(name, program.namespace)
            raise UsageError(f"--in {name}: the notebook has no such variable.{known}")


def _check_attribute(path: str, namespace: Mapping[str, Any]) -> None:
    """A misspelt one would be set and never read."""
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
    settable = {*program.names.binds, *packed.helper_writes, *options.given_names}
    settable |= {*packed.sizes, *(sync_state.in_ranks if sync_state else ())}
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
        defined = {
            *options.given_names,
            *packed.helper_writes,
            *(sync_state.in_ranks if sync_state else ()),
        }
        yield from map(Mistake.UNDEFINED_NAME.warning, precheck.undefined_names(program, defined))
    if packed.helper_writes.isdisjoint(options.results):
        lost = precheck.lost_results(program, options, world_size)
        yield from map(Mistake.NOT_RETURNED.warning, lost)
    yield from map(Mistake.HIDDEN_NAME.warning, _hidden_names(program, options, packed))
    yield from map(Mistake.LOST_WRITE.warning, _in_shared_memory(program, packed))
    yield from map(Mistake.NOT_RETURNED.warning, _left_behind(program, options, packed))


def _hidden_names(program: Program, options: Options, packed: PackedVariables) -> Iterator[str]:
    """A warning for each notebook variable that the cell reads and a given name hides."""
    for name in GIVEN_NAMES:
        is_read = name in packed.wanted and name not in (*options.in_, *options.skip)
        if is_read and name in program.namespace:
            value = program.namespace[name]
            if name != "device" or not str(getattr(value, "type", value)).startswith(
                ("xla", "tpu")
            ):
                yield (
                    f"The notebook's `{name}` is hidden by each rank's own. To use the notebook's, "
                    f"add --in {name}."
                )


def _in_shared_memory(program: Program, packed: PackedVariables) -> Iterator[str]:
    """Forked ranks could write to such a tensor. A loader's batch is one too, and harmless."""
    torch = sys.modules.get("torch")
    if not torch or not any("share_memory_" in text for text in cell_texts(program.namespace)):
        return
    sent = _sent(program, packed)
    sent |= {
        f"args[{n}]": argument for n, argument in enumerate(program.call[1] if program.call else ())
    }
    for name, value in sent.items():
        is_dense = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
        if is_dense and value.is_shared():
            yield (
                f"`{name}` is in shared memory, but each rank gets a copy, so what they write to "
                "it stays there. Return it with --gather, or use np.memmap."
            )


def _left_behind(program: Program, options: Options, packed: PackedVariables) -> Iterator[str]:
    """A warning for each scheduler that the cell may step, and that would fall behind."""
    torch = sys.modules.get("torch")
    if not torch or options.keep or options.each:
        return
    sent = _sent(program, packed)
    for name in sorted(sent.keys() - {*options.results}):
        if issubclass(type(sent[name]), torch.optim.lr_scheduler.LRScheduler):
            for out in (out for out in options.out if sent.get(out) is sent[name].optimizer):
                if id(sent[name]) not in packed.originals.nodes:
                    yield (
                        f"--out brings back `{out}` but not its scheduler's count of steps, so "
                        f"`{name}` will still hold the old one. Add `{name}` to --out."
                    )


def _sent(program: Program, packed: PackedVariables) -> dict[str, Any]:
    return {name: program.namespace[name] for name in packed.sizes}
