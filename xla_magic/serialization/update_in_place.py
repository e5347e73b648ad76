"""Gives an object of a freshly imported module the contents that it has in the notebook.

That is done in place, since the module may hold the object in other ways than by its name.
"""

from __future__ import annotations

import sys
from types import FunctionType, ModuleType
from typing import Any

CONTAINERS = (dict, list, set)


def is_state(value: object) -> bool:
    """Whether it has contents that can be given to another."""
    kind, torch = type(value), sys.modules.get("torch")
    if issubclass(kind, (type, FunctionType, ModuleType, *([torch.Tensor] if torch else []))):
        return False
    return issubclass(kind, CONTAINERS) or bool(kind.__dictoffset__)


def has_weights(value: object) -> bool:
    return hasattr(type(value), "load_state_dict")


def refill(own: Any, copy: Any) -> bool:
    """Says no if the two are too unlike. Plain objects share their attributes from now on."""
    if own is copy:
        return True
    if type(own) is not type(copy):
        return False
    if has_weights(own):  # The module's optimizer holds these very parameters.
        try:
            own.load_state_dict(copy.state_dict())
        except (RuntimeError, ValueError):
            return False
        return True
    if isinstance(own, list):
        own[:] = copy
    elif isinstance(own, dict | set):
        own.clear()
        own.update(copy)
    else:
        object.__setattr__(own, "__dict__", vars(copy))
    if hasattr(own, "__dict__"):
        vars(own).update(vars(copy))
    return True
