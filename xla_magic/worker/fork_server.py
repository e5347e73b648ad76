"""A process that has imported torch and opened no device, and forks ranks in milliseconds.

It has one thread, so that forking is safe, and it adopts and kills whatever a rank leaves behind.
"""

import contextlib
import gc
import os
import pkgutil
import select
import signal
import socket
import sys
import traceback
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

from xla_magic import diagnostics, system
from xla_magic.diagnostics import suppress
from xla_magic.machine import facts
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher
from xla_magic.protocol.forks import Fork, Imported, Preload, Reaped
from xla_magic.protocol.hosts import Diagnostics, Started, StartFailed
from xla_magic.protocol.messages import Message
from xla_magic.protocol.wire import Frame, read_frame


def main() -> None:
    backend, descriptor = sys.argv[1:]
    del sys.argv[1:]
    system.signal_on_parent_death(signal.SIGTERM)
    system.adopt_orphans()
    signal.signal(signal.SIGTERM, _quit)
    streams: list[Any] = [sys.stdout, sys.stderr]
    for stream in streams:
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    with suppress(EOFError, ConnectionError):
        _Server(backend, socket.socket(fileno=int(descriptor))).serve()
    _quit()


def _quit(*_: object) -> NoReturn:
    for child in system.children(os.getpid()):
        system.kill_tree(child)
    # Imports made temporary folders.
    vars(weakref.finalize)["_exitfunc"].__func__(weakref.finalize)
    os._exit(0)


def _has_started_cuda() -> bool:
    """Even counting the GPUs can spoil CUDA for all forks, and torch tells that only in a fork."""
    cuda = sys.modules["torch"].cuda
    if cuda.is_initialized():
        return True
    if not facts.count_gpus(os.environ):
        return False
    pid = os.fork()
    if pid == 0:
        os._exit(int(cuda._is_in_bad_fork()))
    return os.waitpid(pid, 0)[1] != 0


class _Server:
    def __init__(self, backend: str, line: socket.socket) -> None:
        self._line = line
        self._descriptors: list[int] = []
        self._ranks: set[int] = set()
        self._reaped: list[Reaped] = []
        self._agent = os.getppid()
        self._is_ending = False
        self._env = dict(os.environ)
        self._reads: set[str] = set()
        self._patcher = Patcher()
        self._chores: Iterator[bool] = iter(())
        """Work that makes later forks faster, in steps so short that no request waits."""
        with self._importing():
            from xla_magic.worker.process import RankProcess

            self._process = RankProcess(backend, self._patcher)
        self._can_fork_cuda = not _has_started_cuda()

    def serve(self) -> None:
        self._wakeups = socket.socketpair()
        self._wakeups[1].setblocking(False)
        signal.set_wakeup_fd(self._wakeups[1].fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, self._terminate)
        while self._ranks or self._reaped or not self._is_ending:
            # A page that a rank shares would be there twice once it has moved.
            has_chores = not self._ranks and next(self._chores, False)
            listened = [self._line, self._wakeups[0]]
            ready, _, _ = select.select(listened, [], [], 0 if has_chores else None)
            if self._wakeups[0] in ready:
                self._wakeups[0].recv(4096)
                self._reap()
            if self._line in ready:
                request = read_frame(self._receive).message()
                if isinstance(request, Preload):
                    self._preload(request)
                elif isinstance(request, Fork):
                    self._send(self._fork(request))

    def _terminate(self, *_: object) -> None:
        """A machine that shuts down sends SIGTERM to all, and the ranks may need time to save."""
        if not self._ranks or os.getppid() != self._agent:
            _quit()
        self._is_ending = True

    def _receive(self, count: int) -> bytes:
        data, descriptors, _, _ = socket.recv_fds(self._line, count, 16)
        self._descriptors += descriptors
        return data

    def _send(self, message: Message) -> None:
        self._line.sendall(Frame.of(message).encode())

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        def note_read(original: Original, environ: Any, key: Any) -> Any:
            copies_all = sys._getframe(2).f_code.co_name in ("__iter__", "copy")
            if not copies_all:
                self._reads.add(os.fsdecode(key))
            return original(environ, key)

        patcher = Patcher()
        patcher.on_failure = self._patcher.failures.append
        patcher.wrap(catalog.ENVIRONMENT_READS, note_read)
        gc.disable()  # Collecting while importing is slow, and finds next to nothing.
        try:
            yield
        finally:
            patcher.close()
            gc.freeze()  # Else each rank's first collection would copy every page.
            gc.enable()

    def _preload(self, request: Preload) -> None:
        sys.path += request.folders
        with suppress(OSError):  # The one that it started in may have been deleted.
            os.chdir(request.cwd)
        started_cuda = ""
        with self._importing():
            for name in request.modules:
                count = len(sys.modules)
                with suppress(Exception):  # A rank that needs it will show the error.
                    pkgutil.resolve_name(name)  # It may be a class that a lazy package imports.
                if count != len(sys.modules) and self._can_fork_cuda and _has_started_cuda():
                    started_cuda = name
                    self._can_fork_cuda = False
                    break
        self._process.prepare_forks()
        self._chores = system.gather_into_huge_pages()
        writes = {key: value for key, value in os.environ.items() if self._env.get(key) != value}
        packages = {name.partition(".")[0] for name in sys.modules} - sys.stdlib_module_names
        packages -= {"xla_magic", "__main__"}
        self._send(Diagnostics(diagnostics.take()))
        self._send(Imported(sorted(self._reads), writes, sorted(packages), started_cuda))

    def _fork(self, request: Fork) -> Message:
        descriptors = self._descriptors
        self._descriptors = []
        try:
            pid = os.fork()
            if pid == 0:
                self._become_rank(request, descriptors)
        except OSError as error:
            return StartFailed(f"A rank's process could not be started: {error}")
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        self._ranks.add(pid)
        return Started(pid)

    def _become_rank(self, request: Fork, descriptors: list[int]) -> NoReturn:
        try:
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGCHLD, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            for inherited in (self._line, *self._wakeups):
                inherited.close()
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            self._process.run(request, descriptors)
        except BaseException:  # Nothing may unwind into the server's loop.
            traceback.print_exc()
        finally:
            os._exit(1)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                if pid in self._ranks:
                    self._ranks.remove(pid)
                    system.kill_group(pid)
                    self._reaped.append(Reaped(pid, os.waitstatus_to_exitcode(status)))
        orphans = set(system.children(os.getpid())) - self._ranks
        for orphan in orphans:
            system.kill_tree(orphan)
        while self._reaped and not orphans:  # A rank's children hold its chip too.
            self._send(self._reaped.pop(0))
