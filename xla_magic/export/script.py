"""Puts a script together: its imports, the notebook's variables, each cell, and its launch."""

import ast
import inspect
import itertools
import math
import os
import re
import sys
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from xla_magic import origins, phrases, system
from xla_magic.client.launches import Launch
from xla_magic.data_parallel.places import EXPORTED
from xla_magic.errors import UsageError
from xla_magic.export import secrets, source_text
from xla_magic.export.body import CHANGES, Body, comment, is_code
from xla_magic.export.history import LAZY_ANNOTATIONS, History
from xla_magic.export.literals import listed, quoted
from xla_magic.export.side_file import IMPORTS
from xla_magic.export.snapshots import Snapshot, SnapshotLoader
from xla_magic.export.source_text import INDENT
from xla_magic.state.code import cell_module, facts
from xla_magic.state.code.names import analyse
from xla_magic.state.edits import parts
from xla_magic.state.modules import importing, library_changes
from xla_magic.state.modules.sending import Imports

SIDE_FILE = ".inputs"
RESULTS = ".results.pt"
_NOTEBOOKS_OWN = ("background", "detach", "debug", "display", "resume")
"""Flags about watching a run from a notebook. A script waits for its run, and prints text."""
_ABOUT_CELLS = (
    "Each cell is a function here, which spawn() runs on every rank with `device` and `world_size` "
    "set. What it sets is global, so that spawn() can bring the results back into this file."
)
_GUARD = 'if __name__ == "__main__":'
_BLOCKS = ("def ", "async ", "class ", "@", _GUARD)


class Script:
    """Making one writes its statements. `launches` are those of one set of ranks, in order."""

    def __init__(
        self,
        notebook: Mapping[str, Any],
        imports: Imports,
        path: Path,
        launches: Sequence[Launch],
        *,
        with_secrets: bool,
    ) -> None:
        self._path = path
        loader = SnapshotLoader()
        self._history = History(notebook, loader.copy_of)
        self._typed = "\n".join(facts.cell_texts(notebook))
        self._records = [record for group in imports.log.packages().values() for record in group]
        self._results: dict[str, None] = {}
        self._set_in_ranks: set[str] = set()
        self.warnings: list[str] = []
        at_start = system.environment_at_start()
        mentioned = sorted(os.environ.keys() & re.findall(r"\w+", self._typed))
        self.environment = [name for name in mentioned if at_start.get(name) != os.environ[name]]
        """The environment variables that the notebook has set."""
        self._snapshots = list(map(loader.load, launches))
        taken = {*imports.users_facts(notebook, ()).names, *notebook}
        taken.update(*(facts.of_text(launch.source).names for launch in launches))
        self.body = body = Body(notebook, taken, loader, self._history)
        if not with_secrets:
            body.redactor.secrets = self._learn_secrets(notebook)
        body.imports.importable = {id(entry[0]): entry for entry in self._history.imported()}
        generators = {record.name: dict(record.conditions) for record in self._records}
        for conditions in generators.values():
            conditions.pop("directory", None)
        body.side_file.add(IMPORTS, generators)
        for snapshot in self._snapshots:
            self._add_values(snapshot)
            self._add_launch(snapshot)
        body.statements = list(map(body.redactor.code, body.statements))

    def _learn_secrets(self, notebook: Mapping[str, Any]) -> secrets.Secrets:
        known = secrets.Secrets()
        trees = [facts.parsed(snapshot.launch.source) for snapshot in self._snapshots]
        known.learn_environment([*trees, *self._history.cells.values()])
        texts = {name: value for name, value in notebook.items() if type(value) is str}
        for name in (name for name in texts if name[0] != "_"):
            node = self._history.assignment(name)
            if node and (label := secrets.store_read(node)) is not None:
                known.add(label or name, texts[name])
        for snapshot in self._snapshots:
            payload = snapshot.payload
            known.learn_values([snapshot.variables, snapshot.globals, snapshot.launch.flags])
            known.learn_values([payload.args, payload.items, payload.edits, payload.library_edits])
        known.learn_values(texts)
        return known

    def _add_values(self, snapshot: Snapshot) -> None:
        body = self.body
        payload = snapshot.payload
        importable = body.imports.importable
        for record in self._records:
            for value, way in snapshot.importable(record):
                importable.setdefault(id(value), (value, record.name, way))
        for edit in payload.library_objects:
            (_, module), (_, name) = edit.routes[0]
            importable[id(edit.copy)] = edit.copy, module, name
        if snapshot is not self._snapshots[0]:
            self._begin_kept_cell(snapshot)
        body.add_variables(snapshot.variables)
        if payload.gpu_places:
            body.statements.append(f"{EXPORTED} = {body.expression(payload.gpu_places, EXPORTED)}")
        for kind in payload.subclasses:
            text = body.expression(kind, kind.__name__)
            if text.startswith(f"{body.saved}["):  # It has no source, and loading it defines it.
                body.statements.append(text)
        users = [*(module.__name__ for module in payload.modules), *payload.needed_modules]
        # The payload has every submodule whose last name the code has anywhere.
        submodules = (module.__name__ for module in payload.submodules)
        mentioned = [name for name in submodules if ".".join(name.split(".")[-2:]) in self._typed]
        for name in {*users, *mentioned} - body.imports.modules.keys():
            body.imports.module(name)
        records = (record for record in self._records if record.name in users)
        body.add_edits(edit for record in records for edit in snapshot.module_edits(record))

    def _begin_kept_cell(self, snapshot: Snapshot) -> None:
        """Refer to the objects that the script has from earlier cells, and change those."""
        side_file = self.body.side_file
        payload = snapshot.payload
        side_file.keys.difference_update(payload.stale)
        side_file.add_counterparts({}, payload.returned)
        for key in side_file.keys & payload.objects.keys():
            side_file.counterparts[id(payload.objects[key])] = key
        self.body.add_edits(payload.edits, list(snapshot.variables))
        only_in_ranks = self._set_in_ranks - {*self.body.variables, *self._results}
        for route in (route for edit in payload.edits for route in edit.routes):
            if route[0].key in only_in_ranks:
                self.warnings.append(
                    f"Warning: the notebook changed `{parts.describe(route)}` after a kept cell "
                    "had set it. The script does not repeat that, so put the change into its next "
                    "cell."
                )

    def _end_kept_cell(self, snapshot: Snapshot) -> None:
        """The run may rebind any variable, so later cells find this cell's objects by key."""
        body = self.body
        new = {}
        for key, value in snapshot.payload.objects.items():
            is_in_script = id(value) in body.places or body.side_file.has(value)
            if is_in_script and key not in body.side_file.keys:
                new[key] = value
        body.side_file.add_counterparts(new)
        body.side_file.counterparts |= {id(value): key for key, value in new.items()}
        body.side_file.keys.difference_update(snapshot.payload.forgotten)
        body.places = {key: place for key, place in body.places.items() if is_code(place[0])}

    def _add_launch(self, snapshot: Snapshot) -> None:
        body = self.body
        launch = snapshot.launch
        payload = snapshot.payload
        flags = {name: value for name, value in launch.flags.items() if name not in _NOTEBOOKS_OWN}
        if "each" in flags:
            flags["each"] = _axes(flags["each"], payload.items)
        if payload.args:
            flags = {"args": payload.args, **flags}
        restored = payload.process_state, payload.library_edits, *payload.library_undone
        body.side_file.prepare(restored)
        arguments = [self._add_cell(launch) or body.expression(payload.function, "fn")]
        for name, value in flags.items():
            text = body.expression(list(value) if type(value) is tuple else value, name)
            arguments.append(f"{name}={text}")
        call = listed(f"{body.imports.module('xla_magic')}.spawn(", arguments, ")")
        body.catch_up()
        if snapshot is not self._snapshots[-1]:
            self._end_kept_cell(snapshot)
        patches = importing.findings_of(payload.library_edits)
        lines = comment(parts.describe(r) for r in patches if library_changes.is_users(patches[r]))
        key = body.side_file.add("random state", restored)
        lines.append(f"{body.saved}.restore({quoted(key)})")
        if snapshot is self._snapshots[0]:
            lines[-1] += "  # The random generators and settings, as at the launch."
        names = [*flags.get("out", ()), *flags.get("gather", ())]
        body.forget(names)
        if not launch.source:
            names.append(body.new_name("returned"))
            call = f"{names[-1]} = {call}"
        lines.append(call)
        self._results |= dict.fromkeys(names)
        if snapshot is self._snapshots[-1] and self._results:
            arguments = [
                listed("{", [f'"{name}": {name}' for name in self._results], "}"),
                quoted(self._path.with_suffix(RESULTS).name),
                f"pickle_module={body.imports.module('cloudpickle')}",
            ]
            lines.append(listed(f"{body.imports.module('torch')}.save(", arguments, ")"))
        body.statements.append(_GUARD + textwrap.indent("\n" + "\n".join(lines), INDENT))

    def _add_cell(self, launch: Launch) -> str:
        """Write a cell as a function, and give what spawn() is to call, if there is a cell."""
        if not launch.source:
            return ""
        body = self.body
        source = cell_module.without_header(launch.source)
        flags = facts.compiled(source, launch.compiler_flags).co_flags
        self._history.has_lazy_annotations |= bool(flags & LAZY_ANNOTATIONS)
        binds = analyse(source).binds
        self._set_in_ranks |= binds
        name = body.new_name("main")
        # The notebook may have a `rank` of its own, as under --data-parallel.
        parameter = "_rank" if "rank" in {*body.variables, *binds} else "rank"
        text = f"def {name}({parameter}):\n"
        for row in textwrap.wrap(", ".join(sorted(binds)), 72, break_long_words=False):
            text += f"{INDENT}global {row.rstrip(',')}\n"
        if binds:
            text += "\n"
        text += source_text.as_function_body(source)
        if flags & inspect.CO_COROUTINE:
            text = f"async {text}"
            name = f"lambda rank: {body.imports.module('asyncio')}.run({name}(rank))"
        body.statements.append(text)
        return name

    def text(self, run: str) -> str:
        """Give the whole script. Raise UsageError if a secret would be left in either file."""
        head = self._head()
        about = [_ABOUT_CELLS] if any(s.launch.source for s in self._snapshots) else []
        lines = [f"Run {run} as a script. Start it with: python {self._path.name}", ""]
        lines += (textwrap.fill(note, 88) for note in [*about, *self.notes()])
        docstring = "\n".join(lines).replace("\\", "\\\\").replace('"', '\\"')
        text = _spaced([f'"""{docstring}\n"""\n', head, *self.body.statements])
        # What is left of a secret may be in a comment, where it can be taken out.
        hidden = self.body.redactor.secrets.hidden if self.body.redactor.secrets else {}
        code = ast.dump(facts.parsed(text))
        stream = bytes(self.body.side_file.pickler.buffers().segments[0])
        for secret in (secret for secret in hidden if len(secret) >= secrets.SHORTEST_PART):
            text = text.replace(secret, f"<{hidden[secret]}>")
            if secret.encode(errors="replace") in stream or code != ast.dump(facts.parsed(text)):
                raise UsageError(
                    f"The secret {hidden[secret]} is inside bytes or compiled code, where it "
                    "cannot be taken out, so nothing was written. Have the cell read it from "
                    "os.environ, or add --with-secrets."
                )
        compile(text, str(self._path), "exec", dont_inherit=True)
        return text

    def _head(self) -> str:
        """Write the imports. The side file is opened before torch is imported, to guard the TPU."""
        imports = self.body.imports
        setup = []
        if not self.body.redactor.secrets:
            for name in self.environment:
                value = quoted(os.environ[name])
                setup.append(f"{imports.module('os')}.environ[{quoted(name)}] = {value}")
        users = self._users_modules()
        for folder in dict.fromkeys(map(_folder_of, users)):
            if folder.resolve() != self._path.resolve().parent:
                setup.append(f"{imports.module('sys')}.path.insert(0, {quoted(str(folder))})")
        name = quoted(self._path.with_suffix(SIDE_FILE).name)
        opener = f"{imports.module('xla_magic')}.SavedInputs"
        setup.append(f"{self.body.saved} = {opener}({name}, globals())")
        libraries = sorted(imports.modules.keys() - {*users, "xla_magic"})
        standard = [name for name in libraries if name.partition(".")[0] in sys.stdlib_module_names]
        others = [name for name in libraries if name not in standard]
        groups = [imports.lines(names) for names in (standard, ["xla_magic"], others, users)]
        groups.insert(2, setup)
        if self._history.has_lazy_annotations:
            groups.insert(0, ["from __future__ import annotations"])
        return "\n\n".join("\n".join(group) for group in groups if group) + "\n"

    def _users_modules(self) -> list[str]:
        """Name those that the script imports, in the order in which their imports ended."""
        return [name for name in origins.users_modules() if name in self.body.imports.modules]

    def unwritten(self) -> list[str]:
        """Name the environment variables that the notebook has set, and the script leaves alone."""
        redactor = self.body.redactor
        return sorted({*self.environment} - redactor.lookups) if redactor.secrets else []

    def notes(self) -> list[str]:
        """Say what it needs to run and what it leaves, for its docstring and for the user."""
        body = self.body
        sizes = body.side_file.pickler.sizes
        held = [f"`{key}` ({phrases.size(sum(sizes[key.encode()]))})" for key in body.stored]
        if CHANGES.encode() in sizes:
            held.append("the notebook's changes")
        held.append("the random state")
        notes = [f"{self._path.with_suffix(SIDE_FILE).name} has {phrases.listed(held)}."]
        if users := self._users_modules():
            notes.append(f"It imports your {phrases.listed(users)}.")
        if lookups := sorted(body.redactor.lookups):
            notes.append(f"It reads {phrases.listed(lookups)} from the environment.")
        if unwritten := self.unwritten():
            notes.append(
                f"The notebook had set {phrases.listed(unwritten)} in the environment. Do the "
                "same before you run it."
            )
        if self._results:
            names = phrases.listed(f"`{name}`" for name in self._results)
            notes.append(f"It saves {names} in {self._path.with_suffix(RESULTS).name}.")
        return notes


def _folder_of(name: str) -> Path:
    """Give the entry of the import path in which a module was found."""
    module = sys.modules[name]
    depth = name.count(".") + hasattr(module, "__path__")
    return Path(os.path.abspath(str(module.__file__))).parents[depth]


def _axes(given: Mapping[str, Any], rows: Sequence[Sequence[object]]) -> dict[str, object]:
    """Give the items of each name of --each. `given` has those items, or their number."""
    counts = [axis if isinstance(axis, int) else len(axis) for axis in given.values()]
    axes: dict[str, object] = {}
    for place, name in enumerate(given):
        items = [row[place] for row in rows[:: math.prod(counts[place + 1 :])][: counts[place]]]
        is_range = {*map(type, items)} == {int} and items == list(range(len(items)))
        axes[name] = range(len(items)) if is_range else items
    return axes


def _spaced(statements: Sequence[str]) -> str:
    """Join statements, with two blank lines around each block."""
    text = statements[0]
    for before, after in itertools.pairwise(statements):
        if before.startswith(_BLOCKS) or after.startswith(_BLOCKS):
            text = text.rstrip("\n") + "\n\n"
        text += f"\n{after}"
    return f"{text}\n"
