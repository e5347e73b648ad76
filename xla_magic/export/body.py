"""Writes the statements that give a script the notebook's variables, each after what it needs."""

from __future__ import annotations

import ast
import contextlib
import itertools
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from xla_magic import origins
from xla_magic.export import definitions, secrets, source_text
from xla_magic.export.history import LAZY_ANNOTATIONS, Cell, History, functions_in
from xla_magic.export.imports import ScriptImports, home_of
from xla_magic.export.literals import Literal, Unprintable, quoted
from xla_magic.export.secrets import Redactor
from xla_magic.export.side_file import SideFileWriter
from xla_magic.export.snapshots import Returned, SnapshotLoader
from xla_magic.export.source_text import Definition, Edits
from xla_magic.state.code.facts import names_in_code
from xla_magic.state.code.names import Names
from xla_magic.state.edits.kinds import ATOMS
from xla_magic.state.edits.parts import Step


class _NotYet(Exception):
    """It needs something that is being written, or that the notebook no longer has."""


class Body:
    """`notebook` is the live namespace, and `words` are all the names that its code uses."""

    def __init__(
        self, notebook: Mapping[str, Any], words: set[str], loader: SnapshotLoader, history: History
    ) -> None:
        self._notebook, self._words, self._loader, self._history = notebook, words, loader, history
        self.statements: list[str] = []
        self.imports = ScriptImports(self.name_for)
        self.side_file = SideFileWriter(loader.namespace, self._refer_from_side_file)
        self.redactor = Redactor(self.imports)
        self.has_lazy_annotations = False
        self.importable: dict[int, tuple[object, str, str]] = {}
        """By id, objects with the module and the expression in it that give them."""
        self.needed_later: set[int] = set()
        """The ids of the objects that later kept cells lead to."""
        self._set: set[str] = set()
        self._originals: dict[int, tuple[object, object]] = {}
        self._touched: dict[str, object] = {}
        """By place, what a definition's decorators or hooks may have written to."""
        self._values: dict[str, Any] = {}
        self._pending: dict[str, None] = {}
        self._named: dict[int, tuple[object, str]] = {}
        self._busy: set[int] = set()
        self._by_value: set[int] = set()
        self._later: list[tuple[str, object]] = []
        self.saved = self.new_name("saved")

    def add_variables(self, variables: Mapping[str, Any]) -> None:
        """The code comes first, then small values, then those from the side file."""
        self.forget(variables)
        self._values |= variables
        self._pending |= dict.fromkeys(variables)
        self.side_file.note_views(list(variables.values()))
        for name in sorted(variables, key=lambda name: not self._is_code(variables[name])):
            self._write_variable(name, may_save=self._is_code(variables[name]))
        for name in variables:
            self._write_variable(name)
        self.catch_up()

    def reserve(self, names: Names) -> None:
        """No name that a cell uses is given to something else."""
        self._words |= {*names.reads, *names.binds}

    def catch_up(self) -> None:
        """With what had to wait for a definition."""
        while self._pending or self._later:
            if self._pending:
                self._write_variable(next(iter(self._pending)))
            else:
                self.statements.append(self.assignment(*self._later.pop(0)))
        while self._touched:
            self._put_back(*self._touched.popitem())

    def forget(self, names: Iterable[str]) -> None:
        """These variables get other values. An object that is needed later gets another name."""
        roots, aliases = set(names), dict[str, str]()
        for key, (value, text) in list(self._named.items()):
            if (root := re.split(r"\W", text)[0]) not in roots:
                continue
            del self._named[key]
            if key in self.needed_later and not self._is_code(value):
                alias = aliases[root] = aliases.get(root) or self.new_name(root)
                self.note_place(value, alias + text.removeprefix(root))
        self.statements += (f"{alias} = {root}" for root, alias in aliases.items())
        self._set |= roots

    def has(self, variable: str) -> bool:
        return variable in self._set

    def note_same(self, copy: object, original: object) -> None:
        self._originals[id(copy)] = copy, original

    def note_place(self, value: object, place: str) -> None:
        self._named[id(value)] = value, place

    def assignment(self, target: str, value: object) -> str:
        return f"{target} = {self.expression(value, target, is_place=True)}"

    def expression(
        self, value: object, label: str, *, is_place: bool = False, may_save: bool = True
    ) -> str:
        """`is_place` says that `label` is where the value will be. May raise Unprintable."""
        literal = Literal(self._refer, self.imports.module, self.side_file.has)
        try:
            text = literal.write(value)
        except Unprintable:
            if not may_save:
                raise
            return f"{self.saved}[{quoted(self.side_file.add(label, value))}]"
        for part, way in literal.parts.values() if is_place else ():
            self.note_place(part, label + way)
        return text

    def follow(self, route: Iterable[Step], text: str = "") -> str:
        for how, key in route:
            if how in ("variable", "module"):
                text = key if how == "variable" else self.imports.module(key)
            elif how == "attribute":
                text += f".{key}"
            elif how == "item":
                text += f"[{self.expression(key, 'key')}]"
            else:
                text = f"list({text}{'.values()' * (how == 'nth value')})[{key}]"
        return text

    def name_for(self, wish: str, value: object) -> str:
        """The wish, unless the script or the notebook has something else by that name."""
        own = self._values.get(wish, self._loader.copy_of(self._notebook.get(wish, value)))
        if own is not value:
            wish = self.new_name(wish)
        self._values[wish] = value
        return wish

    def new_name(self, wish: str) -> str:
        names = itertools.chain([wish], (f"{wish}_{number}" for number in itertools.count(2)))
        name = next(own for own in names if own not in self._words and own not in self._values)
        self._words.add(name)
        return name

    def _write_variable(self, name: str, *, may_save: bool = True) -> None:
        if name not in self._pending:
            return
        value = self._values[name]
        if id(value) in self._busy:
            raise _NotYet
        if self._import(name, value) or self._define(value, name) == name:
            self._pending.pop(name, None)
            return
        with contextlib.suppress(Unprintable), self._writing(value):
            text = self._from_environment(name, value)
            text = text or self.expression(value, name, is_place=True, may_save=may_save)
            self.statements.append(f"{name} = {text}")
            del self._pending[name]
            if type(value) not in ATOMS:
                self._named.setdefault(id(value), (value, name))

    @contextlib.contextmanager
    def _writing(self, value: object) -> Iterator[None]:
        self._busy.add(id(value))
        try:
            yield
        finally:
            self._busy.discard(id(value))

    def _import(self, name: str, value: object) -> bool:
        _, *found = self.importable.get(id(value), (value, *(home_of(value) or ("", "."))))
        module, attribute = found
        if not attribute:
            self.imports.add(module, name)
        elif attribute.isidentifier():
            self.imports.add_from(module, attribute, name)
        else:
            return False
        self._named.setdefault(id(value), (value, name))
        return True

    def _from_environment(self, name: str, value: object) -> str | None:
        """The notebook's own expression, if that reads the environment."""
        is_plain = type(value) in ATOMS or isinstance(value, pathlib.PurePath)
        found = self._history.assignment(name) if is_plain and self.redactor.secrets else None
        if found and (read := secrets.environment_reads(found[1])):
            with contextlib.suppress(_NotYet):
                self._write_reads(found[1], {})
                self.redactor.lookups |= read
                return source_text.expression(
                    found[0].text, found[1], self.redactor.edits(found[1])
                )
        return None

    def _refer(self, value: Any) -> str | None:
        if type(value) in ATOMS:
            return self.redactor.expression(value)
        if id(value) in self._originals:
            return self.expression(self._originals[id(value)][1], "earlier")
        value = self._loader.copy_of(value)
        if id(value) in self._named:
            return self._named[id(value)][1]
        if isinstance(value, Returned):
            owner = "" if value.owner is None else self.expression(value.owner, "owner")
            return self.follow([value.step], owner)
        _, *home = self.importable.get(id(value), (value, *(home_of(value) or ())))
        if home and home[0] == "builtins" and home[1] not in self._notebook:
            return str(home[1]) or self.imports.module("builtins")
        if home:
            return f"{self.imports.module(home[0])}.{home[1]}".rstrip(".")
        return self._define(value)

    def _refer_from_side_file(self, value: Any) -> str | None:
        """Pickle finds a library's modules, classes and functions by itself."""
        if type(value) in ATOMS:
            return self.redactor.expression(value)
        if id(value) in self._originals:
            return self._refer(value)
        if isinstance(value, ModuleType):
            return self._refer(value) if origins.is_users_module(value) else None
        if isinstance(value, type | FunctionType):
            return self._refer(value) if origins.is_users_definition(value) else None
        is_known = id(value) in self._named or id(value) in self.importable
        return self._refer(value) if is_known or isinstance(value, Returned) else None

    def _is_code(self, value: object) -> bool:
        return isinstance(value, type | ModuleType) or any(functions_in(value))

    def _define(self, value: Any, variable: str = "") -> str | None:
        """Write the source of one of the notebook's functions or classes. Gives its name."""
        key = id(value)
        if (
            key in self._named
            or key in self._by_value
            or key in self._originals
            or not self._is_code(value)
        ):
            return None
        if not (found := self._source_of(value, variable)):
            self._by_value.add(key)
            return None
        if key in self._busy:
            raise _NotYet
        cell, node = found
        holders = [name for name in self._pending if self._values[name] is value]
        wish = getattr(node, "name", variable or "function")
        name = wish if wish in holders else (variable or next(iter(holders), ""))
        outline, edits = definitions.outline(node, value), Edits()
        try:
            with self._writing(value):
                self._replace_values(outline, name or wish, edits)
                self._write_reads(node, edits)
        except _NotYet:
            if isinstance(value, type) and self._busy & set(map(id, type.mro(value)[1:])):
                raise  # Its base class can do without it for now.
            self._by_value.add(key)
            return None
        name = name or self.name_for(wish, value)
        edits = self.redactor.edits(node, edits) | edits
        if isinstance(node, ast.Lambda):
            self.statements.append(f"{name} = {source_text.expression(cell.text, node, edits)}")
        else:
            self.statements.append(source_text.definition(cell.text, node, edits, name))
        self._pending.pop(name, None)
        for path, own in {"": value, **outline.inner}.items():
            self._named.setdefault(id(own), (own, name + path))
        for path, own in outline.later.items():
            try:
                self.statements.append(self.assignment(name + path, own))
            except _NotYet:
                self._later.append((name + path, own))
        return name

    def _source_of(self, value: Any, variable: str) -> tuple[Cell, Definition | ast.Lambda] | None:
        if isinstance(value, type):
            return self._history.class_(value) if value.__module__ == "__main__" else None
        is_cached = hasattr(value, "cache_info") and value.cache_info().currsize
        for own in () if is_cached else functions_in(value):
            is_notebooks = own.__globals__.get("__name__") == "__main__" and not own.__closure__
            if found := is_notebooks and self._history.function(own.__code__):
                node = found[1]
                self.has_lazy_annotations |= bool(own.__code__.co_flags & LAZY_ANNOTATIONS)
                if not getattr(node, "decorator_list", ()):
                    if own is value:
                        return found
                elif self._value_of(getattr(node, "name", "")) is value:
                    return found
        return None

    def _value_of(self, name: str) -> Any:
        return self._values.get(name, self._loader.copy_of(self._notebook.get(name)))

    def _replace_values(self, outline: definitions.Outline, name: str, edits: Edits) -> None:
        for node, path, value in outline.replacements:
            try:
                edits[node] = self.expression(value, name + path)
            except _NotYet:
                if path.endswith((")", "__bases__")):
                    raise
                outline.later[path] = value

    def _write_reads(self, node: ast.AST, edits: Edits) -> None:
        """Write the variables that are read when a definition or an expression runs."""
        for read in definitions.reads(node, edits):
            if read.name in self._values or read.name in self._notebook:
                self._write_needed(read.name, set(), is_called=read.may_be_called)
            elif read.is_required:
                raise _NotYet

    def _write_needed(self, name: str, seen: set[str], *, is_called: bool) -> None:
        """With the globals of what may be called meanwhile, such as a decorator's registry."""
        if name in seen or not (name in self._values or name in self._notebook):
            return
        if name not in self._values:
            self._values[name], self._pending[name] = self._value_of(name), None
        value, is_direct = self._values[name], not seen
        seen.add(name)
        try:
            self._write_variable(name)
        except _NotYet:
            if is_direct and type(value) not in (dict, list, set):
                raise
        if name in self._pending and type(value) in (dict, list, set):
            line = f"{name} = {type(value)()!r}  # It is filled below."
            self.statements += [line] * (line not in self.statements)
        elif type(value) in (dict, list, set, int) and not is_direct:
            self._touched[name] = value
        for function in definitions.called(value, is_called):
            if function.__globals__.get("__name__") == "__main__":
                for kind, attribute, own in definitions.class_state(value):
                    if id(kind) in self._named:
                        self._touched[f"{self._named[id(kind)][1]}.{attribute}"] = own
                for read in sorted(names_in_code(function.__code__).reads):
                    self._write_needed(read, seen, is_called=True)

    def _put_back(self, place: str, value: Any) -> None:
        """The notebook's value has what the definitions added already."""
        text = self.expression(type(value)(value), place)
        if type(value) in (dict, set):
            self.statements += [f"{place}.clear()", f"{place}.update({text})"]
        else:
            self.statements.append(f"{place}{'[:]' * (type(value) is list)} = {text}")
