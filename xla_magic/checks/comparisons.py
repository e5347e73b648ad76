"""Compares what the ranks report of their batches, weights, files and results."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from xla_magic import phrases
from xla_magic.checks.mistakes import Mistake
from xla_magic.protocol.events import Notice
from xla_magic.protocol.ranks import Digest, Observed

ByRank = dict[int, Observed]


class Comparisons:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._batches: dict[str, dict[int, str]] = {}
        self._waiting: dict[int | None, ByRank] = {}
        self._before: ByRank = {}
        self._rates = ""
        """A difference that has been seen between the ranks' learning rates."""

    def add_batch(self, rank: int, digest: Digest) -> Iterator[Notice]:
        by_rank = self._batches.setdefault(digest.name, {})
        by_rank.setdefault(rank, digest.digest)
        if len(by_rank) == self._ranks and len(set(by_rank.values())) == 1:
            yield Mistake.SAME_BATCHES.warning(
                f"Every rank reads the same batches ({digest.name}), so they repeat each other's "
                "work. Give the DataLoader sampler=DistributedSampler(data, world_size, rank)."
            )

    def add(self, rank: int, observed: Observed) -> Iterator[Notice]:
        """Gives warnings once every rank has come to the same step, or to the cell's end."""
        self._waiting.setdefault(observed.step, {})[rank] = observed
        if len(self._waiting[observed.step]) < self._ranks:
            return
        now = dict(sorted(self._waiting.pop(observed.step).items()))
        self._rates = self._rates or _different_rates(now)
        # Ranks may save at different steps, so a save counts once the next moment has come.
        settled = now if observed.step is None else self._before
        yield from _lone_reads(now)
        yield from _lost_saves(settled, now)
        yield from self._divergence(settled, now)
        yield from _different_results(now)
        self._before = now

    def _divergence(self, settled: ByRank, now: ByRank) -> Iterator[Notice]:
        first, own = next(iter(now.items()))
        for name in (
            name for name in own.models if _differ([o.models.get(name) for o in now.values()])
        ):
            text = f"`{name}` differs between the ranks, and --out returns only rank {first}'s."
            yield Mistake.DIVERGED.warning(
                f"{text} {self._cause(own)} For FSDP shards, use --gather.", "weights"
            )
        verdicts = [_weights_differ(moment) for moment in (self._before, now)]
        has_diverged = verdicts[1] and verdicts[0] is not False
        files = {
            path: place for own in settled.values() for path, place in own.weight_files.items()
        }
        by_rank = [own.weight_files.keys() for own in now.values()]
        has_one_each = all(by_rank) and len(set(map(frozenset, by_rank))) == len(by_rank)
        if has_diverged and files and not has_one_each:
            path, place = next(iter(files.items()))
            yield Mistake.DIVERGED.warning(
                f"The ranks' weights differ, and {path} gets only one rank's ({place}). "
                f"{self._cause(own)}",
                "weights",
            )

    def _cause(self, own: Observed) -> str:
        if self._rates:
            return (
                f"Their learning rates differ ({self._rates}). Step the scheduler on every rank, "
                "and give it a value that they share, such as xm.mesh_reduce('loss', loss, sum)."
            )
        if own.reduces:
            return (
                "Their gradients are averaged, so they began with different weights, or some "
                "changed them alone. Seed alike before you build the model, or call "
                "xm.broadcast_master_param(model)."
            )
        return "Use xm.optimizer_step(optimizer) or DDP, not a plain optimizer.step()."


def _differ(digests: list[str] | list[str | None]) -> bool:
    return all(digests) and len(set(digests)) > 1


def _weights_differ(moment: ByRank) -> bool | None:
    """Give None unless every rank has read its weights, and at the same step."""
    readings = [observed.weights for observed in moment.values()]
    steps = {reading.partition(" ")[0] for reading in readings}
    return _differ(readings) if all(readings) and len(steps) == 1 else None


def _different_rates(now: ByRank) -> str:
    (first, own), *others = now.items()
    for rank, other in others:
        for ours, theirs in zip(own.rates, other.rates, strict=False):
            if ours != theirs:
                return f"{ours:.3g} on rank {first}, {theirs:.3g} on rank {rank}"
    return ""


def _lone_reads(now: ByRank) -> Iterator[Notice]:
    if len({sum(own.reads.values()) for own in now.values()}) == 1:
        return
    for place in dict.fromkeys(place for own in now.values() for place in own.reads):
        counts = {rank: own.reads.get(place, 0) for rank, own in now.items()}
        if readers := [rank for rank, count in counts.items() if count > min(counts.values())]:
            yield Mistake.LONE_READ.warning(
                f"This would hang on a TPU: only {phrases.ranks(readers)} read a value that waits "
                f"on a collective ({place}). Call torch_xla.sync() on every rank before it.",
                place,
            )


def _lost_saves(settled: ByRank, now: ByRank) -> Iterator[Notice]:
    written = {
        path: (rank, place) for rank, own in now.items() for path, place in own.files.items()
    }
    for rank, own in settled.items():
        for path, place in own.unwritten.items():
            twins = [(other, n) for other, (n, there) in written.items() if there == place]
            # A name made of each rank's own loss or clock differs too, and one file is meant.
            is_meant = any(_is_named_by_rank(path, rank, *twin) for twin in twins)
            if path not in written and (is_meant or not twins):
                yield Mistake.NOT_SAVED.warning(
                    f"xm.save did not write {path}, since only the master writes, and rank {rank} "
                    f"is not it ({place}). Call it on every rank with one path, or give "
                    "master_only=False.",
                    place,
                )


def _is_named_by_rank(path: str, rank: int, other: str, writer: int) -> bool:
    ours, theirs = (re.split(r"(\d+)", os.fspath(own)) for own in (path, other))
    pairs = {(a, b) for a, b in zip(ours, theirs, strict=False) if a != b}
    return len(ours) == len(theirs) and all(
        a.isdecimal() and b.isdecimal() and int(a) - int(b) == rank - writer for a, b in pairs
    )


def _different_results(now: ByRank) -> Iterator[Notice]:
    first, own = next(iter(now.items()))
    for name in own.results:
        if _differ([other.results.get(name) for other in now.values()]):
            yield Mistake.OUT_DIFFERS.warning(
                f"`{name}` differs between the ranks, and --out returns only rank {first}'s. For "
                f"values by sample, use xla_magic.gather({name}, loader). For each rank's own, use "
                f"--gather {name}.",
                name,
            )
