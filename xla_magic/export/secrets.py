"""Tells which texts are secrets, and has a script read them from the environment instead."""

import ast
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from xla_magic.export import source_text
from xla_magic.export.imports import ScriptImports
from xla_magic.export.literals import quoted
from xla_magic.state.code import facts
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
SHORTEST_PART = 8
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
    """The texts to hide. Each is known by the environment variable that a script reads it from."""

    def __init__(self) -> None:
        self.hidden: dict[str, str] = {}
        """The variable of each secret, by its text."""
        self._inherited: dict[str, str] = {}
        """The same for the environment's other values."""
        self._read: set[str] = set()
        """The variables that the user's code asks for."""

    def learn_environment(self, trees: Sequence[ast.AST]) -> None:
        """A value that the code never asks for may equal a text of the user's by chance."""
        nodes = [node for tree in trees for node in ast.walk(tree)]
        typed = {node.value for node in nodes if isinstance(node, ast.Constant)}
        self._read.update(*map(environment_reads, trees))
        for name, text in os.environ.items():
            if name in _OF_THE_SHELL or len(text) < _SHORTEST:
                continue
            if looks_secret(name, text) and len(text) >= SHORTEST_PART:
                self.hidden[text] = name
            elif name in self._read or (len(text) >= _SURELY_INHERITED and text not in typed):
                self._inherited[text] = name
        for node in nodes:
            self._learn(_named_constants(node))

    def learn_values(self, variables: object) -> None:
        for value in walk.objects([variables], math.inf):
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

    def split(self, text: str, *, is_code: bool = False) -> list[str | Lookup]:
        """Split a text around its secrets.

        What the user typed into code cannot have come from the environment.
        """
        for secret in _SHAPES.findall(text):
            self.add("SECRET", secret)
        names = self.hidden if is_code else self._inherited | self.hidden
        if is_code and names.get(text) == text:  # `api_key = "API_KEY"` is only a placeholder.
            return [text]
        if text in names:
            return [Lookup(names[text])]
        within = []
        for secret, name in names.items():
            is_sought = secret in self.hidden or name in self._read
            if is_sought and len(secret) >= SHORTEST_PART and secret in text:
                within.append(re.escape(secret))
        if not within:
            return [text]
        pieces = re.split(f"({'|'.join(sorted(within, key=len, reverse=True))})", text)
        return [Lookup(names[piece]) if piece in names else piece for piece in pieces if piece]

    def _learn(self, named: Iterable[tuple[object, object]]) -> None:
        for name, text in named:
            if not (isinstance(name, str) and isinstance(text, str)):
                continue
            if looks_secret(name, text):
                self.add(name, text)
            elif len(text) >= _SHORTEST and name.isupper() and os.environ.get(name) == text:
                self._inherited.setdefault(text, name)


def _named_constants(node: ast.AST) -> Iterator[tuple[object, object]]:
    """Give the name and the value of each constant that this node assigns, or passes by name."""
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
        self.secrets: Secrets | None = None
        self._imports = imports
        self.lookups: set[str] = set()
        """The environment variables that the script reads."""

    def expression(self, text: object, *, is_code: bool = False) -> str | None:
        """Write a text that has something to hide as an expression. For all else, give None."""
        if not (self.secrets and type(text) is str):
            return None
        pieces = self.secrets.split(text, is_code=is_code)
        if pieces == [text]:
            return None
        self.lookups.update(part.name for part in pieces if isinstance(part, Lookup))
        environ = f"{self._imports.module('os')}.environ"
        return " + ".join(
            f"{environ}[{quoted(part.name)}]" if isinstance(part, Lookup) else quoted(part)
            for part in pieces
        )

    def code(self, source: str) -> str:
        """Do the same for each string in a piece of code."""
        edits: source_text.TextEdits = {}
        done: set[ast.AST] = set()
        for node in ast.walk(facts.parsed(source)):
            if isinstance(node, ast.JoinedStr | ast.Constant) and node not in done:
                done.update(ast.walk(node))
                pieces: list[Any] = getattr(node, "values", [node])
                texts = [self.expression(piece.value, is_code=True) for piece in pieces]
                if any(texts):
                    pairs = zip(texts, pieces, strict=True)
                    whole = " + ".join(new or ast.unparse(ast.JoinedStr([p])) for new, p in pairs)
                    edits[node] = f"({whole})" if " + " in whole else whole
        return source_text.edited(source, edits)
