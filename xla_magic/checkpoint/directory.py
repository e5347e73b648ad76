"""A checkpoint directory: numbered saves, each whole once it has its manifest.

The ranks that see the same directory are a site. Hosts with no disk in common are a site each,
and each holds all that its own ranks need.
"""

from __future__ import annotations

import json
import os
import pickle
import re
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import fsspec

from xla_magic import diagnostics, phrases
from xla_magic.checkpoint import files, generators
from xla_magic.checkpoint.objects import Copied
from xla_magic.diagnostics import suppress
from xla_magic.errors import UsageError
from xla_magic.worker.coordination.peers import Peers

FORMAT = 1
MANIFEST = "xla_magic.json"
_SAVE = re.compile(r"save-(\d{6,})")
T = TypeVar("T")


class SaveFailed(Exception):
    """On every rank, if it did on one."""


@dataclass
class Save:
    """One rank's share of a save."""

    objects: Copied
    rest: dict[str, Any]
    """Positions, generators and curves."""


@dataclass
class Loaded:
    url: str
    manifest: dict[str, Any]
    save: Save
    is_own: bool
    """Whether this very rank saved it, in a world of this size."""


class Directory:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/") if "://" in url else os.path.abspath(os.path.expanduser(url))
        self.name = re.sub("//[^/]*:[^/]*@", "//", phrases.nearby(self.url))  # With no password.
        self._files, self._root = fsspec.core.url_to_fs(self.url)
        self._site: list[int] = []
        self._next = 1
        self.useless: set[int] = set()
        """Saves that go once a new one is whole."""

    def open(self, peers: Peers, host: int) -> None:
        """Make sure that it can be written, and find out which ranks share it."""
        hosts = peers.exchange((host, uuid.uuid4().hex))
        tokens = dict(list(hosts.values())[::-1])
        is_first = hosts[peers.own][1] == tokens[host]
        probes = {number: f"{self._root}/.probe-{token}" for number, token in tokens.items()}

        def write_probe() -> None:
            if is_first:
                self._files.makedirs(self._root, exist_ok=True)
                self._files.pipe_file(probes[host], b".")

        try:
            _together(peers, write_probe)
            self._files.invalidate_cache()
            seen = [own for own in sorted(probes) if own == host or self._files.exists(probes[own])]
            sites = peers.exchange((seen[0], max(self.numbers(), default=0)))
        except SaveFailed as error:
            raise UsageError(
                f"Checkpoints cannot be written to {self.name}: {error}. Choose another directory. "
                "To go on from one that is read-only, give it as resume=PATH."
            ) from None
        finally:
            with suppress(OSError):
                if is_first:
                    self._files.rm_file(probes[host])
        self._site = [rank for rank, (site, _) in sites.items() if site == seen[0]]
        self._next = max(last for _, last in sites.values()) + 1

    def numbers(self) -> list[int]:
        self._files.invalidate_cache()
        names = self._files.ls(self._root, detail=False) if self._files.isdir(self._root) else []
        found = (_SAVE.fullmatch(os.path.basename(name.rstrip("/"))) for name in names)
        return sorted(int(match[1]) for match in found if match)

    def manifest(self, number: int) -> dict[str, Any] | None:
        """None for a save that was not written to its end."""
        path = f"{self._root}/{_folder(number)}/{MANIFEST}"
        return json.loads(self._files.cat_file(path)) if self._files.exists(path) else None

    def write(self, save: Save, about: dict[str, Any], peers: Peers, keep: int) -> str:
        """Gives the save's name. A tensor that the ranks share is written once, by one of them."""
        number, self._next = self._next, self._next + 1
        url, is_leader = f"{self.url}/{_folder(number)}", peers.own == self._site[0]
        try:
            folder = f"{self._root}/{_folder(number)}"
            _together(peers, lambda: is_leader and self._files.makedirs(folder, exist_ok=True))
            tensors, is_sharded = self._own_share(save, peers)
            index = self._site.index(peers.own)
            rest = files.digest(tensors[_rest_key(peers.own)])
            written = _together(peers, lambda: (files.write(url, tensors, index), rest))
            manifest = about | {
                "format": FORMAT,
                "time": time.time(),
                "world_size": len(peers.members),
                "is_sharded": is_sharded,
                "ranks": {str(rank): written[rank][1] for rank in self._site},
            }
            parts = [written[rank][0] for rank in self._site]
            _together(peers, lambda: self._commit(number, parts, manifest) if is_leader else None)
        except SaveFailed:
            if is_leader:
                self._remove(number)
            raise
        if is_leader:
            self._prune(keep)
        return f"{self.name}/{_folder(number)}"

    def read(self, number: int, manifest: dict[str, Any], rank: int, world_size: int) -> Loaded:
        """Raises whatever a damaged file makes torch or pickle raise."""
        url, ranks = f"{self.url}/{_folder(number)}", manifest["ranks"]
        owner = rank if str(rank) in ranks else int(list(ranks)[rank % len(ranks)])
        packed = _checked(url, {_rest_key(owner): ranks[str(owner)]})[_rest_key(owner)]
        outline, places, essential, rest = pickle.loads(generators.to_bytes(packed))
        stored = _checked(url, dict(places.values()))
        objects = Copied(outline, {key: stored[own] for key, (own, _) in places.items()}, essential)
        is_own = owner == rank and manifest["world_size"] == world_size
        return Loaded(f"{self.name}/{_folder(number)}", manifest, Save(objects, rest), is_own)

    def _own_share(self, save: Save, peers: Peers) -> tuple[dict[str, Any], bool]:
        tensors = save.objects.tensors
        every = _together(peers, lambda: {key: files.digest(own) for key, own in tensors.items()})
        digests, first = every[peers.own], every[self._site[0]]
        loads, share, places = dict.fromkeys(self._site, 0), {}, {}
        for key, tensor in tensors.items():
            name = key if digests[key] == first.get(key) else f"<rank {peers.own}>.{key}"
            places[key] = name, digests[key]
            if name != key or peers.own == self._site[0]:
                share[name] = tensor
        shared = [key for key in first if all(every[n].get(key) == first[key] for n in self._site)]
        for key in sorted(shared, key=lambda key: -tensors[key].nbytes):
            writer = min(loads, key=loads.__getitem__)
            loads[writer] += tensors[key].nbytes
            share.pop(key, None)
            share |= {key: tensors[key]} if writer == peers.own else {}
        rest = pickle.dumps((save.objects.outline, places, save.objects.essential, save.rest))
        tensors.clear()
        is_sharded = any(
            len({own.get(key) for own in every.values()}) > 1 for key in save.objects.essential
        )
        return share | {_rest_key(peers.own): generators.to_tensor(rest)}, is_sharded

    def _commit(self, number: int, parts: list[files.Written], manifest: dict[str, Any]) -> None:
        files.finish(f"{self.url}/{_folder(number)}", parts, manifest["objects"])
        path = f"{self._root}/{_folder(number)}/{MANIFEST}"
        self._files.pipe_file(f"{path}.partial", json.dumps(manifest, indent=1).encode())
        self._files.mv(f"{path}.partial", path)

    def _prune(self, keep: int) -> None:
        with suppress(OSError):
            numbers = self.numbers()
            whole = [n for n in numbers if n not in self.useless and self._is_whole(n)]
            for number in sorted({*numbers} - {*whole[-keep:]}):
                self._remove(number)

    def _is_whole(self, number: int) -> bool:
        return bool(self._files.exists(f"{self._root}/{_folder(number)}/{MANIFEST}"))

    def _remove(self, number: int) -> None:
        """The manifest first, so that a save is never whole in name only."""
        folder = f"{self._root}/{_folder(number)}"
        with suppress(OSError):
            if self._is_whole(number):
                self._files.rm_file(f"{folder}/{MANIFEST}")
            self._files.rm(folder, recursive=True)


def find_newest(
    directory: Directory, peers: Peers, warn: Callable[[str], None], run: str | None = None
) -> Loaded | None:
    """The newest save that every rank can read. With `run`, only that run's saves count."""
    numbers = sorted({n for own in peers.exchange(directory.numbers()).values() for n in own})
    skipped: dict[int, str] = {}
    loaded = None
    for number in numbers[::-1]:
        loaded, problem = _try_reading(directory, number, peers, run)
        problems = [own for own in peers.exchange(problem).values() if own]
        if not problems:
            break
        loaded, skipped[number] = None, min(problems, key=_TORN.__eq__)
    directory.useless |= skipped.keys()
    faults = {number: why for number, why in skipped.items() if why != _OF_ANOTHER_RUN}
    newest = max(faults, default=0)
    if loaded is None and run is None and {*faults.values()} - {_TORN}:
        newest = max(number for number, why in faults.items() if why != _TORN)
        raise UsageError(
            f"No checkpoint in {directory.name} can be read: {_folder(newest)} {faults[newest]}. "
            "Nothing was loaded. To start again, give resume=False or another directory."
        )
    if faults and run is None:
        then = f"{loaded.url} is used instead" if loaded else "the run starts from the beginning"
        warn(f"The checkpoint {directory.name}/{_folder(newest)} {faults[newest]}, so {then}.")
    return loaded


_TORN, _OF_ANOTHER_RUN = "was not written to its end", "is of another run"


def _try_reading(
    directory: Directory, number: int, peers: Peers, run: str | None
) -> tuple[Loaded | None, str]:
    try:
        manifest = directory.manifest(number)
        if manifest is None:
            return None, _TORN if number in directory.numbers() else "is missing on a host"
        if run is not None and manifest.get("run") != run:
            return None, _OF_ANOTHER_RUN
        if manifest["format"] <= FORMAT:
            return directory.read(number, manifest, peers.own, len(peers.members)), ""
    except Exception as error:  # Damaged bytes make a reader raise anything.
        diagnostics.note_error(error)
        return None, f"is damaged ({phrases.shortened(_first_line(error), 100)})"
    raise UsageError(
        f"The checkpoint in {directory.name} has format {manifest['format']}, and this xla_magic "
        f"reads formats up to {FORMAT}. Upgrade xla_magic."
    )


def _checked(url: str, digests: dict[str, str]) -> dict[str, Any]:
    tensors = files.read(url, digests)
    if wrong := [key for key, tensor in tensors.items() if files.digest(tensor) != digests[key]]:
        raise ValueError(f"{wrong[0]} has changed since it was written")
    return tensors


def _together(peers: Peers, step: Callable[[], T]) -> dict[int, T]:
    """Take a step on every rank. Gives each one's result, if none has failed."""
    result: Any = None
    problem = ""
    try:
        result = step()
    except Exception as error:  # Each kind of store has errors of its own.
        diagnostics.note_error(error)
        problem = _first_line(error)
    every = peers.exchange((result, problem))
    if problems := [text for _, text in every.values() if text]:
        raise SaveFailed(problems[0])
    return {rank: own for rank, (own, _) in every.items()}


def _first_line(error: BaseException) -> str:
    """Of the deepest cause from the system, since torch.save hides a full disk behind its own."""
    link: BaseException | None = error
    while link and not (isinstance(link, OSError) and link.strerror):
        link = link.__context__
    text = link.strerror if isinstance(link, OSError) else str(error)
    return (text or type(error).__name__).partition("\n")[0].rstrip(".")


def _folder(number: int) -> str:
    return f"save-{number:06}"


def _rest_key(rank: int) -> str:
    return f"<rank {rank}>"
