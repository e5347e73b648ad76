"""Tab completion of the magics' flags and their values."""

from __future__ import annotations

from typing import Any

from xla_magic.ipython.magics import FLAGS as KNOWN
from xla_magic.options.flags import FLAGS


def complete(shell: Any, event: Any) -> list[str]:
    before = event.text_until_cursor.removesuffix(event.symbol).split()
    flag = FLAGS.get(before[-1].removeprefix("--").rstrip("=") if before else "")
    variables = (name for name in shell.user_ns if name not in shell.user_ns_hidden)
    values = flag.type.completions(variables) if flag and not event.symbol.startswith("-") else []
    return values or [f"--{name}" for name in KNOWN.get(event.command, ())]
