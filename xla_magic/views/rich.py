"""Publishes what ranks display() as the cell's ordinary outputs, where every front end shows it."""

import ast
import sys
from typing import Any

from xla_magic import phrases
from xla_magic.protocol.events import Shown
from xla_magic.protocol.ranks import LITERAL
from xla_magic.store import folders
from xla_magic.store.run import Run

_MOST_OUTPUTS = 100


class RichOutputs:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._taken = 0
        self._left_out = 0
        self._published: list[tuple[dict[str, str], set[int]]] = []

    def publish(self, most: int) -> None:
        """Publish up to `most` new outputs. What several ranks display alike is shown once."""
        while most and self._taken < len(self._run.shown):
            rank, bundle = self._run.shown[self._taken]
            self._taken += 1
            twins = [
                ranks for same, ranks in self._published if rank not in ranks and same == bundle
            ]
            if twins:
                twins[0].add(rank)
            elif len(self._published) >= _MOST_OUTPUTS:
                self._left_out += 1
            else:
                self._published.append((bundle, {rank}))
                most -= 1
                if self._run.world_size > 1:
                    print(f"[rank {rank}]", flush=True)
                show(bundle)

    def close(self) -> None:
        self.publish(_MOST_OUTPUTS + 1)
        if left_out := self._left_out + self._run.unshown:
            where = phrases.nearby(str(self._run.directory / folders.EVENTS))
            whereabouts = "are not shown" if Shown.tag in self._run.unstored else f"are in {where}"
            print(f"{phrases.count(left_out, 'more output')} from display() {whereabouts}")


class RankValue:
    """How the cell's last expression looked in the first rank. Use --out for the value itself."""

    def __init__(self, bundle: dict[str, str]) -> None:
        self._bundle = bundle

    def __repr__(self) -> str:
        return self._bundle["text/plain"]

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return self._bundle


def last_value(bundle: dict[str, str]) -> Any:
    if LITERAL in bundle:
        return ast.literal_eval(bundle[LITERAL])
    return RankValue(bundle) if bundle else None


def show(bundle: dict[str, str]) -> None:
    if ipython := shell():
        ipython.display_pub.publish(bundle)
    else:
        print(bundle["text/plain"])


def shell() -> Any:
    """Give the running IPython, or None. A script that lacks it is spared the import."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
