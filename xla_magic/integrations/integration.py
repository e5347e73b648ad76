"""What a library's file can say about it. Everything is optional."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xla_magic.integrations.bars import CurrentBars
from xla_magic.patches.patcher import Patcher
from xla_magic.protocol.services import BeginTraining, CurrentRank, Exchange, Log

Reduced = tuple[Any, ...]
"""How to rebuild an object, in the form that `__reduce__` gives."""


class LibrarySetting(NamedTuple):
    """Something that a notebook sets by calling a library, and that its ranks should have too.

    Both functions get the module. `read` gives None if there is nothing to carry.
    """

    module: str
    read: Callable[[Any], object]
    write: Callable[[Any, Any], object]


def _do_nothing(*_: object) -> None:
    pass


@dataclass(frozen=True, kw_only=True)
class Integration:
    preloads: tuple[str, ...] = ()
    """A fork server may import these ahead. They are slow, and open no device and no thread."""
    settings: Mapping[str, LibrarySetting] = field(default_factory=dict)
    """Side files store these under their names, so a name never changes."""
    has_all_settings: tuple[str, ...] = ()
    """A call into one of these packages changes nothing that `settings` does not carry."""
    opaque_packages: tuple[str, ...] = ()
    """Only a pickle shows the state of their objects. The attributes include caches."""
    one_rank_classes: tuple[str, ...] = ()
    """These record the number of ranks when they are made, so the notebook's are refused."""
    advice: tuple[tuple[str, str], ...] = ()
    """Each is a pattern for an error's text, and what to do about that error."""
    reduce: Callable[[Any], Reduced | None] = _do_nothing
    """It pickles the objects whose own pickle would lose something."""

    adapt: Callable[[Patcher, CurrentRank], None] = _do_nothing
    """This and the following apply the library's patches, once, in the fork server."""
    adapt_to_xla: Callable[[Patcher, CurrentRank], None] = _do_nothing
    adapt_to_torch_tpu: Callable[[Patcher, CurrentRank], None] = _do_nothing
    watch: Callable[[Patcher, CurrentRank], None] = _do_nothing
    """It serves a warning, so --no-monitor leaves it out."""
    show_bars: Callable[[Patcher, CurrentBars], None] = _do_nothing
    follow_trainer: Callable[[Patcher, BeginTraining, Log], None] = _do_nothing
    join_ranks: Callable[[Patcher, CurrentRank, Exchange], None] = _do_nothing
    """It makes the library combine what the ranks have computed."""


def is_a(kind: type, module: str, name: str) -> bool:
    """Say whether a class derives from a library's, without importing that library."""
    base = getattr(sys.modules.get(module), name, None)
    return isinstance(base, type) and issubclass(kind, base)


def set_attributes(owner: object, values: Mapping[str, object]) -> None:
    for name, value in values.items():
        setattr(owner, name, value)
