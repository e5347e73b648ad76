"""Objects that record the number of ranks when they are made. In the notebook, that is 1.

Each is rebuilt for its rank or refused, because as it is it would train wrongly in silence.
"""

import functools
import importlib
import os
import tempfile
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.integrations import registry
from xla_magic.integrations.integration import Reduced
from xla_magic.state.pickle import unpickling

_SAMPLER = "torch.DistributedSampler"
_REFUSED = {*registry.ONE_RANK_CLASSES, "xla_magic.Checkpoint", _SAMPLER}
_OWN_ATTRIBUTES = {
    _SAMPLER: ("rank", "num_replicas", "num_samples", "total_size"),
    "torch_xla.MpDeviceLoader": ("_parallel_loader",),
    "torch_xla.MpModelWrapper": ("_lock",),
    "torch_xla.MpSerialExecutor": ("_lock",),
}


class BuiltInKernel(Exception):
    """The value cannot be made right for a rank."""


def per_rank(value: object) -> tuple[str, ...]:
    """Name the attributes that each rank has for itself."""
    kind: type = type(value)
    return _OWN_ATTRIBUTES.get(_lineage(kind)[0], ())


def reduce_for_rank(value: Any) -> Reduced | None:
    kind: type = type(value)
    lineage = _lineage(kind)
    if lineage[0] == _SAMPLER:
        return _sampler, (value.dataset, value.shuffle, value.seed, value.drop_last, value.epoch)
    if not _REFUSED.isdisjoint(lineage):
        raise BuiltInKernel(kind.__name__)
    if "torch_xla.Mesh" in lineage:
        return _mesh, (kind, vars(value))
    if lineage[0] == "torch_xla.MpDeviceLoader":
        state = {**vars(value), "_parallel_loader": None}
        return object.__new__, (kind,), state
    if lineage[0] in ("torch_xla.MpModelWrapper", "torch_xla.MpSerialExecutor"):
        state = {**vars(value), "_lock": HostLock(f"{os.getpid()}-{id(value)}")}
        return object.__new__, (kind,), state
    return None


@functools.lru_cache(maxsize=1024)
def _lineage(kind: type) -> tuple[str, ...]:
    """Name a class and its bases by their packages, as in `torch.DistributedSampler`."""
    bases = type.mro(kind) if not issubclass(kind, type) else [type]
    return tuple(f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in bases)


def _sampler(dataset: Any, shuffle: bool, seed: int, drop_last: bool, epoch: int) -> Any:
    from torch.utils.data import DistributedSampler

    here = unpickling.current()
    sampler: Any = DistributedSampler(dataset, here.world_size, here.rank, shuffle, seed, drop_last)
    sampler.set_epoch(epoch)
    return sampler


def _mesh(kind: type, attributes: dict[str, Any]) -> Any:
    mesh: Any = object.__new__(kind)
    vars(mesh).update(attributes)
    devices = importlib.import_module("torch_xla.runtime").global_runtime_device_count()
    if mesh.size() != devices:
        raise ValueError(
            f"This mesh was made in the notebook, for {mesh.size()} device(s), but the cell has "
            f"{devices}. Make the mesh in the %%xla_spawn --spmd cell."
        )
    return mesh


class HostLock:
    """Stands for a multiprocessing lock, which only a fork of the kernel could share."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        import fcntl

        path = os.path.join(tempfile.gettempdir(), f"xla-magic-{os.getuid()}-{self._name}.lock")
        self._descriptor = os.open(path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            os.close(vars(self).pop("_descriptor"))
