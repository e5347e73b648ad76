"""Moves CPU tensors between ranks over private gloo groups, checking that all ask the same.

Every collective begins with an exchange of *envelopes* of one size. Each holds a digest of the
call, so ranks that disagree get an error, where gloo would abort. Small tensors travel in the
envelope too, and larger ones in a second exchange. A *row* is one member's tensors, as bytes.
"""

import collections
import contextlib
import functools
import hashlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from xla_magic import phrases
from xla_magic.backends.process_groups import RelayedStore, finish, gloo_group
from xla_magic.protocol.hosts import ProcessPlan
from xla_magic.protocol.profiles import Kind
from xla_magic.protocol.services import CurrentRank

_DIGEST_BYTES = 16
_ENVELOPE_BYTES = 2048
"""The first exchange has a fixed size, since gloo aborts when sizes differ. Small data fit in."""
_SUMMED_BY_GLOO = (torch.float32, torch.float64, torch.int32, torch.int64)
_REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
}


class CollectiveMismatch(RuntimeError):
    """On a TPU this would hang, or mix up unrelated numbers."""


@dataclass(frozen=True)
class Call:
    operation: str
    members: tuple[int, ...]
    details: str = ""
    """The arguments that must be the same on every member."""


class GlooWorld:
    def __init__(self, plan: ProcessPlan, services: CurrentRank) -> None:
        self.rank = plan.rank or 0
        self.size = plan.world_size
        self._address = plan.address
        self._services = services
        self._messages: collections.Counter[tuple[str, str]] = collections.Counter()
        # Never emptied: destroying a group waits for a collective that was abandoned.
        self._groups: dict[str, tuple[Any, RelayedStore]] = {}

    def gather(self, call: Call, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
        """For each of the tensors, give every member's, in the order of the members."""
        with self._entered(call, tensors) as (group, rows):
            if rows is None:
                row = _join(tensors)
                rows = [torch.empty_like(row) for _ in call.members]
                self._transfer(group.allgather([rows], [row]))
        by_rank = dict(zip(sorted(call.members), rows, strict=True))
        by_member = [_split(by_rank[member], tensors) for member in call.members]
        return [list(same) for same in zip(*by_member, strict=True)]

    def reduce(self, call: Call, kind: str, tensors: Sequence[Tensor]) -> list[Tensor]:
        if kind not in _REDUCTIONS:
            raise ValueError(f"The reduce type is one of {', '.join(_REDUCTIONS)}, not {kind!r}.")
        dtypes = {tensor.dtype for tensor in tensors}
        if kind != "sum" or len(dtypes) != 1 or not dtypes <= set(_SUMMED_BY_GLOO):
            return [_fold(kind, same) for same in self.gather(call, tensors)]
        with self._entered(call, tensors) as (group, rows):
            if rows is None:
                flat = _join(tensors).view(*dtypes)
                self._transfer(group.allreduce([flat]))
            else:
                flat = _fold(kind, [row.clone().view(*dtypes) for row in rows])
        return _split(flat.view(torch.uint8), tensors)

    def gather_bytes(self, call: Call, payload: bytes) -> list[bytes]:
        (sizes,) = self.gather(call, [torch.tensor(len(payload))])
        longest = max(map(int, sizes))
        if not longest:
            return [b""] * len(sizes)
        (padded,) = self.gather(call, [_tensor(payload.ljust(longest))])
        return [bytes(row[:size].tolist()) for row, size in zip(padded, sizes, strict=True)]

    def send(self, channel: int, tensor: Tensor) -> None:
        """A channel names no peer, so the message waits with the controller for its receiver."""
        self._services().put(self._next_key("sent", channel), pickle.dumps(tensor))

    def receive(self, channel: int, like: Tensor) -> Tensor:
        data = self._services().get(self._next_key("received", channel), removes=True)
        tensor: Tensor = pickle.loads(data)
        if (tensor.shape, tensor.dtype) != (like.shape, like.dtype):
            raise CollectiveMismatch(
                f"channel {channel} brought {_described(tensor)}, "
                f"but recv expects {_described(like)}."
            )
        return tensor

    def _next_key(self, way: str, channel: int) -> str:
        name = f"{self._services().generation()}/channel/{channel}"
        self._messages[way, name] += 1
        return f"{name}/{self._messages[way, name]}"

    @contextlib.contextmanager
    def _entered(self, call: Call, tensors: Sequence[Tensor]) -> Iterator[tuple[Any, Any]]:
        """Meet the other members. Give the group, and their rows if those fit the envelopes."""
        if len(call.members) == 1:
            yield None, _join(tensors)[None]
            return
        arguments = filter(None, [*map(_described, tensors), call.details])
        text = f"{call.operation}({', '.join(arguments)})"
        digest = _tensor(hashlib.blake2b(text.encode(), digest_size=_DIGEST_BYTES).digest())
        end = _DIGEST_BYTES + sum(tensor.nbytes for tensor in tensors)
        outgoing = torch.zeros(len(call.members), _ENVELOPE_BYTES, dtype=torch.uint8, device="cpu")
        outgoing[:, :_DIGEST_BYTES] = digest
        if end <= _ENVELOPE_BYTES:
            outgoing[:, _DIGEST_BYTES:end] = _join(tensors)
        incoming = torch.empty_like(outgoing)
        with self._services().collective(call.members, call.operation) as number:
            group, store = self._services().timed(Kind.PEERS, lambda: self._group(call.members))
            meeting = group.alltoall_base(incoming, outgoing, [], [])
            self._services().timed(Kind.PEERS, lambda: finish(meeting))
            if not bool((incoming[:, :_DIGEST_BYTES] == digest).all()):
                raise CollectiveMismatch(self._disagreement(store, number, call, text))
            yield group, incoming[:, _DIGEST_BYTES:end] if end <= _ENVELOPE_BYTES else None

    def _transfer(self, work: Any) -> None:
        """Wait for data, once all ranks have met. It counts as the device's time, as on a TPU."""
        self._services().timed(Kind.DEVICE, lambda: finish(work), [])

    def _group(self, members: Sequence[int]) -> tuple[Any, RelayedStore]:
        name = f"{self._services().generation()}/{phrases.spans(members)}"
        if name not in self._groups:
            store = RelayedStore(self._services, name)
            group = gloo_group(store, self.rank, members, self._address)
            self._groups[name] = group, store
        return self._groups[name]

    def _disagreement(self, store: RelayedStore, number: int, call: Call, text: str) -> str:
        ours = f"{phrases.shortened(text, 160)} at {self._services().place()}"
        store.set(f"call/{number}/{self.rank}", ours)
        sides: dict[str, list[int]] = {}
        for member in sorted(call.members):
            sides.setdefault(store.get(f"call/{number}/{member}").decode(), []).append(member)
        lines = [f"  {phrases.ranks(ranks)}: {side}" for side, ranks in sides.items()]
        return "\n".join(["the ranks entered different collectives, or shapes differ.", *lines[:8]])


def _described(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _fold(kind: str, same: Sequence[Tensor]) -> Tensor:
    return functools.reduce(_REDUCTIONS[kind], same)


def _tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _join(tensors: Sequence[Tensor]) -> Tensor:
    parts = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in tensors if tensor.numel()]
    return torch.cat(parts) if parts else torch.empty(0, dtype=torch.uint8, device="cpu")


def _split(raw: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    parts = raw.split([tensor.nbytes for tensor in like])
    return [
        part.clone().view(tensor.dtype).view(tensor.shape) if len(part) else tensor.clone()
        for part, tensor in zip(parts, like, strict=True)
    ]
