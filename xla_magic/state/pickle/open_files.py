"""Pickling for files that are open for both reading and writing. cloudpickle makes a copy."""

import io
import os
from typing import IO, Any

from xla_magic.diagnostics import suppress
from xla_magic.integrations.integration import Reduced
from xla_magic.state.pickle import unpickling


def is_two_way(value: Any) -> bool:
    is_file = type(value) is io.TextIOWrapper or type(value) is io.BufferedRandom
    return is_file and not value.closed and "+" in getattr(value, "mode", "")


def reduce(file: Any) -> Reduced | None:
    """Pickle it for a rank on this machine. Give None if it has no name by which to open it."""
    file.flush()
    here = os.fstat(file.fileno())
    with suppress(OSError, TypeError):
        link = f"/proc/self/fd/{file.fileno()}"  # The name may be from before a %cd.
        path = os.path.realpath(link if os.path.exists(link) else file.name)
        if os.path.samestat(os.stat(path), here):
            text = {name: getattr(file, name, None) for name in ("encoding", "errors")}
            return _reopen, (path, file.mode, file.tell(), is_at_end(file), text)
    return None


def is_at_end(file: IO[Any]) -> bool:
    return file.tell() >= os.fstat(file.fileno()).st_size


def catch_up(file: IO[Any], position: int) -> None:
    """The notebook's next write goes after the ranks', unless it has moved on by itself."""
    with suppress(OSError, ValueError):
        if file.tell() == position:
            file.seek(0, os.SEEK_END)


def _reopen(path: str, mode: str, position: int, is_at_end: bool, text: dict[str, Any]) -> Any:
    # Several ranks that write at the same position would overwrite each other.
    appends = "a" in mode or (is_at_end and unpickling.current().world_size > 1)
    new_mode = "a+" if appends else "r+"
    if "b" in mode:
        new_mode += "b"
    file = open(path, new_mode, **text)  # noqa: SIM115
    if is_at_end:
        file.seek(0, os.SEEK_END)
    else:
        file.seek(position)
    return file
