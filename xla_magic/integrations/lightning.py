"""Lightning expects to launch the ranks itself. Here it finds them running."""

import os
import sys
from typing import Any

from xla_magic import phrases
from xla_magic.checks import mistakes
from xla_magic.integrations.integration import RankServices, TrainerServices, services
from xla_magic.patches.patch import Library
from xla_magic.patches.patcher import Editor, Original, Patcher

PRELOADS = ["lightning", "lightning_fabric", "pytorch_lightning"]
ONE_RANK_CLASSES = [
    "lightning.Trainer",
    "lightning.Fabric",
    "pytorch_lightning.Trainer",
    "lightning_fabric.Fabric",
]
_DEVICES_FIX = "Give Lightning devices=world_size, or change --nprocs."
ADVICE = [(r"You set `devices=\d+` and `num_nodes=\d+` in Lightning", _DEVICES_FIX)]

# Lightning's two parts each come under two names. `format` puts in the module within them.
IN_TRAINER = "lightning.pytorch.{0} pytorch_lightning.{0}"
_IN_FABRIC = "lightning.fabric.{0} lightning_fabric.{0}"
_IN_BOTH = f"{_IN_FABRIC} {IN_TRAINER}"
_NO_LAUNCH = "keep Lightning from launching ranks of its own"

LIGHTNING = Library("lightning", "2.6", "2.6")
WITH_DATA_PARALLEL = LIGHTNING.patch(
    "say that it needs no --data-parallel", "lightning pytorch_lightning", "Trainer.__init__"
)
_DEVICES = LIGHTNING.patch(
    "count the ranks as its devices", _IN_FABRIC.format("accelerators.xla"), when="torch_xla"
)
_ONE_DEVICE = LIGHTNING.monitor("warn of devices=1", _IN_BOTH.format("strategies.single_xla"))
_CALLBACK = LIGHTNING.patch(
    "show what Lightning logs, and save and stop its trainer", IN_TRAINER.format("trainer.trainer")
)
_RANK_ZERO = LIGHTNING.patch(
    "tell rank_zero_only its rank", "lightning_utilities.core.rank_zero", adds="rank_zero_only.rank"
)


def set_rank(patcher: Patcher, rank: int) -> None:
    """Lightning reads its rank as it is imported, which may have been in the fork server."""
    patcher.replace(_RANK_ZERO, rank)


def _drop_launcher(strategy: str, modules: str) -> None:
    """With no launcher, Lightning calls straight through. Its ranks stay true after teardown."""
    configure = f"{strategy}._configure_launcher"
    launched = f"{strategy}._launched"

    @LIGHTNING.patch(_NO_LAUNCH, modules, configure, adds=launched, when="torch_xla").edit
    def drop(editor: Editor) -> None:
        editor.replace(configure, lambda self: None)
        editor.replace(launched, property(lambda self: True, lambda self, value: None))


_drop_launcher("XLAStrategy", _IN_BOTH.format("strategies.xla"))
_drop_launcher("XLAFSDPStrategy", _IN_FABRIC.format("strategies.xla_fsdp"))
_DDP = LIGHTNING.patch(_NO_LAUNCH, _IN_BOTH.format("strategies.ddp"))


@_DDP.wraps("DDPStrategy._configure_launcher")
def _skip_forking(original: Original, strategy: Any) -> None:
    """Run "ddp_notebook", "ddp_fork" and "ddp_spawn" as "ddp" runs under torchrun."""
    if strategy.cluster_environment.creates_processes_externally:
        strategy._start_method = "popen"
    original(strategy)


@_ONE_DEVICE.observes("SingleDeviceXLAStrategy.__init__")
def _warn_of_one_device(rank: RankServices, *_: Any, **__: Any) -> None:
    if len(rank.active) > 1:
        rank.warn(mistakes.ONE_DEVICE.warning())


@_DEVICES.wraps("XLAAccelerator.auto_device_count")
def _ranks_on_host(_: object = None) -> int:
    plan = services.rank().plan
    return plan.siblings * plan.threads


@_DEVICES.wraps("_parse_tpu_devices")
def _parse_devices(original: Original, devices: Any) -> Any:
    if devices == services.rank().plan.world_size:  # On a pod, Lightning counts one host.
        return _ranks_on_host()
    if isinstance(devices, int) and devices not in (1, _ranks_on_host()):
        raise ValueError(
            f"Lightning was given devices={devices}, but the cell runs on {_ranks_on_host()} "
            f"ranks. Use devices='auto', or %%xla_spawn --nprocs {devices}."
        )
    return original(devices)


@_CALLBACK.wraps("Trainer.fit Trainer.validate Trainer.test")
def _lend_callback(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    package = original.__module__.removesuffix(".trainer.trainer")
    callback = type("Callback", (_Callback, sys.modules[f"{package}.callbacks"].Callback), {})()
    trainer.callbacks.append(callback)
    try:
        return original(trainer, *args, **kwargs)
    finally:
        trainer.callbacks.remove(callback)
        callback.close()


class _Callback:
    """Lets the trainer stop in order, and passes what it logs to log(), which never waits."""

    def __init__(self) -> None:
        self._training: TrainerServices | None = None
        self._seen: dict[str, Any] = {}
        self._of_steps: set[str] = set()
        self._epoch: int | None = None

    def on_train_start(self, trainer: Any, *_: Any) -> None:
        """Begin only now, after Lightning has set a SIGTERM handler that stops one rank alone."""
        self._training = services.begin_training(trainer.world_size)

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        values = self._take_new(trainer)
        self._of_steps.update(values)
        self._epoch = trainer.current_epoch
        if (index + 1) % trainer.accumulate_grad_batches and not trainer.is_last_batch:
            return  # The optimizer has not stepped.
        if values:
            services.log({"step": trainer.global_step, **values})
        if self._training and self._training.must_stop():
            folder = getattr(trainer.checkpoint_callback, "dirpath", None)
            path = os.path.join(folder or trainer.default_root_dir, "last.ckpt")
            trainer.save_checkpoint(path)
            self._training.stop(
                "Lightning saved a checkpoint. To go on, run the cell with "
                f"trainer.fit(..., ckpt_path={phrases.nearby(path)!r})."
            )

    def on_train_epoch_start(self, trainer: Any, *_: Any) -> None:
        """Forward the epoch before. At its end, the module's own hook had yet to log."""
        new = self._take_new(trainer)
        values = {name: value for name, value in new.items() if name not in self._of_steps}
        if values and self._epoch is not None:
            services.log({"epoch": self._epoch, **values})

    def on_train_end(self, trainer: Any, *_: Any) -> None:
        self.on_train_epoch_start(trainer)
        self.close()

    def on_validation_start(self, trainer: Any, *_: Any) -> None:
        self._take_new(trainer)

    def on_validation_end(self, trainer: Any, *_: Any) -> None:
        if not trainer.sanity_checking and (values := self._take_new(trainer)):
            services.log({"epoch": trainer.current_epoch, **values})

    def close(self, *_: Any) -> None:
        self._seen.clear()
        if self._training:
            self._training.close()

    on_test_start = on_validation_start
    on_test_end = on_validation_end
    on_exception = close

    def _take_new(self, trainer: Any) -> dict[str, Any]:
        """Give the new values. Lightning keeps the latest of every name, however old."""
        seen = self._seen
        self._seen = dict(trainer.logged_metrics)
        return {name: value for name, value in self._seen.items() if value is not seen.get(name)}
