"""Warns of what resuming would not bring back, and of edits that it undoes."""

import io
import itertools
import numbers
import re
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from xla_magic import origins, phrases
from xla_magic.checkpoint import frames, notices, steering
from xla_magic.checkpoint.contents import states
from xla_magic.checkpoint.contents.objects import Objects
from xla_magic.state import generator_search
from xla_magic.worker.inspection import containers

Settings = dict[tuple[str, int, str], object]
"""Hyperparameters, by the object's label, the parameter group and the setting's name."""
_Fingerprint = tuple[object, int, object]

_DERIVED = ("initial_lr", "base_lrs", "last_epoch")
_NO_DATA = (io.IOBase, itertools.count)
_SAMPLES = 1000
_STEERING = re.compile("best|patience|global_step|^(lr|epsilon)$", re.IGNORECASE)
"""The names of values that steer the training. Other counters and meters mostly serve to print."""


class Watch:
    """Notes the variables as a loop begins, to find those that it changes and no save has."""

    def __init__(self, frame: FrameType, objects: Objects) -> None:
        self._objects = objects
        self._frame = frame
        self._site = (frame.f_code, frame.f_lasti)
        temporaries = frames.temporaries(frame)
        used, self._counters = steering.of_loop(frame)
        named_ids = set(map(id, objects.named.values()))
        self._saved_ids = _saved_ids(objects)
        self._saved: dict[str, int] = {}
        self._unsaved: dict[str, Any] = {}
        for name, value in frames.variables(frame).items():
            # Best weights look like a temporary, since the loop only sets them.
            is_lasting = issubclass(type(value), dict | None) and _STEERING.search(name)
            is_temporary = name in temporaries and id(value) not in named_ids and not is_lasting
            if name.startswith("_") or is_temporary:
                continue
            is_stream = issubclass(type(value), Iterator) and not issubclass(type(value), _NO_DATA)
            if name in used and is_stream:
                notices.warn(
                    f"The loop takes items from `{name}`, which a resumed run would begin again. "
                    "Give checkpoint.loop the DataLoader in each epoch. For an endless stream, "
                    f"write: for step, batch in checkpoint.loop(zip(range(steps), {name}))."
                )
            elif id(value) in self._saved_ids:
                self._saved[name] = id(value)
            elif fingerprint := self._fingerprint(name, value):
                self._unsaved[name] = fingerprint

    def move_to(self, frame: FrameType) -> bool:
        """Go on watching if this frame begins the same loop again, and say whether it does."""
        self._frame = frame
        return self._site == (frame.f_code, frame.f_lasti)

    def check(self) -> None:
        variables = frames.variables(self._frame)
        for name, identity in list(self._saved.items()):
            if id(variables.get(name)) != identity and name in variables:
                del self._saved[name]
                if id(variables[name]) not in _saved_ids(self._objects):
                    notices.warn(
                        f"The loop has made `{name}` another object, but the checkpoint saves the "
                        f"first one, so a resumed run would go on from that. {_into_a_dict(name)}"
                    )
        dicts = [state for state in self._objects.named.values() if type(state) is dict]
        in_named_dicts = {id(value) for state in dicts for value in state.values()}
        for name, (size, identity, contents) in list(self._unsaved.items()):
            now = self._fingerprint(name, variables.get(name))
            if now and now[0] == size and now[2] != contents and now[1] not in in_named_dicts:
                del self._unsaved[name]
                advice = (
                    f"Give Checkpoint {name}={name}." if now[1] == identity else _into_a_dict(name)
                )
                notices.warn(
                    f"The loop changes `{name}`, which the checkpoint does not save, so a resumed "
                    f"run would not have it as it is now. {advice}"
                )

    def _fingerprint(self, name: str, value: Any) -> _Fingerprint | None:
        """Give its size, its id, and a cheap sign of its contents. The device is never read."""
        kind = type(value)
        if kind in (int, float) and name in self._counters:
            return None, id(value), value
        if issubclass(kind, LRScheduler):
            return None, id(value), getattr(value, "last_epoch", None)
        if issubclass(kind, Optimizer):
            return None, id(value), any(value.state.values())
        if issubclass(kind, nn.Module):
            unsaved = [part for part in value.parameters() if id(part) not in self._saved_ids]
            return None, id(value), [part._version for part in unsaved if not part.is_inference()]
        if kind is list:
            return len(value), id(value), list(map(id, value[:_SAMPLES]))
        if kind in (Tensor, nn.Parameter) and value.numel() > 1 and not value.is_inference():
            return value.numel(), id(value), (id(value), value._version)
        if kind.__name__ == "ndarray":
            return value.size, id(value), value.flat[:: value.size // _SAMPLES + 1].tobytes()
        is_record = origins.is_users_definition(kind) and hasattr(value, "__dict__")
        parts = dict(containers.entries(vars(value) if is_record else value, _SAMPLES))
        keys = [name, *(key for key in parts if type(key) is str)]
        if any(map(_STEERING.search, keys)):  # Such as `best_weights`, or an early stopper.
            return None, id(value), [_sign(part) for part in (value, *parts.values())]
        return None


def warn_of_cut_search(variable: str) -> None:
    limit = generator_search.MOST_OBJECTS
    where = f"`{variable}`" if variable.isidentifier() else "what checkpoint.loop was given"
    notices.warn(
        f"The search for random generators stopped after {limit:,} objects, within {where}. "
        "One that it missed would begin again in a resumed run. If your code has made a generator, "
        "give that a variable of its own."
    )


def _into_a_dict(name: str) -> str:
    return f'Give Checkpoint state={{"{name}": {name}}} as a variable, and use state["{name}"].'


def _saved_ids(objects: Objects) -> set[int]:
    """Give the ids of all that the named objects save, such as the model within a wrapper."""
    ids = set()
    waiting = [*objects.named.values(), *objects.members.values()]
    while waiting:
        value = waiting.pop()
        if isinstance(value, int | float | str | None) or id(value) in ids:
            continue
        ids.add(id(value))
        if states.is_container(value):
            waiting += states.entries(value).values()
        elif states.is_member(value) and not states.is_data(value):
            parts = dict(getattr(value, "__dict__", {}))
            if isinstance(value, Optimizer):  # It saves no weights.
                parts.update(param_groups=None, state=None)
            elif isinstance(value, LRScheduler):
                parts.update(optimizer=None)
            waiting += parts.values()
    return ids


def _sign(value: object) -> object:
    return repr(value) if issubclass(type(value), numbers.Real) else id(value)


def settings(members: Mapping[str, Any]) -> Settings:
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
