"""Names the edits to an optimizer's or a scheduler's settings that resuming undoes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from xla_magic import phrases
from xla_magic.checkpoint import notices

Settings = dict[tuple[str, int, str], object]
"""Hyperparameters, by the object's label, the parameter group and the setting's name."""

_DERIVED = ("initial_lr", "base_lrs", "last_epoch")


def read(members: Mapping[str, Any]) -> Settings:
    values: Settings = {}
    for label, member in members.items():
        groups = [vars(member)] if isinstance(member, LRScheduler) else []
        if isinstance(member, Optimizer):
            groups = [g | {"lr": g.get("initial_lr", g.get("lr"))} for g in member.param_groups]
        for number, group in enumerate(groups):
            for key, value in group.items():
                parts = value if isinstance(value, tuple | list) else [value]
                is_plain = all(isinstance(part, int | float | str) for part in parts)
                if is_plain and key not in _DERIVED and not key.startswith("_"):
                    values[label, number, key] = tuple(value) if isinstance(value, list) else value
    return values


def warn_of_edits(now: Settings, at_start: Settings, at_save: Settings) -> None:
    """A setting that differs from `at_save` alone was changed by the loop, which is no edit."""
    edits = dict.fromkeys(
        f"{place[2]}={value!r} in `{place[0]}` (it was {at_start[place]!r})"
        for place, value in now.items()
        if place in at_start and value not in (at_start[place], at_save.get(place))
    )
    if edits:
        notices.warn(
            f"The cell now has {phrases.listed(list(edits)[:4])}, but the checkpoint puts the "
            "saved settings back. To change one, set it inside the innermost loop. "
            f"{notices.AFRESH}"
        )
