"""Writes the statements that give a script the notebook's variables, each after what it needs.

A variable becomes the first of these that fits: an import, a definition with its source, a small
literal, or `saved["name"]` from the side file. Writing one may need another first, as a class needs
its base. So the methods here call each other, and append to `statements` when they are done.

An object that the script has made gets a *place*: the expression that gives it, such as `config` or
`config["sizes"]`. Whatever holds the object later uses that place, so what is shared stays shared.
"""

import ast
import contextlib
import copy
import dataclasses
import itertools
import pathlib
import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import origins, phrases
from xla_magic.export import definitions, secrets, source_text
from xla_magic.export.history import History, functions_in
from xla_magic.export.imports import ScriptImports, home_of
from xla_magic.export.literals import Literal, Unprintable, quoted
from xla_magic.export.secrets import Redactor
from xla_magic.export.side_file import SideFileWriter
from xla_magic.export.snapshots import SnapshotLoader
from xla_magic.export.source_text import TextEdits
from xla_magic.state.code import facts
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.changes import Change
from xla_magic.state.edits.editing import Edit
from xla_magic.state.edits.kinds import ATOMS
from xla_magic.state.edits.parts import Step

_CONTAINERS = (dict, list, set)


class _NotYet(Exception):
    """It needs something that is being written, or that the notebook no longer has."""


class Body:
    """`notebook` is the live namespace. No name in `taken` is given to anything else."""

    def __init__(
        self, notebook: Mapping[str, Any], taken: set[str], loader: SnapshotLoader, history: History
    ) -> None:
        self._notebook = notebook
        self._taken = taken
        self._loader = loader
        self._history = history
        self.statements: list[str] = []
        self.imports = ScriptImports(self.name_for)
        self.side_file = SideFileWriter(loader.namespace, self._refer_from_side_file)
        self.redactor = Redactor(self.imports)
        self.edit_keys: list[str] = []
        self.variables: dict[str, Any] = {}
        """The value that each of the script's names has, or is about to get."""
        self._unwritten: dict[str, None] = {}
        self._places: dict[int, tuple[object, str]] = {}
        self._busy: set[int] = set()
        """The ids of the objects that are being written."""
        self._without_source: set[int] = set()
        self._postponed: list[tuple[str, object]] = []
        self._touched: dict[str, object] = {}
        """What a definition's decorators or hooks may have written to, by its place."""
        self.saved = self.new_name("saved")

    def add_variables(self, variables: Mapping[str, Any]) -> None:
        """Write the code first, then the small values, then those from the side file."""
        self.forget(variables)
        self.variables |= variables
        self._unwritten |= dict.fromkeys(variables)
        self.side_file.note_views(list(variables.values()))
        for name in sorted(variables, key=lambda name: not _has_source(variables[name])):
            self._write_variable(name, may_save=_has_source(variables[name]))
        self.catch_up()

    def add_edits(self, edits: Iterable[Edit], names: Sequence[str] = ()) -> None:
        """Have the script replay these.

        Kept ranks get the variables in `names` again, even if those have the values that they had.
        """
        edits = [dataclasses.replace(edit, copy=_shallow_copy(edit.copy)) for edit in edits]
        if edits or names:
            key = self.side_file.add("changes", (edits, list(names)))
            self.edit_keys.append(key)
            note = comment(place for edit in edits for place in edit.places())
            self.statements += [*note, f"{self.saved}.replay({quoted(key)})"]

    def catch_up(self) -> None:
        """Write the variables that had to wait, and put back what the definitions have touched.

        A registry has its entries from the notebook already, and `@register` has added them again.
        """
        while self._unwritten or self._postponed:
            if self._unwritten:
                self._write_variable(next(iter(self._unwritten)))
            else:
                self._assign(*self._postponed.pop(0))
        edits = []
        while self._touched:
            place, value = self._touched.popitem()
            root, *attributes = place.split(".")
            route = Step("variable", root), *(Step("attribute", name) for name in attributes)
            if type(value) in _CONTAINERS:
                edits.append(Edit([route], Change(items=parts.read(value).items)))
            else:
                self._assign(place, value)
        self.add_edits(edits)

    def end_kept_cell(self, objects: Mapping[int, object]) -> None:
        """The run may rebind any variable, so later cells find this cell's objects by key."""
        self.side_file.add_counterparts(objects, lambda value: id(value) in self._places)
        self._places = {key: place for key, place in self._places.items() if _has_source(place[0])}

    def forget(self, names: Iterable[str]) -> None:
        """Note that these variables get other values."""
        roots = set(names)
        for key, (_, place) in list(self._places.items()):
            if re.split(r"\W", place)[0] in roots:
                del self._places[key]

    def expression(
        self, value: object, label: str, *, is_place: bool = False, may_save: bool = True
    ) -> str:
        """Write a value. `is_place` says that `label` is where the value will be.

        Without `may_save`, one that would go into the side file raises Unprintable.
        """
        literal = Literal(self._refer, self.imports.module, self.side_file.has)
        try:
            text = literal.write(value)
        except Unprintable:
            if not may_save:
                raise
            return f"{self.saved}[{quoted(self.side_file.add(label, value))}]"
        if is_place:
            self._places |= {id(part): (part, label + way) for part, way in literal.parts.values()}
        return text

    def name_for(self, preferred: str, value: object) -> str:
        """Give the preferred name, unless the script or the notebook uses it for something else."""
        if self._value_of(preferred, value) is not value:
            preferred = self.new_name(preferred)
        self.variables[preferred] = value
        return preferred

    def new_name(self, preferred: str) -> str:
        names = itertools.chain(
            [preferred], (f"{preferred}_{number}" for number in itertools.count(2))
        )
        name = next(
            name for name in names if name not in self._taken and name not in self.variables
        )
        self._taken.add(name)
        return name

    def _value_of(self, name: str, default: object = None) -> Any:
        return self.variables.get(name, self._loader.copy_of(self._notebook.get(name, default)))

    def _assign(self, place: str, value: object) -> None:
        self.statements.append(f"{place} = {self.expression(value, place, is_place=True)}")

    def _write_variable(self, name: str, *, may_save: bool = True) -> None:
        if name not in self._unwritten:
            return
        value = self.variables[name]
        if id(value) in self._busy:
            raise _NotYet
        if not self.imports.bind(name, value) and self._define(value, name) != name:
            try:
                with self._writing(value):
                    text = self._from_environment(name, value)
                    text = text or self.expression(value, name, is_place=True, may_save=may_save)
            except Unprintable:  # It stays unwritten until `catch_up`.
                return
            self.statements.append(f"{name} = {text}")
        self._unwritten.pop(name, None)
        if type(value) not in ATOMS:
            self._places.setdefault(id(value), (value, name))

    @contextlib.contextmanager
    def _writing(self, value: object) -> Iterator[None]:
        self._busy.add(id(value))
        try:
            yield
        finally:
            self._busy.discard(id(value))

    def _from_environment(self, name: str, value: object) -> str | None:
        """Give the notebook's own expression for a variable, if that reads the environment."""
        is_plain = type(value) in ATOMS or isinstance(value, pathlib.PurePath)
        source = self._history.assignment(name) if is_plain and self.redactor.secrets else None
        if source and (reads := secrets.environment_reads(source.node)):
            with contextlib.suppress(_NotYet):
                self._write_reads(source.node, {})
                self.redactor.lookups |= reads
                edits = self.redactor.edits(source.node)
                return source_text.expression(source.text, source.node, edits)
        return None

    def _refer(self, value: Any) -> str | None:
        """Give the script's expression for an object, if it has one or can get one."""
        if type(value) in ATOMS:
            return self.redactor.expression(value)
        value = self._loader.copy_of(value)
        if id(value) in self._places:
            return self._places[id(value)][1]
        home = home_of(value)
        if home and home[0] == "builtins" and home[1] and home[1] not in self._notebook:
            return home[1]
        return self.imports.expression(value) or self._define(value)

    def _refer_from_side_file(self, value: Any) -> str | None:
        """Pickle finds a library's modules, classes and functions by itself."""
        if isinstance(value, ModuleType):
            belongs_to_script = origins.is_users_module(value)
        elif isinstance(value, type | FunctionType):
            belongs_to_script = origins.is_users_definition(value)
        else:
            is_known = id(value) in self._places or id(value) in self.imports.importable
            belongs_to_script = is_known or type(value) in ATOMS
        return self._refer(value) if belongs_to_script else None

    def _define(self, value: Any, variable: str = "") -> str | None:
        """Write the source of one of the notebook's functions or classes, and give its name."""
        is_settled = id(value) in self._places or id(value) in self._without_source
        if is_settled or self.side_file.is_counterpart(value) or not _has_source(value):
            return None
        source = self._history.definition(value, self._value_of)
        if not source:
            self._without_source.add(id(value))
            return None
        if id(value) in self._busy:
            raise _NotYet
        preferred = getattr(source.node, "name", variable or "function")
        holders = [name for name in self._unwritten if self.variables[name] is value]
        name = preferred if preferred in holders else (variable or next(iter(holders), ""))
        outline = definitions.outline(source.node, value)
        try:
            with self._writing(value):
                edits = self._replace_values(outline, name or preferred)
                self._write_reads(source.node, edits)
        except _NotYet:
            if isinstance(value, type) and self._busy & set(map(id, type.mro(value)[1:])):
                raise  # As with `Base.default = Child`, which is then set after both classes.
            self._without_source.add(id(value))
            return None
        name = name or self.name_for(preferred, value)
        edits = self.redactor.edits(source.node, edits) | edits
        self.statements.append(source_text.definition(source.text, source.node, edits, name))
        self._unwritten.pop(name, None)
        for path, part in {"": value, **outline.inner}.items():
            self._places.setdefault(id(part), (part, name + path))
        for path, part in outline.later.items():
            try:
                self._assign(name + path, part)
            except _NotYet:
                self._postponed.append((name + path, part))
        return name

    def _replace_values(self, outline: definitions.Outline, name: str) -> TextEdits:
        edits: TextEdits = {}
        for node, path, value in outline.replacements:
            try:
                edits[node] = self.expression(value, name + path)
            except _NotYet:
                # A default, with a path such as `.forward(x)`, or a base cannot be set later.
                if path.endswith((")", "__bases__")):
                    raise
                outline.later[path] = value
        return edits

    def _write_reads(self, node: ast.AST, edits: TextEdits) -> None:
        """Write the variables that are read when a definition or an expression runs."""
        for read in definitions.reads(node, edits):
            if read.name in self.variables or read.name in self._notebook:
                self._write_needed(read.name, set(), is_called=read.may_be_called)
            elif read.is_required:
                raise _NotYet

    def _write_needed(self, name: str, seen: set[str], *, is_called: bool) -> None:
        """Write a variable that a definition reads, and the globals of what it may call.

        `@register` needs `register`, and that needs its `MODELS = {}` or its counter `COUNT = 0`.
        """
        if name in seen or not (name in self.variables or name in self._notebook):
            return
        if name not in self.variables:
            self.variables[name] = self._value_of(name)
            self._unwritten[name] = None
        value = self.variables[name]
        is_direct = not seen
        seen.add(name)
        try:
            self._write_variable(name)
        except _NotYet:
            if is_direct and type(value) not in _CONTAINERS:
                raise
        if name in self._unwritten and type(value) in _CONTAINERS:
            line = f"{name} = {type(value)()!r}  # It is filled below."
            if line not in self.statements:
                self.statements.append(line)
        elif type(value) in (*_CONTAINERS, int) and not is_direct:
            self._touched[name] = value
        for function in definitions.called(value, is_called):
            for kind, attribute, part in definitions.class_state(value):
                if id(kind) in self._places:
                    self._touched[f"{self._places[id(kind)][1]}.{attribute}"] = part
            for read in sorted(facts.of_code(function.__code__).reads):
                self._write_needed(read, seen, is_called=True)


def comment(places: Iterable[str]) -> list[str]:
    """Tell the script's reader what the next line changes."""
    named = [f"`{place}`" for place in dict.fromkeys(places)]
    if len(named) > 8:
        named[8:] = [f"{len(named) - 8} more"]
    text = f"As in the notebook, this changes {phrases.listed(named)}." if named else ""
    return [f"# {line}" for line in textwrap.wrap(text, 86)]


def _has_source(value: object) -> bool:
    return isinstance(value, type | ModuleType) or any(functions_in(value))


def _shallow_copy(value: Any) -> Any:
    """An edit's new content must be stored, and not referred to as the object that gets it."""
    return value.detach() if kinds.is_tensor(value) else copy.copy(value)
