"""Lightning expects to launch the ranks itself. Here it finds them running."""

from __future__ import annotations

import os
import sys
from typing import Any

from xla_magic import phrases
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.mistakes import Mistake
from xla_magic.protocol.services import (
    BeginTraining,
    CurrentRank,
    Log,
    OutsideRank,
    TrainerServices,
)


def adapt_to_xla(patcher: Patcher, services: CurrentRank) -> None:
    def warn_of_one_device(original: Original, *args: Any, **kwargs: Any) -> None:
        if len(services().active) > 1:
            services().warn(
                "Lightning was given devices=1, so every rank trains alone on all the data. "
                "Use devices='auto' to train together.",
                Mistake.ONE_DEVICE,
            )
        original(*args, **kwargs)

    patcher.apply(catalog.LIGHTNING_DEVICES, lambda editor: _count_ranks(editor, services))
    patcher.apply(catalog.LIGHTNING_LAUNCHER, lambda editor: _launched(editor, "XLAStrategy"))
    patcher.apply(
        catalog.LIGHTNING_FSDP_LAUNCHER, lambda editor: _launched(editor, "XLAFSDPStrategy")
    )
    patcher.wrap(catalog.LIGHTNING_ONE_DEVICE, warn_of_one_device)


def set_rank(patcher: Patcher, rank: int) -> None:
    """Lightning reads its rank as it is imported, which may have been in the fork server."""
    patcher.replace(catalog.LIGHTNING_RANK_ZERO, rank)


def _count_ranks(editor: Editor, services: CurrentRank) -> None:
    def on_this_host() -> int:
        try:
            plan = services().plan
        except OutsideRank:
            return 0
        return plan.siblings * plan.threads

    def parse(original: Original, devices: Any) -> Any:
        if devices == services().plan.world_size:  # On a pod, Lightning counts one host.
            return on_this_host()
        if isinstance(devices, int) and devices not in (1, on_this_host()):
            raise ValueError(
                f"Lightning was given devices={devices}, but the cell runs on {on_this_host()} "
                f"ranks. Use devices='auto', or %%xla_spawn --nprocs {devices}."
            )
        return original(devices)

    editor.replace("XLAAccelerator.auto_device_count", staticmethod(on_this_host))
    editor.replace("XLAAccelerator.is_available", staticmethod(lambda: on_this_host() > 0))
    editor.wrap("_parse_tpu_devices", parse)


def _launched(editor: Editor, strategy: str) -> None:
    """With no launcher, Lightning calls straight through. Its ranks stay true after teardown."""
    editor.replace(f"{strategy}._configure_launcher", lambda self: None)
    editor.replace(f"{strategy}._launched", property(lambda self: True, lambda self, value: None))


def forward_metrics(patcher: Patcher, log: Log) -> None:
    """At every step, since a tensor is not read early here, as it is for Lightning's loggers."""

    def after_step(original: Original, connector: Any) -> None:
        trainer = connector.trainer
        if not trainer.fit_loop._should_accumulate() and (values := connector.metrics["log"]):
            log({"step": trainer.global_step, **values})
        original(connector)

    def after_epoch(original: Original, connector: Any, *given: Any) -> None:
        values = given[0] if given else connector.metrics["log"]
        if values and not connector.trainer.sanity_checking:
            log({"epoch": connector.trainer.current_epoch, **values})
        original(connector, *given)

    def adapt(editor: Editor) -> None:
        editor.wrap("_LoggerConnector.update_train_step_metrics", after_step)
        editor.wrap("_LoggerConnector.update_train_epoch_metrics", after_epoch)
        editor.wrap("_LoggerConnector.log_eval_end_metrics", after_epoch)

    patcher.apply(catalog.LIGHTNING_LOGS, adapt)


def watch_training(patcher: Patcher, begin: BeginTraining) -> None:
    def adapt(editor: Editor) -> None:
        package = editor.module.__name__.removesuffix(".trainer.trainer")
        kind = type("Callback", (_Callback, sys.modules[f"{package}.callbacks"].Callback), {})

        def fit(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
            callback = kind(begin)
            trainer.callbacks.append(callback)
            try:
                return original(trainer, *args, **kwargs)
            finally:
                trainer.callbacks.remove(callback)
                callback.on_train_end()

        editor.wrap("Trainer.fit", fit)

    patcher.apply(catalog.LIGHTNING_FIT, adapt)


class _Callback:
    def __init__(self, begin: BeginTraining) -> None:
        self._begin = begin
        self._services: TrainerServices | None = None

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        """Only now, since Lightning sets a handler for SIGTERM that would stop one rank alone."""
        self._services = self._begin(trainer.world_size)

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        services = self._services
        if services and not trainer.fit_loop._should_accumulate() and services.must_stop():
            folder = getattr(trainer.checkpoint_callback, "dirpath", None)
            path = os.path.join(folder or trainer.default_root_dir, "last.ckpt")
            trainer.save_checkpoint(path)
            services.stop(
                "Lightning saved a checkpoint. To go on, run the cell with "
                f"trainer.fit(..., ckpt_path={phrases.nearby(path)!r})."
            )

    def on_train_end(self, *_: Any) -> None:
        if self._services:
            self._services.close()

    on_exception = on_train_end
