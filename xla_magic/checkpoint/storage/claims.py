"""Keeps two live runs from writing to one directory, and finds the ranks that share it.

The first rank on each host puts a *claim* there: a file whose name says who it is, and whose
content changes every few seconds. A claim is dead if its process is gone. Another machine's
processes cannot be seen, so a claim from there is dead if it does not change.

The ranks that see the same claims are a *site*. Hosts with no disk in common are a site each.
"""

import contextlib
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator

from xla_magic import system
from xla_magic.checkpoint import notices
from xla_magic.checkpoint.storage.store import Store, together
from xla_magic.diagnostics import suppress
from xla_magic.errors import UsageError
from xla_magic.worker import context
from xla_magic.worker.coordination.peers import Peers

BEAT_SECONDS = 5.0
_MISSED_BEATS = 4


@contextlib.contextmanager
def claimed(store: Store, peers: Peers) -> Iterator[list[int]]:
    """Be the directory's only writers, and give the ranks of this site."""
    rank = context.find()
    run = rank.job.run if rank else ""
    claim = f".writer@{run}@{_machine(store)}@{os.getpid()}@{uuid.uuid4().hex[:8]}"
    first_by_host: dict[int, str] = {}
    for host, offer in peers.exchange((rank.plan.host if rank else 0, claim)).values():
        first_by_host.setdefault(host, offer)
    ours = set(first_by_host.values())
    released = threading.Event()

    def beat() -> None:
        while not released.wait(BEAT_SECONDS):
            with suppress(Exception):  # The next save reports a store that fails.
                store.write(claim, str(time.time()).encode())
        store.remove(claim)

    heart = threading.Thread(target=beat, name="xla_magic claim", daemon=True)
    try:
        with together(peers):
            if claim in ours:
                store.make_folder()
                store.write(claim, b"0")
                heart.start()
        with together(peers):
            visible = {name for name in store.names() if name.startswith(".writer@")}
            if claim in ours:
                for other in visible - ours:
                    _refuse_or_remove(store, other, run)
        views = peers.exchange(sorted(visible & ours))
        yield [number for number, view in views.items() if view == views[peers.rank]]
    finally:
        released.set()
        if heart.is_alive():
            heart.join()


def _refuse_or_remove(store: Store, claim: str, our_run: str) -> None:
    _, run, machine, pid, _ = claim.split("@")
    is_here = machine == _machine(store)
    if is_here and int(pid) == os.getpid():
        return
    is_earlier_attempt = run and run == our_run
    if is_earlier_attempt or not (system.is_running(int(pid)) if is_here else _beats(store, claim)):
        store.remove(claim)
        return
    writer = f"Run {run}" if run else f"Process {pid}"
    advice = f"Wait with %xla_wait {run}, or end it with %xla_stop {run}" if run else "Let it end"
    raise UsageError(
        f"{writer} is still saving to {store.name}, and two runs cannot share a directory. "
        f"{advice}. To run beside it, choose another directory."
    )


def _beats(store: Store, claim: str) -> bool:
    notices.tell(f"Checking that the last run in {store.name} has ended.")
    with suppress(FileNotFoundError):
        before = store.read(claim)
        for _ in range(_MISSED_BEATS):
            time.sleep(BEAT_SECONDS)
            if store.read(claim) != before:
                return True
    return False


def _machine(store: Store) -> str:
    """Name where process ids mean the same. A claim in a copied directory is from elsewhere."""
    boot = system.read("/proc/sys/kernel/random/boot_id")
    processes = os.path.basename(os.path.realpath("/proc/self/ns/pid"))
    place = f"{socket.gethostname()}{boot}{processes}{store.url}"
    return uuid.uuid5(uuid.NAMESPACE_URL, place).hex[:12]
