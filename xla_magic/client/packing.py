"""Pickles all that a program needs from the notebook."""

from __future__ import annotations

import sys

from xla_magic.client.program import Program
from xla_magic.options.flags import Options
from xla_magic.serialization import process_state, variables
from xla_magic.serialization.modules.selection import Circumstances
from xla_magic.serialization.modules.sending import Imports
from xla_magic.serialization.pack_request import PackedVariables, PackRequest
from xla_magic.serialization.payload import Payload, Script
from xla_magic.serialization.sync_state import Draft, SyncState


def pack(
    program: Program,
    options: Options,
    imports: Imports,
    sync_state: SyncState | None = None,
    *,
    is_first: bool = True,
    is_local: bool = True,
    shares_modules: bool = False,
) -> PackedVariables:
    """`sync_state` is that of kept ranks, and `is_first` says that the ranks are new."""
    namespace, state = program.namespace, process_state.capture()
    draft = Draft(sync_state, options.in_) if sync_state else None
    changed = draft.newer_process_state(state) if draft else state
    payload = Payload(changed | (process_state.seeds(state) if is_first else {}))
    if program.call:
        payload.function, payload.args = program.call
        if "get_ipython" not in namespace:
            payload.script = Script(sys.argv, namespace.get("__file__"))
    if options.each:
        payload.item_names, payload.items = options.each.names, options.each.rows
    per_rank = {*options.overrides, *program.environment, *(() if is_local else ["__file__"])}
    given = Circumstances(per_rank, shares_modules)
    if draft:
        given.in_ranks, given.modules_in_ranks = draft.record.packages, draft.record.modules
    withheld = frozenset([*options.skip, *options.given_names])
    outs = () if options.each else options.out
    return variables.pack(
        PackRequest(
            namespace,
            program.names,
            payload,
            (*options.in_, *(options.each.owners if options.each else ())),
            withheld,
            is_local,
            imports,
            given,
            outs,
            draft,
            options.results,
        )
    )
