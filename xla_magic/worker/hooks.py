"""How a feature takes part in a rank's jobs. A job is one cell, or one function call.

job_started -> variables load -> cell_started -> stepped ... -> cell_ended -> job_ended -> results

After a failure, job_ended comes before the report, and failure_reported after the rescue.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from xla_magic import diagnostics, watching
from xla_magic.patches.patcher import Patcher
from xla_magic.protocol.ranks import Job
from xla_magic.state.payload import Payload

if TYPE_CHECKING:
    from xla_magic.worker.context import RankContext


class Hook:
    """Each rank has an instance of its own, which lasts as long as the rank."""

    def __init__(self, rank: "RankContext") -> None:
        self._rank = rank

    @staticmethod
    def install(patcher: Patcher) -> None:
        """Apply the patches that this hook needs. It is called once, in the fork server."""

    def job_started(self, job: Job) -> None:
        """A job has come. A rank that --ranks leaves out gets this call, and none of the others."""

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        """The user's code is about to run. `variables` are those that came with this job."""

    def stepped(self) -> None:
        """A training step has ended. It must be quick."""

    def optimized(self, optimizer: Any, count: int) -> None:
        """This optimizer has taken its `count`th step in the cell. It must be quick."""

    def device_read(self) -> None:
        """The cell has just waited for a value, so one more read costs no wait. Be quick."""

    def cell_ended(self) -> None:
        """The user's code has returned or raised. Its work on the device may still be pending."""

    def job_ended(self, error: BaseException | None) -> None:
        """With no error, the device has finished, and the results are about to be packed.

        With an error, it must not read from the device, which may never answer.
        """

    def failure_reported(self) -> None:
        """The failure is known and the results are rescued, so a read that hangs loses nothing."""


H = TypeVar("H", bound=Hook)


class Hooks:
    """Calls a rank's hooks in order. One that fails during or after the cell costs a warning."""

    def __init__(self, hooks: Iterable[Hook], warn: Callable[[str], None]) -> None:
        self._by_class = {type(hook): hook for hook in hooks}
        self._warn = warn
        self._listeners: dict[str, list[Callable[..., None]]] = {}
        self._is_in_cell = self._has_run_cell = False
        self.at_cell_end: list[Callable[[], None]] = []
        """These are called once, when the cell ends. They let its objects give a last warning."""

    def find(self, kind: type[H]) -> H:
        return self._by_class[kind]  # type: ignore[return-value]

    def get(self, kind: type[H]) -> H | None:
        """Give None for a hook of the monitor when that is off."""
        return self._by_class.get(kind)  # type: ignore[return-value]

    def job_started(self, job: Job) -> None:
        self._listeners.clear()
        for hook in self._by_class.values():
            hook.job_started(job)

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        self._is_in_cell = self._has_run_cell = True
        self.call("cell_started", variables, payload)

    def call_in_cell(self, name: str, *arguments: object) -> None:
        if self._is_in_cell:
            self.call(name, *arguments)

    def cell_ended(self) -> None:
        self._is_in_cell = False
        self.call("cell_ended")
        while self.at_cell_end:
            self.at_cell_end.pop()()

    def job_ended(self, error: BaseException | None) -> None:
        self._is_in_cell = False
        if self._has_run_cell:
            self._has_run_cell = False
            self.call("job_ended", error)

    def call(self, name: str, *arguments: object) -> None:
        """Call the method of this name on every hook."""
        if name not in self._listeners:  # Most hooks have nothing to do at most moments.
            self._listeners[name] = [
                getattr(hook, name)
                for kind, hook in self._by_class.items()
                if getattr(kind, name) is not getattr(Hook, name)
            ]
        for method in self._listeners[name]:
            try:
                method(*arguments)
            except Exception as error:  # The user's objects may raise anything.
                if watching.is_from_device(error):
                    raise
                diagnostics.note_error(error)
                hook = method.__qualname__.partition(".")[0]
                problem = f"xla_magic's {hook} raised {type(error).__name__}."
                self._warn(f"{problem} The cell's results are not affected.")
