"""Which of this process's runs are using which devices. It is used on the event loop."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator

Device = tuple[str, str]
"""A host's name, and one of its devices."""


class DevicePool:
    def __init__(self) -> None:
        self._users: list[tuple[str, frozenset[Device]]] = []
        self.changes = 0
        self.listeners: set[Callable[[], None]] = set()
        """Called whenever devices come free."""

    def users(self, devices: Collection[Device]) -> list[str]:
        """The ids of the runs that have any of them."""
        return [run for run, own in self._users if not own.isdisjoint(devices)]

    @contextlib.contextmanager
    def hold(self, run: str, devices: Collection[Device]) -> Iterator[None]:
        self._users.append(entry := (run, frozenset(devices)))
        self.changes += 1
        try:
            yield
        finally:
            self._users.remove(entry)
            self.changes += 1
            for listener in list(self.listeners):
                listener()
