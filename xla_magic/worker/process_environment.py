"""Gives a rank the notebook's environment, directory and import path, and torchrun's variables."""

from __future__ import annotations

import importlib
import os
import sys
import time

from xla_magic import origins, system
from xla_magic.backends.runtime import RankDevice
from xla_magic.protocol.forks import Fork
from xla_magic.protocol.hosts import Environment, ProcessPlan
from xla_magic.protocol.ranks import Job

_applied = Environment({}, "", [])
_files: dict[str, tuple[str, float]] = {}
_noted = 0


def enter(fork: Fork) -> None:
    import torch

    global _applied
    _applied = fork.environment
    wanted = {**_applied.env, **fork.writes, **fork.plan.env}
    for name in {*os.environ, *wanted}:
        _set(name, wanted.get(name))
    os.chdir(_applied.cwd)
    sys.path[:] = _applied.path
    # A .pyc file is trusted by size and whole seconds, which would hide a quick edit.
    sys.dont_write_bytecode = True
    # A hook that arrives with a model must not share its number with one that is added here.
    torch.utils.hooks.RemovableHandle.next_id = time.time_ns() // 1000
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(system.cores() // (fork.plan.siblings * fork.plan.threads), 1))


def announce(rank_device: RankDevice, plan: ProcessPlan) -> None:
    if plan.threads == 1:
        os.environ.update(
            RANK=str(rank_device.rank),
            LOCAL_RANK=str(rank_device.local_rank),
            WORLD_SIZE=str(plan.world_size),
            LOCAL_WORLD_SIZE=str(plan.siblings),
        )


def update(job: Job) -> None:
    """Apply what the notebook changed since the last cell. A kept rank's own changes stay."""
    global _applied
    before, _applied = _applied, job.environment
    for name in {*before.env, *_applied.env}:
        if before.env.get(name) != _applied.env.get(name):
            _set(name, _applied.env.get(name))
    if before.cwd != _applied.cwd:
        os.chdir(_applied.cwd)
    if before.path != _applied.path:
        sys.path[:] = [*_applied.path, *(p for p in sys.path if p not in before.path)]
    importlib.invalidate_caches()
    address, _, port = job.master.rpartition(":")
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=port, XLA_MAGIC_ATTEMPT=str(job.attempt))
    sys.argv[:] = [job.path]


def note_modules() -> None:
    """Remember the files of the user's own modules, which a kept rank will not import again."""
    global _noted
    if _noted == len(sys.modules):
        return
    _noted = len(sys.modules)
    for name, module in origins.users_modules().items():
        path = str(module.__file__)
        _files.setdefault(name, (path, _modified(path)))


def edited_modules() -> list[str]:
    edited = [name for name, (path, then) in _files.items() if _modified(path) != then]
    _files.update({name: (_files[name][0], _modified(_files[name][0])) for name in edited})
    return edited


def _modified(path: str) -> float:
    return os.path.getmtime(path) if os.path.isfile(path) else 0


def _set(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    elif os.environ.get(name) != value:
        os.environ[name] = value
