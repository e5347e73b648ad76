"""A run's scores, as the card, %xla_runs and %xla_compare all give them.

An item's score of a name is the number that it returned under that name, or else the last that it
logged, as a mean over its ranks. The run's score is the mean over its finished items. So if three
folds end with `log(accuracy=...)` at 0.7, 0.8 and 0.9, the run has "0.8 ± 0.1 (3 items)".
"""

import math
import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace

from xla_magic import phrases
from xla_magic.protocol.events import Restored, RunState
from xla_magic.store.run import Attempt, Run
from xla_magic.views import readings

HELD_OUT = re.compile(r"^(val(id|idation)?|eval|test)[_/ .]|[_/ .](val(id|idation)?|test)$")
_REMARKS: dict[Restored, str] = {
    "all": "restored a checkpoint, trained nothing",
    "some": "went on from a checkpoint",
}


@dataclass(frozen=True)
class Score:
    by_item: dict[int, float]
    item_count: int
    """How many items the run has, with or without this score. Without --each, it is 0."""
    is_returned: bool

    @property
    def figure(self) -> str:
        """The mean, and the standard deviation if there are several items."""
        values = list(self.by_item.values())
        if len(values) == 1 or not math.isfinite(sum(values)):
            return readings.number(sum(values))
        spread = float(f"{statistics.stdev(values):.2g}")
        return f"{readings.number(statistics.mean(values))} ± {readings.number(spread)}"

    @property
    def counted(self) -> str:
        if not self.item_count:
            return ""
        whole = phrases.count(self.item_count, "item")
        return whole if len(self.by_item) == self.item_count else f"{len(self.by_item)} of {whole}"

    @property
    def text(self) -> str:
        return f"{self.figure} ({self.counted})" if self.item_count else self.figure


def of(run: Run) -> dict[str, Score]:
    """Give the run's scores by name, the most telling first."""
    by_name: dict[str, dict[int, float]] = {}
    lengths: dict[str, int] = {}
    with run.lock:
        for attempt in counted_attempts(run):
            lengths |= {name: len(curve.means) for name, curve in attempt.curves.items()}
            for name, value in of_item(run, attempt).items():
                by_name.setdefault(name, {})[attempt.item] = value
        returned = [name for numbers in run.returned.values() for name in numbers]
    return {
        name: Score(by_name[name], len(run.items), name in returned)
        for name in dict.fromkeys([*returned, *ranked(lengths)])
        if name in by_name
    }


def of_grid(run: Run) -> list[str]:
    """Write the first score of a grid for each setting of its leading names, over its last name.

    With `--each lr=[0.1,1] --each fold=range(4)`, a line is "lr=0.1: loss 2 ± 0.1 (4 items)".
    """
    if len(run.axes) < 2:
        return []
    last, values = list(run.axes.items())[-1]
    size = len(values) if isinstance(values, list) else values
    lines = []
    for name, score in list(of(run).items())[:1]:
        for start in range(0, len(run.items), size)[: readings.MOST_ITEMS]:
            items = score.by_item.keys() & range(start, start + size)
            part = replace(score, by_item={n: score.by_item[n] for n in items}, item_count=size)
            setting = run.items[start].rpartition(f", {last}=")[0]
            lines.append(f"{setting}: {name} {part.text if items else 'none'}")
    return lines


def title(run: Run, name: str) -> str:
    """Name a score. A gathered result is a list in the notebook, so its name says what it is."""
    is_gathered = name.partition(".")[0] in run.gathers and run.world_size > 1
    return phrases.shortened(name, 60) + (" (mean of ranks)" if is_gathered else "")


def counted_attempts(run: Run) -> list[Attempt]:
    """Give the finished items. A run without --each counts as far as it has come."""
    if not run.items:
        return run.attempts[-1:]
    return [attempt for attempt in run.attempts if attempt.state == RunState.SUCCEEDED]


def of_item(run: Run, attempt: Attempt) -> dict[str, float]:
    """Give what the attempt has returned, and the last of each number that it has logged."""
    numbers = {}
    for name, curve in attempt.curves.items():
        columns = [attempt.ranks[rank].points.series[name] for rank in curve.ranks]
        if len(set(map(len, columns))) == 1:  # Ranks with unequal shares end at different steps.
            numbers[name] = sum(column[-1] for column in columns) / len(columns)
        else:
            numbers[name] = curve.means[attempt.settled(curve) - 1]
    if attempt.state == RunState.SUCCEEDED:
        return numbers | run.returned.get(attempt.item, {})
    return numbers


def ranked(lengths: Mapping[str, int]) -> list[str]:
    """Order the names of curves that have these numbers of points, the most telling first.

    What is measured on held-out data, or seldom, says more of a run than what every step logs.
    """

    def place(name: str) -> tuple[bool, int]:
        return not (HELD_OUT.search(name) or lengths[name] == 1), lengths[name]

    return sorted(lengths, key=place)


def remark(run: Run) -> str:
    """Say so if the scores are not wholly this run's own work, since it restored a checkpoint."""
    by_item = run.restored()
    restored = [by_item[attempt.item] for attempt in counted_attempts(run)]
    for amount, text in _REMARKS.items():
        if count := restored.count(amount):
            return f"{phrases.count(count, 'item')} {text}" if run.items else text
    return ""
