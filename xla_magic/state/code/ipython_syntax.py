"""Magics and shell escapes in a cell. Only a cell that has them pays for importing IPython."""

from __future__ import annotations

import itertools
import re
from tokenize import TokenInfo

from IPython.core.inputtransformer2 import SystemAssign, TransformerManager


class _ShellAssignment(SystemAssign):
    """Finds `x = !ls`, which IPython 7 misses from Python 3.12 on, where `!` is an operator."""

    @classmethod
    def find(cls, tokens_by_line: list[list[TokenInfo]]) -> _ShellAssignment | None:
        for line in tokens_by_line:
            # Within braces, these tokens are an f-string's `{x = !r}`.
            tokens = itertools.takewhile(lambda token: token.string != "{", line)
            for first, second in itertools.pairwise(tokens):
                if (first.string, second.string) == ("=", "!"):
                    return cls(second.start)
        return None


def rewrite(text: str) -> str:
    manager = TransformerManager()
    manager.token_transformers.append(_ShellAssignment)
    lines = text.splitlines(keepends=True)
    for number, line in enumerate(lines):
        # IPython joins a magic's continued lines; join them here, and leave blank lines behind.
        if re.match(r"\s*([\w, ]+=\s*)?[%!]", line):
            for following in range(number + 1, len(lines)):
                if not lines[number].endswith("\\\n"):
                    break
                lines[number] = f"{lines[number][:-2]} {lines[following]}"
                lines[following] = "\n"
    blank = next((number for number, line in enumerate(lines) if line.strip()), 0)
    return "\n" * blank + str(manager.transform_cell("".join(lines)))
