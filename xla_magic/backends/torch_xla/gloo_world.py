"""Moves CPU tensors between ranks over private gloo groups, checking that all ask the same.

Every collective is one exchange of bytes. Each member sends a digest of its call and then its
*row*, which is its tensors joined. So ranks that disagree get an error, where gloo would abort.
"""

import collections
import hashlib
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from xla_magic import phrases
from xla_magic.backends.process_groups import finish, private_group
from xla_magic.integrations.integration import RankServices
from xla_magic.protocol.profiles import Kind

_DIGEST_BYTES = 16
_SUMMED_BY_GLOO = ({torch.float32}, {torch.float64}, {torch.int32}, {torch.int64})
_SMALL_BYTES = 2000
_messages: collections.Counter[tuple[str, str]] = collections.Counter()
"""How many messages this process has sent and received on each channel."""


class CollectiveMismatch(RuntimeError):
    """On a TPU this would hang, or mix up unrelated numbers."""


class Call(NamedTuple):
    operation: str
    members: Sequence[int]
    details: str = ""
    """The arguments that must be the same on every member. For a reduction, its type."""


def gather(rank: RankServices, call: Call, tensors: list[Tensor]) -> list[Sequence[Tensor]]:
    """For each of the tensors, give every member's, in the order of the members.

    For a sum of large tensors, it may give only the total, which needs less traffic.
    """
    row = _join(tensors)
    dtypes = {tensor.dtype for tensor in tensors}
    is_large_sum = call.details == "sum" and len(row) > _SMALL_BYTES and len(call.members) > 1
    with rank.collective(call.members, call.operation):
        if is_large_sum and dtypes in _SUMMED_BY_GLOO:
            exchange(rank, call, b"", tensors)
            work = private_group(rank, call.members).gloo.allreduce([row.view(*dtypes)])
            rank.timed(Kind.DEVICE, lambda: finish(work), [])
            rows = [row]
        else:
            rows = exchange(rank, call, row.numpy(), tensors)
    return list(zip(*(_split(row, tensors) for row in rows), strict=True))


def exchange(rank: RankServices, call: Call, data: Any, tensors: list[Tensor]) -> list[Tensor]:
    """Give each member's bytes, if all have made this call on tensors like these."""
    arguments = filter(None, [*map(_described, tensors), call.details])
    text = f"{call.operation}({', '.join(arguments)})"
    digest = hashlib.blake2b(text.encode(), digest_size=_DIGEST_BYTES).digest()
    group = rank.timed(Kind.PEERS, lambda: private_group(rank, call.members))
    # Once all have met, a wait counts as the device's time, as on a TPU.
    messages = group.exchange(b"".join([digest, data]), Kind.DEVICE)
    if any(message[:_DIGEST_BYTES] != digest for message in messages.values()):
        ours = f"{phrases.shortened(text, 160)} at {rank.place()}"
        sides = collections.defaultdict(list)
        for member, side in group.exchange(ours.encode()).items():
            sides[str(side, "utf-8")].append(member)
        lines = [f"\n  {phrases.ranks(members)}: {side}" for side, members in sides.items()]
        problem = "the ranks entered different collectives, or shapes differ."
        raise CollectiveMismatch(problem + "".join(lines[:8]))
    rows = []
    for member in call.members:
        rows.append(torch.frombuffer(messages[member], dtype=torch.uint8)[_DIGEST_BYTES:])
    return rows


def send(rank: RankServices, channel: int, tensor: Tensor) -> None:
    """A channel names no peer, so the message waits with the controller for its receiver."""
    rank.put(_next_key(rank, "sent", channel), pickle.dumps(tensor))


def receive(rank: RankServices, channel: int, like: Tensor) -> Tensor:
    tensor: Tensor = pickle.loads(rank.get(_next_key(rank, "received", channel), removes=True))
    if (tensor.shape, tensor.dtype) != (like.shape, like.dtype):
        problem = f"brought {_described(tensor)}, but recv expects {_described(like)}"
        raise CollectiveMismatch(f"channel {channel} {problem}.")
    return tensor


def _next_key(rank: RankServices, way: str, channel: int) -> str:
    name = f"{rank.generation()}/channel/{channel}"
    _messages[way, name] += 1
    return f"{name}/{_messages[way, name]}"


def _described(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _join(tensors: Sequence[Tensor]) -> Tensor:
    parts = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors if tensor.numel()]
    return torch.cat(parts) if parts else torch.empty(0, dtype=torch.uint8, device="cpu")


def _split(row: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = row.split([tensor.nbytes for tensor in like])
    return [
        part.clone().view(tensor.dtype).view(tensor.shape) if len(part) else tensor.clone()
        for part, tensor in zip(parts, like, strict=True)
    ]
