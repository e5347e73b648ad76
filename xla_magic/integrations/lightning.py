"""Lightning expects to launch the ranks itself. Here it finds them running."""

import os
import sys
from typing import Any

from xla_magic import phrases
from xla_magic.checks import mistakes
from xla_magic.integrations.integration import Integration
from xla_magic.patches.patch import Library
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.services import (
    BeginTraining,
    CurrentRank,
    Log,
    OutsideRank,
    TrainerServices,
)
from xla_magic.watching import harmlessly

_patch = Library("lightning", "2.6", "2.6").patch
_TRAINER = "lightning.pytorch.trainer.trainer pytorch_lightning.trainer.trainer"
WITH_DATA_PARALLEL = _patch(
    "say that it needs no --data-parallel", "lightning pytorch_lightning", "Trainer.__init__"
)
DEVICES = _patch(
    "count the ranks as Lightning's devices",
    "lightning.fabric.accelerators.xla lightning_fabric.accelerators.xla",
    "XLAAccelerator.auto_device_count XLAAccelerator.is_available _parse_tpu_devices",
)
LAUNCHER = _patch(
    "keep Lightning from launching ranks of its own",
    "lightning.fabric.strategies.xla lightning_fabric.strategies.xla "
    "lightning.pytorch.strategies.xla pytorch_lightning.strategies.xla",
    "XLAStrategy._configure_launcher",
    adds="XLAStrategy._launched",
)
FSDP_LAUNCHER = _patch(
    "keep Lightning's FSDP from launching ranks of its own",
    "lightning.fabric.strategies.xla_fsdp lightning_fabric.strategies.xla_fsdp",
    "XLAFSDPStrategy._configure_launcher",
    adds="XLAFSDPStrategy._launched",
)
DDP_LAUNCHER = _patch(
    "keep Lightning's DDP from launching ranks of its own",
    "lightning.fabric.strategies.ddp lightning_fabric.strategies.ddp "
    "lightning.pytorch.strategies.ddp pytorch_lightning.strategies.ddp",
    "DDPStrategy._configure_launcher",
)
ONE_DEVICE = _patch(
    "warn of devices=1",
    "lightning.fabric.strategies.single_xla lightning_fabric.strategies.single_xla "
    "lightning.pytorch.strategies.single_xla pytorch_lightning.strategies.single_xla",
    "SingleDeviceXLAStrategy.__init__",
    monitor=True,
)
FIT = _patch("save and stop Lightning's trainer", _TRAINER, "Trainer.fit")
LOGS = _patch("show what Lightning logs", _TRAINER, "Trainer.fit Trainer.validate Trainer.test")
RANK_ZERO = _patch(
    "tell rank_zero_only its rank", "lightning_utilities.core.rank_zero", adds="rank_zero_only.rank"
)


def _skip_forking(original: Original, strategy: Any) -> None:
    """Run "ddp_notebook", "ddp_fork" and "ddp_spawn" as "ddp" runs under torchrun."""
    if strategy.cluster_environment.creates_processes_externally:
        strategy._start_method = "popen"
    original(strategy)


def adapt_to_xla(patcher: Patcher, services: CurrentRank) -> None:
    patcher.apply(DEVICES, lambda editor: _count_ranks(editor, services))
    patcher.apply(LAUNCHER, lambda editor: _launched(editor, "XLAStrategy"))
    patcher.apply(FSDP_LAUNCHER, lambda editor: _launched(editor, "XLAFSDPStrategy"))


def warn_of_one_device(patcher: Patcher, services: CurrentRank) -> None:
    def warn(original: Original, *args: Any, **kwargs: Any) -> None:
        with harmlessly:
            if len(services().active) > 1:
                services().warn(mistakes.ONE_DEVICE.warning())
        original(*args, **kwargs)

    patcher.wrap(ONE_DEVICE, warn)


def set_rank(patcher: Patcher, rank: int) -> None:
    """Lightning reads its rank as it is imported, which may have been in the fork server."""
    patcher.replace(RANK_ZERO, rank)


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


def follow_trainer(patcher: Patcher, begin: BeginTraining, log: Log) -> None:
    patcher.apply(FIT, lambda editor: _lend(editor, _Stopping, begin))
    patcher.apply(LOGS, lambda editor: _lend(editor, _Metrics, log))


def _lend(editor: Editor, hooks: type, argument: object) -> None:
    """Give the trainer a callback with these hooks, for as long as each patched method runs."""
    package = editor.module.__name__.removesuffix(".trainer.trainer")
    kind = type(hooks.__name__, (hooks, sys.modules[f"{package}.callbacks"].Callback), {})

    def run(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        callback = kind(argument)
        trainer.callbacks.append(callback)
        try:
            return original(trainer, *args, **kwargs)
        finally:
            trainer.callbacks.remove(callback)
            callback.close()

    editor.wrap_all(run)


def _has_stepped(trainer: Any, batch_index: int) -> bool:
    return bool((batch_index + 1) % trainer.accumulate_grad_batches == 0 or trainer.is_last_batch)


class _Metrics:
    """Passes what Lightning logs to log(), at every step, since log() never waits for a tensor."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._seen: dict[str, Any] = {}
        self._of_steps: set[str] = set()
        self._epoch: int | None = None

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        values = self._take_new(trainer)
        self._of_steps.update(values)
        self._epoch = trainer.current_epoch
        if values and _has_stepped(trainer, index):
            self._log({"step": trainer.global_step, **values})

    def on_train_epoch_start(self, trainer: Any, *_: Any) -> None:
        """Forward the epoch before. At its end, the module's own hook had yet to log."""
        new = self._take_new(trainer)
        values = {name: value for name, value in new.items() if name not in self._of_steps}
        if values and self._epoch is not None:
            self._log({"epoch": self._epoch, **values})

    def on_validation_start(self, trainer: Any, *_: Any) -> None:
        self._take_new(trainer)

    def on_validation_end(self, trainer: Any, *_: Any) -> None:
        if not trainer.sanity_checking and (values := self._take_new(trainer)):
            self._log({"epoch": trainer.current_epoch, **values})

    on_train_end = on_train_epoch_start
    on_test_start = on_validation_start
    on_test_end = on_validation_end

    def close(self) -> None:
        self._seen.clear()

    def _take_new(self, trainer: Any) -> dict[str, Any]:
        """Give the new values. Lightning keeps the latest of every name, however old."""
        seen = self._seen
        self._seen = dict(trainer.logged_metrics)
        return {name: value for name, value in self._seen.items() if value is not seen.get(name)}


class _Stopping:
    def __init__(self, begin: BeginTraining) -> None:
        self._begin = begin
        self._services: TrainerServices | None = None

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        """Begin only now, after Lightning has set a SIGTERM handler that stops one rank alone."""
        self._services = self._begin(trainer.world_size)

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        services = self._services
        if services and _has_stepped(trainer, index) and services.must_stop():
            folder = getattr(trainer.checkpoint_callback, "dirpath", None)
            path = os.path.join(folder or trainer.default_root_dir, "last.ckpt")
            trainer.save_checkpoint(path)
            services.stop(
                "Lightning saved a checkpoint. To go on, run the cell with "
                f"trainer.fit(..., ckpt_path={phrases.nearby(path)!r})."
            )

    def close(self, *_: Any) -> None:
        if self._services:
            self._services.close()

    on_train_end = on_exception = close


INTEGRATION = Integration(
    preloads=("lightning", "lightning_fabric", "pytorch_lightning"),
    one_rank_classes=(
        "lightning.Trainer",
        "lightning.Fabric",
        "pytorch_lightning.Trainer",
        "lightning_fabric.Fabric",
    ),
    advice=(
        (
            r"You set `devices=\d+` and `num_nodes=\d+` in Lightning",
            "Give Lightning devices=world_size, or change --nprocs.",
        ),
    ),
    adapt=lambda patcher, _: patcher.wrap(DDP_LAUNCHER, _skip_forking),
    adapt_to_xla=adapt_to_xla,
    watch=warn_of_one_device,
    follow_trainer=follow_trainer,
)
