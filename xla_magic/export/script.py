"""Puts a script together: its imports, the notebook's variables, each cell, and its launch."""

from __future__ import annotations

import ast
import math
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.export import changes, secrets, source_text
from xla_magic.export.body import Body
from xla_magic.export.history import LAZY_ANNOTATIONS, History
from xla_magic.export.literals import listed, quoted
from xla_magic.export.side_file import IMPORTS
from xla_magic.export.snapshots import Snapshot, SnapshotLoader
from xla_magic.export.source_text import INDENT
from xla_magic.state.code.names import analyse
from xla_magic.state.edits.kinds import ATOMS
from xla_magic.state.modules import vocabulary
from xla_magic.state.modules.import_log import ImportRecord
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
class Paths:
    script: Path

    @property
    def side_file(self) -> Path:
        return self.script.with_suffix(".inputs")

    @property
    def results(self) -> Path:
        return self.script.with_suffix(".results.pt")


@dataclass
class Script:
    notebook: Mapping[str, Any]
    imports: Imports
    paths: Paths
    with_secrets: bool
    unwritten: list[str] = field(default_factory=list)
    """The environment variables that the notebook has set."""
    results: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._history, self._loader = History(self.notebook), SnapshotLoader()
        self._words = vocabulary.of_notebook(self.notebook)
        self._records = [own for part in self.imports.log.packages().values() for own in part]
        taken = {*self._words.names, *self.notebook}
        self.body = Body(self.notebook, taken, self._loader, self._history)

    def text(self, run: str, cells: Sequence[Launched], environment: Mapping[str, str]) -> str:
        """`environment` is what has been set since the kernel began."""
        body, snapshots = self.body, [self._loader.load(cell.buffers) for cell in cells]
        if not self.with_secrets:
            body.redactor.secrets = self._learn_secrets(cells, snapshots)
        for cell in cells:
            body.reserve(analyse(cell.source))
        for module, name, value in self._history.imported():
            if type(value) not in ATOMS:
                body.importable[id(value)] = value, module, name
        conditions = {own.name: own.conditions for own in self._records}
        body.side_file.add(IMPORTS, {n: _generators(own) for n, own in conditions.items()})
        set_in_ranks: set[str] = set()
        last_uses = {
            id(own): n for n, each in enumerate(snapshots[1:], 1) for own in each.objects()
        }
        for number, (cell, snapshot) in enumerate(zip(cells, snapshots, strict=True)):
            body.needed_later = {key for key, last in last_uses.items() if last >= number}
            restoring = self._add_values(snapshot, set_in_ranks, is_first=cell is cells[0])
            body.needed_later = set()
            set_in_ranks |= analyse(cell.source).binds
            is_first, is_last = cell is cells[0], cell is cells[-1]
            self._add_launch(cell, snapshot, restoring, is_first=is_first, is_last=is_last)
        typed = set(re.findall(r"\w+", "\n".join(vocabulary.cell_texts(self.notebook))))
        own = {name: value for name, value in environment.items() if name in typed}
        self.unwritten = [] if self.with_secrets else sorted(own.keys() - body.redactor.lookups)
        head = self._head(own if self.with_secrets else {})
        docstring = self._docstring(run, has_cell=any(cell.source for cell in cells))
        return self._checked(_spaced([docstring, *head, *body.statements]))

    def _learn_secrets(
        self, cells: Sequence[Launched], snapshots: Sequence[Snapshot]
    ) -> secrets.Secrets:
        found, history = secrets.Secrets(), self._history
        trees = [*(ast.parse(own.source) for own in cells), *(own.tree for own in history.cells)]
        found.learn_environment(trees)
        texts = {name: own for name, own in self.notebook.items() if type(own) is str}
        for name in (name for name in texts if name[0] != "_"):
            assigned = history.assignment(name)
            if assigned and (label := secrets.store_read(assigned[1])) is not None:
                found.add(label or name, texts[name])
        for cell, own in zip(cells, snapshots, strict=True):
            found.learn_values(own.variables | {"": [own.payload.args, own.payload.items]})
            for values in (*own.globals.values(), cell.flags.get("env", {})):
                found.learn_values(values)
        found.learn_values(texts)
        return found

    def _add_values(
        self, snapshot: Snapshot, set_in_ranks: set[str], *, is_first: bool
    ) -> list[str]:
        """Gives the lines that must come just before the launch."""
        body, payload = self.body, snapshot.payload
        records: list[ImportRecord] = [own for own in self._records if own.name in snapshot.modules]
        changes.note_modules(body, snapshot, self._records)
        for place, copy in payload.library_objects:
            body.importable[id(copy)] = copy, place.route[0].key, place.key
        for lost in changes.between_kept_cells(body, snapshot, set_in_ranks):
            self.warnings.append(
                f"Warning: the notebook changed `{lost}` after a kept cell had set it. The script "
                "does not repeat that, so put the change into its next cell."
            )
        body.add_variables(snapshot.variables)
        for kind in snapshot.classes:
            text = body.expression(kind, kind.__name__)
            body.statements += [text] * text.startswith(f"{body.saved}[")
        submodules = filter(self._is_mentioned, (own.__name__ for own in payload.submodules))
        for name in (*snapshot.modules, *submodules):
            body.imports.need(name)
        changes.of_modules(body, snapshot, records)
        unwritten = changes.of_libraries(body, payload.library_changes, self.notebook)
        state = payload.process_state, unwritten
        key = body.side_file.add(_STATE, state) if any(state) else ""
        body.catch_up()
        note = "  # The random generators and settings, as at the launch." * is_first
        return [f"{body.saved}.restore({quoted(key)}){note}"] if key else []

    def _is_mentioned(self, submodule: str) -> bool:
        """The payload has every one whose last name the code has anywhere."""
        if any(f"{own}.".startswith(f"{submodule}.") for own in self._words.imports):
            return True
        ending = ".".join(submodule.split(".")[-2:])
        return any(ending in text for text in vocabulary.cell_texts(self.notebook))

    def _add_launch(
        self,
        cell: Launched,
        snapshot: Snapshot,
        restoring: list[str],
        *,
        is_first: bool,
        is_last: bool,
    ) -> None:
        body, payload = self.body, snapshot.payload
        flags = {name: own for name, own in cell.flags.items() if name not in _NOTEBOOKS_OWN}
        if "each" in flags:
            flags["each"] = _axes(flags["each"], payload.items)
        if payload.args:
            flags = {"args": payload.args, **flags}
        if again := [n for n, own in snapshot.variables.items() if type(own) in ATOMS]:
            flags |= {} if is_first else {"in_": (*flags.get("in_", ()), *again)}
        called = self._add_cell(cell) if cell.source else body.expression(payload.function, "fn")
        options = [f"{name}={body.expression(_listed(own), name)}" for name, own in flags.items()]
        call = listed(f"{body.imports.module('xla_magic')}.spawn(", [called, *options], ")")
        names = [*flags.get("out", ()), *flags.get("gather", ())]
        body.catch_up()
        body.forget(names)
        if not cell.source:
            names.append(body.new_name("returned"))
            call = f"{names[-1]} = {call}"
        self.results += (name for name in names if name not in self.results)
        lines = [*restoring, call, *(self._saving() if is_last and self.results else ())]
        body.statements.append(_GUARD + textwrap.indent("\n" + "\n".join(lines), INDENT))

    def _add_cell(self, cell: Launched) -> str:
        body, tree = self.body, ast.parse(cell.source)
        name = body.new_name("main")
        function = source_text.cell_as_function(name, cell.source, tree, body.redactor.edits(tree))
        body.has_lazy_annotations |= bool(cell.compiler_flags & LAZY_ANNOTATIONS)
        for line in function.hoisted:
            body.has_lazy_annotations |= "__future__" in line and "annotations" in line
            body.imports.verbatim.update([] if "__future__" in line else [line])
        body.statements.append(function.text)
        if function.is_async:
            return f"lambda rank: {body.imports.module('asyncio')}.run({name}(rank))"
        return name

    def _saving(self) -> list[str]:
        module = self.body.imports.module
        values = listed("{", [f'"{name}": {name}' for name in self.results], "}")
        arguments = [
            values,
            quoted(self.paths.results.name),
            f"pickle_module={module('cloudpickle')}",
        ]
        return [listed(f"{module('torch')}.save(", arguments, ")")]

    def _head(self, environment: Mapping[str, str]) -> list[str]:
        """The side file is opened before torch is imported, to keep that off the TPU."""
        body, imports = self.body, self.body.imports
        here = self.paths.script.resolve().parent
        setup = [
            f"{imports.module('os')}.environ[{quoted(name)}] = {quoted(value)}"
            for name, value in environment.items()
        ]
        setup += [
            f"{imports.module('sys')}.path.insert(0, {quoted(str(folder))})"
            for folder in imports.folders()
            if folder.resolve() != here
        ]
        name = quoted(self.paths.side_file.name)
        setup.append(f"{body.saved} = {imports.module('xla_magic')}.SavedInputs({name}, globals())")
        standard, ours, others = imports.of_libraries()
        future = ["from __future__ import annotations"] * body.has_lazy_annotations
        groups = (future, standard, ours, setup, others, imports.of_users_modules())
        return ["\n\n".join("\n".join(group) for group in groups if group) + "\n"]

    def notes(self) -> list[str]:
        """What it needs to run, and what it leaves. For its docstring and for the user."""
        body, paths = self.body, self.paths
        sizes = {
            k: n for k, n in body.side_file.sizes.items() if not k.startswith((IMPORTS, _STATE))
        }
        held = [f"`{key}` ({phrases.size(size)})" for key, size in sizes.items()]
        found = [f"{paths.side_file.name} has {phrases.listed([*held, 'the random state'])}."]
        if users := body.imports.users:
            found.append(f"It imports your {phrases.listed(users)}.")
        if body.redactor.lookups:
            found.append(
                f"It reads {phrases.listed(sorted(body.redactor.lookups))} from the environment."
            )
        if self.unwritten:
            found.append(
                f"The notebook had set {phrases.listed(self.unwritten)} in the environment. Do the "
                "same before you run it."
            )
        if self.results:
            names = phrases.listed(f"`{name}`" for name in self.results)
            found.append(f"It saves {names} in {paths.results.name}.")
        return found

    def _docstring(self, run: str, *, has_cell: bool) -> str:
        lines = [f"Run {run} as a script. Start it with: python {self.paths.script.name}", ""]
        lines += (textwrap.fill(note, 88) for note in [*[_ABOUT_CELLS] * has_cell, *self.notes()])
        text = "\n".join(lines).replace("\\", "\\\\").replace('"', '\\"')
        return f'"""{text}\n"""\n'

    def _checked(self, text: str) -> str:
        """What is left of a secret is in a comment, or in something that cannot be edited."""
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
        compile(text, str(self.paths.script), "exec", dont_inherit=True)
        return text


def _generators(conditions: Mapping[str, Any]) -> dict[str, Any]:
    return {name: own for name, own in conditions.items() if name != "directory"}


def _listed(value: object) -> object:
    return list(value) if type(value) is tuple else value


def _axes(given: Mapping[str, Any], rows: Sequence[Sequence[object]]) -> dict[str, object]:
    """`given` has the items of each name, or their number."""
    counts = [own if isinstance(own, int) else len(own) for own in given.values()]
    axes: dict[str, object] = {}
    for place, name in enumerate(given):
        items = [row[place] for row in rows[:: math.prod(counts[place + 1 :])][: counts[place]]]
        is_range = {*map(type, items)} == {int} and items == list(range(len(items)))
        axes[name] = range(len(items)) if is_range else items
    return axes


def _spaced(statements: Sequence[str]) -> str:
    """With two blank lines around each block."""
    text, was_block = "", False
    for own in statements:
        is_block = own.startswith(("def ", "async ", "class ", "@", _GUARD))
        if text and (is_block or was_block):
            text = text.rstrip("\n") + "\n\n\n"
        text, was_block = text + own + "\n", is_block
    return text
