"""The two errors that users see. Both print their message alone, without launcher frames."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from xla_magic.store.run import Run


class _ShownPlainly(Exception):
    def _render_traceback_(self) -> list[str]:
        """IPython shows these lines in place of a traceback."""
        return f"\x1b[31m{type(self).__name__}\x1b[0m: {self}".splitlines()


class UsageError(_ShownPlainly, ValueError):
    """A run was refused before any rank ran the cell. The notebook is as it was."""


class SpawnError(_ShownPlainly, RuntimeError):
    """A run failed. `__cause__` is the rank's exception, where it could be loaded.

    Attributes:
        rank: The rank that caused the failure, or None where no one rank did.
        run: The failed run, with its logs and any results that did arrive.
    """

    def __init__(self, message: str, rank: int | None = None, run: Run | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.run = run

    def __reduce__(self) -> tuple[type[SpawnError], tuple[str, int | None]]:
        return type(self), (str(self), self.rank)


def interruption(message: str) -> KeyboardInterrupt:
    """Make a KeyboardInterrupt that shows only its message. It is a true one, so Run All stops."""
    error = KeyboardInterrupt(message)
    lines = f"\x1b[31mKeyboardInterrupt\x1b[0m: {message}".splitlines()
    vars(error)["_render_traceback_"] = lambda: lines
    return error
