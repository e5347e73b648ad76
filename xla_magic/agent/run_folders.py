"""Serves the folder of a detached run whose controller is on this host."""

from __future__ import annotations

from pathlib import Path

from xla_magic.protocol.hosts import FolderPiece, ReadFolder, Reply
from xla_magic.store import folders

_MOST_BYTES = 16 << 20


def serve(request: ReadFolder) -> tuple[list[FolderPiece], Reply]:
    directory = Path(request.folder)
    is_live = folders.is_live(directory)
    if request.stops and is_live:
        folders.request_stop(directory)
    if request.removes and not is_live:
        folders.remove(directory)
    if request.sizes is None:
        return [], Reply()
    # The record is measured first and sent last, so that it never names a file that is not there.
    events = directory / folders.EVENTS
    sizes = {folders.EVENTS: events.stat().st_size} if events.exists() else {}
    for path in folders.our_files(directory):
        if path.suffix != ".partial" and path.name not in (folders.STOP, folders.DETACHED):
            sizes.setdefault(str(path.relative_to(directory)), -1)
    pieces, room = [], _MOST_BYTES
    for name, size in reversed(sizes.items()):
        try:
            with open(directory / name, "rb") as file:
                size = file.seek(0, 2) if size < 0 else size
                has = request.sizes.get(name)
                is_rewritten = name == folders.PULSES or (has or 0) > size
                start = file.seek(0 if is_rewritten or has is None else has)
                data = file.read(min(size - start, room))
        except FileNotFoundError:
            continue
        if data or has is None:
            pieces.append(FolderPiece(name, start, data))
        if not (room := room - len(data)):
            return pieces, Reply(ReadFolder.MORE)
    return pieces, Reply(ReadFolder.LIVE if is_live else "")
