"""One run, from its checks to its results. The magic and spawn() are both a RunHandle.

The caller's thread checks and packs, a thread of the run's own drives its attempts,
and whoever waits shows the run, answers its prompts and takes delivery.
"""

from __future__ import annotations

import contextlib
import getpass
import threading
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

from xla_magic import phrases, settings, system
from xla_magic.client import kept, prepare
from xla_magic.client.kept import KeptRanks
from xla_magic.client.prepare import Program
from xla_magic.controller import event_loop, placement
from xla_magic.controller.hosts import connections, transfers
from xla_magic.controller.placement import Placement
from xla_magic.controller.prompt_queue import PromptQueue, Question
from xla_magic.controller.run_controller import RunController
from xla_magic.errors import SpawnError, UsageError, interruption
from xla_magic.options import Options
from xla_magic.protocol.events import FORMAT_VERSION, Notice, RunBegan
from xla_magic.protocol.ranks import RETURN_VALUE
from xla_magic.serialization import rebind_references, variables
from xla_magic.serialization.sync_state import SyncState
from xla_magic.serialization.unpickling import Definitions
from xla_magic.store.recorder import Recorder

_REFRESH_SECONDS = 0.1
_IN_BACKGROUND = "a background run has no input box"


class Viewer(Protocol):
    def refresh(self, *, at_once: bool = False) -> None: ...

    def close(self) -> None: ...


class RunHandle:
    last: ClassVar[RunHandle | None] = None
    unjoined: ClassVar[list[RunHandle]] = []
    """Those whose end nobody has waited for yet."""

    def __init__(self, work: Program, options: Options) -> None:
        self.work, self.options = work, options
        cwd = connections.here({}).cwd
        settings.check(connections.here(options.env).env)
        transfers.check_patterns(options.put, "--put")
        transfers.check_patterns(options.fetch, "--fetch")
        self._kept, place = self._find_site()
        world_size = place.layout.first.world_size
        if options.ranks and max(options.ranks) >= world_size:
            raise UsageError(f"--ranks {max(options.ranks)}: the ranks are 0 to {world_size - 1}.")
        sync_state = self._kept.sync_state if self._kept else None
        is_first = not (self._kept and self._kept.group)
        packed = prepare.pack(work, options, sync_state, is_first=is_first, is_local=place.is_local)
        sent = {*packed.sizes, *(sync_state.sent if sync_state else ())} & work.namespace.keys()
        self._originals = {name: work.namespace[name] for name in options.out if name in sent}
        per_host = world_size // len(place.hosts)
        variables.check_fit(packed, per_host, min(host.facts.memory for host in place.hosts))
        self._wake = threading.Event()
        self._prompts = PromptQueue(self._wake, _IN_BACKGROUND if options.background else "")
        self._is_delivered = False
        with contextlib.ExitStack() as undo:
            payload = undo.enter_context(contextlib.closing(system.SharedFile()))
            try:
                payload.file.writelines(packed.buffers.pieces())
                payload.file.flush()
            except OSError as error:
                raise UsageError(f"The cell's variables could not be stored: {error}") from None
            packed.buffers = type(packed.buffers)(())
            recorder = undo.enter_context(contextlib.closing(Recorder(cwd)))
            each = options.each
            items = [f"{each.name}={_brief(item)}" for item in each.items] if each else []
            recorder.emit(RunBegan(FORMAT_VERSION, place.layout.hardware, world_size, items))
            warnings = place.layout.warnings if is_first else []
            for text in (*warnings, *packed.warnings):
                recorder.emit(Notice(text))
            self._drive = RunController(
                work, options, place, packed, payload, recorder, self._prompts, self._kept, cwd
            )
            undo.pop_all()
        self.run = recorder.run
        self.run.driver = self
        self._thread = threading.Thread(target=self._go, name="xla_magic run", daemon=True)
        self._ended = threading.Event()
        RunHandle.last = self
        RunHandle.unjoined.append(self)
        self._thread.start()

    @property
    def results(self) -> dict[str, Any]:
        return self._drive.results

    @property
    def value(self) -> dict[str, str]:
        """The cell's last expression, as a MIME bundle."""
        return self._drive.value

    @property
    def is_running(self) -> bool:
        return not self._ended.is_set()

    def wait(self, timeout: float | None) -> Any:
        if not self._ended.wait(timeout):
            raise TimeoutError(f"The run is still going after {timeout:g} s.")
        return self.finish()

    def stop(self) -> None:
        self.stop_request()
        self.join()

    def join(self) -> None:
        try:
            self._ended.wait()
        except KeyboardInterrupt:
            self.stop_request()
            raise

    def stop_request(self) -> None:
        """Ask the ranks to stop. Asking twice skips their grace."""
        self._drive.stop()

    def follow(self, make_viewer: Callable[[], Viewer]) -> Any:
        """Show the run until it ends, and then finish it."""
        is_interrupted, viewer = False, None
        while True:
            try:
                viewer = viewer or make_viewer()
                while self.is_running:
                    self._wake.wait(_REFRESH_SECONDS)
                    self._wake.clear()
                    while not is_interrupted and (question := self._prompts.take()):
                        viewer.refresh(at_once=True)
                        _put_to_user(question)
                    if self.is_running:
                        viewer.refresh()
                break
            except KeyboardInterrupt:
                if self.options.background:
                    raise interruption("the run goes on in the background.") from None
                is_interrupted = True
                self.stop_request()
            except BaseException:
                self.stop_request()
                raise
        viewer.close()
        if not is_interrupted:
            return self.finish()
        with contextlib.suppress(SpawnError):
            self.finish()
        raise interruption(self.run.report or "the run had just finished.") from None

    def finish(self) -> Any:
        """Deliver the results, all or none and only once, or raise the run's error."""
        self._thread.join()
        if self in RunHandle.unjoined:
            RunHandle.unjoined.remove(self)
        drive = self._drive
        if self.run.state != "succeeded":
            raise SpawnError(self.run.report, drive.rank, self.run) from drive.cause
        if not self._is_delivered:
            self._is_delivered = True
            self._deliver()
        return self.results[RETURN_VALUE] if self.work.call else self.results

    def _deliver(self) -> None:
        namespace, names = self.work.namespace, self.options.results
        sync_state = self._kept.sync_state if self._kept else None
        known: dict[int, Any] = {}
        while self._originals:
            name, original = self._originals.popitem()
            known |= rebind_references.successors(original, self.results[name])
        # To kept ranks, being pointed at a result is no change of the notebook's.
        trainers = sync_state.trainers - {*names} if sync_state and known else ()
        unchanged = [name for name in trainers if sync_state and sync_state.is_unchanged(name)]
        namespace.update({name: self.results[name] for name in names})
        rebind_references.hand_over(namespace, known)
        if sync_state:
            sync_state.settle([*names, *unchanged])

    def _go(self) -> None:
        try:
            self._drive.run()
        finally:
            self._ended.set()
            self._wake.set()

    def _find_site(self) -> tuple[KeptRanks | None, Placement]:
        options, held = self.options, kept.current
        running = [one for one in RunHandle.unjoined if one.is_running]
        if options.keep and any(one.options.keep for one in running):
            raise UsageError("The kept ranks are busy with a background run. %xla_wait for it.")
        if held and (loss := held.loss()):
            held = kept.free() and None
            if options.keep:
                raise UsageError(f"{loss} {kept.GONE}")
        if held and options.keep:
            held.check(options)
            env = {**held.env, **options.env}
            on_cpu = held.options.device == "cpu"
            return held, Placement(
                event_loop.wait(placement.reach(held.options.hosts, env, on_cpu=on_cpu)),
                held.layout,
            )
        if options.ranks is not None:
            raise UsageError(
                "--ranks picks among kept ranks, and none are kept. Run a --keep cell first."
            )
        in_use = ""
        if held and held.layout.first.device == "tpu":
            in_use = (
                f"The TPU is in use by {held.describe()}. Add --keep to continue in them, or free "
                "them with %xla_stop."
            )
        if any(one._drive.site.layout.first.device == "tpu" for one in running):
            in_use = "The TPU is in use by a background run. %xla_wait for it, or %xla_stop it."
        env = {**self.work.environment, **options.env}
        place = event_loop.wait(placement.prepare(options, env, in_use))
        if not options.keep:
            return None, place
        return KeptRanks(
            options, place.layout, SyncState(self.work.namespace, Definitions()), env
        ), place


def _put_to_user(question: Question) -> None:
    print(question.text, end="", flush=True)
    if question.prompt is None:
        return
    ask = getpass.getpass if question.secret else input
    try:
        question.answer(ask(f"[rank {question.rank}] {question.prompt}"), "")
    except (EOFError, NotImplementedError, OSError):  # ipykernel raises the second under papermill.
        question.answer("", "there is no front end to answer")


def _brief(item: object) -> str:
    return phrases.shortened(" ".join(repr(item).split()), 40)
