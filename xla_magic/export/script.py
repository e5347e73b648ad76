"""Puts a script together: its imports, the notebook's variables, each cell, and its launch."""

import ast
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xla_magic import phrases
from xla_magic.data_parallel.places import EXPORTED
from xla_magic.errors import UsageError
from xla_magic.export import module_edits, secrets, source_text
from xla_magic.export.body import Body, comment
from xla_magic.export.history import LAZY_ANNOTATIONS, History
from xla_magic.export.literals import listed, quoted
from xla_magic.export.side_file import IMPORTS
from xla_magic.export.snapshots import Snapshot, SnapshotLoader
from xla_magic.export.source_text import INDENT
from xla_magic.state.code import facts
from xla_magic.state.code.names import analyse
from xla_magic.state.edits import parts
from xla_magic.state.edits.kinds import ATOMS
from xla_magic.state.modules import importing, library_changes
from xla_magic.state.modules.sending import Imports
from xla_magic.state.pickle.buffers import PickleBuffers

_NOTEBOOKS_OWN = ("background", "detach", "debug", "display", "resume")
"""Flags about watching a run from a notebook. A script waits for its run, and prints text."""
_STATE = "random state"
_ABOUT_CELLS = (
    "Each cell is a function here, which spawn() runs on every rank with `device` and `world_size` "
    "set. What it sets is global, so that spawn() can bring the results back into this file."
)
_GUARD = 'if __name__ == "__main__":'


@dataclass(frozen=True)
class Launched:
    """A cell, or with no source a function, as it was launched."""

    source: str
    compiler_flags: int
    flags: Mapping[str, Any]
    buffers: PickleBuffers


@dataclass(frozen=True)
class ScriptPaths:
    script: Path

    @property
    def side_file(self) -> Path:
        return self.script.with_suffix(".inputs")

    @property
    def results(self) -> Path:
        return self.script.with_suffix(".results.pt")


class Script:
    """Making one writes its text. `cells` are those of one set of ranks, in their order."""

    def __init__(
        self,
        notebook: Mapping[str, Any],
        imports: Imports,
        paths: ScriptPaths,
        cells: Sequence[Launched],
        *,
        with_secrets: bool,
    ) -> None:
        self._notebook = notebook
        self._paths = paths
        self._cells = cells
        self._history = History(notebook)
        self._records = [
            record for package in imports.log.packages().values() for record in package
        ]
        self._facts = imports.users_facts(notebook, ())
        self._results: list[str] = []
        self._set_in_ranks: set[str] = set()
        self.warnings: list[str] = []
        self.unwritten: list[str] = []
        """The environment variables that the notebook has set, and the script does not."""
        loader = SnapshotLoader()
        snapshots = [loader.load(cell.buffers) for cell in cells]
        taken = {*self._facts.names, *notebook}
        for cell in cells:
            taken |= facts.of_text(cell.source).names
        self.body = Body(notebook, taken, loader, self._history)
        if not with_secrets:
            self.body.redactor.secrets = self._learn_secrets(snapshots)
        for value, module, name in self._history.imported():
            if type(value) not in ATOMS:
                self.body.imports.importable[id(value)] = value, module, name
        generators = {record.name: dict(record.conditions) for record in self._records}
        for conditions in generators.values():
            conditions.pop("directory", None)
        self.body.side_file.add(IMPORTS, generators)
        for cell, snapshot in zip(cells, snapshots, strict=True):
            self._add_values(snapshot, is_first=cell is cells[0])
            self._add_launch(cell, snapshot)

    def text(self, run: str, environment: Mapping[str, str]) -> str:
        """`environment` is what has been set since the kernel began."""
        typed = set(re.findall(r"\w+", "\n".join(facts.cell_texts(self._notebook))))
        environment = {name: value for name, value in environment.items() if name in typed}
        if self.body.redactor.secrets:
            self.unwritten = sorted(environment.keys() - self.body.redactor.lookups)
            environment = {}
        head = self._head(environment)
        return self._checked(_spaced([self._docstring(run), head, *self.body.statements]))

    def _learn_secrets(self, snapshots: Sequence[Snapshot]) -> secrets.Secrets:
        known = secrets.Secrets()
        trees = [ast.parse(cell.source) for cell in self._cells]
        known.learn_environment([*trees, *(cell.tree for cell in self._history.cells)])
        texts = {name: value for name, value in self._notebook.items() if type(value) is str}
        for name in (name for name in texts if name[0] != "_"):
            origin = self._history.assignment(name)
            if origin and (label := secrets.store_read(origin.node)) is not None:
                known.add(label or name, texts[name])
        for cell, snapshot in zip(self._cells, snapshots, strict=True):
            payload = snapshot.payload
            edits = [*payload.edits, *payload.library_edits]
            known.learn_values(snapshot.variables | {"": [payload.args, payload.items, edits]})
            for values in (*snapshot.globals.values(), cell.flags.get("env", {})):
                known.learn_values(values)
        known.learn_values(texts)
        return known

    def _add_values(self, snapshot: Snapshot, *, is_first: bool) -> None:
        body = self.body
        payload = snapshot.payload
        importable = body.imports.importable
        for entry in module_edits.importable(snapshot, self._records):
            importable.setdefault(id(entry[0]), entry)
        for edit in payload.library_objects:
            (_, module), (_, name) = edit.routes[0]
            importable[id(edit.copy)] = edit.copy, module, name
        if not is_first:
            self._warn_of_lost_edits(snapshot)
            body.side_file.keys.difference_update(payload.stale)
            body.side_file.add_returned(list(payload.returned), payload.objects)
            body.add_edits(payload.edits, list(snapshot.variables))
        body.add_variables(snapshot.variables)
        if payload.gpu_places:
            body.statements.append(f"{EXPORTED} = {body.expression(payload.gpu_places, EXPORTED)}")
        for kind in snapshot.classes:
            text = body.expression(kind, kind.__name__)
            if text.startswith(f"{body.saved}["):  # It has no source, and loading it defines it.
                body.statements.append(text)
        submodules = filter(self._is_mentioned, (module.__name__ for module in payload.submodules))
        for name in (*snapshot.modules, *submodules):
            body.imports.need(name)
        records = [record for record in self._records if record.name in snapshot.modules]
        body.add_edits(module_edits.find(snapshot, records))

    def _warn_of_lost_edits(self, snapshot: Snapshot) -> None:
        for route in (route for edit in snapshot.payload.edits for route in edit.routes):
            if route[0].key in self._set_in_ranks - {*self.body.variables, *self._results}:
                self.warnings.append(
                    f"Warning: the notebook changed `{parts.describe(route)}` after a kept cell "
                    "had set it. The script does not repeat that, so put the change into its next "
                    "cell."
                )

    def _is_mentioned(self, submodule: str) -> bool:
        """The payload has every submodule whose last name the code has anywhere."""
        if any(f"{name}.".startswith(f"{submodule}.") for name in self._facts.imports):
            return True
        ending = ".".join(submodule.split(".")[-2:])
        return any(ending in text for text in facts.cell_texts(self._notebook))

    def _add_launch(self, cell: Launched, snapshot: Snapshot) -> None:
        body = self.body
        payload = snapshot.payload
        flags = {name: value for name, value in cell.flags.items() if name not in _NOTEBOOKS_OWN}
        if "each" in flags:
            flags["each"] = _axes(flags["each"], payload.items)
        if payload.args:
            flags = {"args": payload.args, **flags}
        restored = payload.process_state, payload.library_edits, *payload.library_undone
        body.side_file.prepare(restored)
        arguments = [
            self._add_cell(cell) if cell.source else body.expression(payload.function, "fn")
        ]
        for name, value in flags.items():
            text = body.expression(list(value) if type(value) is tuple else value, name)
            arguments.append(f"{name}={text}")
        call = listed(f"{body.imports.module('xla_magic')}.spawn(", arguments, ")")
        body.catch_up()
        if cell is not self._cells[-1]:
            body.end_kept_cell(payload.objects)
            body.side_file.keys.difference_update(payload.forgotten)
        patches = importing.findings_of(payload.library_edits)
        lines = comment(parts.describe(r) for r in patches if library_changes.is_users(patches[r]))
        lines.append(f"{body.saved}.restore({quoted(body.side_file.add(_STATE, restored))})")
        if cell is self._cells[0]:
            lines[-1] += "  # The random generators and settings, as at the launch."
        names = [*flags.get("out", ()), *flags.get("gather", ())]
        body.forget(names)
        if not cell.source:
            names.append(body.new_name("returned"))
            call = f"{names[-1]} = {call}"
        lines.append(call)
        self._results += [name for name in names if name not in self._results]
        self._set_in_ranks |= analyse(cell.source).binds
        if cell is self._cells[-1] and self._results:
            lines.append(self._saving())
        body.statements.append(_GUARD + textwrap.indent("\n" + "\n".join(lines), INDENT))

    def _add_cell(self, cell: Launched) -> str:
        """Write a cell as a function, and give what spawn() is to call."""
        body = self.body
        tree = ast.parse(cell.source)
        name = body.new_name("main")
        edits = body.redactor.edits(tree)
        has_rank = "rank" in body.variables  # The notebook's own, as under --data-parallel.
        function = source_text.cell_as_function(name, cell.source, tree, edits, has_rank=has_rank)
        self._history.has_lazy_annotations |= bool(cell.compiler_flags & LAZY_ANNOTATIONS)
        for line in function.hoisted:
            if "__future__" not in line:
                body.imports.verbatim.add(line)
            elif "annotations" in line:
                self._history.has_lazy_annotations = True
        body.statements.append(function.text)
        if function.is_async:
            return f"lambda rank: {body.imports.module('asyncio')}.run({name}(rank))"
        return name

    def _saving(self) -> str:
        module = self.body.imports.module
        values = listed("{", [f'"{name}": {name}' for name in self._results], "}")
        arguments = [
            values,
            quoted(self._paths.results.name),
            f"pickle_module={module('cloudpickle')}",
        ]
        return listed(f"{module('torch')}.save(", arguments, ")")

    def _head(self, environment: Mapping[str, str]) -> str:
        """Write the imports. The side file is opened before torch is imported, to guard the TPU."""
        imports = self.body.imports
        here = self._paths.script.resolve().parent
        setup = [
            f"{imports.module('os')}.environ[{quoted(name)}] = {quoted(value)}"
            for name, value in environment.items()
        ]
        setup += [
            f"{imports.module('sys')}.path.insert(0, {quoted(str(folder))})"
            for folder in imports.folders()
            if folder.resolve() != here
        ]
        name = quoted(self._paths.side_file.name)
        setup.append(
            f"{self.body.saved} = {imports.module('xla_magic')}.SavedInputs({name}, globals())"
        )
        standard, ours, others = imports.of_libraries()
        future = (
            ["from __future__ import annotations"] if self._history.has_lazy_annotations else []
        )
        groups = (future, standard, ours, setup, others, imports.of_users_modules())
        return "\n\n".join("\n".join(group) for group in groups if group) + "\n"

    def notes(self) -> list[str]:
        """Say what it needs to run and what it leaves, for its docstring and for the user."""
        body = self.body
        paths = self._paths
        held = [
            f"`{key}` ({phrases.size(size)})"
            for key, size in body.side_file.sizes.items()
            if not key.startswith(("<", _STATE)) and key not in body.edit_keys
        ]
        if body.edit_keys:
            held.append("the notebook's changes")
        notes = [f"{paths.side_file.name} has {phrases.listed([*held, 'the random state'])}."]
        if users := body.imports.users:
            notes.append(f"It imports your {phrases.listed(users)}.")
        if body.redactor.lookups:
            notes.append(
                f"It reads {phrases.listed(sorted(body.redactor.lookups))} from the environment."
            )
        if self.unwritten:
            notes.append(
                f"The notebook had set {phrases.listed(self.unwritten)} in the environment. Do the "
                "same before you run it."
            )
        if self._results:
            names = phrases.listed(f"`{name}`" for name in self._results)
            notes.append(f"It saves {names} in {paths.results.name}.")
        return notes

    def _docstring(self, run: str) -> str:
        lines = [f"Run {run} as a script. Start it with: python {self._paths.script.name}", ""]
        if any(cell.source for cell in self._cells):
            lines.append(textwrap.fill(_ABOUT_CELLS, 88))
        lines += (textwrap.fill(note, 88) for note in self.notes())
        text = "\n".join(lines).replace("\\", "\\\\").replace('"', '\\"')
        return f'"""{text}\n"""\n'

    def _checked(self, text: str) -> str:
        """Take what is left of a secret out of the comments. If it is anywhere else, refuse."""
        hidden = self.body.redactor.secrets.long_ones() if self.body.redactor.secrets else {}
        code = ast.dump(ast.parse(text))
        for secret, name in hidden.items():
            text = text.replace(secret, f"<{name}>")
            if self.body.side_file.contains(secret) or code != ast.dump(ast.parse(text)):
                raise UsageError(
                    f"The secret {name} is inside bytes or compiled code, where it cannot be "
                    "taken out, so nothing was written. Have the cell read it from os.environ, or "
                    "add --with-secrets."
                )
        compile(text, str(self._paths.script), "exec", dont_inherit=True)
        return text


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
    text = ""
    was_block = False
    for statement in statements:
        is_block = statement.startswith(("def ", "async ", "class ", "@", _GUARD))
        if text and (is_block or was_block):
            text = text.rstrip("\n") + "\n\n\n"
        text += statement + "\n"
        was_block = is_block
    return text
