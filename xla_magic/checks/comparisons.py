"""Compares, in the controller, what the ranks report of their batches, weights, files and results.

Each rank sends an `Observed` at a few optimizer steps, and at the cell's end. Those of all ranks
for one step are a *round*.
"""

import collections
import re
from collections.abc import Iterator, Sequence

from xla_magic import phrases
from xla_magic.checks import mistakes
from xla_magic.protocol.events import Notice
from xla_magic.protocol.ranks import Observed, Suspicion

Round = dict[int, Observed]
"""The keys are the ranks."""


class Comparisons:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._incomplete: dict[int | None, Round] = {}
        self._before: Round = {}
        self._suspicions: dict[str, dict[int, str]] = {}
        self._remedy_for_rates = ""
        """It is set once the ranks' learning rates have been seen to differ."""

    def add(self, rank: int, message: Observed | Suspicion) -> Iterator[Notice]:
        """Give the warnings that this rank's message has made certain."""
        if isinstance(message, Observed):
            yield from self._add_to_round(rank, message)
            return
        digests = self._suspicions.setdefault(message.warning.text + message.group, {})
        digests[rank] = message.digest
        have_all_sent = len(digests) == self._ranks
        differ = len(set(digests.values())) > 1
        if message.if_equal:
            if have_all_sent and message.digest and not differ:
                yield message.warning
        elif differ and (message.group or have_all_sent):
            yield message.warning

    def _add_to_round(self, rank: int, observed: Observed) -> Iterator[Notice]:
        self._incomplete.setdefault(observed.step, {})[rank] = observed
        if len(self._incomplete[observed.step]) < self._ranks:
            return
        now = dict(sorted(self._incomplete.pop(observed.step).items()))
        self._remedy_for_rates = self._remedy_for_rates or _compare_rates(now)
        # Ranks may save at different steps, so a save counts once the next round has come.
        settled = now if observed.step is None else self._before
        yield from _lone_reads(now)
        yield from _lost_saves(settled, now)
        yield from self._divergence(settled, now)
        first = min(now)
        for name in now[first].results:
            if _differ([other.results.get(name) for other in now.values()]):
                yield mistakes.OUT_DIFFERS.warning(name=name, rank=first)
        self._before = now

    def _divergence(self, settled: Round, now: Round) -> Iterator[Notice]:
        first = min(now)
        remedy = mistakes.REMEDY_FOR_SEEDS if now[first].reduces else mistakes.REMEDY_FOR_PLAIN_STEP
        remedy = self._remedy_for_rates or remedy
        for name in now[first].models:
            if _differ([observed.models.get(name) for observed in now.values()]):
                yield mistakes.DIVERGED_RESULT.warning(name=name, rank=first, remedy=remedy)
        if not _weights_differ(now) or _each_saves_its_own(now) or now[first].gathers_weights:
            return
        # Weights that were equal before may differ only since one rank has loaded the best ones.
        differed_before = _weights_differ(self._before)
        if differed_before is False and not self._remedy_for_rates:
            return
        for observed in settled.values():
            for path, place in observed.saved.weights.items():
                yield mistakes.DIVERGED_FILE.warning(path=path, place=place, remedy=remedy)
        # Ranks that average nothing may be meant to differ, and to save a model each at the end.
        if now[first].step is None or (differed_before and now[first].reduces):
            yield mistakes.DIVERGED.warning(remedy=remedy)


def _differ(digests: Sequence[str | None]) -> bool:
    return all(digests) and len(set(digests)) > 1


def _weights_differ(round_: Round) -> bool | None:
    """Say whether they differ, or give None unless every rank read its own at the same step."""
    readings = [observed.weights for observed in round_.values()]
    steps = {reading.partition(" ")[0] for reading in readings}
    return _differ(readings) if all(readings) and len(steps) == 1 else None


def _each_saves_its_own(now: Round) -> bool:
    paths = [frozenset(observed.saved.weights) for observed in now.values()]
    return all(paths) and len(set(paths)) == len(paths)


def _compare_rates(now: Round) -> str:
    first, *others = now
    for other in others:
        for rate, other_rate in zip(now[first].rates, now[other].rates, strict=False):
            if rate != other_rate:
                return mistakes.REMEDY_FOR_RATES.format(
                    rate=rate, rank=first, other_rate=other_rate, other=other
                )
    return ""


def _lone_reads(now: Round) -> Iterator[Notice]:
    if len({sum(observed.reads.values()) for observed in now.values()}) == 1:
        return
    by_place: dict[str, dict[int, int]] = collections.defaultdict(lambda: dict.fromkeys(now, 0))
    for rank, observed in now.items():
        for place, count in observed.reads.items():
            by_place[place][rank] = count
    for place, counts in by_place.items():
        fewest = min(counts.values())
        if readers := [rank for rank in counts if counts[rank] > fewest]:
            yield mistakes.LONE_READ.warning(ranks=phrases.ranks(readers), place=place)


def _lost_saves(settled: Round, now: Round) -> Iterator[Notice]:
    by_place = collections.defaultdict(list)
    for writer, observed in now.items():
        for path, place in observed.saved.files.items():
            by_place[place].append((path, writer))
    are_all_shards_saved = all(observed.saved.shards for observed in now.values())
    for rank, observed in settled.items():
        if observed.saved.shards and not are_all_shards_saved:
            yield mistakes.ONE_SHARD.warning(place=observed.saved.shards[0])
        for path, place in observed.saved.unwritten.items():
            twins = by_place[place]
            # A name made of each rank's own loss or clock differs too, and one file is meant.
            is_meant = not twins or any(_is_named_by_rank(path, rank, *twin) for twin in twins)
            if is_meant and not any(path in other.saved.files for other in now.values()):
                yield mistakes.NOT_SAVED.warning(path=path, rank=rank, place=place)


def _is_named_by_rank(path: str, rank: int, other_path: str, other_rank: int) -> bool:
    """Say whether two paths differ only in numbers that go with the ranks, as 0.pt and 1.pt do."""
    parts = re.split(r"(\d+)", path)
    other_parts = re.split(r"(\d+)", other_path)
    if len(parts) != len(other_parts):
        return False
    pairs = [(a, b) for a, b in zip(parts, other_parts, strict=True) if a != b]
    gap = rank - other_rank
    return all(a.isdecimal() and b.isdecimal() and int(a) - int(b) == gap for a, b in pairs)
