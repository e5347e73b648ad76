"""Keeps two live runs from writing to one directory, and finds the ranks that share it.

The first rank on each host puts a *claim* there: a file whose name says who it is, and whose
content changes every few seconds. A claim is dead if its process is gone. Of one from another
machine that cannot be seen, so it is dead if it does not change.

The ranks that see the same claims are a *site*. Hosts with no disk in common are a site each.
"""

import os
import socket
import threading
import time
import uuid

from xla_magic import system
from xla_magic.checkpoint import notices
from xla_magic.checkpoint.storage.store import Store
from xla_magic.diagnostics import suppress
from xla_magic.errors import UsageError
from xla_magic.worker import context
from xla_magic.worker.coordination.peers import Peers

BEAT_SECONDS = 5.0
_MISSED_BEATS = 4
_PREFIX = ".writer"


class Claim:
    def __init__(self, store: Store, directory_name: str, peers: Peers) -> None:
        self._store = store
        self._directory_name = directory_name
        rank = context.find()
        self._run = rank.job.run if rank else ""
        self._file = f"{_PREFIX}@{self._run}@{_machine(store)}@{os.getpid()}@{uuid.uuid4().hex[:8]}"
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="xla_magic claim", daemon=True)
        self._files_by_host: dict[int, str] = {}
        for host, file in peers.exchange((rank.plan.host if rank else 0, self._file)).values():
            self._files_by_host.setdefault(host, file)

    def stake(self) -> None:
        if self._file in self._files_by_host.values():
            self._store.make_folder()
            self._store.write(self._file, b"0")
            self._heart.start()

    def check(self) -> list[int]:
        """Refuse if another run is writing. Give the hosts of this site, once all have staked."""
        files = {name for name in self._store.names() if name.startswith(f"{_PREFIX}@")}
        if self._heart.is_alive():
            for file in files - set(self._files_by_host.values()):
                self._check_other(file)
        return [host for host, file in self._files_by_host.items() if file in files]

    def release(self) -> None:
        self._released.set()
        if self._heart.is_alive():
            self._heart.join()

    def _beat(self) -> None:
        while not self._released.wait(BEAT_SECONDS):
            with suppress(Exception):  # The next save reports a store that fails.
                self._store.write(self._file, str(time.time()).encode())
        self._store.remove(self._file)

    def _check_other(self, file: str) -> None:
        _, run, machine, pid, _ = file.split("@")
        is_here = machine == _machine(self._store)
        if is_here and int(pid) == os.getpid():
            return
        if run and run == self._run:  # It is left from an earlier attempt.
            is_live = False
        else:
            is_live = system.is_running(int(pid)) if is_here else self._changes(file)
        if not is_live:
            self._store.remove(file)
            return
        writer = f"Process {pid}"
        advice = "Let it end"
        if run:
            writer, advice = (
                f"Run {run}",
                f"Wait with %xla_wait {run}, or end it with %xla_stop {run}",
            )
        raise UsageError(
            f"{writer} is still saving to {self._directory_name}, and two runs cannot share a "
            f"directory. {advice}. To run beside it, choose another directory."
        )

    def _changes(self, file: str) -> bool:
        notices.tell(f"Checking that the last run in {self._directory_name} has ended.")
        with suppress(FileNotFoundError):
            before = self._store.read(file)
            for _ in range(_MISSED_BEATS):
                time.sleep(BEAT_SECONDS)
                if self._store.read(file) != before:
                    return True
        return False


def _machine(store: Store) -> str:
    """Name where process ids mean the same. A claim in a copied directory is from elsewhere."""
    boot = system.read("/proc/sys/kernel/random/boot_id")
    processes = os.path.basename(os.path.realpath("/proc/self/ns/pid"))
    return uuid.uuid5(
        uuid.NAMESPACE_URL, f"{socket.gethostname()}{boot}{processes}{store.url}"
    ).hex[:12]
