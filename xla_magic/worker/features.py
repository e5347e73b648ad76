"""Every feature of a rank: its hook, and its changes to other libraries."""

from xla_magic.checks import rank_checks
from xla_magic.data_parallel.hook import DataParallel
from xla_magic.integrations import registry  # noqa: F401  # It declares the libraries' patches.
from xla_magic.integrations.bars import Bars
from xla_magic.integrations.integration import services
from xla_magic.patches.patcher import Patcher
from xla_magic.verify.recording import StepRecorder
from xla_magic.worker import calls, context, gathering, notebook_code, user_modules
from xla_magic.worker.coordination import orderly_stop, peers
from xla_magic.worker.frontend import progress, prompts, rich_output
from xla_magic.worker.hooks import Hook
from xla_magic.worker.timing import clock, traces

_HOOKS = (
    prompts.Prompts,
    orderly_stop.OrderlyStop,
    user_modules.PinnedModules,
    user_modules.EditedModules,
    rich_output.RichOutput,
    DataParallel,
    StepRecorder,
)


def install(patcher: Patcher, *, has_monitor: bool) -> list[type[Hook]]:
    """Apply the features' patches, once, in the fork server. Give the hooks for each rank."""
    services.rank = context.current
    services.bars = _bars
    services.begin_training = orderly_stop.Training
    services.log = calls.log
    services.exchange = lambda value: peers.Peers("an exchange of metrics").exchange(value)
    for feature in (*_HOOKS, progress.Progress, gathering, notebook_code):
        feature.install(patcher)
    patcher.install("always")
    if not has_monitor:
        return [*_HOOKS, progress.Progress]
    rank_checks.install(patcher)
    # Progress comes last, to report what the monitor has found.
    return [*_HOOKS, clock.Clock, traces.Traces, *rank_checks.ALL, progress.Progress]


def _bars() -> Bars | None:
    hook = context.hook(progress.Progress)
    return hook.bars if hook else None
