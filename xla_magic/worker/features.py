"""Every feature of a rank: its hook, and its changes to other libraries."""

from __future__ import annotations

from collections.abc import Callable

from xla_magic.checks import batches, lost_writes, models, observations
from xla_magic.integrations import optuna, rich, safetensors, tqdm
from xla_magic.patches.patcher import Patcher
from xla_magic.worker import calls, cell, context, notebook_code, user_modules
from xla_magic.worker.context import RankContext
from xla_magic.worker.coordination import orderly_stop, peers, trainers
from xla_magic.worker.frontend import progress, prompts, rich_output
from xla_magic.worker.hooks import Hook
from xla_magic.worker.timing import clock, traces

MakeHook = Callable[[RankContext], Hook]
_HOOKS: tuple[MakeHook, ...] = (
    prompts.Prompts,
    orderly_stop.OrderlyStop,
    peers.PeerGroups,
    cell.Shell,
    user_modules.PinnedModules,
    user_modules.EditedModules,
    rich_output.Figures,
)
_MONITORS_HOOKS: tuple[MakeHook, ...] = (
    clock.Clock,
    traces.Traces,
    batches.BatchChecks,
    models.ModelChecks,
    lost_writes.LostWrites,
    observations.Observations,
)
_WITH_PATCHES = (calls, notebook_code, progress, prompts, rich_output, trainers, user_modules)
_MONITORS_WITH_PATCHES = (batches, models, observations)


def hooks(*, has_monitor: bool) -> tuple[MakeHook, ...]:
    """Progress comes last, since it reports what the monitor has found."""
    monitors = _MONITORS_HOOKS if has_monitor else ()
    return (*_HOOKS, *monitors, progress.Progress)


def install(patcher: Patcher) -> None:
    """Called once, in the fork server."""
    for module in _WITH_PATCHES:
        module.install(patcher)
    safetensors.install(patcher)
    for library in (tqdm, rich):
        library.install(
            patcher, lambda: hook.bars if (hook := context.hook(progress.Progress)) else None
        )


def install_monitor(patcher: Patcher) -> None:
    for module in _MONITORS_WITH_PATCHES:
        module.install(patcher)
    optuna.install(patcher, context.current)
