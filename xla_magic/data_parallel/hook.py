"""Turns --data-parallel on for one cell in a rank."""

import contextlib
from collections.abc import Mapping
from typing import Any

from xla_magic import phrases
from xla_magic.data_parallel.cuda import Cuda
from xla_magic.data_parallel.places import Places
from xla_magic.data_parallel.placing import Placer
from xla_magic.data_parallel.steps import Steps
from xla_magic.errors import UsageError
from xla_magic.integrations import accelerate, lightning
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Original, Patcher
from xla_magic.protocol.events import Notice
from xla_magic.protocol.ranks import GIVEN_NAMES, Job
from xla_magic.state.payload import Payload
from xla_magic.worker.context import RankContext
from xla_magic.worker.hooks import Hook


class DataParallel(Hook):
    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self._cuda: Cuda | None = None
        """It is None while the flag is off, and on a real GPU, where the cell runs as it is."""
        self._undo = contextlib.ExitStack()
        self._placer = Placer(rank.namespace)
        self._places: Places = {}
        self._earlier_names: dict[str, Any] = {}

    def job_started(self, job: Job) -> None:
        """Patch before the variables load, since that may import the user's modules."""
        rank = self._rank
        self._undo.close()
        self._cuda = None
        if not job.data_parallel:
            return
        patcher = self._undo.enter_context(contextlib.closing(Patcher()))
        patcher.on_failure = rank.channel.send
        for patch in (accelerate.WITH_DATA_PARALLEL, lightning.WITH_DATA_PARALLEL):
            patcher.wrap(patch, _refuse_trainer)
        self._placer.resume()
        given = rank.namespace.keys() & GIVEN_NAMES
        self._earlier_names = {name: rank.namespace[name] for name in given}
        if rank.plan.device == "cuda":
            return
        self._cuda = Cuda(rank)
        steps = Steps(rank, self._cuda)
        patcher.apply(catalog.CUDA_FUNCTIONS, self._cuda.answer_for_cuda)
        patcher.apply(catalog.GPU_CODE, self._cuda.adapt)
        patcher.apply(catalog.LOOP_STEPS, steps.adapt)
        self._undo.enter_context(steps)

    def cell_started(self, variables: Mapping[str, Any], payload: Payload) -> None:
        rank = self._rank
        for name in self._earlier_names.keys() - variables.keys():  # Each job sets them anew.
            rank.namespace[name] = self._earlier_names[name]
        if not self._cuda:
            return
        self._places = payload.gpu_places
        counterparts = rank.unpickle_context.objects
        if changed := self._placer.place(variables, self._places, self._cuda.device, counterparts):
            names = phrases.shortened(phrases.listed(dict.fromkeys(changed)), 200)
            self._cuda.replaced[f"this run uses the device where {names} would use a GPU"] = None

    def optimized(self, optimizer: Any, count: int) -> None:
        self.cell_ended()  # A long run's note need not wait for its end.

    def cell_ended(self) -> None:
        if self._cuda and self._cuda.replaced:
            text = f"--data-parallel: {'; '.join(self._cuda.replaced)}."
            self._rank.warn(Notice(text, "note", about="replaced"))

    def job_ended(self, error: BaseException | None) -> None:
        self._undo.close()
        self._placer.restore(self._rank.job.results if self._cuda else (), self._places)


def _refuse_trainer(original: Original, *args: Any, **kwargs: Any) -> None:
    raise UsageError(
        "A Trainer or an Accelerator uses all cores by itself, so this cell needs no flag. "
        "Run it without --data-parallel."
    )
