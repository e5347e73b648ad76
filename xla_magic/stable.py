"""The only names of ours that a stored pickle may use.

A pickle refers to a function or a class by its module and its name. Stored results and the side
files of exported scripts are pickles, and they must open in every later release. If they named our
private functions, moving one would break users' files. So a pickle says `stable.find("edit")`, and
the table below says where that is today. The pickles of release 0.1 name places directly, so for
what has moved since, the stable name is its place then, without the folder `serialization`.

This module and `find` never move. A name is never removed, and what it stands for keeps taking the
arguments that earlier releases stored. When a function moves, change the right side of its row. If
release 0.1 had it in the place that it leaves, add a row for that place too.
"""

import importlib
from typing import Any

_PLACES = {
    # Functions, classes and modules.
    "definitions._cell": "state.pickle.definitions._cell",
    "classes._class": "state.pickle.definitions._class",
    "definitions._define": "state.pickle.definitions.define",
    "definitions._look_up": "state.pickle.definitions.look_up",
    "definitions._find": "state.pickle.definitions._find",
    "definitions._empty_module": "state.pickle.definitions._empty_module",
    "classes._fill": "state.pickle.definitions._fill_class",
    "definitions._fill": "state.pickle.definitions._fill",
    "pickling._set_with_globals": "state.pickle.pickler._set_with_globals",
    "followed_globals._arrive": "state.pickle.unpickling._arrive",
    "definitions._function": "state.pickle.definitions._function",
    "cached_functions._cached": "state.pickle.definitions._cached",
    "cached_functions._fill_cache": "state.pickle.definitions._fill_cache",
    "pickling._as_first_imported": "state.pickle.pickler._as_first_imported",
    "definitions.set_attributes": "integrations.integration.set_attributes",
    "classes._quietly": "state.pickle.definitions._quietly",
    # Tensors, arrays and models.
    "shared_data.part_of": "state.pickle.shared_data.part_of",
    "tensors._device": "state.pickle.tensors._device",
    "library_objects._register_outputs": "integrations.transformers._register_outputs",
    "tensors._add": "state.pickle.tensors._add",
    "tensors._generator": "state.pickle.tensors._generator",
    "torch_modules._parametrize": "state.pickle.tensors._parametrize",
    "torch_modules._load_script": "state.pickle.tensors._load_script",
    "torch_modules.set_tensors": "state.pickle.tensors.set_tensors",
    "tensors._storage": "state.pickle.tensors._storage",
    "tensors._placed": "state.pickle.tensors._placed",
    "tensor view": "state.pickle.shared_data._view_of_tensor",
    "tensors._typed_storage": "state.pickle.tensors._typed_storage",
    # Other objects.
    "attribute_dicts._empty": "state.pickle.library_objects._empty",
    "attribute_dicts._fill": "state.pickle.library_objects._fill",
    "rank_dependent_objects.HostLock": "state.pickle.rank_dependent_objects.HostLock",
    "loggers._handler": "state.loggers._handler",
    "rank_dependent_objects._mesh": "state.pickle.rank_dependent_objects._mesh",
    "open_files._reopen": "state.pickle.open_files._reopen",
    "rank_dependent_objects._sampler": "state.pickle.rank_dependent_objects._sampler",
    # What only a side file holds.
    "change": "state.edits.changes.Change",
    "edit": "state.edits.editing.Edit",
    "export.side_file.evaluate": "export.side_file.evaluate",
    "loggers.Setup": "state.loggers.Setup",
    "modules.library_changes.Place": "export.side_file.LibraryPlace",
    "graph.parts.Step": "state.edits.parts.Step",
    # What the user's own code and values can refer to.
    "Checkpoint": "checkpoint.checkpoint.Checkpoint",
    "Rank": "store.run.Rank",
    "Run": "store.run.Run",
    "SavedInputs": "export.side_file.SavedInputs",
    "SpawnError": "errors.SpawnError",
    "UsageError": "errors.UsageError",
    "attempt": "worker.calls.attempt",
    "worker.rich_output.display": "worker.frontend.rich_output.display",
    "fetch": "api.fetch",
    "gather": "worker.gathering.gather",
    "worker.prompts._getpass": "worker.frontend.prompts._getpass",
    "get_ipython": "worker.cell.get_ipython",
    "worker.prompts._input": "worker.frontend.prompts._input",
    "last_run": "api.last_run",
    "log": "worker.calls.log",
    "map": "worker.mapping.map",
    "put": "api.put",
    "runs": "api.runs",
    "shell": "api.shell",
    "spawn": "api.spawn",
    "stop": "api.stop",
}
_NAMES = {place: name for name, place in _PLACES.items()} | {name: name for name in _PLACES}


def find(name: str) -> Any:
    """Give the function or class that has this stable name."""
    if name not in _PLACES:
        raise ImportError(f"it was stored by a later xla_magic, which has {name!r}. Upgrade.")
    module, _, attribute = _PLACES[name].rpartition(".")
    return getattr(importlib.import_module(f"xla_magic.{module}"), attribute)


def name_at(module: object, qualified_name: object) -> str | None:
    """Give the stable name of what is, or once was, in this place."""
    package, _, place = f"{module}.{qualified_name}".partition(".")
    return _NAMES.get(place.removeprefix("serialization.")) if package == "xla_magic" else None
