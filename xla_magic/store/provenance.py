"""Compares what two runs were made from, for --resume and %xla_compare alike.

A run's *inputs* are texts by name, which `client/description` writes at its launch, as in
{"the cell": "<5f0c…>", "CFG.lr": "0.1", "the file data.py": "<91b2…>", "--env SEED": "<07aa…>"}.
A number stands for itself, and any other value has a digest in angle brackets.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from xla_magic import phrases
from xla_magic.state.digests import PARTLY_READ, UNREAD, WEIGHTS

Fields = dict[str, str]


@dataclass
class Differences:
    changed: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)

    def add(self, before: Fields, now: Fields, results: Container[str] = ()) -> None:
        """Note how these differ. A variable or a file that only one run used is left out.

        The code that uses it must differ then, and is named instead. The variables in
        `results` may have been set by the first run, so a change in them proves nothing.
        """
        if not (before and now):
            self.unknown.append(
                "functions, modules and variables (an older xla_magic made the run)"
            )
            return
        shared = {name.split(".")[0] for name in before} & {name.split(".")[0] for name in now}
        for name in before | now:
            old = before.get(name, "<unset>")
            new = now.get(name, "<unset>")
            root = name.split(".")[0]
            title = name if " " in name or name[0] in "-$" else f"`{name}`"
            if UNREAD in (old, new) or (old != new and root in shared and root in results):
                self.unknown.append(title)
            elif old == new and old.endswith(PARTLY_READ):
                self.unknown.append(f"parts of {title}")
            elif old != new and (root in shared or name[0] in "-$"):
                self.changed.append(_change(title, old, new))

    @property
    def changes(self) -> str:
        return _listed(self.changed)

    @property
    def caveat(self) -> str:
        return f"Not compared: {_listed([*self.unknown, 'libraries and data files'])}."


def _change(title: str, old: str, new: str) -> str:
    if old.startswith(WEIGHTS):
        return f"{title} (its weights or layers)"
    return title if "<" in old + new else f"{title} from {old} to {new}"


def _listed(texts: list[str]) -> str:
    return phrases.shortened(", ".join(dict.fromkeys(texts)), 1000)
