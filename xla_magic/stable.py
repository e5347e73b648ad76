"""The only names of ours that a stored pickle may use.

A pickle refers to a function or a class by its module and its name. Stored results and the side
files of exported scripts are pickles, and they must open in every later release. If they named our
private functions, moving one would break users' files. So a pickle says `stable.find("storage")`,
and the table below says where that function is today.

This module and `find` never move. A name is never removed, and what it stands for keeps taking the
arguments that earlier releases stored. When a function moves, change its row. If release 0.1 had it
in its old place, add that place to the second table.
"""

import importlib
from typing import Any

_PLACES = {
    # Functions, classes and modules.
    "cell": "state.pickle.definitions._cell",
    "class": "state.pickle.classes._class",
    "define": "state.pickle.definitions._define",
    "definition by token": "state.pickle.definitions._look_up",
    "definition by token or name": "state.pickle.definitions._find",
    "empty module": "state.pickle.definitions._empty_module",
    "fill class": "state.pickle.classes._fill",
    "fill dispatcher": "state.pickle.definitions._fill",
    "fill function and globals": "state.pickle.pickler._set_with_globals",
    "followed globals": "state.pickle.unpickling._arrive",
    "function": "state.pickle.definitions._function",
    "cached function": "state.pickle.definitions._cached",
    "fill cached function": "state.pickle.definitions._fill_cache",
    "library's original": "state.pickle.pickler._as_first_imported",
    "set attributes": "integrations.integration.set_attributes",
    "without subclass hooks": "state.pickle.classes._quietly",
    # Tensors, arrays and models.
    "array view": "state.pickle.shared_data.part_of",
    "device": "state.pickle.tensors._device",
    "fill pretrained model": "integrations.transformers._register_outputs",
    "fill tensor": "state.pickle.tensors._add",
    "generator": "state.pickle.tensors._generator",
    "parametrize": "state.pickle.torch_modules._parametrize",
    "script": "state.pickle.torch_modules._load_script",
    "set tensors": "state.pickle.torch_modules.set_tensors",
    "storage": "state.pickle.tensors._storage",
    "tensor on device": "state.pickle.tensors._placed",
    "tensor view": "state.pickle.shared_data._view_of_tensor",
    "typed storage": "state.pickle.tensors._typed_storage",
    # Other objects.
    "empty object": "state.pickle.library_objects._empty",
    "fill object": "state.pickle.library_objects._fill",
    "host lock": "state.pickle.rank_dependent_objects.HostLock",
    "log handler": "state.loggers._handler",
    "mesh": "state.pickle.rank_dependent_objects._mesh",
    "open file": "state.pickle.open_files._reopen",
    "sampler": "state.pickle.rank_dependent_objects._sampler",
    # What only a side file holds.
    "change": "state.edits.changes.Change",
    "edit": "state.edits.editing.Edit",
    "evaluate": "export.side_file.evaluate",
    "logger setup": "state.loggers.Setup",
    "place in library": "export.side_file.LibraryPlace",
    "step": "state.edits.parts.Step",
    # What the user's own code and values can refer to.
    "Checkpoint": "checkpoint.checkpoint.Checkpoint",
    "Rank": "store.run.Rank",
    "Run": "store.run.Run",
    "SavedInputs": "export.side_file.SavedInputs",
    "SpawnError": "errors.SpawnError",
    "UsageError": "errors.UsageError",
    "attempt": "worker.calls.attempt",
    "display": "worker.frontend.rich_output.display",
    "fetch": "api.fetch",
    "gather": "worker.gathering.gather",
    "getpass": "worker.frontend.prompts._getpass",
    "get_ipython": "worker.cell.get_ipython",
    "input": "worker.frontend.prompts._input",
    "last_run": "api.last_run",
    "log": "worker.calls.log",
    "map": "worker.mapping.map",
    "put": "api.put",
    "runs": "api.runs",
    "shell": "api.shell",
    "spawn": "api.spawn",
    "stop": "api.stop",
}
_IN_RELEASE_0_1 = {
    "serialization.attribute_dicts._empty": "empty object",
    "serialization.attribute_dicts._fill": "fill object",
    "serialization.cached_functions._cached": "cached function",
    "serialization.cached_functions._fill_cache": "fill cached function",
    "serialization.classes._class": "class",
    "serialization.classes._fill": "fill class",
    "serialization.classes._quietly": "without subclass hooks",
    "serialization.definitions._cell": "cell",
    "serialization.definitions._define": "define",
    "serialization.definitions._empty_module": "empty module",
    "serialization.definitions._fill": "fill dispatcher",
    "serialization.definitions._find": "definition by token or name",
    "serialization.definitions._function": "function",
    "serialization.definitions._look_up": "definition by token",
    "serialization.definitions.set_attributes": "set attributes",
    "serialization.followed_globals._arrive": "followed globals",
    "serialization.graph.parts.Step": "step",
    "serialization.library_objects._register_outputs": "fill pretrained model",
    "serialization.loggers.Setup": "logger setup",
    "serialization.loggers._handler": "log handler",
    "serialization.modules.library_changes.Place": "place in library",
    "serialization.open_files._reopen": "open file",
    "serialization.pickling._as_first_imported": "library's original",
    "serialization.pickling._set_with_globals": "fill function and globals",
    "serialization.rank_dependent_objects.HostLock": "host lock",
    "serialization.rank_dependent_objects._mesh": "mesh",
    "serialization.rank_dependent_objects._sampler": "sampler",
    "serialization.shared_data.part_of": "array view",
    "serialization.tensors._add": "fill tensor",
    "serialization.tensors._device": "device",
    "serialization.tensors._generator": "generator",
    "serialization.tensors._placed": "tensor on device",
    "serialization.tensors._storage": "storage",
    "serialization.tensors._typed_storage": "typed storage",
    "serialization.torch_modules._load_script": "script",
    "serialization.torch_modules._parametrize": "parametrize",
    "serialization.torch_modules.set_tensors": "set tensors",
    "worker.prompts._getpass": "getpass",
    "worker.prompts._input": "input",
    "worker.rich_output.display": "display",
}
"""The places that the pickles of release 0.1 name directly, and that are no longer there."""
_NAMES = _IN_RELEASE_0_1 | {place: name for name, place in _PLACES.items()}


def find(name: str) -> Any:
    """Give the function or class that has this stable name."""
    if name not in _PLACES:
        raise ImportError(f"it was stored by a later xla_magic, which has {name!r}. Upgrade.")
    module, _, attribute = _PLACES[name].rpartition(".")
    return getattr(importlib.import_module(f"xla_magic.{module}"), attribute)


def name_at(module: object, qualified_name: object) -> str | None:
    """Give the stable name of what is, or once was, in this place."""
    package, _, place = f"{module}.{qualified_name}".partition(".")
    return _NAMES.get(place) if package == "xla_magic" else None
