"""Sends a cell's results back. After a failure or an interrupt, those that it has set."""

from __future__ import annotations

import itertools

from xla_magic.diagnostics import suppress
from xla_magic.protocol.hosts import Chunk
from xla_magic.protocol.ranks import RETURN_VALUE, Rescued, RescuingAside
from xla_magic.protocol.wire import CHUNK_BYTES
from xla_magic.state import results
from xla_magic.worker.context import RankContext


def sends_outs(rank: RankContext) -> bool:
    """Under SPMD, reading a sharded tensor is a computation that every host must join."""
    return rank.number == rank.job.active[0] or rank.plan.spmd


def asked(rank: RankContext) -> list[str]:
    return [*rank.job.outs * sends_outs(rank), *rank.job.gathers]


def send_results(rank: RankContext, names: list[str]) -> dict[str, str]:
    """Gives the reason for each that is left out."""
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
    """Reading a tensor hangs if it waits for a rank that is gone, so the others go ahead."""
    on_host = _on_host(rank, wanted)
    # A hang would cost kept ranks all that they have.
    must_not_hang = rank.job.keep and rank.plan.device == "tpu" and rank.plan.world_size > 1
    _send_rescued(rank, on_host)
    if not must_not_hang and on_host != wanted:
        _send_rescued(rank, wanted)


def rescue_aside(rank: RankContext) -> None:
    """Call it on another thread, while the cell's waits in native code and takes no interrupt."""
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
    found = {}
    for name in names if rank.job.item >= 0 else ():
        value, label = rank.namespace[name], "result" if name == RETURN_VALUE else name
        parts = itertools.islice(value.items(), 8) if type(value) is dict else [(None, value)]
        for key, part in parts:
            if isinstance(part, int | float) or getattr(part, "shape", None) == ():
                with suppress(TypeError, ValueError, OverflowError):
                    found[label if key is None else f"{label}.{key}"[:60]] = float(part)
    return found
