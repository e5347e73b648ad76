"""Makes a metric's compute() cover the batches of all ranks, on XLA.

A metric keeps its counts in *states*. torchmetrics joins the ranks' states in compute(), but only
if there is a process group, and XLA's ranks have none by default. We cannot wait for the other
ranks in compute() either, since `if rank == 0: metric.compute()` would then hang. So:

- Under Lightning, the ranks exchange their states at each epoch's end, which all of them reach.
  compute() uses these until the metric is updated or reset, and waits for nobody.
- With an `xla` process group, the user has asked for a wait, and compute() does the exchange.
- Otherwise each rank gets its own score, with a warning.

States travel on the host, so they may be on any device and differ in length.
"""

import functools
import hashlib
import sys
import threading
from typing import Any, NamedTuple

from xla_magic.checks import mistakes
from xla_magic.integrations import lightning
from xla_magic.integrations.integration import RankServices, is_a, services
from xla_magic.patches.patch import Library
from xla_magic.patches.patcher import Original
from xla_magic.watching import harmlessly, move

PRELOADS = ["torchmetrics"]
_METRIC = "torchmetrics.metric"
_TORCHMETRICS = Library("torchmetrics", "1.8", "1.9")
_SYNC = _TORCHMETRICS.patch("join the ranks' metrics", _METRIC)
_EPOCH_END = lightning.LIGHTNING.patch(
    "join the ranks' metrics at the end of Lightning's epoch",
    lightning.IN_TRAINER.format("trainer.connectors.logger_connector.logger_connector"),
)

States = dict[str, Any]
"""One metric's states by name. Each is a tensor, or a list of tensors."""


class _Exchanged(NamedTuple):
    metric: Any
    """Holding it keeps its id from being used again."""
    update_count: int
    states: list[States]
    """They are those of each rank that has updated the metric."""


class _Rank(threading.local):
    def __init__(self) -> None:
        self.exchanged: dict[int, _Exchanged] = {}
        self.checked_places: set[str] = set()


_rank = _Rank()


@_EPOCH_END.wraps("_LoggerConnector.epoch_end_reached _LoggerConnector.on_epoch_end")
def _end_epoch(original: Original, connector: Any) -> None:
    """Lightning comes here before the hooks of an epoch's end, and again after them."""
    if connector.trainer.world_size > 1 and not _group_backend():
        _share(_metrics_of(connector.trainer))
    original(connector)


def _share(metrics: dict[str, Any]) -> None:
    ours = {name: metric.metric_state for name, metric in metrics.items() if metric.update_called}
    by_rank = services.exchange(_map_tensors(lambda tensor: tensor.detach().cpu(), ours))
    _rank.exchanged = {}
    for name, metric in metrics.items():
        if states := [sent[name] for sent in by_rank.values() if name in sent]:
            _rank.exchanged[id(metric)] = _Exchanged(metric, metric.update_count, states)
            metric._computed = None


@_SYNC.wraps("Metric.sync")
def _sync(
    original: Original,
    metric: Any,
    dist_sync_fn: Any = None,
    process_group: Any = None,
    should_sync: bool = True,
    distributed_available: Any = None,
) -> None:
    is_custom = dist_sync_fn or process_group or metric.process_group or distributed_available
    # forward() enables gradients, and these would not survive the exchange.
    if should_sync and not (is_custom or metric._is_synced or metric._enable_grad):
        if _group_backend() == "xla":
            _share({"": metric})
        exchanged = _rank.exchanged.get(id(metric))
        if exchanged and exchanged.update_count == metric.update_count:
            _join(metric, exchanged.states)
            return
    original(metric, dist_sync_fn, process_group, should_sync, distributed_available)


@_SYNC.wraps("Metric.reset")
def _reset(original: Original, metric: Any) -> None:
    _rank.exchanged.pop(id(metric), None)
    original(metric)


def _group_backend() -> str | None:
    distributed = sys.modules["torch.distributed"]
    return distributed.get_backend() if distributed.is_initialized() else None


def _metrics_of(trainer: Any) -> dict[str, Any]:
    """Find the metrics of the module and of the callbacks, under names that all ranks share."""
    modules = dict(trainer.lightning_module.named_modules())
    for callback in trainer.callbacks:
        for name, value in vars(callback).items():
            if is_a(type(value), "torch.nn", "Module"):
                modules.update(value.named_modules(prefix=f"{callback.state_key}/{name}"))
    return {
        name: module
        for name, module in modules.items()
        if is_a(type(module), _METRIC, "Metric") and module.sync_on_compute
    }


def _map_tensors(function: Any, value: Any) -> Any:
    torch = sys.modules["torch"]
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, value)


def _join(metric: Any, by_rank: list[States]) -> None:
    """Do what `Metric.sync` does with the states that it has gathered. `unsync` undoes it."""
    metric._cache = metric._copy_state_dict()
    for name, reduce in metric._reductions.items():
        parts = [states[name] for states in by_rank]
        device = metric.device
        if isinstance(parts[0], list):
            joined = [entry for part in parts for entry in part]
            if metric.compute_on_cpu:
                device = "cpu"
        else:
            joined = sys.modules["torch"].stack(parts)
        if reduce and len(joined):
            joined = reduce(joined)
        setattr(metric, name, _map_tensors(functools.partial(move, device=device), joined))
    metric._is_synced = True


@_TORCHMETRICS.monitor("notice a metric of one rank's batches", _METRIC).observes("Metric.sync")
def _warn_of_local_score(rank: RankServices, metric: Any, *_: Any, **kwargs: Any) -> None:
    """Warn only if every rank computes at one line, and their states differ."""

    def report(states: States) -> None:
        with harmlessly:
            samples = _map_tensors(lambda part: move(part, "cpu").flatten()[:1000].tolist(), states)
            digest = hashlib.blake2b(repr(samples).encode()).hexdigest()
            rank.warn_if_ranks_differ(mistakes.LOCAL_METRIC.warning(place=place), digest)

    is_local = kwargs.get("should_sync", True) and not metric._is_synced
    xm = sys.modules.get("torch_xla.core.xla_model")
    if is_local and xm and len(rank.active) > 1:
        place = rank.place()
        if place not in _rank.checked_places:
            _rank.checked_places.add(place)
            # Reading now could wait for a collective, so it is left until the next sync.
            xm.add_step_closure(report, (metric._copy_state_dict(),))
