"""Freezes a run: this is the one look at the notebook, on the cell's own thread."""

import contextlib
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from xla_magic import settings, system
from xla_magic.checks import launch_checks, mistakes
from xla_magic.client import description, environment, user_modules
from xla_magic.client.launches import Inputs, Launches
from xla_magic.client.resuming import Earlier
from xla_magic.controller.placement import Placement
from xla_magic.controller.spec import PlacementRequest, RunSpec
from xla_magic.errors import UsageError
from xla_magic.machine import archives
from xla_magic.options.flags import Options
from xla_magic.protocol.events import Notice
from xla_magic.protocol.messages import shared_fields
from xla_magic.protocol.ranks import GIVEN_NAMES, RETURN_VALUE, Source
from xla_magic.state import packing, process_state
from xla_magic.state.code.program import Program
from xla_magic.state.kept import Draft, SyncState
from xla_magic.state.modules.selection import SendContext
from xla_magic.state.modules.sending import Imports
from xla_magic.state.payload import Payload, write_file
from xla_magic.state.pickle.buffers import PickleBuffers
from xla_magic.state.planning import PackedVariables, PackRequest


@dataclass
class Prepared:
    spec: RunSpec
    packed: PackedVariables
    """What went into the payload, for the client's own bookkeeping."""
    files: contextlib.ExitStack
    """Closes the files that the spec names."""
    earlier: Earlier | None = None
    inputs: Inputs | None = None


def prepare(
    program: Program,
    options: Options,
    request: PlacementRequest,
    placement: Placement,
    imports: Imports,
    launches: Launches,
    sync_state: SyncState | None = None,
    *,
    is_first: bool = True,
    earlier: Earlier | None = None,
) -> Prepared:
    """Raise UsageError for a run that cannot work. `is_first` says that the ranks are new."""
    world_size = placement.layout.first.world_size
    hosts = placement.hosts
    if options.ranks and max(options.ranks) >= world_size:
        raise UsageError(f"--ranks {max(options.ranks)}: the ranks are 0 to {world_size - 1}.")
    backend = placement.layout.backend
    if options.trace and not backend.supports_trace:
        raise UsageError(
            f"--trace does not work with {backend.label}. Use torch.profiler in the cell."
        )
    launch_checks.check_inputs(program, options, request.environment.env)
    packed = pack(
        program,
        options,
        imports,
        sync_state,
        is_first=is_first,
        is_local=placement.is_local,
        shares_modules=placement.layout.first.threads > 1,
    )
    launch = launch_checks.PackedLaunch(program, options, packed, sync_state)
    faults = list(launch.check(world_size))
    each = options.each
    labels = description.item_labels(each.names, each.rows) if each else ()
    at_once = min(len(placement.slots), len(labels)) if options.parallel else 1
    ranks_a_host = math.ceil(world_size * at_once / len(hosts))
    packing.check_fit(packed, ranks_a_host, min(host.facts.memory for host in hosts))
    warnings = list(map(Notice, placement.layout.warnings)) if is_first else []
    warnings += map(Notice, packed.warnings)
    warnings += faults
    secrets = environment.colab_secrets(packed.modules)
    hints = {name: f"`{name}` was withheld by --skip." for name in options.skip}
    hints |= {name: reason.replace("\n", " ") for name, reason in packed.dropped.items()}
    source = None
    if cell := program.cell:
        source = Source(program.label, cell.source, cell.flags, cell.last_expression)
    with contextlib.ExitStack() as files:
        share = settings.KEEP_INPUTS.get(request.environment.env)
        free = hosts[0].facts.memory if placement.is_local else system.available_memory()
        payload = pinned = carried = ""
        try:
            inputs = linked = launches.store(packed.buffers, share, free)
            if not linked or not placement.is_local or options.detach:
                linked = Inputs(packed.buffers.segments)
            files.callback([*linked.blocks].clear)  # They last as long, whatever else drops them.
            if linked.first[0]:  # Kept ranks often have all that they need.
                payload = _store(files, write_file, linked.links, linked.first)
            # Else the ranks import the modules at once, and only once.
            if options.background or options.each or options.retries:
                sources = user_modules.sources(request.notebook, packed.modules)
                pinned = _store(files, write_file, list(sources), sources.values())
            if not placement.is_local and (needed := user_modules.files(packed.modules)):
                carried = _store(files, archives.write, needed)
        except OSError as error:
            raise UsageError(f"What the cell needs could not be stored: {error}") from None
        packed.buffers = PickleBuffers(())  # It held on to the notebook's arrays.
        spec = RunSpec(
            **shared_fields(options, RunSpec),
            placement=request,
            cell=source,
            payload=payload,
            pinned_modules=pinned,
            carried_modules=carried,
            preloads=tuple(sorted(_modules_to_preload(program, packed))),
            sources=packed.sources,
            items=labels,
            outs=options.out,
            gathers=gathers(program, options),
            secrets={name: secrets[name] for name in secrets if name not in request.overrides},
            warnings=tuple(warnings),
            about=description.about(program, options, packed.sizes),
            trackers=options.track,
            ignored=_ignored(options, request.environment.env),
            hints=hints,
            unsent=tuple(str(name) for name in list(program.namespace) if name not in packed.sizes),
        )
        spec = earlier.resumed(spec) if earlier else spec
        return Prepared(spec, packed, files.pop_all(), earlier, inputs)


def gathers(program: Program, options: Options) -> tuple[str, ...]:
    return (*options.gather, RETURN_VALUE) if program.call else options.gather


def _store(files: contextlib.ExitStack, write: Callable[..., object], *arguments: object) -> str:
    """Write a file that the ranks can map, and give its path."""
    shared = files.enter_context(contextlib.closing(system.SharedFile()))
    write(shared.file, *arguments)
    shared.file.flush()
    return shared.path


def _modules_to_preload(program: Program, packed: PackedVariables) -> set[str]:
    modules = set(packed.modules)
    if {"environ", "putenv"} & program.names.attributes:  # It may set what its imports will read.
        modules -= program.names.imports
    elif "optim" in program.names.attributes or any(n.startswith("torch.optim") for n in modules):
        modules.add("torch._dynamo")  # Making an optimizer imports it, which takes seconds.
    if "get_ipython" in packed.wanted:
        modules.add("IPython.core.interactiveshell")
    return modules


def _ignored(options: Options, env: Mapping[str, str]) -> tuple[str, ...]:
    if not settings.has_monitor(env):
        return mistakes.NAMES
    return (*options.ignore, *settings.ignored(env))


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
    namespace = program.namespace
    state = process_state.capture()
    draft = Draft(sync_state, options.in_) if sync_state else None
    payload = Payload(draft.newer_process_state(state) if draft else state)
    if is_first:
        payload.process_state |= process_state.seeds(state)
    if program.call:
        payload.function, payload.args = program.call
        if "get_ipython" not in namespace:
            payload.script = sys.argv, namespace.get("__file__")
    forced = options.in_
    if options.each:
        payload.item_names = options.each.names
        payload.items = options.each.rows
        forced += tuple(options.each.owners)
    per_rank = {*options.overrides, *program.environment}
    if not is_local:
        per_rank.add("__file__")
    context = SendContext(per_rank, shares_modules, options.data_parallel)
    if draft:
        context.in_ranks = draft.record.packages
        context.modules_in_ranks = draft.record.modules
    withheld = frozenset([*options.skip, *options.given_names])
    if options.data_parallel:  # A notebook for one GPU has its own `device` and `rank`.
        withheld -= {*GIVEN_NAMES}
    request = PackRequest(
        namespace,
        program.names,
        payload,
        forced,
        withheld=withheld,
        shares_files=is_local,
        imports=imports,
        context=context,
        outs=() if options.each else options.out,
        draft=draft,
        results=options.results,
    )
    return packing.pack(request)
