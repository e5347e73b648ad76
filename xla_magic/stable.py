"""The only names of ours that a stored pickle may use.

A pickle refers to a function or a class by its module and its name. Stored results and the side
files of exported scripts are pickles, and they must open in every later release. If they named our
private functions, moving one would break users' files. So a pickle says `stable.find("storage")`,
and the table below says where that function is today.

This module and `find` never move. A name is never removed, and what it stands for keeps taking the
arguments that earlier releases stored. When a function moves, put its new place first in its row
and keep the old one, since the pickles of release 0.1 name those places directly.
"""

from __future__ import annotations

import importlib
from typing import Any

_PLACES = {
    # Functions, classes and modules.
    "cell": ["serialization.definitions._cell"],
    "class": ["serialization.classes._class"],
    "define": ["serialization.definitions._define"],
    "definition by token": ["serialization.definitions._look_up"],
    "definition by token or name": ["serialization.definitions._find"],
    "empty module": ["serialization.definitions._empty_module"],
    "fill class": ["serialization.classes._fill"],
    "fill dispatcher": ["serialization.definitions._fill"],
    "fill function and globals": ["serialization.pickling._set_with_globals"],
    "followed globals": [
        "serialization.unpickling._arrive",
        "serialization.followed_globals._arrive",
    ],
    "function": ["serialization.definitions._function"],
    "cached function": [
        "serialization.definitions._cached",
        "serialization.cached_functions._cached",
    ],
    "fill cached function": [
        "serialization.definitions._fill_cache",
        "serialization.cached_functions._fill_cache",
    ],
    "library's original": ["serialization.pickling._as_first_imported"],
    "set attributes": ["serialization.definitions.set_attributes"],
    "without subclass hooks": ["serialization.classes._quietly"],
    # Tensors, arrays and models.
    "array view": ["serialization.shared_data.part_of"],
    "device": ["serialization.tensors._device"],
    "fill pretrained model": ["serialization.library_objects._register_outputs"],
    "fill tensor": ["serialization.tensors._add"],
    "generator": ["serialization.tensors._generator"],
    "parametrize": ["serialization.torch_modules._parametrize"],
    "script": ["serialization.torch_modules._load_script"],
    "set tensors": ["serialization.torch_modules.set_tensors"],
    "storage": ["serialization.tensors._storage"],
    "tensor on device": ["serialization.tensors._placed"],
    "typed storage": ["serialization.tensors._typed_storage"],
    # Other objects.
    "empty object": [
        "serialization.library_objects._empty",
        "serialization.attribute_dicts._empty",
    ],
    "fill object": ["serialization.library_objects._fill", "serialization.attribute_dicts._fill"],
    "host lock": ["serialization.rank_dependent_objects.HostLock"],
    "log handler": ["serialization.loggers._handler"],
    "mesh": ["serialization.rank_dependent_objects._mesh"],
    "open file": ["serialization.open_files._reopen"],
    "sampler": ["serialization.rank_dependent_objects._sampler"],
    # What only a side file holds.
    "evaluate": ["export.side_file.evaluate"],
    "logger setup": ["serialization.loggers.Setup"],
    "place in library": ["serialization.modules.library_changes.Place"],
    "step": ["serialization.graph.parts.Step"],
    # What the user's own code and values can refer to.
    "Checkpoint": ["checkpoint.checkpoint.Checkpoint"],
    "Rank": ["store.run.Rank"],
    "Run": ["store.run.Run"],
    "SavedInputs": ["export.side_file.SavedInputs"],
    "SpawnError": ["errors.SpawnError"],
    "UsageError": ["errors.UsageError"],
    "attempt": ["worker.calls.attempt"],
    "display": ["worker.rich_output.display"],
    "fetch": ["api.fetch"],
    "gather": ["worker.gathering.gather"],
    "getpass": ["worker.prompts._getpass"],
    "get_ipython": ["worker.cell.get_ipython"],
    "input": ["worker.prompts._input"],
    "last_run": ["api.last_run"],
    "log": ["worker.calls.log"],
    "put": ["api.put"],
    "runs": ["api.runs"],
    "shell": ["api.shell"],
    "spawn": ["api.spawn"],
    "stop": ["api.stop"],
}
_NAMES = {f"xla_magic.{place}": name for name, places in _PLACES.items() for place in places}


def find(name: str) -> Any:
    """Give the function or class that has this stable name."""
    if name not in _PLACES:
        raise ImportError(f"it was stored by a later xla_magic, which has {name!r}. Upgrade.")
    module, _, attribute = _PLACES[name][0].rpartition(".")
    return getattr(importlib.import_module(f"xla_magic.{module}"), attribute)


def name_at(module: object, qualified_name: object) -> str | None:
    """Give the stable name of what is, or once was, in this place."""
    return _NAMES.get(f"{module}.{qualified_name}")
