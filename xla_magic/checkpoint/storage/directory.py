"""A checkpoint directory: numbered saves, each whole once it has its manifest.

Each site (see claims.py) holds all that its own ranks need. Stored work is passed over only on
proof that it is incomplete or damaged. A store that does not answer is an error.
"""

import contextlib
import json
import pickle
import re
import time
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from xla_magic import diagnostics
from xla_magic.checkpoint import notices
from xla_magic.checkpoint.contents.objects import Save
from xla_magic.checkpoint.contents.tensors import Piece
from xla_magic.checkpoint.storage import claims, store
from xla_magic.checkpoint.storage.store import Damaged, Incomplete, StoreFailed, together
from xla_magic.errors import UsageError
from xla_magic.state import generators
from xla_magic.worker.coordination.peers import Peers

FORMAT = 2
MANIFEST = "xla_magic.json"
_SAVE = re.compile(r"save-\d{6,}")


class Directory(store.Store):
    """All ranks call its methods together. Each may raise StoreFailed."""

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._site: list[int] = []
        self._last_number = 0
        self._useless: set[str] = set()
        """Saves that go once a new one is whole."""

    @contextlib.contextmanager
    def claimed(self, peers: Peers) -> Iterator[None]:
        with claims.claimed(self, peers) as self._site:
            self._last_number = max(map(_number, self._saves_of_all_sites(peers)), default=0)
            yield

    def add(self, save: Save, peers: Peers, keep: int) -> str:
        """Write a save, and give its name."""
        self._last_number += 1
        folder = f"save-{self._last_number:06}"
        self._useless.discard(folder)  # Names come again if the user has emptied the directory.
        is_leader = peers.rank == self._site[0]
        try:
            with together(peers):
                if is_leader:
                    self.make_folder(folder)
                offer = [(piece, store.digest(t), t.nbytes) for piece, t in save.pieces.items()]
            offers = peers.exchange(offer)
            with together(peers):
                share = self._own_share(save, offers, peers.rank)
                path = f"{folder}/__{self._site.index(peers.rank)}_0.distcp"
                report = self.write_pieces(path, share), store.digest(share[_rest(peers.rank)])
            reports = peers.exchange(report)
            with together(peers):
                if is_leader:
                    self._commit(folder, save, offers, reports)
        except StoreFailed:
            if is_leader:
                self._remove_save(folder)
            raise
        if is_leader:
            with diagnostics.suppress(Exception):  # If in doubt, everything stays.
                self._prune(keep)
        return f"{self.name}/{folder}"

    def find_newest(self, peers: Peers, run: str | None = None) -> Save | None:
        """Give the newest save that every rank can read. With `run`, only that run's count."""
        faults: dict[str, Exception] = {}
        save = None
        for folder in sorted(self._saves_of_all_sites(peers), key=_number, reverse=True):
            try:
                with together(peers):
                    save = self._read_save(folder, peers, run)
                break
            except (Incomplete, Damaged) as fault:
                save = None
                self._useless.add(folder)
                faults[f"{folder} {fault}"] = fault
        if run is not None or not faults:
            return save
        damaged = [text for text, fault in faults.items() if isinstance(fault, Damaged)]
        if damaged and not save:
            raise UsageError(
                f"No checkpoint in {self.name} can be read: {damaged[0]}. Nothing was loaded. "
                f"{notices.AFRESH}"
            )
        outcome = f"{save.name} is used instead" if save else "it is not used"
        notices.warn(f"The checkpoint {self.name}/{next(iter(faults))}, so {outcome}.")
        return save

    def _read_save(self, folder: str, peers: Peers, run: str | None) -> Save:
        if not self._is_whole(folder):
            if folder in self.names():
                raise Incomplete("was not written to its end")
            raise Damaged("is missing on a host")
        try:
            text = self.read(f"{folder}/{MANIFEST}")
            with store.parsing():
                manifest = json.loads(text)
                is_readable = manifest["format"] <= FORMAT
            if run is not None and manifest.get("run") != run:
                raise Incomplete("is of another run")
            if is_readable:
                return self._read_share(folder, manifest, peers)
        except FileNotFoundError as error:
            raise store.damaged(error) from None
        raise UsageError(
            f"The checkpoint in {self.name} has format {manifest['format']}, and this xla_magic "
            f"reads formats up to {FORMAT}. Upgrade xla_magic."
        )

    def _read_share(self, folder: str, manifest: dict[str, Any], peers: Peers) -> Save:
        savers = [int(rank) for rank in manifest["ranks"]]
        saver = peers.rank if peers.rank in savers else savers[peers.rank % len(savers)]
        is_own = saver == peers.rank and manifest["world_size"] == len(peers.members)

        def read_rest(rank: int) -> Any:
            digest = manifest["ranks"][str(rank)]
            (packed,) = self.read_pieces(folder, {_rest(rank): digest}).values()
            return pickle.loads(generators.to_bytes(packed))

        outline, stored_as, *_, rest = read_rest(saver)
        if manifest["format"] == 1:
            stored_as = {
                (key, ()): ((name, ()), digest) for key, (name, digest) in stored_as.items()
            }
        elif not is_own and any(start for _, start in stored_as):
            for rank in savers:  # Other hosts have saved the other shards.
                stored_as = read_rest(rank)[1] | stored_as
        stored = self.read_pieces(folder, dict(stored_as.values()))
        pieces = {piece: stored[name] for piece, (name, _) in stored_as.items()}
        return Save(outline, pieces, rest, manifest, name=f"{self.name}/{folder}", is_own=is_own)

    def _own_share(self, save: Save, offers: dict[int, Any], own_rank: int) -> dict[Piece, Tensor]:
        """Give what this rank writes. `offers` has each rank's pieces, with digests and sizes.

        A piece that several ranks have is written once, by the one that has least to write.
        """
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
            if own_rank in ranks:
                stored_as[piece] = (name, digest)
            if own_rank == writer:
                share[name] = save.pieces[piece]
        save.pieces.clear()
        rest = pickle.dumps((save.outline, stored_as, save.rest))
        return share | {_rest(own_rank): generators.to_tensor(rest)}

    def _commit(self, folder: str, save: Save, offers: Any, reports: Any) -> None:
        rows = [row for rank in self._site for row in reports[rank][0]]
        self.write_index(folder, rows, save.manifest["objects"])
        versions = {(piece, digest) for offer in offers.values() for piece, digest, _ in offer}
        essential = [piece for piece, _ in versions if piece[0] in save.essential]
        manifest = save.manifest | {
            "format": FORMAT,
            "time": time.time(),
            "world_size": len(offers),
            "is_sharded": len(essential) > len(set(essential)),
            "ranks": {str(rank): reports[rank][1] for rank in self._site},
        }
        self.write_at_once(f"{folder}/{MANIFEST}", json.dumps(manifest, indent=1).encode())

    def _saves(self) -> list[str]:
        return sorted(filter(_SAVE.fullmatch, self.names()), key=_number)

    def _saves_of_all_sites(self, peers: Peers) -> set[str]:
        with together(peers):
            folders = self._saves()
        return set().union(*peers.exchange(folders).values())

    def _is_whole(self, folder: str) -> bool:
        return MANIFEST in self.names(folder)

    def _prune(self, keep: int) -> None:
        folders = self._saves()
        whole = [name for name in folders if name not in self._useless and self._is_whole(name)]
        for folder in folders:
            if folder not in whole[-keep:]:
                self._remove_save(folder)

    def _remove_save(self, folder: str) -> None:
        self.remove(f"{folder}/{MANIFEST}")  # A save is never whole in name only.
        self.remove(folder)


def _number(folder: str) -> int:
    return int(folder.removeprefix("save-"))


def _rest(rank: int) -> Piece:
    """Name the piece that holds the pickle of all that is no tensor."""
    return f"<rank {rank}>", ()
