"""Writes the statements that give a script the notebook's variables, each after what it needs.

A variable becomes the first of these that fits: an import, a definition with its source, a small
literal, or `saved["name"]` from the side file. Writing one may need another first, as a class needs
its base. So the methods here call each other, and append to `statements` when they are done. One
that needs something which is still being written raises Unwritable, and a caller finds another way.

An object that the script has made gets a *place*: the expression that gives it, such as `config` or
`config["sizes"]`. Whatever holds the object later uses that place, so what is shared stays shared.
"""

import ast
import builtins
import contextlib
import copy
import dataclasses
import pathlib
import re
import textwrap
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import origins, phrases
from xla_magic.export import definitions, rerunning, secrets, source_text
from xla_magic.export.history import History, functions_in
from xla_magic.export.imports import ScriptImports
from xla_magic.export.literals import Literal, Unwritable, quoted
from xla_magic.export.side_file import SideFileWriter, numbered
from xla_magic.export.snapshots import SnapshotLoader
from xla_magic.state.code import facts
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.changes import Change
from xla_magic.state.edits.editing import Edit
from xla_magic.state.edits.kinds import ATOMS
from xla_magic.state.edits.parts import Step
from xla_magic.state.edits.walk import Walk
from xla_magic.state.pickle import shared_data

CHANGES = "changes"
"""The side file has the edits under this label."""
_CONTAINERS = (dict, list, set)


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
        self.imports = ScriptImports(self._name_for)
        self.side_file = SideFileWriter(loader.namespace, self._refer_from_side_file)
        self.redactor = secrets.Redactor(self.imports)
        self.variables: dict[str, Any] = {}
        """The value that each of the script's names has, or is about to get."""
        self.places: dict[int, tuple[object, str]] = {}
        self.stored: list[str] = []
        """The keys of the values that the script takes from the side file."""
        self._unwritten: dict[str, None] = {}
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
        self.side_file.views |= shared_data.views(variables.values())
        for name in sorted(variables, key=lambda name: not is_code(variables[name])):
            with contextlib.suppress(Unwritable):  # It is left for `catch_up`.
                self._write_variable(name, may_save=is_code(variables[name]))
        self.catch_up()

    def add_edits(self, edits: Iterable[Edit], names: Sequence[str] = ()) -> None:
        """Have the script replay these.

        Kept ranks get the variables in `names` again, even if those have the values that they had.
        """
        edits = [dataclasses.replace(edit, copy=_shallow_copy(edit.copy)) for edit in edits]
        if edits or names:
            key = self.side_file.add(CHANGES, (edits, list(names)))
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

    def forget(self, names: Collection[str]) -> None:
        """Note that these variables get other values."""
        for key, (_, place) in list(self.places.items()):
            if re.split(r"\W", place)[0] in names:
                del self.places[key]

    def expression(
        self, value: object, label: str, *, is_place: bool = False, may_save: bool = True
    ) -> str:
        """Write a value. `is_place` says that `label` is where the value will be.

        Without `may_save`, one that would go into the side file raises Unwritable.
        """
        literal = Literal(self._refer, self.imports.module)
        with contextlib.suppress(Unwritable):
            text = literal.write(value)
            if not any(self.side_file.has(part) for part, _ in literal.parts.values()):
                if is_place:
                    self._place(label, {way: part for part, way in literal.parts.values()})
                return text
        if not may_save:
            raise Unwritable
        self.stored.append(self.side_file.add(label, value))
        return f"{self.saved}[{quoted(self.stored[-1])}]"

    def new_name(self, preferred: str) -> str:
        taken = {*self._taken, *self.variables}
        name = next(name for name in numbered(preferred, "_") if name not in taken)
        self._taken.add(name)
        return name

    def _name_for(self, preferred: str, value: object) -> str:
        """Give the preferred name, unless the script or the notebook uses it for something else."""
        if self._value_of(preferred, value) is not value:
            preferred = self.new_name(preferred)
        self.variables[preferred] = value
        return preferred

    def _value_of(self, name: str, default: object = None) -> Any:
        return self.variables.get(name, self._loader.copy_of(self._notebook.get(name, default)))

    def _place(self, root: str, by_way: Mapping[str, object]) -> None:
        for way, value in by_way.items():
            if type(value) not in ATOMS:
                self.places.setdefault(id(value), (value, root + way))

    def _assign(self, place: str, value: object) -> None:
        self.statements.append(f"{place} = {self.expression(value, place, is_place=True)}")

    def _write_variable(self, name: str, *, may_save: bool = True) -> None:
        if name not in self._unwritten:
            return
        value = self.variables[name]
        if not self.imports.bind(name, value) and self._define(value, name) != name:
            with self._writing(value):
                text = self._from_environment(name, value)
                text = text or self.expression(value, name, is_place=True, may_save=may_save)
            self.statements.append(f"{name} = {text}")
        self._unwritten.pop(name, None)
        self._place(name, {"": value})

    @contextlib.contextmanager
    def _writing(self, value: object) -> Iterator[None]:
        if id(value) in self._busy:
            raise Unwritable
        self._busy.add(id(value))
        try:
            yield
        finally:
            self._busy.discard(id(value))

    def _from_environment(self, name: str, value: object) -> str | None:
        """Give the notebook's own expression for a variable, if that reads the environment."""
        is_plain = type(value) in ATOMS or isinstance(value, pathlib.PurePath)
        node = self._history.assignment(name) if is_plain and self.redactor.secrets else None
        if not (node and (reads := secrets.environment_reads(node))):
            return None
        inputs = {name, *(read for read, _ in definitions.reads(node, ()))}
        if inputs & self._history.set_since(name, value) - {"os"}:
            return None
        with contextlib.suppress(Unwritable):
            self._write_reads(node)
            self.redactor.lookups |= reads
            return ast.unparse(node)
        return None

    def _refer(self, value: Any) -> str | None:
        """Give the script's expression for an object, if it has one or can get one."""
        if type(value) in ATOMS:
            return self.redactor.expression(value)
        value = self._loader.copy_of(value)
        if id(value) in self.places:
            return self.places[id(value)][1]
        module, way = self.imports.home_of(value)
        if module == "builtins" and way and way not in self._notebook:
            return way
        return f"{self.imports.module(module)}.{way}".rstrip(".") if module else self._define(value)

    def _refer_from_side_file(self, value: Any) -> str | None:
        """Pickle finds a library's modules, classes and functions by itself."""
        if isinstance(value, ModuleType):
            belongs_to_script = origins.is_users_module(value)
        elif isinstance(value, type | FunctionType):
            belongs_to_script = origins.is_users_definition(value)
        else:
            is_known = id(value) in self.places or id(value) in self.imports.importable
            belongs_to_script = is_known or type(value) in ATOMS
        return self._refer(value) if belongs_to_script else None

    # Definitions

    def _define(self, value: Any, variable: str = "") -> str | None:
        """Write the source of one of the notebook's functions or classes, and give its name."""
        settled = (self.places, self._without_source, self.side_file.counterparts)
        if any(id(value) in ids for ids in settled) or not is_code(value):
            return None
        source = self._history.source(value, self._value_of)
        if not source:
            self._without_source.add(id(value))
            return None
        statement = facts.parsed(source).body[0]
        node = getattr(statement, "value", statement)
        preferred = getattr(node, "name", variable or "function")
        holders = [name for name in self._unwritten if self.variables[name] is value]
        name = preferred if preferred in holders else (variable or next(iter(holders), ""))
        outline = definitions.Outline(node, value)
        with self._writing(value):
            try:
                edits = self._write_needs(node, value, outline, name or preferred)
            except Unwritable:
                if isinstance(value, type) and self._busy & set(map(id, type.mro(value)[1:])):
                    raise  # As with `Base.default = Child`, which is then set after both classes.
                self._without_source.add(id(value))
                return None
        name = name or self._name_for(preferred, value)
        self.statements.append(source_text.named(source_text.edited(source, edits), name))
        self._unwritten.pop(name, None)
        self._place(name, outline.inner)
        if name != preferred and preferred == getattr(value, "__name__", None):
            outline.later[".__name__"] = preferred
        for path, part in outline.later.items():
            try:
                self._assign(name + path, part)
            except Unwritable:
                self._postponed.append((name + path, part))
        return name

    def _write_needs(
        self, node: ast.AST, value: object, outline: definitions.Outline, name: str
    ) -> source_text.TextEdits:
        """Write all that a definition needs. Give the edits that put the launch's values in."""
        edits: source_text.TextEdits = {}
        for old, (path, part) in outline.replacements.items():
            is_shared = id(part) in self.places or self.side_file.has(part)
            if not is_shared and _is_plain_literal(old, part):
                continue
            try:
                edits[old] = self.expression(part, name + path)
            except Unwritable:
                if path.endswith("]"):  # A default or a base cannot be set later.
                    raise
                outline.later.setdefault(path, outline.inner.pop(path, part))
        changed = self._history.set_since(getattr(node, "name", ""), value)
        if rerunning.may_differ(outline, edits, changed, self._value_of):
            raise Unwritable
        self._write_reads(node, edits)
        if isinstance(value, type):
            self._prepare_call(type(value))
            for base in type.mro(value)[1:]:
                self._prepare_call(vars(base).get("__init_subclass__"), base)
        return {old: new for old, new in edits.items() if not source_text.spells(new, old)}

    def _write_reads(self, node: ast.AST, left_out: Collection[ast.AST] = ()) -> None:
        """Write the variables that are read when a definition or an expression runs."""
        known = set(vars(builtins))
        for part in ast.walk(node):
            if isinstance(part, ast.ClassDef | ast.comprehension):
                known.update(source_text.bound_names(ast.iter_child_nodes(part)))
        for name, use in definitions.reads(node, left_out):
            if name in self.variables or name in self._notebook:
                self._write_needed(name)
                if use == "call":
                    self._prepare_call(self.variables[name])
            elif name not in known and use != "annotation":
                raise Unwritable

    def _write_needed(self, name: str) -> None:
        """Write a variable, even if only a definition needs it. A container may begin empty."""
        value = self._value_of(name)
        if name not in self.variables:
            self.variables[name] = value
            self._unwritten[name] = None
        try:
            self._write_variable(name)
        except Unwritable:
            if type(value) not in _CONTAINERS:
                raise
            line = f"{name} = {type(value)()!r}  # It is filled below."
            if line not in self.statements:
                self.statements.append(line)

    def _prepare_call(self, callee: object, owner: type = object) -> None:
        """Write the globals of a decorator or a hook, and of all that it may call in turn.

        `@register` needs its `MODELS = {}` or its counter `COUNT = 0`, and it writes to them.
        """
        search = Walk([callee])
        for value in search:
            functions = definitions.called(value)
            if functions:
                kind = value if isinstance(value, type) else owner
                for base, attribute, part in definitions.class_state(kind):
                    if id(base) in self.places:
                        self._touched[f"{self.places[id(base)][1]}.{attribute}"] = part
            reads = {name for f in functions for name in facts.of_code(f.__code__).reads}
            for name in sorted(reads & {*self.variables, *self._notebook}):
                with contextlib.suppress(Unwritable):
                    self._write_needed(name)
                part = self.variables[name]
                if type(part) in (*_CONTAINERS, int) and name not in self._unwritten:
                    self._touched[name] = part
                search.add([part])


def comment(places: Iterable[str]) -> list[str]:
    """Tell the script's reader what the next line changes."""
    named = [f"`{place}`" for place in dict.fromkeys(places)]
    if len(named) > 8:
        named[8:] = [f"{len(named) - 8} more"]
    text = f"As in the notebook, this changes {phrases.listed(named)}." if named else ""
    return [f"# {line}" for line in textwrap.wrap(text, 86)]


def is_code(value: object) -> bool:
    return kinds.is_code(value) or any(functions_in(value))


def _is_plain_literal(node: ast.expr, value: object) -> bool:
    """Say whether the user typed this very value, and it holds only numbers and texts."""
    with contextlib.suppress(ValueError, TypeError):
        typed = ast.literal_eval(node)
        is_plain = type(typed) is type(value) and parts.read(value).has_only_atoms()
        return is_plain and repr(typed) == repr(value)
    return False


def _shallow_copy(value: Any) -> Any:
    """An edit's new content must be stored, and not referred to as the object that gets it."""
    return value.detach() if kinds.is_tensor(value) else copy.copy(value)
