"""How a feature takes part in a rank's jobs. A job is one cell, or one function call.

job_started -> variables load -> cell_started -> stepped ... -> cell_ended -> job_ended -> results
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from xla_magic import diagnostics
from xla_magic.protocol.ranks import Job
from xla_magic.serialization.payload import Payload


class Hook:
    """Each rank has an instance of its own, which lasts as long as the rank."""

    def job_started(self, job: Job) -> None:
        """Also on a rank that --ranks leaves out, which gets none of the other calls."""

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        """`variables` are those that came with this job."""

    def stepped(self) -> None:
        """A training step has ended. It must be quick."""

    def optimized(self, optimizer: Any, count: int) -> None:
        """This optimizer has taken its `count`th step in the cell. It must be quick."""

    def stop_requested(self) -> None:
        """KeyboardInterrupt is about to be raised in the cell. It runs in a signal handler."""

    def cell_ended(self) -> None:
        """The user's code has returned or raised. Its work on the device may still be pending."""

    def job_ended(self, error: BaseException | None) -> None:
        """With no error, the device has finished, and the results are about to be packed."""


H = TypeVar("H", bound=Hook)


class Hooks:
    """Calls a rank's hooks in order. One that fails after the cell costs only a warning."""

    def __init__(self, hooks: Iterable[Hook], warn: Callable[[str], None]) -> None:
        self._by_class = {type(hook): hook for hook in hooks}
        self._warn = warn
        self._is_in_cell = self._has_run_cell = False
        self.at_cell_end: list[Callable[[], None]] = []
        """For what the cell's own objects have left to say."""

    def find(self, kind: type[H]) -> H:
        return self._by_class[kind]  # type: ignore[return-value]

    def job_started(self, job: Job) -> None:
        for hook in self._by_class.values():
            hook.job_started(job)

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        self._is_in_cell = self._has_run_cell = True
        for hook in self._by_class.values():
            hook.cell_started(variables, payload)

    def stepped(self) -> None:
        if self._is_in_cell:
            for hook in self._by_class.values():
                hook.stepped()

    def optimized(self, optimizer: Any, count: int) -> None:
        if self._is_in_cell:
            self._call_each(lambda hook: hook.optimized(optimizer, count))

    def stop_requested(self) -> None:
        self._call_each(lambda hook: hook.stop_requested())

    def cell_ended(self) -> None:
        self._is_in_cell = False
        self._call_each(lambda hook: hook.cell_ended())
        while self.at_cell_end:
            self.at_cell_end.pop()()

    def job_ended(self, error: BaseException | None) -> None:
        has_run, self._is_in_cell, self._has_run_cell = self._has_run_cell, False, False
        if has_run:
            self._call_each(lambda hook: hook.job_ended(error))

    def _call_each(self, call: Callable[[Hook], None]) -> None:
        for hook in self._by_class.values():
            try:
                call(hook)
            except Exception as error:  # The user's objects may raise anything.
                diagnostics.note_error(error)
                name, kind = type(hook).__name__, type(error).__name__
                self._warn(
                    f"xla_magic's {name} raised {kind}. The cell's results are not affected."
                )
