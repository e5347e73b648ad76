"""A run as a session holds it: to follow it, to stop it, and to take its results."""

import abc
import sys
import threading
from collections.abc import Callable
from typing import Any

from xla_magic.client.results import ResultLoader
from xla_magic.errors import SpawnError, interruption
from xla_magic.options.flags import DisplayName
from xla_magic.protocol.events import Cause, RunState
from xla_magic.protocol.ranks import RETURN_VALUE
from xla_magic.state.digests import are_alike
from xla_magic.state.edits import walk
from xla_magic.state.edits.graph import Graph
from xla_magic.store.run import Run
from xla_magic.views.live import LiveViewer
from xla_magic.views.viewers import Viewer

_REFRESH_SECONDS = 0.1
_STILL_KEPT = "\nThe kept ranks still have their variables."
Deliveries = dict[str, tuple[int, str]]
"""For each variable, this has the id() of the value that a run last gave it, and that run's id."""


class Handle(abc.ABC):
    is_detached = False
    is_in_background = True
    is_launched_here = False
    uses_tpu = False
    display: DisplayName = "auto"

    def __init__(self, run: Run) -> None:
        self.run = run
        run.owner = self
        self.is_joined = False
        """Whether someone has waited for its end."""
        self.originals = Graph()
        """The notebook's objects that its results are to change in place."""
        self.has_withheld = False
        """Whether a result was held back, since a later run had set its name."""
        self._is_delivered = False
        self.deliveries: Deliveries = {}
        self._at_launch: dict[str, tuple[Any, object]] = {}
        """For each result's name, this has its value and its delivery as they were then."""
        self._wake = threading.Event()
        self._ended = threading.Event()

    @property
    def results(self) -> dict[str, Any]:
        return dict(self.unchanged_loader().values)

    @property
    @abc.abstractmethod
    def has_results(self) -> bool:
        """Whether any result has come back. Nothing is loaded to find out."""

    @property
    def last_expression(self) -> dict[str, str]:
        return {}

    @property
    def is_running(self) -> bool:
        return not self._ended.is_set()

    @property
    def has_kept_ranks(self) -> bool:
        """Whether the run's ranks are known to be alive still."""
        return False

    def drop_outdated_claims(self) -> None:
        """The record of a run says that its ranks were kept, but they may have been freed since."""
        if self.run.ended is not None and not self.has_kept_ranks:
            self.run.is_kept = False
            self.run.report = self.run.report.replace(_STILL_KEPT, "")

    def wait(self, timeout: float | None) -> Any:
        if not self._ended.wait(timeout):
            raise TimeoutError(f"The run is still going after {timeout:g} s.")
        return self._finish(None)

    def stop(self) -> None:
        self.request_stop()
        self.wait_until_ended()

    @abc.abstractmethod
    def request_stop(self) -> None:
        """Ask the run to stop. Asking again later skips the ranks' grace."""

    def wait_until_ended(self) -> None:
        try:
            self._ended.wait()
        except KeyboardInterrupt:
            self.request_stop()
            raise

    def show(self, viewer: Viewer, *, asks: bool = True) -> None:
        """Refresh the viewer until the run ends. With `asks`, also answer the ranks' prompts."""
        while self.is_running:
            self._wake.wait(_REFRESH_SECONDS)
            self._wake.clear()
            if asks:
                self._ask(viewer)
            if self.is_running:
                viewer.refresh()
        viewer.close()

    def follow(
        self, make_viewer: Callable[[], Viewer], namespace: dict[str, Any] | None = None
    ) -> Any:
        """Show the run until it ends, and then give its results."""
        is_interrupted = False
        viewer = None
        while True:
            try:
                viewer = viewer or make_viewer()
                self.show(viewer, asks=not is_interrupted)
                break
            except BaseException as error:
                is_interrupted = isinstance(error, KeyboardInterrupt)
                if is_interrupted and self.is_in_background:
                    if isinstance(viewer, LiveViewer):
                        viewer.close()
                    again = f"%xla_wait {self.run.id} joins it again"
                    raise interruption(f"the run goes on in the background. {again}.") from None
                if not self.is_detached:
                    self.request_stop()
                if not is_interrupted:
                    raise
        self.note_end(was_followed=not self.is_in_background)
        if not is_interrupted:
            return self._finish(namespace)
        self.join()
        if not self.run.cause:
            self._finish(namespace)
        raise interruption(self.run.report or "the run had just finished.") from None

    def recover(self, namespace: dict[str, Any]) -> list[str]:
        """Put whatever came back into the notebook, and return the names."""
        names = list(self._deliver(namespace, is_late=True))
        self.join()
        return names

    def note_launch(self, namespace: dict[str, Any], deliveries: Deliveries) -> None:
        self.is_launched_here = True
        self.deliveries = deliveries
        for name in (*self.run.outs, *self.run.gathers):
            self._at_launch[name] = namespace.get(name), deliveries.get(name)

    def discard_results(self) -> None:
        """Forget what has come back, so that nothing offers it or keeps it in memory."""
        self._loader().clear()

    def join(self) -> None:
        self.is_joined = True

    def note_end(self, *, was_followed: bool = False) -> None:  # noqa: B027
        """Do the bookkeeping for a run that has ended. Call this on the cell's thread."""

    def _ask(self, viewer: Viewer) -> None:  # noqa: B027
        """Put the ranks' questions to the user."""

    @abc.abstractmethod
    def _loader(self, namespace: dict[str, Any] | None = None) -> ResultLoader: ...

    def unchanged_loader(self, namespace: dict[str, Any] | None = None) -> ResultLoader:
        loader = self._loader(namespace)
        for problem in loader.problems:
            print(f"Warning: A result is left out. {problem}", file=sys.stderr)
        for doubt in loader.undo_changes(self.run):
            print(
                f"Warning: {doubt} since run {self.run.id} gave it. The run's results were too "
                "large to keep twice, so you get the notebook's object as it is now.",
                file=sys.stderr,
            )
        return loader

    def _error(self) -> Exception:
        return SpawnError(self.run.report, self.run.culprit, self.run)

    def _finish(self, namespace: dict[str, Any] | None) -> Any:
        """Deliver the results, all or none and only once, or raise the run's error."""
        self.note_end()
        self.drop_outdated_claims()
        if self.run.state != RunState.SUCCEEDED and self.run.cause != Cause.TIME_LIMIT:
            self.join()
            raise self._error()
        if self._is_delivered:
            results = self.results
        else:
            self._deliver(namespace, is_late=False)
            results = dict(self._loader(namespace).values)
        self.join()
        if RETURN_VALUE not in self.run.gathers:
            return results
        return results.get(RETURN_VALUE, [] if self.run.items else [None] * self.run.world_size)

    def _deliver(self, namespace: dict[str, Any] | None, *, is_late: bool) -> dict[str, Any]:
        """Put the results into the notebook. `is_late` says that %xla_recover asks for them."""
        loader = self.unchanged_loader(namespace)
        originals = self.originals
        self.originals = Graph()
        self._is_delivered = True
        if self.run.cause == Cause.TIME_LIMIT and not (is_late or self.run.items):
            self._warn_of_old_values(loader)
        withheld = []
        if is_late or self.is_in_background:
            changed = {id(node.value) for node, _ in originals.changes()}
            withheld = self._spare_newer_values(loader, changed, is_late=is_late)
            if changed or withheld:
                originals = Graph()  # What the notebook did to them meanwhile is not to be lost.
        self._at_launch = {}
        values = loader.deliver(originals, withheld, with_unfinished=is_late)
        self.deliveries.update({name: (id(value), self.run.id) for name, value in values.items()})
        return values

    def _spare_newer_values(
        self, loader: ResultLoader, changed: set[int], *, is_late: bool
    ) -> list[str]:
        """Rename each value that a result would replace, if it is new since the launch.

        `changed` has the ids of the objects that were changed in place. Unless %xla_recover asks,
        the value of a later run stays instead, and its name is returned.
        """
        withheld = []
        for name, result in loader.recoverable.items():
            value = loader.namespace.get(name)
            if value is None or value is result or not self._is_newer(name, value, changed):
                continue
            delivered, giver = self.deliveries.get(name, (0, ""))
            if delivered == id(value) and giver > self.run.id and not is_late:
                withheld.append(name)
                text = f"keeps the value of the later run {giver}. "
                text += f"%xla_recover {self.run.id} brings this run's"
            else:
                spare = f"{name}_replaced"
                while spare in loader.namespace:
                    spare += "_"
                loader.namespace[spare] = value
                text = f"had changed since run {self.run.id} began, and gets that run's result. "
                text += f"The value that it had is now in `{spare}`"
            print(f"Warning: `{name}` {text}.", file=sys.stderr)
        self.has_withheld = bool(withheld)
        return withheld

    def _warn_of_old_values(self, loader: ResultLoader) -> None:
        """Name each result that is only the notebook's own value, which the ranks were sent."""
        for name, result in loader.values.items():
            copies = result if name in self.run.gathers else [result]
            old = loader.namespace.get(name)
            if old is not None and any(are_alike(old, copy) for copy in copies):
                print(f"Warning: At the time limit, `{name}` had its old value.", file=sys.stderr)

    def _is_newer(self, name: str, value: object, changed: set[int]) -> bool:
        old_value, old_delivery = self._at_launch.get(name, (None, None))
        if value is not old_value or self.deliveries.get(name) != old_delivery:
            return name in (*self.run.outs, *self.run.gathers)
        return bool(changed) and any(id(part) in changed for part in walk.objects([value]))
