"""Makes a rank wait for the others where torch_xla does not: at a barrier, and for a saved file.

All ranks call `xm.save`, but only the *master* writes, and the others return at once. If they then
load the file, they find none, half of one, or the last epoch's. We cannot wait within `xm.save`,
since a cell may call that on one rank alone. So the master announces the start and the end of each
save in the controller's store, and a rank that has skipped a save waits for these in `torch.load`.
"""

import collections
import os
import sys
import threading
from typing import Any

from xla_magic import phrases
from xla_magic.checks import mistakes
from xla_magic.integrations.integration import RankServices, services
from xla_magic.patches.catalog import TORCH, XLA
from xla_magic.patches.patcher import Original
from xla_magic.protocol.profiles import Kind

PRELOADS = [
    "torch_xla.amp",
    "torch_xla.distributed.fsdp",
    "torch_xla.distributed.zero_redundancy_optimizer",
]
_XM = "torch_xla.core.xla_model"
_BARRIER = XLA.patch(
    "make dist.barrier() wait", "torch_xla.distributed.xla_backend", when="torch_xla"
)
_AWAIT_SAVES = "make torch.load wait for the master's xm.save"
_PATIENCE_SECONDS = {"began": 10.0, "ended": 600.0}
"""The waits have limits, since the master may have skipped the call, and be waiting for us."""
_save_counts: collections.Counter[tuple[int, str]] = collections.Counter()
_skipped_saves: dict[tuple[int, str], str] = {}
"""By rank and file, the key under which the master announces the last save that it was left."""


@_BARRIER.wraps("ProcessGroupXla.barrier")
def _wait_for_group(original: Original, group: Any, opts: Any) -> Any:
    """Wait for the group's other ranks. torch_xla's barrier returns at once."""
    import torch
    import torch_xla

    rank = services.rank()
    members = torch.distributed.get_process_group_ranks(group)
    if len(members) == rank.plan.world_size:
        torch_xla.core.xla_model.rendezvous("barrier")
        return original(group, opts)
    # A rendezvous takes all ranks, so a smaller group meets through the controller.
    torch_xla.sync()  # Another member may be waiting in a collective that is pending here.
    own_number = torch.distributed.get_rank()
    with rank.collective(members, "barrier") as count:
        name = f"{rank.generation()}/barrier/{members}/{count}"
        for member in members:
            rank.put(f"{name}/{own_number}/{member}", b"")
        for member in members:
            rank.get(f"{name}/{member}/{own_number}", removes=True)
    return original(group, opts)


@XLA.patch(_AWAIT_SAVES, _XM, when="torch_xla").wraps("save")
def _announce_save(
    original: Original,
    data: Any,
    file_or_path: Any,
    master_only: bool = True,
    global_master: bool = False,
) -> None:
    if not master_only or not isinstance(file_or_path, str | os.PathLike):
        original(data, file_or_path, master_only, global_master)
        return
    rank = services.rank()
    file = _file_name(rank, file_or_path)
    _save_counts[rank.number, file] += 1
    host = "any" if global_master else rank.plan.host
    key = f"save/{host}/{file}/{_save_counts[rank.number, file]}"
    if not sys.modules[_XM].is_master_ordinal(local=not global_master):
        original(data, file_or_path, master_only, global_master)
        _skipped_saves[rank.number, file] = key
        return
    rank.put(f"{key}/began", b"")
    try:
        original(data, file_or_path, master_only, global_master)
    finally:
        rank.put(f"{key}/ended", b"")


@TORCH.patch(_AWAIT_SAVES, "torch", when="torch_xla").wraps("load")
def _await_save(original: Original, f: Any, *args: Any, **kwargs: Any) -> Any:
    if _skipped_saves and isinstance(f, str | os.PathLike):
        rank = services.rank()
        key = _skipped_saves.pop((rank.number, _file_name(rank, f)), None)
        if key and not rank.timed(Kind.PEERS, lambda: _wait_for_master(rank, key)):
            path = phrases.nearby(os.path.abspath(f))
            rank.warn(mistakes.SAVE_AWAITED.warning(path=path, place=rank.place()))
    return original(f, *args, **kwargs)


def _file_name(rank: RankServices, path: Any) -> str:
    """Name a file until all ranks next meet. After that, the master has written it anyway."""
    everyone = phrases.spans(range(rank.plan.world_size))
    meetings = rank.collectives.counts().get(everyone, 0)
    return f"{rank.job.run}/{meetings}/{os.path.abspath(path)!r}"


def _wait_for_master(rank: RankServices, key: str) -> bool:
    """Wait until the master has ended this save, and say whether it did so in time."""
    for stage, seconds in _PATIENCE_SECONDS.items():
        asking = threading.Thread(target=rank.get, args=[f"{key}/{stage}"], daemon=True)
        asking.start()
        asking.join(seconds)
        if asking.is_alive():
            return False
    return True
