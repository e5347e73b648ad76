"""Files on a disk or in a bucket, and tensors in the format of torch.distributed.checkpoint.

In that format, a data file is a row of `torch.save` outputs, and `.metadata` says where each lies.
torch's own writer needs a process group, and its reader raises alike for damaged bytes and for a
store that does not answer. So the format is written and read here.
"""

import contextlib
import ctypes
import hashlib
import io
import os
import pickle
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import fsspec
import torch
from torch import Tensor
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from xla_magic import diagnostics, phrases
from xla_magic.checkpoint.contents.tensors import Piece
from xla_magic.errors import UsageError
from xla_magic.worker.coordination.peers import Peers

T = TypeVar("T")
RETRY_SECONDS = (0.2, 1.0, 3.0)


class Incomplete(Exception):
    """A save was not written to its end."""


class Damaged(Exception):
    """The store has answered, and its bytes are not those that were written."""


class StoreFailed(Exception):
    """The store has not answered, or has refused."""


_BY_GRAVITY = (Incomplete, Damaged, StoreFailed, UsageError)


@contextlib.contextmanager
def together(peers: Peers) -> Iterator[None]:
    """Surround a step that all ranks take. If it fails on any, all raise the gravest error."""
    failure = None
    try:
        yield
    except Exception as error:  # Each kind of store has errors of its own.
        diagnostics.note_error(error)
        if type(error) in _BY_GRAVITY:
            failure = _BY_GRAVITY.index(type(error)), str(error)
        else:
            failure = _BY_GRAVITY.index(StoreFailed), _first_line(error)
    if failures := list(filter(None, peers.exchange(failure).values())):
        gravity, text = max(failures)
        raise _BY_GRAVITY[gravity](text)


class Store:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/") if "://" in url else os.path.realpath(os.path.expanduser(url))
        self.name = re.sub("//[^/]*:[^/]*@", "//", phrases.nearby(self.url))  # It has no password.
        try:
            self._root = fsspec.core.url_to_fs(self.url)[1]
        except (ImportError, ValueError) as error:
            raise UsageError(f"Checkpoint cannot open {self.name}: {error}") from None

    @property
    def _files(self) -> Any:
        """fsspec gives each thread its own connection. Listings that it has cached may be stale."""
        files = fsspec.core.url_to_fs(self.url)[0]
        files.invalidate_cache()
        return files

    def names(self, folder: str = "") -> list[str]:
        """List a folder. fsspec's `exists` and `isdir` would take an error for absence."""
        try:
            paths = _retry(lambda: self._files.ls(f"{self._root}/{folder}", detail=False))
        except FileNotFoundError:
            return []
        return [os.path.basename(path.rstrip("/")) for path in paths]

    def read(self, path: str) -> bytes:
        return bytes(_retry(lambda: self._files.cat_file(f"{self._root}/{path}")))

    def write(self, path: str, data: bytes) -> None:
        with self._create(path) as file:
            file.write(data)

    def write_at_once(self, path: str, data: bytes) -> None:
        self.write(f"{path}.partial", data)
        self._files.mv(f"{self._root}/{path}.partial", f"{self._root}/{path}")

    def make_folder(self, folder: str = "") -> None:
        self._files.makedirs(f"{self._root}/{folder}".rstrip("/"), exist_ok=True)

    def remove(self, path: str) -> None:
        with diagnostics.suppress(Exception):  # What stays behind is removed another time.
            self._files.rm(f"{self._root}/{path}", recursive=True)

    def write_pieces(self, path: str, pieces: Mapping[Piece, Tensor]) -> list[tuple[Any, ...]]:
        """Write a data file, and give its rows for `write_index` as plain values."""
        rows = []
        with self._create(path) as file:
            for (key, start), tensor in pieces.items():
                offset = file.tell()
                torch.save(tensor, file)
                location = (os.path.basename(path), offset, file.tell() - offset)
                dtype = str(tensor.dtype).removeprefix("torch.")
                rows.append((key, start or (0,) * tensor.ndim, list(tensor.shape), dtype, location))
        return rows

    def write_index(self, folder: str, rows: Iterable[Any], names: Collection[str]) -> None:
        """Write `.metadata`. torch's converters will nest the keys under the objects' `names`."""
        index: Any = dcp.Metadata({}, planner_data={}, storage_data={})
        for key, start, size, dtype, location in rows:
            properties = dcp.TensorProperties(getattr(torch, dtype))
            empty = dcp.TensorStorageMetadata(properties, torch.Size([0] * len(size)), [])
            tensor = index.state_dict_metadata.setdefault(key, empty)
            tensor.chunks.append(dcp.ChunkStorageMetadata(torch.Size(start), torch.Size(size)))
            tensor.size = torch.Size(map(max, tensor.size, map(sum, zip(start, size, strict=True))))
            index.storage_data[dcp.MetadataIndex(key, start)] = _StorageInfo(*location)
            name, _, rest = key.partition(".")
            index.planner_data[key] = (name, rest) if rest and name in names else (key,)
        self.write(f"{folder}/.metadata", pickle.dumps(index))

    def read_pieces(self, folder: str, digests: Mapping[Piece, str]) -> dict[Piece, Tensor]:
        packed_index = self.read(f"{folder}/.metadata")
        by_file: dict[str, list[tuple[int, int, Piece]]] = {}
        with parsing():
            index = pickle.loads(packed_index)
            for key, start in digests:
                origin = (0,) * len(index.state_dict_metadata[key].size)
                location = index.storage_data[dcp.MetadataIndex(key, start or origin)]
                row = location.offset, location.length, (key, start)
                by_file.setdefault(location.relative_path, []).append(row)

        def read_files() -> Iterator[tuple[Piece, Tensor]]:
            for name, rows in by_file.items():
                with self._files.open(f"{self._root}/{folder}/{name}") as file:
                    for offset, length, piece in sorted(rows):
                        file.seek(offset)
                        yield piece, _checked(file.read(length), digests[piece], piece[0])

        return _retry(lambda: dict(read_files()))

    @contextlib.contextmanager
    def _create(self, path: str) -> Iterator[Any]:
        with self._files.open(f"{self._root}/{path}", "wb") as file:
            yield file
            if "://" not in self.url:
                file.flush()
                os.fsync(file.fileno())


def digest(tensor: Tensor) -> str:
    dense = tensor.contiguous()
    hasher = hashlib.sha256(f"{dense.dtype}{list(dense.shape)}".encode())
    if dense.nbytes:
        hasher.update((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
    return hasher.hexdigest()[:32]


@contextlib.contextmanager
def parsing() -> Iterator[None]:
    """Surround code that parses bytes in memory, where damage can raise anything."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or "can't allocate memory" in str(error):
            raise
        raise damaged(error) from None


def damaged(error: Exception) -> Damaged:
    return Damaged(f"is damaged ({phrases.shortened(_first_line(error), 100)})")


def _first_line(error: BaseException) -> str:
    """Prefer the system's own error, since torch.save hides a full disk behind another."""
    link: BaseException | None = error
    while link and not (isinstance(link, OSError) and link.strerror):
        link = link.__context__
    text = link.strerror if isinstance(link, OSError) else str(error)
    return (text or type(error).__name__).partition("\n")[0].rstrip(".")


def _checked(data: bytes, expected_digest: str, key: str) -> Tensor:
    with parsing():
        tensor: Tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        if digest(tensor) != expected_digest:
            raise ValueError(f"{key} has changed since it was written")
    return tensor


def _retry(read: Callable[[], T]) -> T:
    for pause in RETRY_SECONDS:
        try:
            return read()
        except (Damaged, FileNotFoundError, PermissionError):
            raise
        except Exception as error:  # Each kind of store has errors of its own.
            diagnostics.note_error(error)
            time.sleep(pause)
    return read()
