"""A rank's pulse: a thread that reports bars, numbers and health while a cell runs.

The training loop only counts and appends. All formatting and sending happens here.
"""

from __future__ import annotations

import dataclasses
import itertools
import threading
import weakref
from typing import TYPE_CHECKING

from xla_magic import system
from xla_magic.integrations.bars import Bars
from xla_magic.protocol.events import Logged, Pulse
from xla_magic.protocol.ranks import Waiting
from xla_magic.worker import stacks
from xla_magic.worker.metrics import Metrics

if TYPE_CHECKING:
    from xla_magic.worker.context import Rank

_BEAT_SECONDS = 0.25
_BEATS_A_REPORT = 2
_SUSPICIOUS_STREAK = 10


class Progress:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._inherited = system.own_memory()  # The fork server's, which all ranks share.
        self._lock = threading.RLock()
        self._running = threading.Event()
        self._resting = threading.Event()
        self._reset()
        threading.Thread(target=self._beat, name="xla_magic pulse", daemon=True).start()

    def _reset(self) -> None:
        self.bars = Bars()
        self.metrics = Metrics(self._rank.backend.scalars)
        self._steps = self.updates = 0
        self._updates_by: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self._streaks: dict[tuple[str, int], tuple[int, int]] = {}
        self._beats = itertools.count()
        self._sent = Pulse()
        self._seen: object = None
        self._reported: object = None
        self._counted = self.group_count = 0

    def start(self) -> None:
        with self._lock:
            self._reset()
            self._before = self._rank.backend.health(self._rank.rank_device)
            self._group_before = self._group_entered()
        self._resting.clear()
        self._running.set()

    def stop(self) -> None:
        with self._lock:
            if self._running.is_set():
                self._running.clear()
                self._resting.set()
                self.metrics.collect(at_end=True)
                self._send()
                self.group_count = self._group_entered() - self._group_before

    def stepped(self) -> None:
        if not self._running.is_set():
            return
        self._steps += 1
        self.metrics.stepped()
        if compilations := self._rank.backend.compilations():
            site = stacks.calling_line(self._rank.cells)
            streak, before = self._streaks.get(site, (0, 0))
            streak = streak + 1 if compilations > before else 0
            self._streaks[site] = streak, compilations
            if streak == _SUSPICIOUS_STREAK:
                self._rank.warn(
                    f"XLA compiles a new graph at every step ({self._rank.place()}), which is "
                    "slow. Keep tensor shapes fixed: pad the batches, and avoid indexing by the "
                    "step number."
                )

    def optimized(self, optimizer: object) -> int:
        """Count a step of this optimizer, and give its number in the cell."""
        count = self._updates_by[optimizer] = self._updates_by.get(optimizer, 0) + 1
        self.updates = max(self.updates, count)
        return count

    def report_waiting(self) -> None:
        waiting = self._rank.waiting
        if waiting and waiting is not self._reported:
            self._reported = waiting
            self._rank.channel.send(dataclasses.replace(waiting, stack=self._rank.stack()))
            if self._rank.waiting is None:  # It ended while this was on its way.
                self._rank.channel.send(Waiting())

    def retract_waiting(self) -> None:
        if self._reported:
            self._reported = None
            self._rank.channel.send(Waiting())

    def _beat(self) -> None:
        while self._running.wait():
            if not self._resting.wait(_BEAT_SECONDS):
                with self._lock:
                    if self._running.is_set():
                        if next(self._beats) % _BEATS_A_REPORT == 0:
                            self._send()
                        self._watch_collectives()

    def _send(self) -> None:
        rank = self._rank
        for values in self.metrics.take():
            rank.channel.send(Logged(values))
        now = rank.backend.health(rank.rank_device)
        health = dataclasses.replace(
            now,
            steps=self.updates or self._steps,  # A loader syncs more often than it gives batches.
            compilations=max(now.compilations - self._before.compilations, 0),
            compile_seconds=max(now.compile_seconds - self._before.compile_seconds, 0),
        )
        grown = max(system.own_memory() - self._inherited, 0)
        pulse = Pulse(self.bars.read(), health, grown >> 20 << 20)
        if pulse != self._sent:
            self._sent = pulse
            rank.channel.send(pulse)

    def _watch_collectives(self) -> None:
        """Tell the kernel of a wait that has lasted a whole beat."""
        rank = self._rank
        now = rank.waiting or self._group_entered() - self._group_before
        if now == self._seen and isinstance(now, Waiting):
            self.report_waiting()
        elif now == self._seen and isinstance(now, int) and now > self._counted:
            self._counted = now
            everyone = list(range(rank.unpickle_context.world_size))
            rank.channel.send(Waiting("default", everyone, "", {"default": now}, rank.stack()))
        self._seen = now

    @staticmethod
    def _group_entered() -> int:
        from xla_magic.backends import process_groups

        return process_groups.entered() or 0
