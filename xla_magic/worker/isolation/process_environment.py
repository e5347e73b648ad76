"""Gives a rank the notebook's environment, directory and import path, and torchrun's variables."""

import importlib
import os
import sys
import time

import torch

from xla_magic import system
from xla_magic.backends.runtime import RankDevice
from xla_magic.protocol.forks import Fork
from xla_magic.protocol.ranks import Job


class ProcessEnvironment:
    """Making one applies the fork's environment to this process."""

    def __init__(self, fork: Fork) -> None:
        self._plan = fork.plan
        self._applied = fork.environment
        self._may_have_new_files = False
        sys.meta_path.insert(0, self)
        wanted = {**self._applied.env, **fork.writes, **fork.plan.env}
        for name in {*os.environ, *wanted}:
            _set(name, wanted.get(name))
        self._enter(self._applied.cwd)
        sys.path[:] = self._applied.path
        # A hook that arrives with a model must not share its number with one that is added here.
        torch.utils.hooks.RemovableHandle.next_id = time.time_ns() // 1000
        if "OMP_NUM_THREADS" not in os.environ:
            ranks = fork.plan.siblings * fork.plan.threads
            torch.set_num_threads(max(system.cores() // ranks, 1))

    def announce(self, rank_device: RankDevice) -> None:
        if self._plan.threads == 1:
            os.environ.update(
                RANK=str(rank_device.rank),
                LOCAL_RANK=str(rank_device.local_rank),
                WORLD_SIZE=str(self._plan.world_size),
                LOCAL_WORLD_SIZE=str(self._plan.siblings),
            )

    def update(self, job: Job) -> None:
        """Apply what the notebook changed since the last cell. A kept rank's own changes stay."""
        before = self._applied
        now = self._applied = job.environment
        for name, _ in before.env.items() ^ now.env.items():
            _set(name, now.env.get(name))
        # The notebook's directory may have been deleted or renamed, and then made again.
        if before.cwd != now.cwd or (self._has_stayed() and os.path.isdir(now.cwd)):
            self._enter(now.cwd)
        if before.path != now.path:
            sys.path[:] = [*now.path, *(entry for entry in sys.path if entry not in before.path)]
        self._may_have_new_files = True
        address, _, port = job.master.rpartition(":")
        os.environ.update(MASTER_ADDR=address, MASTER_PORT=port, XLA_MAGIC_ATTEMPT=str(job.attempt))
        sys.argv[:] = [job.path]

    def _enter(self, cwd: str) -> None:
        os.chdir(cwd)
        self._directory = os.stat(".")

    def _has_stayed(self) -> bool:
        """Say whether the rank is where we put it. Also say yes if its directory is gone."""
        try:
            return os.path.samestat(os.stat(os.getcwd()), self._directory)
        except OSError:
            return True

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        """Let a cell's first import see the files that are new. Most cells never pay for that."""
        if self._may_have_new_files:
            importlib.invalidate_caches()
            self._may_have_new_files = False


def _set(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    elif os.environ.get(name) != value:
        os.environ[name] = value
