"""What a run is to do, and the variables that go with it. Refusals come before any rank."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.options import GIVEN_NAMES, Options
from xla_magic.serialization import assignments, process_state, variables
from xla_magic.serialization.assignments import Target, Variable, cell_texts
from xla_magic.serialization.cell_module import CellModule, leading_environment
from xla_magic.serialization.names import Names, analyse
from xla_magic.serialization.sync_state import SyncState
from xla_magic.serialization.variables import PackedVariables, PackRequest


@dataclass
class Program:
    """A cell, or a function with its arguments."""

    namespace: dict[str, Any]
    cell: CellModule | None = None
    call: tuple[Callable[..., object], tuple[object, ...]] | None = None
    label: str = "an earlier cell"
    names: Names = field(init=False)

    def __post_init__(self) -> None:
        self.names = analyse(self.cell.tree) if self.cell else Names()

    @property
    def environment(self) -> dict[str, str]:
        return leading_environment(self.cell.tree) if self.cell else {}


def pack(
    work: Program, options: Options, sync_state: SyncState | None, *, is_first: bool, is_local: bool
) -> PackedVariables:
    for name in options.in_:
        if name not in work.namespace:
            known = phrases.suggestion(name, work.namespace)
            raise UsageError(f"--in {name}: the notebook has no such variable.{known}")
    state = process_state.capture()
    changed = sync_state.changed_process_state(state) if sync_state else state
    extras: dict[str, object] = {
        "<process_state>": changed | (process_state.seeds(state) if is_first else {})
    }
    if work.call:
        extras["<function>"] = work.call
        if "get_ipython" not in work.namespace:
            extras["<script>"] = sys.argv, work.namespace.get("__file__")
    if options.each:
        extras["<each>"] = options.each.name, options.each.items
    withheld = frozenset([*options.skip, *_given(options)])
    imports = assignments.Imports(work.namespace)
    assigned = imports.capture(work.cell.tree if work.cell else None)
    order = PackRequest(
        work.namespace, work.names, extras, options.in_, withheld, imports, is_local
    )
    packed = _pack_with(
        order, sync_state.changed_assignments(assigned) if sync_state else assigned, sync_state
    )
    packed.warnings += [
        f"`{name}` cannot be pickled, so each rank imports its own, without what the notebook did "
        "to it. If they need that, repeat it in the cell."
        for name, imported in packed.imported.items()
        if imports.may_differ(name, imported.home)
    ]
    _check_results(work, options, packed, sync_state)
    packed.warnings += _hidden_names(work, options, packed)
    packed.warnings += _in_shared_memory(work, packed)
    packed.warnings += _left_behind(work, options, packed)
    return packed


def _pack_with(
    order: PackRequest, assigned: dict[Target, Any], sync_state: SyncState | None
) -> PackedVariables:
    """The cell may have no use for the assignments, so one that cannot be sent does not stop it."""

    def attempt(chosen: dict[Target, Any]) -> PackedVariables:
        sendable = {k: v for k, v in order.namespace.items() if k not in order.withheld}
        sent = assignments.by_name(chosen, sendable)
        named = [one.name for one in sent.values() if isinstance(one, Variable)]
        reads = order.names.reads | dict.fromkeys(named, frozenset[str]())
        names = replace(order.names, reads=reads, certain={*order.names.certain, *named})
        extras = {**order.extras, "<assignments>": sent}
        return variables.pack(replace(order, names=names, extras=extras), sync_state)

    try:
        return attempt(assigned)
    except UsageError:
        unfit = [one for one in assigned if not _can_send(order, assigned[one])]
        if not unfit:
            raise
    packed = attempt({k: v for k, v in assigned.items() if k not in unfit})
    packed.warnings += [
        f"What the notebook assigned to `{one}` cannot be pickled, so the ranks have the "
        "original. If they need it, assign it in the cell."
        for one in dict.fromkeys(map(str, unfit))
    ]
    return packed


def _can_send(order: PackRequest, value: object) -> bool:
    try:
        variables.pack(
            PackRequest(order.namespace, Names(), {"<value>": value}, (), order.withheld)
        )
    except UsageError:
        return False
    return True


def modules_to_preload(work: Program, packed: PackedVariables) -> set[str]:
    modules = set(packed.modules)
    if {"environ", "putenv"} & work.names.attributes:  # It may set what its imports will read.
        modules -= work.names.imports
    if "get_ipython" in packed.wanted:
        modules.add("IPython.core.interactiveshell")
    return modules


def _hidden_names(work: Program, options: Options, packed: PackedVariables) -> Iterator[str]:
    """A warning for each notebook variable that the cell reads and a given name hides."""
    for name in GIVEN_NAMES:
        is_read = name in packed.wanted and name not in (*options.in_, *options.skip)
        if is_read and name in work.namespace:
            value = work.namespace[name]
            if name != "device" or not str(getattr(value, "type", value)).startswith("xla"):
                yield (
                    f"The notebook's `{name}` is hidden by each rank's own. To use the notebook's, "
                    f"add --in {name}."
                )


def _in_shared_memory(work: Program, packed: PackedVariables) -> Iterator[str]:
    """Forked ranks could write to such a tensor. A loader's batch is one too, and harmless."""
    torch = sys.modules.get("torch")
    if not torch or not any("share_memory_" in text for text in cell_texts(work.namespace)):
        return
    sent = _sent(work, packed)
    sent |= {f"args[{n}]": one for n, one in enumerate(work.call[1] if work.call else ())}
    for name, value in sent.items():
        is_dense = type(value) is torch.Tensor and value.is_cpu and value.layout is torch.strided
        if is_dense and value.is_shared():
            yield (
                f"`{name}` is in shared memory, but each rank gets a copy, so what they write to "
                "it stays there. Return it with --gather, or use np.memmap."
            )


def _left_behind(work: Program, options: Options, packed: PackedVariables) -> Iterator[str]:
    """A warning for each variable, such as a scheduler, that holds what --out will replace."""
    torch = sys.modules.get("torch")
    if not torch or options.keep or options.each:
        return
    sent = _sent(work, packed)
    for out in options.out:
        if isinstance(sent.get(out), torch.nn.Module | torch.optim.Optimizer):
            for name in sorted(sent.keys() - {*options.results}):
                if any(one is sent[out] for one in getattr(sent[name], "__dict__", {}).values()):
                    yield (
                        f"--out replaces the notebook's `{out}`, and `{name}` will still hold the "
                        f"old one. Add `{name}` to --out."
                    )


def about_name(work: Program, options: Options, packed: PackedVariables, name: str) -> str:
    """Advice for a NameError in a rank."""
    if name in packed.dropped:
        return packed.dropped[name].replace("\n", " ")
    if name in options.skip:
        return f"`{name}` was withheld by --skip."
    if name in work.namespace and name not in packed.sizes:
        return f"The notebook has `{name}`, but the cell seemed not to need it. Add --in {name}."
    return ""


def _sent(work: Program, packed: PackedVariables) -> dict[str, Any]:
    return {name: work.namespace[name] for name in filter(str.isidentifier, packed.sizes)}


def _given(options: Options) -> tuple[str, ...]:
    return (*GIVEN_NAMES, *([options.each.name] if options.each else []))


def _check_results(
    work: Program, options: Options, packed: PackedVariables, sync_state: SyncState | None
) -> None:
    if work.names.dynamic or work.call or {"globals", "exec"} & packed.helper_reads:
        return
    settable = {*work.names.binds, *packed.helper_writes, *_given(options)}
    settable |= {*packed.sizes, *(sync_state.in_ranks if sync_state else ())}
    for flag, names in (("--out", options.out), ("--gather", options.gather)):
        for name in names:
            if name not in work.names.binds and _is_notebooks_class(work.namespace.get(name)):
                raise UsageError(
                    f"{flag} {name}: the notebook's classes stay untouched, so nothing would come "
                    f"back. Return what you need in a variable, such as `lr = {name}.lr`."
                )
            if name not in settable:
                hint = phrases.suggestion(name, filter(str.isidentifier, settable))
                raise UsageError(f"{flag} {name}: the cell never sets `{name}`.{hint}")


def _is_notebooks_class(value: object) -> bool:
    return isinstance(value, type) and value.__module__ == "__main__"
