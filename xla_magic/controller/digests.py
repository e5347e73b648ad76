"""Compares what the ranks report of their batches and models, to notice silent mistakes."""

from __future__ import annotations

from xla_magic.protocol.ranks import Digest


class DigestComparison:
    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._seen: dict[tuple[str, str], dict[int, str]] = {}

    def add(self, rank: int, digest: Digest) -> str | None:
        """Gives a warning once every rank has spoken, if there is cause for one."""
        by_rank = self._seen.setdefault((digest.kind, digest.name), {})
        by_rank.setdefault(rank, digest.digest)
        if len(by_rank) < self._ranks:
            return None
        are_same = len(set(by_rank.values())) == 1
        if digest.kind == "loader" and are_same:
            return (
                f"Every rank reads the same batches ({digest.name}), so they repeat each other's "
                "work. Give the DataLoader sampler=DistributedSampler(data, world_size, rank)."
            )
        if digest.kind == "model" and not are_same:
            return (
                f"`{digest.name}` differs between the ranks, and --out returns only rank "
                f"{min(by_rank)}'s. Use xm.optimizer_step(optimizer) or DDP, not a plain "
                "optimizer.step(). For FSDP shards, use --gather."
            )
        return None
