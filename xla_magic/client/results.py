"""Loads what the ranks returned, and says why if something is missing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from xla_magic import phrases
from xla_magic.controller.rank_status import RankStatus
from xla_magic.serialization import results
from xla_magic.serialization.unpickling import UnpickleContext


@dataclass
class LoadedResults:
    values: dict[str, Any] = field(default_factory=dict)
    value: dict[str, str] = field(default_factory=dict)
    problem: str = ""
    rank: int | None = None


def gather(
    statuses: Sequence[RankStatus],
    outs: Sequence[str],
    gathers: Sequence[str],
    notebook: UnpickleContext,
) -> LoadedResults:
    active = [one for one in statuses if one.is_active]
    loaded: list[dict[str, Any]] = []
    problems: dict[str, list[int]] = {}
    for one in active:
        values: dict[str, Any] = {}
        if one.finished:
            values, failures = results.unpack(one.results, notebook) if one.results else ({}, {})
            for text in (*one.finished.problems.values(), *failures.values()):
                problems.setdefault(text, []).append(one.rank)
        one.results = bytearray()
        loaded.append(values)
    loaded_results = LoadedResults()
    if active and active[0].finished:
        loaded_results.value = active[0].finished.value
        loaded_results.values = {name: loaded[0][name] for name in outs if name in loaded[0]}
    for name in gathers:
        if loaded and all(name in values for values in loaded):
            loaded_results.values[name] = [values[name] for values in loaded]
    if problems:
        lines = [f"  {phrases.ranks(ranks)}: {text}" for text, ranks in problems.items()]
        heading = "the cell ran, but not every result came back, so no variable was changed."
        loaded_results.problem = "\n".join([heading, *lines[:10]])
        loaded_results.rank = next(iter(problems.values()))[0]
    return loaded_results
