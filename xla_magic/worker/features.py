"""Every feature of a rank: its hook, and its changes to other libraries."""

from collections.abc import Callable

from xla_magic.checks import rank_checks
from xla_magic.data_parallel.hook import DataParallel
from xla_magic.integrations import registry
from xla_magic.integrations.bars import Bars
from xla_magic.patches.patcher import Patcher
from xla_magic.verify.recording import StepRecorder
from xla_magic.worker import calls, cell, context, gathering, notebook_code, user_modules
from xla_magic.worker.context import RankContext
from xla_magic.worker.coordination import orderly_stop, peers, trainers
from xla_magic.worker.frontend import progress, prompts, rich_output
from xla_magic.worker.hooks import Hook
from xla_magic.worker.timing import clock, traces

_HOOKS = (
    prompts.Prompts,
    orderly_stop.OrderlyStop,
    peers.PeerGroups,
    cell.RankShell,
    user_modules.PinnedModules,
    user_modules.EditedModules,
    rich_output.RichOutput,
    DataParallel,
    StepRecorder,
)


def hooks(*, has_monitor: bool) -> tuple[Callable[[RankContext], Hook], ...]:
    """Progress comes last, since it reports what the monitor has found."""
    if has_monitor:
        return (*_HOOKS, clock.Clock, traces.Traces, *rank_checks.ALL, progress.Progress)
    return (*_HOOKS, progress.Progress)


def install(patcher: Patcher) -> None:
    """Called once, in the fork server."""
    for kind in (*_HOOKS, progress.Progress):
        kind.install(patcher)
    for module in (calls, gathering, notebook_code, trainers):
        module.install(patcher)
    for integration in registry.ALL:
        integration.adapt(patcher, context.current)
        integration.show_bars(patcher, _bars)


def _bars() -> Bars | None:
    hook = context.hook(progress.Progress)
    return hook.bars if hook else None


def install_monitor(patcher: Patcher) -> None:
    for check in rank_checks.ALL:
        check.install(patcher)
    for integration in registry.ALL:
        integration.watch(patcher, context.current)
