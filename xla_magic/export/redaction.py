"""Puts a read of the environment in the place of each secret, in values and in code."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from xla_magic.export.imports import ScriptImports
from xla_magic.export.literals import quoted
from xla_magic.export.secrets import Lookup, Secrets
from xla_magic.export.source_text import Edits


class Redactor:
    """It changes nothing until it has been given `secrets`."""

    def __init__(self, imports: ScriptImports) -> None:
        self._imports = imports
        self.secrets: Secrets | None = None
        self.lookups: set[str] = set()
        """The environment variables that the script reads."""

    def expression(self, text: object, *, is_code: bool = False) -> str | None:
        """None unless it is a text that has something to hide."""
        if not (self.secrets and type(text) is str):
            return None
        if not (pieces := self.secrets.split(text, is_code=is_code)):
            return None
        self.lookups.update(own.name for own in pieces if isinstance(own, Lookup))
        environ = f"{self._imports.module('os')}.environ"
        return " + ".join(
            f"{environ}[{quoted(own.name)}]" if isinstance(own, Lookup) else quoted(own)
            for own in pieces
        )

    def edits(self, tree: ast.AST, left_out: Iterable[ast.AST] = ()) -> Edits:
        edits: Edits = {}
        skipped = {own for node in left_out for own in ast.walk(node)}
        for node in ast.walk(tree):
            if isinstance(node, ast.JoinedStr) and node not in skipped:
                skipped.update(ast.walk(node))
                edits |= self._edit(node, node.values)
            elif isinstance(node, ast.Constant) and node not in skipped:
                edits |= self._edit(node, [node])
        return edits

    def _edit(self, node: ast.expr, parts: list[ast.expr]) -> Edits:
        texts = [self.expression(getattr(own, "value", None), is_code=True) for own in parts]
        if not any(texts):
            return {}
        pairs = zip(texts, parts, strict=True)
        whole = " + ".join(text or ast.unparse(ast.JoinedStr([own])) for text, own in pairs)
        return {node: f"({whole})" if " + " in whole else whole}
