"""Tells the agent what a rank and its children put into /dev/shm, so that it can clean up."""

import os
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.forks import Leftover, UsesSharedMemory
from xla_magic.protocol.wire import Frame


class SharedMemoryReports:
    def __init__(self, patcher: Patcher) -> None:
        self.pipe: int | None = None
        """A rank's descriptor, which its forks inherit. Each report is one atomic write."""
        self._sent: set[UsesSharedMemory | Leftover] = set()
        patcher.apply(catalog.SHARED_MEMORY, self._watch)

    def _watch(self, editor: Editor) -> None:
        editor.wrap("UntypedStorage._share_filename_cpu_", self._share)
        editor.wrap("UntypedStorage._new_using_filename_cpu", self._create)
        editor.wrap("multiprocessing.reductions.rebuild_storage_filename", self._receive)

    def _create(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self.send(UsesSharedMemory(os.getpid()))
        return original(*args, **kwargs)

    def _share(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        manager, name, *_ = shared = self._create(original, *args, **kwargs)
        self._note_file(manager, name)
        return shared

    def _receive(
        self, original: Original, kind: Any, manager: bytes, handle: bytes, *rest: Any
    ) -> Any:
        """A spawned worker has none of our patches, so its files are seen as they arrive."""
        self._note_file(manager, handle)
        return original(kind, manager, handle, *rest)

    def _note_file(self, manager: bytes, name: bytes) -> None:
        with suppress(ValueError, IndexError):
            creator = int(name.split(b"_")[1])
            self.send(UsesSharedMemory(creator, os.fsdecode(os.path.dirname(manager))))

    def send(self, report: UsesSharedMemory | Leftover) -> None:
        if self.pipe is not None and report not in self._sent:
            self._sent.add(report)
            with suppress(OSError):
                os.write(self.pipe, Frame.of(report).encode())
