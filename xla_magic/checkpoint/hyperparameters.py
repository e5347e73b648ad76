"""Notices an optimizer's or a scheduler's setting that was edited, and that resuming undoes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

Values = dict[tuple[str, int, str], object]
"""By the object's name, the parameter group and the setting."""

_DERIVED = ("initial_lr", "base_lrs", "last_epoch")


def read(objects: Mapping[str, Any]) -> Values:
    return {
        (name, number, key): tuple(value) if isinstance(value, list) else value
        for name, own in objects.items()
        for number, group in enumerate(_groups(own))
        for key, value in group.items()
        if _is_plain(value) and key not in _DERIVED and not key.startswith("_")
    }


def undone(objects: Mapping[str, Any], at_start: Values, at_save: Values) -> list[str]:
    """One that differs from `at_save` alone was changed by the loop, which is no edit."""
    edits = (
        f"{place[2]}={value!r} in `{place[0]}` (it was {at_start[place]!r})"
        for place, value in read(objects).items()
        if place in at_start and value not in (at_start[place], at_save.get(place))
    )
    return list(dict.fromkeys(edits))


def _groups(value: object) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Optimizer):
        for group in value.param_groups:
            yield group | {"lr": group.get("initial_lr", group.get("lr"))}
    elif isinstance(value, LRScheduler):
        yield vars(value)


def _is_plain(value: object) -> bool:
    parts = value if isinstance(value, tuple | list) else [value]
    return all(isinstance(part, int | float | str) for part in parts)
