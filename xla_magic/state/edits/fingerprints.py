"""Short values that differ once a tensor, an array or an opaque object has changed."""

import ctypes
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

from xla_magic import diagnostics, system
from xla_magic.diagnostics import suppress
from xla_magic.state.edits import kinds, parts
from xla_magic.state.pickle.pickler import Pickler

_PIECE_BYTES = 16 << 20
_SAMPLE_BYTES = 64


@dataclass(frozen=True)
class Fingerprint:
    layout: tuple[Any, ...] = ()
    """The shape and the type of the elements."""
    version: int = 0
    """torch's count of writes. Loading the same weights again changes only this."""
    digest: bytes = b""
    sample: bytes = field(default=b"", compare=False)
    """The first bytes of a trainable tensor."""


def of_data(values: Sequence[Any], *, reads: bool = True) -> list[Fingerprint]:
    """Take the fingerprints of tensors and arrays. Without `reads`, an address stands for data."""
    if not reads:
        return [Fingerprint(*_head(value), b"%d" % _address(value)) for value in values]
    memories = list(map(memory, values))
    prints = []
    for value, data, digest in zip(values, memories, hashes(memories), strict=True):
        is_trainable = data and kinds.is_tensor(value) and value.requires_grad
        sample = bytes(data[:_SAMPLE_BYTES]) if is_trainable and value.is_contiguous() else b""
        prints.append(Fingerprint(*_head(value), digest, sample))
    return prints


def of_pickle(value: object, *, is_passive: bool = False) -> tuple[Fingerprint, list[object]]:
    """Take the fingerprint of an object's pickle, and list the models and definitions within it.

    Those count by their identity alone, since they are followed by themselves. A passive look runs
    none of the user's own pickling methods.
    """
    pickler = _DigestPickler(is_passive)
    try:
        pickler.dump(value)
    except Exception as error:  # A __reduce__ may raise anything.
        # The print differs from that of any state which could be sent. So an object that was sent
        # counts as changed, and the launch warns that the change cannot be pickled.
        diagnostics.note_error(error)
        return Fingerprint(digest=b"unpicklable"), []
    return Fingerprint(digest=b"".join(hashes(pickler.buffers().segments))), pickler.within


def hashes(memories: Sequence[memoryview]) -> list[bytes]:
    """Hash each of these in pieces, so that all threads have work even if one is much larger."""
    if not memories:
        return []
    from xxhash import xxh3_128_digest  # Only the notebook's machine needs to have it.

    if sum(map(len, memories)) <= _PIECE_BYTES:
        return [xxh3_128_digest(data) if data else b"" for data in memories]
    with ThreadPoolExecutor(min(system.cores(), 16)) as pool:
        begun = [pool.map(xxh3_128_digest, _pieces(data)) for data in memories]
        return list(map(b"".join, begun))


def _pieces(data: memoryview) -> list[memoryview]:
    return [data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES)]


def _head(value: Any) -> tuple[tuple[Any, ...], int]:
    """Give the layout and the version."""
    with suppress(RuntimeError, ValueError):  # A lazy parameter has no shape.
        has_version = kinds.is_tensor(value) and not value.is_inference()
        return (value.shape, value.dtype), value._version if has_version else 0
    return (), 0


def _address(value: Any) -> int:
    if not kinds.is_tensor(value):
        return int(value.ctypes.data)
    return int(value.data_ptr()) if _is_readable(value) else 0


def _is_readable(tensor: Any) -> bool:
    """Say whether its memory can be read here. If not, its version shows each write."""
    torch = sys.modules["torch"]
    if torch.nn.parameter.is_lazy(tensor) or not tensor.is_cpu or tensor.is_nested:
        return False
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout is torch.strided and not is_wrapper


def memory(value: Any) -> memoryview:
    """Give the bytes of a buffer, an array, or a tensor that is on the host."""
    if type(value) is memoryview:
        return value
    if not kinds.is_tensor(value):
        if not (value.flags.c_contiguous or value.flags.f_contiguous):
            value = value.copy()
    elif not _is_readable(value):
        return memoryview(b"")
    elif not value.is_contiguous():
        value = value.detach().contiguous()
    if not value.nbytes or not (address := _address(value)):
        return memoryview(b"")
    data = (ctypes.c_char * value.nbytes).from_address(address)
    vars(data)["owner"] = value
    return memoryview(data).cast("B")


class _DigestPickler(Pickler):
    def __init__(self, is_passive: bool) -> None:
        super().__init__({})
        self._is_passive = is_passive
        self.shares_files = True
        self.within: list[object] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        is_definition = issubclass(kind, type) or kind is FunctionType
        if (
            (is_definition and kinds.of(value) is kinds.ObjectKind.PLAIN)
            or kinds.is_model(value)
            or kinds.is_a(kind, "torch.nn", "Parameter")
            or kinds.is_a(kind, "torch.optim", "Optimizer")
        ):
            self.within.append(value)
            return int, (id(value),)
        if self._is_passive and kinds.has_users_pickling(kind):
            state = parts.read_plainly(value)
            attributes = {name: _or_id(part) for name, part in state.attributes.items()}
            return list, (), (attributes, state.items)
        return super().reducer_override(value)


def _or_id(part: object) -> object:
    """A class often has pickling of its own because it holds a lock or a file. Those go by id."""
    if type(part).__module__ in ("_thread", "_io", "threading", "socket", "sqlite3"):
        return id(part)
    return part
