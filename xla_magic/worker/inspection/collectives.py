"""Counts a rank's collectives and reports its long waits, from which the controller finds hangs."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from xla_magic import phrases
from xla_magic.protocol.messages import Message
from xla_magic.protocol.places import Place
from xla_magic.protocol.ranks import Waiting


class CollectiveTracker:
    """Serves one job. `in_default_group` counts the collectives of torch.distributed."""

    def __init__(
        self,
        world_size: int,
        send: Callable[[Message], None],
        stack: Callable[[], list[Place]],
        in_default_group: Callable[[], int],
    ) -> None:
        self._everyone = list(range(world_size))
        self._send = send
        self._stack = stack
        self._in_default_group = in_default_group
        self._entered: dict[str, int] = {}
        self._waiting: Waiting | None = None
        self._reported: Waiting | None = None
        self._seen: Waiting | int | None = None
        self._default_before = in_default_group()
        self._default_reported = 0

    def counts(self) -> dict[str, int]:
        """Say how many collectives the rank has entered, by group."""
        return {**self._entered, "default": self._in_default_group() - self._default_before}

    @contextlib.contextmanager
    def enter(
        self, members: Sequence[int], operation: str, *, holds_gil: bool, line: str = ""
    ) -> Iterator[int]:
        """Surround a collective. `line` tells apart groups that have the same members."""
        group = phrases.spans(members) + line
        number = self._entered[group] = self._entered.get(group, 0) + 1
        self._waiting = Waiting(group, list(members), operation, dict(self._entered))
        if holds_gil:
            self._report()
        try:
            yield number
        finally:
            self._waiting = None
            if self._reported:
                self._reported = None
                self._send(Waiting())

    def poll(self) -> None:
        """Report a wait that has lasted since the last poll. Call it from another thread."""
        now = self._waiting or self._in_default_group() - self._default_before
        if now == self._seen and isinstance(now, Waiting):
            self._report()
        elif now == self._seen and isinstance(now, int) and now > self._default_reported:
            self._default_reported = now
            self._send(Waiting("default", self._everyone, "", {"default": now}, self._stack()))
        self._seen = now

    def _report(self) -> None:
        waiting = self._waiting
        if waiting and waiting is not self._reported:
            self._reported = waiting
            self._send(dataclasses.replace(waiting, stack=self._stack()))
            if self._waiting is None:  # It ended while this was on its way.
                self._send(Waiting())
