"""A rank's pulse: a thread that reports bars, numbers and health while a cell runs.

The training loop only counts and appends. All formatting and sending happens here.
"""

import copy
import itertools
import threading
import time
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

from xla_magic import system
from xla_magic.checks.steps import not_finite
from xla_magic.diagnostics import suppress
from xla_magic.integrations.bars import Bars
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Patcher
from xla_magic.protocol.events import Health, Pulse, Restored
from xla_magic.state.payload import Payload
from xla_magic.watching import harmlessly
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.frontend.metrics import History, Metrics
from xla_magic.worker.hooks import Hook

_BEAT_SECONDS = 0.25
_BEATS_A_REPORT = 2
_PROFILE_SECONDS = 1.9
_MEBIBYTE = 1 << 20


class Progress(Hook):
    def __init__(self, rank: RankContext) -> None:
        super().__init__(rank)
        self._reports_memory = True
        self._inherited = system.own_memory()  # The fork server's, which all ranks share.
        self._lock = threading.RLock()
        self._running = threading.Event()
        self._reset()
        threading.Thread(target=self._beat, name="xla_magic pulse", daemon=True).start()

    def _reset(self) -> None:
        self.updates = 0
        """The most steps that any one optimizer has taken in this cell."""
        self.bars = Bars(lambda: self.updates)
        self.metrics = Metrics(self._rank.runtime)
        self.restored: Restored = ""
        self._syncs = self._earlier_updates = 0
        self._updates_by: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._places: dict[str, str] = {}
        """Where each name was first logged."""
        self._beats = itertools.count()
        self._sent = Pulse()
        self._profile_due = _PROFILE_SECONDS / 2

    @staticmethod
    def install(patcher: Patcher) -> None:
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook

        def after_step(optimizer: Any, *_: object) -> None:
            if torch.compiler.is_compiling():
                return
            if rank := context.find():
                count = rank.hooks.find(Progress).count_update(optimizer)
                rank.hooks.call_in_cell("optimized", optimizer, count)
                rank.runtime.optimized(optimizer)

        patcher.apply(
            catalog.OPTIMIZER_STEPS, lambda _: register_optimizer_step_post_hook(after_step)
        )
        # A scheduler's mark on its optimizer is not pickled, so torch would raise a false alarm.
        alarm = r"Seems like `optimizer\.step\(\)` has been overridden"
        patcher.apply(catalog.SCHEDULER_ALARM, lambda _: warnings.filterwarnings("ignore", alarm))

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        with self._lock:
            self._reset()
            self._compiled_before = self._rank.runtime.ended_compilations()
        self._running.set()

    def stepped(self) -> None:
        self._syncs += 1
        self.metrics.stepped()

    def job_ended(self, error: BaseException | None) -> None:
        with self._lock:
            if self._running.is_set():
                self._running.clear()
                if not error:
                    self.metrics.collect(at_end=True)
                self._send()

    def failure_reported(self) -> None:
        with self._lock:
            self.metrics.collect(at_end=True)
            self._send_numbers()

    def count_update(self, optimizer: object) -> int:
        """Count a step of this optimizer, and give its number in the cell."""
        count = 1
        with harmlessly:  # The user's optimizer need not be hashable.
            count = self._updates_by[optimizer] = self._updates_by.get(optimizer, 0) + 1
        self.updates = max(self.updates, count)
        return count

    @property
    def step(self) -> int:
        """The optimizer's step, counting on from a checkpoint's."""
        return self._earlier_updates + self.updates

    def log(self, values: Mapping[str, Any]) -> None:
        if not self._places.keys() >= values.keys():
            self._places = dict.fromkeys(values, self._rank.place()) | self._places
        self.metrics.add(values, self.step)

    def keep_history(self, *, is_muted: bool = False) -> None:
        """Keep the points for a checkpoint from now on. A resumed loop mutes what it repeats."""
        with self._lock:
            self._send()
            self.metrics.history = {}
            self.metrics.is_muted = is_muted

    def history(self) -> tuple[History, int]:
        with self._lock:
            self.metrics.collect()
            self._send()
            return copy.deepcopy(self.metrics.history or {}), self.step

    def restore_history(self, saved: tuple[History, int] | None) -> None:
        self.keep_history()
        self.restored = "some"
        if saved:
            history, step = saved
            self.metrics.replay(history)
            self._earlier_updates = step - self.updates

    def _beat(self) -> None:
        while self._running.wait():
            time.sleep(_BEAT_SECONDS)
            with self._lock, harmlessly:
                if self._running.is_set():
                    if next(self._beats) % _BEATS_A_REPORT == 0:
                        self._send()
                    self._rank.collectives.poll()

    def _send_numbers(self) -> None:
        rank = self._rank
        has_steps = self.step > 0
        for logged in self.metrics.take():
            rank.channel.send(logged)
            for notice in not_finite(logged, rank.number, self._places, has_steps=has_steps):
                rank.warn(notice)

    def _send(self) -> None:
        self._send_numbers()
        grown = max(system.own_memory() - self._inherited, 0)
        memory = grown - grown % _MEBIBYTE
        times = self._times()
        pulse = Pulse(self.bars.read(), self._health(), memory, *times, restored=self.restored)
        if pulse != self._sent:
            self._sent = pulse
            self._rank.channel.send(pulse)

    def _health(self) -> Health:
        runtime = self._rank.runtime
        used = limit = None
        if self._reports_memory:  # A device that cannot tell logs an error each time it is asked.
            with suppress(RuntimeError):
                used, limit = runtime.memory(self._rank.rank_device.device)
            self._reports_memory = limit is not None
        count, seconds = runtime.ended_compilations()
        count = max(count - self._compiled_before[0], 0)
        seconds = max(seconds - self._compiled_before[1], 0)
        steps = self.updates or self._syncs  # A loader syncs more often than it gives batches.
        return Health(steps, count, seconds, sorted(runtime.fallbacks()), used, limit)

    def _times(self) -> tuple[dict[str, float], float, str]:
        """Give the clock's part of a pulse. Now and then, also send its profile."""
        if clock := self._rank.clock:
            with harmlessly:
                times, profile = clock.report()
                elapsed = profile.seconds + profile.prompt_seconds
                if elapsed >= self._profile_due or not self._running.is_set():
                    self._profile_due = elapsed + _PROFILE_SECONDS
                    self._rank.channel.send(profile)
                return times, clock.step_times.seconds(), clock.doing()
        return {}, 0, ""
