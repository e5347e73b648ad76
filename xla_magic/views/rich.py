"""Publishes what ranks display() as the cell's ordinary outputs, where every front end shows it."""

import ast
import sys
from typing import Any

from xla_magic import phrases
from xla_magic.protocol.events import Shown
from xla_magic.protocol.ranks import LITERAL
from xla_magic.store import folders
from xla_magic.store.run import Run


class RichOutputs:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._taken = 0

    def publish(self, most: int | None = None) -> None:
        for ranks, bundle in self._run.shown[self._taken :][:most]:
            self._taken += 1
            if self._run.world_size > 1:
                print(f"[rank {ranks[0]}]", flush=True)
            show(bundle)

    def close(self) -> None:
        self.publish()
        if self._run.unshown:
            where = phrases.nearby(str(self._run.directory / folders.EVENTS))
            whereabouts = "are not shown" if Shown.tag in self._run.unstored else f"are in {where}"
            print(f"{phrases.count(self._run.unshown, 'more output')} from display() {whereabouts}")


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
