"""Makes Options from a magic's line, or from the arguments of spawn()."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.options import words
from xla_magic.options.flags import FLAGS, Options

_FLAG = re.compile(r"(--?|[–—])([^\W\d][\w-]*)(?:=(.*))?", re.DOTALL)


def group(
    line: str, known: Collection[str], magic: str
) -> tuple[list[str], list[tuple[str, list[str]]]]:
    """Split a line into the words before any flag, and each flag with its words, unexpanded."""
    loose: list[str] = []
    groups: list[tuple[str, list[str]]] = []
    with_short = [flag for flag in FLAGS.values() if flag.short and flag.name in known]
    for word in words.split(line):
        for flag in with_short:
            word = re.sub(rf"^-{flag.short}(?:=|(?=[\d$])|$)", f"--{flag.name}=", word)
        match = _FLAG.fullmatch(word)
        if not match:
            (groups[-1][1] if groups else loose).append(word)
            continue
        dashes, name, value = match.groups()
        if dashes != "--" or name not in known:
            near = phrases.suggestion(name, known, prefix="--")
            raise UsageError(f"Unknown flag {dashes}{name}.{near or f' See {magic}?'}")
        groups.append((name, [value] if value else []))
    return loose, groups


def from_line(line: str, namespace: Mapping[str, Any]) -> Options:
    loose, groups = group(line, FLAGS, "%%xla_spawn")
    if loose:
        hint = f"Did you mean --nprocs {loose[0]}?" if loose[0].isdecimal() else "See %%xla_spawn?"
        raise UsageError(f"{loose[0]!r} belongs to no flag. {hint}")
    values: dict[str, Any] = {}
    for name, raw in groups:
        flag = FLAGS[name]
        value = flag.type.parse(f"--{name}", raw, namespace)
        if flag.option in values:
            value = flag.type.merge(f"--{name}", values[flag.option], value)
        values[flag.option] = value
    return Options(**values)


def from_arguments(given: Mapping[str, Any]) -> Options:
    by_option = {flag.option: flag for flag in FLAGS.values()}
    values = {}
    for name, value in given.items():
        flag = by_option.get(name) or FLAGS.get(name)
        if flag is None:
            raise UsageError(f"spawn() has no option {name}.{phrases.suggestion(name, by_option)}")
        if value is not None:
            values[flag.option] = value
    return Options(**values)
