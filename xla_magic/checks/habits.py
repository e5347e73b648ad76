"""Notices code that was written for a GPU, and that goes wrong here with no error."""

import linecache
import re
from collections.abc import Mapping
from typing import Any

from xla_magic.checks import mistakes
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher
from xla_magic.state.payload import Payload
from xla_magic.watching import harmlessly
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import containers

_CHOICE_OF_DEVICE = re.compile(r"""\s*([\w.]*dev\w*)\s*=[^=].*["']cpu["']""", re.I)


class GpuHabits(Hook):
    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._trains_on_device = False
        self.scaler: Any = None
        """The GradScaler that has scaled a loss since the last step."""

    @staticmethod
    def install(patcher: Patcher) -> None:
        patcher.wrap(catalog.SCALED_LOSS, _scale)
        patcher.wrap(catalog.CUDA_AUTOCAST, _make_autocast)

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        self._trains_on_device = self._rank.rank_device.device.type == "cpu"
        self.scaler = None

    def optimized(self, optimizer: Any, count: int) -> None:
        # A scaler has a state for each optimizer whose gradients it has unscaled.
        if self.scaler is not None and not self.scaler._per_optimizer_states:
            self._rank.warn(mistakes.STILL_SCALED.warning(place=self._rank.place()))
        self.scaler = None
        if count > 1 or self._trains_on_device:
            return
        weights = list(containers.parameters(optimizer))
        self._trains_on_device = not all(weight.is_cpu for weight in weights)
        if not self._trains_on_device and any(weight.grad is not None for weight in weights):
            rank = self._rank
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


def _scale(original: Original, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    habits = context.hook(GpuHabits)
    if habits and scaler._enabled:
        habits.scaler = scaler
    return original(scaler, *args, **kwargs)


def _make_autocast(original: Original, self: Any, device_type: str, *args: Any, **kw: Any) -> None:
    original(self, device_type, *args, **kw)
    is_enabled = kw.get("enabled", args[1] if len(args) > 1 else True)
    rank = context.find_unforked() if device_type == "cuda" and is_enabled else None
    if rank is None or not rank.runtime.is_lazy:
        return
    with harmlessly:
        # If the user's line does not name it, it is a library's, which the user cannot mend.
        if not rank.job.data_parallel and "autocast" in rank.place():
            rank.warn(mistakes.CUDA_AUTOCAST.warning(place=rank.place()))
