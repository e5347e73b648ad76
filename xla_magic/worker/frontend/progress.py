"""A rank's pulse: a thread that reports bars, numbers and health while a cell runs.

The training loop only counts and appends. All formatting and sending happens here.
"""

import copy
import dataclasses
import itertools
import threading
import time
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

from xla_magic import system
from xla_magic.checks import curves
from xla_magic.integrations.bars import Bars
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Patcher
from xla_magic.protocol.events import Pulse, Restored
from xla_magic.state.payload import Payload
from xla_magic.watching import harmlessly
from xla_magic.worker import context
from xla_magic.worker.context import RankContext
from xla_magic.worker.frontend.metrics import History, Metrics
from xla_magic.worker.hooks import Hook
from xla_magic.worker.timing.clock import Clock

_BEAT_SECONDS = 0.25
_BEATS_A_REPORT = 2
_PROFILE_SECONDS = 1.9
_MEBIBYTE = 1 << 20


class Progress(Hook):
    _places: dict[str, str]
    _profile_due: float
    restored: Restored

    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._inherited = system.own_memory()  # The fork server's, which all ranks share.
        self._lock = threading.RLock()
        self._running = threading.Event()
        self.updates = 0
        """The most steps that any one optimizer has taken in this cell."""
        self._reset()
        threading.Thread(target=self._beat, name="xla_magic pulse", daemon=True).start()

    @staticmethod
    def install(patcher: Patcher) -> None:
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook

        def after_step(optimizer: Any, *_: object) -> None:
            if torch.compiler.is_compiling():
                return
            if rank := context.find():
                rank.hooks.optimized(optimizer, rank.hooks.find(Progress).count_update(optimizer))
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
            self._before = self._rank.runtime.health(self._rank.rank_device)
        self._running.set()

    def stepped(self) -> None:
        self._steps += 1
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
        return self.earlier_updates + self.updates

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
            self.earlier_updates = step - self.updates

    def _reset(self) -> None:
        self.bars = Bars(lambda: self.updates)
        self.metrics = Metrics(self._rank.runtime.scalars)
        self._steps = self.updates = self.earlier_updates = 0
        self._updates_by: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self.restored = ""
        self._places = {}
        """Where each name was first logged."""
        self._beats = itertools.count()
        self._sent = Pulse()
        self._profile_due = _PROFILE_SECONDS / 2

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
        for logged in self.metrics.take():
            rank.channel.send(logged)
            has_steps = self.step > 0
            for warning in curves.not_finite(
                logged, rank.number, self._places, has_steps=has_steps
            ):
                rank.warn(warning)

    def _send(self) -> None:
        rank = self._rank
        self._send_numbers()
        now = rank.runtime.health(rank.rank_device)
        health = dataclasses.replace(
            now,
            steps=self.updates or self._steps,  # A loader syncs more often than it gives batches.
            compilations=max(now.compilations - self._before.compilations, 0),
            compile_seconds=max(now.compile_seconds - self._before.compile_seconds, 0),
        )
        grown = max(system.own_memory() - self._inherited, 0)
        pulse = Pulse(self.bars.read(), health, grown - grown % _MEBIBYTE, restored=self.restored)
        if rank.clock:
            with harmlessly:
                pulse = self._with_times(pulse, rank.clock)
        if pulse != self._sent:
            self._sent = pulse
            rank.channel.send(pulse)

    def _with_times(self, pulse: Pulse, clock: Clock) -> Pulse:
        times, profile = clock.report()
        elapsed = profile.seconds + profile.prompt_seconds
        if elapsed >= self._profile_due or not self._running.is_set():
            self._profile_due = elapsed + _PROFILE_SECONDS
            self._rank.channel.send(profile)
        return dataclasses.replace(
            pulse, times=times, step_seconds=clock.step_seconds, doing=clock.doing()
        )
