"""Sends a cell's results back. After a failure or an interrupt, it rescues those that are set."""

import itertools
from numbers import Real
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.protocol.hosts import Chunk
from xla_magic.protocol.ranks import RETURN_VALUE, Rescued, RescuingAside
from xla_magic.protocol.wire import CHUNK_BYTES
from xla_magic.state import results
from xla_magic.state.edits import kinds
from xla_magic.worker.context import RankContext


def sends_outs(rank: RankContext) -> bool:
    """Under SPMD, reading a sharded tensor is a computation that every host must join."""
    return rank.number == rank.job.active[0] or rank.plan.spmd


def asked(rank: RankContext) -> list[str]:
    return list(rank.job.results if sends_outs(rank) else rank.job.gathers)


def send_results(rank: RankContext, names: list[str]) -> dict[str, str]:
    """Send these variables. For each that could not be sent, give the reason."""
    job = rank.job
    buffers, problems = results.pack(
        names,
        rank.unpickle_context,
        f"{job.run}/{job.item}/{job.attempt}",  # Each attempt defines classes of its own.
        with_identities=rank.number == job.active[0] and bool(job.outs),
    )
    for piece in buffers.pieces(CHUNK_BYTES):
        rank.channel.send(Chunk(bytes(piece)))
    return problems


def rescuable(rank: RankContext) -> list[str]:
    return [name for name in asked(rank) if name in rank.namespace and name != RETURN_VALUE]


def rescue(rank: RankContext, wanted: list[str]) -> None:
    """Send the host's values first, since a tensor hangs if it waits for a rank that is gone."""
    on_host = _on_host(rank, wanted)
    # A hang would cost kept ranks all that they have.
    must_not_hang = rank.job.keep and rank.plan.device == "tpu" and rank.plan.world_size > 1
    _send_rescued(rank, on_host)
    if not must_not_hang and on_host != wanted:
        _send_rescued(rank, wanted)


def rescue_aside(rank: RankContext) -> None:
    """Rescue from another thread, while the cell waits in native code and takes no interrupt."""
    rank.channel.send(RescuingAside(True))
    if rank.is_interruptible and not rank.is_interrupted:
        with suppress(Exception):
            _send_rescued(rank, _on_host(rank, rescuable(rank)))
    rank.channel.send(RescuingAside(False))


def _on_host(rank: RankContext, names: list[str]) -> list[str]:
    return [name for name in names if not results.is_on_device(rank.namespace[name])]


def _send_rescued(rank: RankContext, names: list[str]) -> None:
    if names:
        with suppress(Exception):  # The failure that has been reported is the one that counts.
            problems = send_results(rank, names)
            rank.channel.send(Rescued([name for name in names if name not in problems]))


def numbers(rank: RankContext, names: list[str]) -> dict[str, float]:
    """For the run's scores, give the results that are numbers, and the first few in a dict."""
    cells: dict[str, Any] = {}
    for name in names:
        value = rank.namespace[name]
        label = "result" if name == RETURN_VALUE else name
        if type(value) is dict:
            keys = filter(kinds.is_plain_key, itertools.islice(value, 8))
            cells |= {f"{label}.{key}"[:60]: value[key] for key in keys}
        else:
            cells[label] = value
    row = {}
    for label, value in cells.items():
        with suppress(Exception):  # A score is never worth a result.
            is_data = kinds.of(value) is kinds.ObjectKind.DATA
            if issubclass(type(value), Real) or (is_data and value.shape == ()):
                row[label] = float(value)
    return row
