"""Notices steps that go wrong with no error: in code for a GPU, or by a logged NaN."""

import linecache
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from xla_magic.checks import mistakes
from xla_magic.patches.catalog import TORCH
from xla_magic.protocol.events import Logged, Notice
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import containers

_CHOICE_OF_DEVICE = re.compile(r"""\s*([\w.]*dev\w*)\s*=[^=].*["']cpu["']""", re.I)
_STEPS_OF_PATIENCE = 3
"""Some scripts take an empty step first, to quiet a scheduler."""


class StepChecks(Hook):
    def cell_started(self, *_: object) -> None:
        self._trains_on_device = self._rank.rank_device.device.type == "cpu"
        self.scaler: Any = None
        """The GradScaler that has scaled a loss since the last step."""

    def optimized(self, optimizer: Any, count: int) -> None:
        rank = self._rank
        # A scaler has a state for each optimizer whose gradients it has unscaled.
        if self.scaler is not None and not self.scaler._per_optimizer_states:
            rank.warn(mistakes.STILL_SCALED.warning(place=rank.place()))
        self.scaler = None
        if count > _STEPS_OF_PATIENCE:
            return
        weights = list(containers.parameters(optimizer))
        has_gradients = any(weight.grad is not None for weight in weights)
        if count == _STEPS_OF_PATIENCE and not has_gradients:
            rank.warn(mistakes.NO_GRADIENTS.warning(place=rank.place()))
        self._trains_on_device |= not all(weight.is_cpu for weight in weights)
        if count == 1 and has_gradients and not self._trains_on_device:
            may_split = rank.runtime.is_lazy and not rank.job.data_parallel
            entry = mistakes.ON_HOST_UNSPLIT if may_split else mistakes.ON_HOST
            rank.warn(entry.warning(place=rank.place(), remedy=self._remedy_for_host()))

    def _remedy_for_host(self) -> str:
        """Look for the line that chose the CPU, and else for a variable that holds that choice."""
        cells = self._rank.cells
        for path in (cells.running, *cells.labels):
            for number, text in enumerate(linecache.getlines(path), 1):
                if match := _CHOICE_OF_DEVICE.match(text):
                    line = f"{cells.place(path, number).where()}: {text.strip()}"
                    if match[1] == "device":
                        return mistakes.REMEDY_FOR_DEVICE_LINE.format(line=line)
                    return mistakes.REMEDY_FOR_OTHER_LINE.format(line=line, name=match[1])
        for name, value in self._rank.namespace.items():
            is_cpu = type(value).__name__ in ("str", "device") and str(value) == "cpu"
            if is_cpu and "dev" in name.lower():
                return mistakes.REMEDY_FOR_VARIABLE.format(name=name)
        return mistakes.REMEDY_FOR_MODEL


@TORCH.monitor("see that a loss was scaled", "torch.amp.grad_scaler").observes("GradScaler.scale")
def _note_scaling(rank: RankContext, scaler: Any, *_: Any, **__: Any) -> None:
    if scaler._enabled:
        rank.hooks.find(StepChecks).scaler = scaler


@TORCH.monitor("notice CUDA's autocast", "torch.amp.autocast_mode").observes("autocast.__init__")
def _check_autocast(rank: RankContext, self: Any, device_type: str, *args: Any, **kw: Any) -> None:
    is_enabled = kw.get("enabled", args[1] if len(args) > 1 else True)
    does_nothing = device_type == "cuda" and rank.runtime.is_lazy and not rank.job.data_parallel
    # If the user's line does not name it, it is a library's, which the user cannot mend.
    if is_enabled and does_nothing and "autocast" in rank.place():
        rank.warn(mistakes.CUDA_AUTOCAST.warning(place=rank.place()))


def not_finite(
    logged: Logged, rank: int, places: Mapping[str, str], *, has_steps: bool
) -> Iterator[Notice]:
    """Warn of each curve's first such point. `places` says where each name was first logged."""
    for name, values in logged.values.items():
        if math.isfinite(sum(values)):
            continue
        for value, step, call in zip(values, logged.steps[name], logged.calls[name], strict=True):
            # A best score so far may well begin as infinite.
            if math.isnan(value) or (math.isinf(value) and "best" not in name):
                moment = f"step {step}" if has_steps else f"call {call} of log()"
                where = f" ({places[name]})" if name in places else ""
                yield mistakes.NOT_FINITE.warning(
                    name=name, value=value, moment=moment, rank=rank, where=where
                )
                break
