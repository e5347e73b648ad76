"""Tells which texts are secrets, and has a script read them from the environment instead."""

import ast
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from xla_magic.export.imports import ScriptImports
from xla_magic.export.literals import quoted
from xla_magic.export.source_text import TextEdits
from xla_magic.state.edits import parts, walk

_SURE_NAME = re.compile(
    r"secret|passw|credential|(?<![a-z])pwd|(api|access|private|auth|licen[sc]e)_?key(?!s)", re.I
)
_LIKELY_NAME = re.compile(r"token(?!s|iz)|(?<![a-z])auth(?!or(?!iz))", re.I)
_KEY_NAME = re.compile(r"(?<![a-z])key$", re.I)
_SHAPES = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|(?:sk|xox[a-z]|glpat)-[\w-]{20,}|(?:gh[pousr]|github_pat|KGAT)_\w{20,}"
    r"|AKIA[A-Z0-9]{16}|AIza[\w-]{30,}|ya29\.[\w.-]{20,}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]+)"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(?:-----END [A-Z ]*-----)?"
    r"|(?<=://)[^\s/:@{}]+:[^\s/@{}]+(?=@)"
)
_STORES = ("get_secret", "getpass")
_OF_THE_SHELL = ("PWD", "OLDPWD", "_")
_SHORTEST = 4
_SHORTEST_PART = 8
"""A text of this length is not within another by chance."""
_SURELY_INHERITED = 16
"""A text of this length does not equal a value of the environment by chance."""


class Lookup(NamedTuple):
    """Stands for the value of an environment variable."""

    name: str


def looks_secret(name: str, text: str) -> bool:
    """Judge a text by its name. A tokenizer's `pad_token` and a `sort_key` are no secrets."""
    if _SURE_NAME.search(name):
        return bool(text)
    if not re.fullmatch(r"(?:Bearer |Basic )?[\w.+=][\w.+=/:!@#$%-]{7,}", text):
        return False
    is_random = len(text) >= 16 and bool(re.search(r"\d.*\d.*\d", text))
    return bool(_LIKELY_NAME.search(name) or (_KEY_NAME.search(name) and is_random))


def environment_reads(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Subscript(owner, ast.Constant(str(name)), ast.Load()) | ast.Call(
                owner, [ast.Constant(str(name)), *_]
            ) if re.search(r"\b(environ(\.get|\.pop)?|getenv)$", ast.unparse(owner)):
                names.add(name)
    return names


def store_read(node: ast.expr) -> str | None:
    """Give the name under which Kaggle or Colab is asked for a secret. For a prompt it is empty."""
    for call in (part for part in ast.walk(node) if isinstance(part, ast.Call)):
        called = ast.unparse(call.func)
        if called.endswith((*_STORES, "userdata.get")):
            label = getattr(call.args[0], "value", "") if call.args else ""
            return label if str(label).isidentifier() and "getpass" not in called else ""
    return None


class Secrets:
    def __init__(self) -> None:
        self.hidden: dict[str, str] = {}
        """By its text, the variable that a script is to read each secret from."""
        self._inherited: dict[str, str] = {}
        self._read: set[str] = set()
        self._patterns: dict[bool, re.Pattern[str]] = {}

    def learn_environment(self, trees: Iterable[ast.AST]) -> None:
        """A value that the code never asks for may equal a text of the user's by chance."""
        trees = list(trees)
        read = self._read = {name for tree in trees for name in environment_reads(tree)}
        typed = {node.value for tree in trees for node in _constants(tree)}
        for name, text in os.environ.items():
            if name in _OF_THE_SHELL or len(text) < _SHORTEST:
                continue
            if looks_secret(name, text) and len(text) >= _SHORTEST_PART:
                self.hidden[text] = name
            elif name in read or (len(text) >= _SURELY_INHERITED and text not in typed):
                self._inherited[text] = name
        for tree in trees:
            self._learn(_named_constants(tree))

    def learn_values(self, variables: Mapping[str, object]) -> None:
        self._learn(variables.items())
        for value in walk.objects(variables.values(), math.inf):
            held = parts.read(value)
            self._learn(held.attributes.items())
            if isinstance(held.items, dict):
                self._learn(held.items.items())

    def add(self, name: str, text: str) -> None:
        if text and text not in self.hidden:
            base = name = re.sub(r"\W", "_", name).upper().strip("_") or "SECRET"
            taken = {*self.hidden.values(), *os.environ}
            number = 1
            while name in taken and os.environ.get(name) != text:
                number += 1
                name = f"{base}_{number}"
            self.hidden[text] = name
            self._patterns = {}

    def split(self, text: str, *, is_code: bool = False) -> list[str | Lookup] | None:
        """Split a text around its secrets, or give None if it has none.

        What the user typed into code cannot have come from the environment.
        """
        names = self.hidden if is_code or text in self.hidden else self._inherited
        if text in names:
            return [Lookup(names[text])]
        if len(text) < _SHORTEST_PART:
            return None
        for secret in _SHAPES.findall(text):
            self.add("SECRET", secret)
        first, *rest = self._pattern(is_code).split(text)
        if not rest:
            return None
        names = self._inherited | self.hidden
        pieces = [Lookup(names[text]) if n % 2 else text for n, text in enumerate([first, *rest])]
        return [piece for piece in pieces if piece != ""]

    def long_ones(self) -> dict[str, str]:
        """Give the secrets that cannot be part of another text by chance."""
        return {text: name for text, name in self.hidden.items() if len(text) >= _SHORTEST_PART}

    def _pattern(self, is_code: bool) -> re.Pattern[str]:
        if is_code not in self._patterns:
            texts = list(self.hidden)
            if not is_code:
                texts += [text for text, name in self._inherited.items() if name in self._read]
            long = sorted((text for text in texts if len(text) >= _SHORTEST_PART), key=len)[::-1]
            self._patterns[is_code] = re.compile(f"({'|'.join(map(re.escape, long)) or '(?!)'})")
        return self._patterns[is_code]

    def _learn(self, named: Iterable[tuple[object, object]]) -> None:
        for name, text in named:
            if not (isinstance(name, str) and isinstance(text, str)):
                continue
            if looks_secret(name, text):
                self.add(name, text)
            elif len(text) >= _SHORTEST and name.isupper() and os.environ.get(name) == text:
                self._inherited.setdefault(text, name)


def _constants(tree: ast.AST) -> Iterator[ast.Constant]:
    return (node for node in ast.walk(tree) if isinstance(node, ast.Constant))


def _named_constants(tree: ast.AST) -> Iterator[tuple[object, object]]:
    for node in ast.walk(tree):
        pairs: Iterable[tuple[object, object]] = ()
        match node:
            case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, value):
                pairs = [(getattr(target, "slice", target), value)]
            case ast.keyword(_, value):
                pairs = [(node, value)]
            case ast.Dict(keys, values):
                pairs = zip(keys, values, strict=True)
            case ast.arguments(_, args, _, only, only_defaults, _, defaults):
                pairs = zip([*only, *args[::-1]], [*only_defaults, *defaults[::-1]], strict=False)
        for key, assigned in pairs:
            names = (getattr(key, field, None) for field in ("id", "attr", "arg", "value"))
            if isinstance(assigned, ast.Constant):
                yield next(filter(None, names), None), assigned.value


class Redactor:
    """Has a script read secrets from the environment. It does nothing until given `secrets`."""

    def __init__(self, imports: ScriptImports) -> None:
        self._imports = imports
        self.secrets: Secrets | None = None
        self.lookups: set[str] = set()
        """The environment variables that the script reads."""

    def expression(self, text: object, *, is_code: bool = False) -> str | None:
        """Write a text that has something to hide as an expression. For all else, give None."""
        if not (self.secrets and type(text) is str):
            return None
        if not (pieces := self.secrets.split(text, is_code=is_code)):
            return None
        self.lookups.update(part.name for part in pieces if isinstance(part, Lookup))
        environ = f"{self._imports.module('os')}.environ"
        return " + ".join(
            f"{environ}[{quoted(part.name)}]" if isinstance(part, Lookup) else quoted(part)
            for part in pieces
        )

    def edits(self, tree: ast.AST, left_out: Iterable[ast.AST] = ()) -> TextEdits:
        edits: TextEdits = {}
        skipped = {inner for node in left_out for inner in ast.walk(node)}
        for node in ast.walk(tree):
            if isinstance(node, ast.JoinedStr) and node not in skipped:
                skipped.update(ast.walk(node))
                edits |= self._edit(node, node.values)
            elif isinstance(node, ast.Constant) and node not in skipped:
                edits |= self._edit(node, [node])
        return edits

    def _edit(self, node: ast.expr, parts: list[ast.expr]) -> TextEdits:
        texts = [self.expression(getattr(part, "value", None), is_code=True) for part in parts]
        if not any(texts):
            return {}
        pairs = zip(texts, parts, strict=True)
        whole = " + ".join(text or ast.unparse(ast.JoinedStr([part])) for text, part in pairs)
        return {node: f"({whole})" if " + " in whole else whole}
