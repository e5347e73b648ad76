"""Pickles all that a program needs from the notebook."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from xla_magic.client.program import Program
from xla_magic.errors import UsageError
from xla_magic.options.flags import Options
from xla_magic.serialization import assignments, process_state, variables
from xla_magic.serialization.assignments import Target, Variable
from xla_magic.serialization.names import Names, NameSet
from xla_magic.serialization.payload import Payload, Script
from xla_magic.serialization.sync_state import SyncState
from xla_magic.serialization.variables import PackedVariables, PackRequest


def pack(
    program: Program,
    options: Options,
    sync_state: SyncState | None = None,
    *,
    is_first: bool = True,
    is_local: bool = True,
) -> PackedVariables:
    """`sync_state` is that of kept ranks, and `is_first` says that the ranks are new."""
    namespace, state = program.namespace, process_state.capture()
    changed = sync_state.changed_process_state(state) if sync_state else state
    payload = Payload(changed | (process_state.seeds(state) if is_first else {}))
    if program.call:
        payload.function, payload.args = program.call
        if "get_ipython" not in namespace:
            payload.script = Script(sys.argv, namespace.get("__file__"))
    if options.each:
        payload.item_name, payload.items = options.each.name, options.each.items
    withheld = frozenset([*options.skip, *options.given_names])
    imports = assignments.Imports(namespace)
    assigned = imports.capture(program.cell.tree if program.cell else None)
    request = PackRequest(
        namespace, program.names, payload, options.in_, withheld, imports, is_local
    )
    if sync_state:
        assigned = sync_state.changed_assignments(assigned)
    packed = _pack_with(request, assigned, sync_state)
    packed.warnings += [
        f"`{name}` cannot be pickled, so each rank imports its own, without what the notebook did "
        "to it. If they need that, repeat it in the cell."
        for name, imported in packed.imported.items()
        if imports.may_differ(name, imported.home)
    ]
    return packed


def _pack_with(
    request: PackRequest, assigned: dict[Target, Any], sync_state: SyncState | None
) -> PackedVariables:
    """The cell may have no use for the assignments, so one that cannot be sent does not stop it."""

    def attempt(chosen: dict[Target, Any]) -> PackedVariables:
        sendable = {k: v for k, v in request.namespace.items() if k not in request.withheld}
        sent = assignments.by_name(chosen, sendable)
        named = [value.name for value in sent.values() if isinstance(value, Variable)]
        reads = request.names.reads | dict.fromkeys(named, NameSet())
        names = replace(request.names, reads=reads, certain={*request.names.certain, *named})
        payload = replace(request.payload, assignments=sent)
        return variables.pack(replace(request, names=names, payload=payload), sync_state)

    try:
        return attempt(assigned)
    except UsageError:
        unfit = [target for target in assigned if not _can_send(request, assigned[target])]
        if not unfit:
            raise
    packed = attempt({k: v for k, v in assigned.items() if k not in unfit})
    packed.warnings += [
        f"What the notebook assigned to `{target}` cannot be pickled, so the ranks have the "
        "original. If they need it, assign it in the cell."
        for target in dict.fromkeys(map(str, unfit))
    ]
    return packed


def _can_send(request: PackRequest, value: object) -> bool:
    alone = PackRequest(request.namespace, Names(), Payload(args=(value,)), (), request.withheld)
    try:
        variables.pack(alone)
    except UsageError:
        return False
    return True
