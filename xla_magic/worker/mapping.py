"""xla_magic.map: shares the calls of a function among the ranks.

The items are cut into batches, which the ranks take in turn. With 7 items, batches of 2 and two
ranks, rank 0 takes [0, 1] and [4, 5], and rank 1 takes [2, 3] and [6, 6]. The last item fills a
short batch, so that XLA compiles one graph.
"""

import math
import reprlib
import sys
from collections.abc import Callable, Mapping, Sized
from typing import Any

from xla_magic.checks import samples
from xla_magic.integrations.bars import make_bar
from xla_magic.worker import context
from xla_magic.worker.coordination.peers import Peers
from xla_magic.worker.frontend.progress import Progress


def map(fn: Callable[[Any], Any], items: Any, batch_size: int | None = None) -> list[Any]:
    """Share the items among the ranks, and give every rank all results of `fn`, in order.

    Call it on every rank, with the same items. Tensors in the results are on the CPU.

    Args:
        items: A list or other iterable, a data set, tensor, array or frame, or a dict of columns.
        batch_size: With it, `fn` takes this many items at a time, and gives a result for each: as
            a tensor, an array or a list, or a dict or tuple of these.
    """
    if not callable(fn) or isinstance(items, str | bytes):
        raise TypeError("map() takes a function and then a list of items, as in map(embed, texts).")
    if batch_size is not None and not (hasattr(batch_size, "__index__") and batch_size > 0):
        raise ValueError(f"map() needs a batch_size of 1 or more, not {batch_size!r}.")
    if isinstance(items, tuple) or not (isinstance(items, Sized) and hasattr(items, "__getitem__")):
        items = list(items)
    count = _count(items)
    team = _meet(items, count)
    size = batch_size or 1
    stride = size * len(team.members)
    # With batches, all ranks make as many calls, so that `fn` may run a sharded model.
    end = math.ceil(count / stride) * stride if batch_size else count
    starts = range(team.members.index(team.rank) * size, end, stride)
    outputs: list[Any] = []

    def read_bar(_: object = None) -> list[Any]:
        return [make_bar("map", len(outputs), len(starts), None)]

    progress = context.hook(Progress)
    if progress:
        progress.bars.opened(read_bar, read_bar)
    for start in starts:
        outputs.append(_call(fn, items, start, batch_size))
    if progress:
        progress.bars.closed(read_bar, read_bar)
    shares = list(team.exchange(outputs).values())
    results = []
    for index in range(count):
        turn, place = divmod(index, stride)
        output = shares[place // size][turn]
        results.append(_row(output, place % size) if batch_size else output)
    return results


def _meet(items: Any, count: int) -> Peers:
    """Find the ranks that share the work. Under SPMD, all hosts must run the same graphs."""
    rank = context.find_unforked()
    if rank is None or rank.plan.spmd:
        return Peers()
    rank.runtime.flush(is_users=True)
    team = Peers("xla_magic.map")
    identity = count, samples.digest(samples.leaves(items)[:16])
    if len(set(team.exchange(identity).values())) > 1:
        raise ValueError("map() got other items on each rank. Give every rank all, in one order.")
    return team


def _call(fn: Callable[[Any], Any], items: Any, start: int, batch_size: int | None) -> Any:
    last = _count(items) - 1
    indices = [min(index, last) for index in range(start, start + (batch_size or 1))]
    argument = None
    try:
        argument = _batch(items, indices) if batch_size else _row(items, start)
        output = fn(argument)
        if rank := context.find_unforked():
            rank.runtime.flush(is_users=True)
        output = on_cpu(output)
        if batch_size and _count(output) != batch_size:
            raise ValueError(f"map() got {_count(output)} results for a batch of {batch_size}.")
        return output
    except Exception as error:
        which = f"item {indices[0]}"
        if indices[-1] > indices[0]:
            which = f"items {indices[0]} to {indices[-1]}"
        note = f"map() was at {which}: {reprlib.repr(argument)}"
        vars(error).setdefault("__notes__", []).append(note)
        raise


def on_cpu(value: Any) -> Any:
    """Move the tensors within a value, also those in a model's output, to the CPU."""
    torch = sys.modules.get("torch")
    if torch is None:
        return value
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda part: part.detach().cpu(), value)


def _count(rows: Any) -> int:
    """Count the rows of the items, or of a batch's results. A dict or a tuple holds columns."""
    if isinstance(rows, Mapping):
        return _count(tuple(rows.values()))
    if isinstance(rows, tuple):
        lengths = {_count(column) for column in rows}
        if len(lengths) > 1:
            raise ValueError(f"map() needs columns of one length, and got {sorted(lengths)}.")
        return max(lengths, default=0)
    if isinstance(rows, str) or not isinstance(rows, Sized) or getattr(rows, "ndim", 1) == 0:
        raise TypeError(f"map() needs a value for each item, and got one: {reprlib.repr(rows)}.")
    return len(rows)


def by_column(function: Callable[..., Any], *tables: Any) -> Any:
    """Call `function` with each column of these tables. A dict or a tuple holds columns."""
    if isinstance(tables[0], Mapping):
        return {key: by_column(function, *(table[key] for table in tables)) for key in tables[0]}
    if isinstance(tables[0], tuple):
        return tuple(by_column(function, *columns) for columns in zip(*tables, strict=True))
    return function(*tables)


def _row(table: Any, index: int | list[int]) -> Any:
    return by_column(lambda rows: (rows.iloc if hasattr(rows, "iloc") else rows)[index], table)


def _batch(table: Any, indices: list[int]) -> Any:
    if isinstance(table, Mapping | tuple):
        return by_column(lambda rows: _batch(rows, indices), table)
    return _row(table, indices) if hasattr(table, "ndim") else [table[n] for n in indices]
