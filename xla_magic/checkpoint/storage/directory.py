"""A checkpoint directory: numbered saves, each whole once it has its manifest.

Each site (see claims.py) holds all that its own ranks need. Stored work is passed over only on
proof that it is torn or damaged. A store that does not answer is an error.
"""

import contextlib
import json
import os
import pickle
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

from xla_magic import diagnostics, phrases
from xla_magic.checkpoint import generators, notices
from xla_magic.checkpoint.contents.outlines import Copied
from xla_magic.checkpoint.contents.tensors import Piece
from xla_magic.checkpoint.storage import store
from xla_magic.checkpoint.storage.claims import Claim
from xla_magic.errors import UsageError
from xla_magic.worker.coordination.peers import Peers

FORMAT = 2
MANIFEST = "xla_magic.json"
_SAVE = re.compile(r"save-(\d{6,})")
_TORN = "was not written to its end"
T = TypeVar("T")


class StoreFailed(Exception):
    """Raised on every rank, if the store has failed one of them."""


@dataclass
class Save:
    """One rank's share of a save."""

    objects: Copied
    rest: dict[str, Any]
    """Generators, settings and curves."""
    manifest: dict[str, Any]
    name: str = ""
    is_own: bool = True
    """Whether this very rank saved it, in a world of this size."""


class Directory:
    def __init__(self, url: str) -> None:
        url = url.rstrip("/") if "://" in url else os.path.realpath(os.path.expanduser(url))
        self.name = re.sub("//[^/]*:[^/]*@", "//", phrases.nearby(url))  # It has no password.
        try:
            self._store = store.Store(url)
        except (ImportError, ValueError) as error:
            raise UsageError(f"Checkpoint cannot open {self.name}: {error}") from None
        self._site: list[int] = []
        self._next_number = 1
        self._useless: set[int] = set()
        """Saves that go once a new one is whole."""

    @contextlib.contextmanager
    def claimed(self, peers: Peers) -> Iterator[None]:
        """Be its only writer. Raises StoreFailed if it cannot be written."""
        claim = Claim(self._store, self.name, peers)
        try:
            _together(peers, claim.stake)
            views = _together(peers, lambda: (claim.check(), max(self._numbers(), default=0)))
            self._site = [
                rank for rank, (hosts, _) in views.items() if hosts == views[peers.rank][0]
            ]
            self._next_number = max(newest for _, newest in views.values()) + 1
            yield
        finally:
            claim.release()

    def write(self, save: Save, peers: Peers, keep: int) -> str:
        """Write a save together with the other ranks, and give its name."""
        folder = _folder(self._next_number)
        self._next_number += 1
        is_leader = peers.rank == self._site[0]
        try:
            _together(peers, lambda: self._store.make_folder(folder) if is_leader else None)
            share, is_sharded = self._own_share(save, peers)
            path = f"{folder}/__{self._site.index(peers.rank)}_0.distcp"
            rest_digest = store.digest(share[_rest_piece(peers.rank)])
            written = _together(peers, lambda: (self._store.write_pieces(path, share), rest_digest))
            manifest = save.manifest | {
                "format": FORMAT,
                "time": time.time(),
                "world_size": len(peers.members),
                "is_sharded": is_sharded,
                "ranks": {str(rank): written[rank][1] for rank in self._site},
            }
            rows = [row for rank in self._site for row in written[rank][0]]
            _together(peers, lambda: self._commit(folder, rows, manifest) if is_leader else None)
        except StoreFailed:
            if is_leader:
                self._remove(folder)
            raise
        if is_leader:
            with diagnostics.suppress(Exception):  # If in doubt, everything stays.
                self._prune(keep)
        return f"{self.name}/{folder}"

    def find_newest(self, peers: Peers, run: str | None = None) -> Save | None:
        """Give the newest save that every rank can read. With `run`, only that run's count."""
        numbers = set().union(*_together(peers, self._numbers).values())
        faults: dict[str, str] = {}
        save = None

        def try_reading() -> str:
            nonlocal save
            save, fault = self._try_reading(_folder(number), peers, run)
            return fault

        for number in sorted(numbers, reverse=True):
            problems = set(_together(peers, try_reading).values()) - {""}
            if save and not problems:
                break
            save = None
            self._useless.add(number)
            if problems and run is None:
                faults[_folder(number)] = min(problems - {_TORN}, default=_TORN)
        self._report(faults, save)
        return save

    def _report(self, faults: dict[str, str], save: Save | None) -> None:
        damaged = [f"{folder} {fault}" for folder, fault in faults.items() if fault != _TORN]
        if damaged and not save:
            raise UsageError(
                f"No checkpoint in {self.name} can be read: {damaged[0]}. Nothing was loaded. "
                f"{notices.AFRESH}"
            )
        if faults:
            newest = max(faults)
            outcome = f"{save.name} is used instead" if save else "it is not used"
            notices.warn(f"The checkpoint {self.name}/{newest} {faults[newest]}, so {outcome}.")

    def _try_reading(self, folder: str, peers: Peers, run: str | None) -> tuple[Save | None, str]:
        """Give the save, or its fault. Give neither if it is of another run."""
        if not self._is_whole(folder):
            return None, _TORN if folder in self._store.names() else "is missing on a host"
        try:
            text = self._store.read(f"{folder}/{MANIFEST}")
            with store.parsing():
                manifest = json.loads(text)
                is_readable = manifest["format"] <= FORMAT
            if run is not None and manifest.get("run") != run:
                return None, ""
            if is_readable:
                return self._read(folder, manifest, peers), ""
        except (store.Damaged, FileNotFoundError) as error:
            return None, f"is damaged ({phrases.shortened(_first_line(error), 100)})"
        raise UsageError(
            f"The checkpoint in {self.name} has format {manifest['format']}, and this xla_magic "
            f"reads formats up to {FORMAT}. Upgrade xla_magic."
        )

    def _read(self, folder: str, manifest: dict[str, Any], peers: Peers) -> Save:
        savers = [int(rank) for rank in manifest["ranks"]]
        saver = peers.rank if peers.rank in savers else savers[peers.rank % len(savers)]
        is_own = saver == peers.rank and manifest["world_size"] == len(peers.members)

        def read_rest(rank: int) -> Any:
            digests = {_rest_piece(rank): manifest["ranks"][str(rank)]}
            (packed,) = self._store.read_pieces(folder, digests).values()
            return pickle.loads(generators.to_bytes(packed))

        outline, stored_as, forms, rest = read_rest(saver)
        if manifest["format"] == 1:
            stored_as = {
                (key, ()): ((name, ()), digest) for key, (name, digest) in stored_as.items()
            }
            forms = None
        elif not is_own and any(start for _, start in stored_as):
            for rank in savers:  # Other hosts have saved the other shards.
                stored_as = read_rest(rank)[1] | stored_as
        stored = self._store.read_pieces(folder, dict(stored_as.values()))
        pieces = {piece: stored[name] for piece, (name, _) in stored_as.items()}
        return Save(
            Copied(outline, pieces, forms, set()), rest, manifest, f"{self.name}/{folder}", is_own
        )

    def _own_share(self, save: Save, peers: Peers) -> tuple[dict[Piece, Tensor], bool]:
        """Give what this rank writes, and whether the ranks' weights differ.

        A piece that several ranks have is written once, by the one that has least to write.
        """
        copied = save.objects
        offers = _together(
            peers,
            lambda: [(piece, store.digest(t), t.nbytes) for piece, t in copied.pieces.items()],
        )
        holders: dict[tuple[Piece, str, int], list[int]] = {}
        for rank in self._site:
            for offer in offers[rank]:
                holders.setdefault(offer, []).append(rank)
        loads = dict.fromkeys(self._site, 0)
        share = {}
        stored_as = {}
        names = set()
        for (piece, digest, size), ranks in holders.items():
            name = (f"<rank {ranks[0]}>.{piece[0]}", piece[1]) if piece in names else piece
            names.add(name)
            writer = min(ranks, key=loads.__getitem__)
            loads[writer] += size
            if peers.rank in ranks:
                stored_as[piece] = (name, digest)
            if peers.rank == writer:
                share[name] = copied.pieces[piece]
        copied.pieces.clear()
        rest = pickle.dumps((copied.outline, stored_as, copied.forms, save.rest))
        share[_rest_piece(peers.rank)] = generators.to_tensor(rest)
        versions = {
            offer[:2]
            for rank in offers
            for offer in offers[rank]
            if offer[0][0] in copied.essential
        }
        return share, len(versions) > len(dict(versions))

    def _commit(self, folder: str, rows: list[Any], manifest: dict[str, Any]) -> None:
        self._store.write_index(folder, rows, manifest["objects"])
        path = f"{folder}/{MANIFEST}"
        self._store.write(f"{path}.partial", json.dumps(manifest, indent=1).encode())
        self._store.rename(f"{path}.partial", path)

    def _numbers(self) -> list[int]:
        matches = map(_SAVE.fullmatch, self._store.names())
        return sorted(int(match[1]) for match in matches if match)

    def _is_whole(self, folder: str) -> bool:
        return MANIFEST in self._store.names(folder)

    def _prune(self, keep: int) -> None:
        numbers = self._numbers()
        whole = [n for n in numbers if n not in self._useless and self._is_whole(_folder(n))]
        for number in sorted(set(numbers) - set(whole[-keep:])):
            self._remove(_folder(number))

    def _remove(self, folder: str) -> None:
        self._store.remove(f"{folder}/{MANIFEST}")  # A save is never whole in name only.
        self._store.remove(folder)


def _together(peers: Peers, step: Callable[[], T]) -> dict[int, T]:
    """Take a step on every rank, and give their results. If it fails on one, raise on all."""
    result: Any = None
    refusal = failure = ""
    try:
        result = step()
    except UsageError as error:
        refusal = str(error)
    except Exception as error:  # Each kind of store has errors of its own.
        diagnostics.note_error(error)
        failure = _first_line(error)
    outcomes = peers.exchange((result, refusal, failure))
    for _, refusal, failure in outcomes.values():
        if refusal or failure:
            raise UsageError(refusal) if refusal else StoreFailed(failure)
    return {rank: outcome[0] for rank, outcome in outcomes.items()}


def _first_line(error: BaseException) -> str:
    """Prefer the system's own error, since torch.save hides a full disk behind another."""
    link: BaseException | None = error
    while link and not (isinstance(link, OSError) and link.strerror):
        link = link.__context__
    text = link.strerror if isinstance(link, OSError) else str(error)
    return (text or type(error).__name__).partition("\n")[0].rstrip(".")


def _folder(number: int) -> str:
    return f"save-{number:06}"


def _rest_piece(rank: int) -> Piece:
    """Name the piece that holds the pickle of all that is no tensor."""
    return f"<rank {rank}>", ()
