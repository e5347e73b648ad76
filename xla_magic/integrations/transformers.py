"""transformers in a rank: defaults that do not work on XLA, and a callback for its Trainer."""

from __future__ import annotations

import os
import re
from typing import Any

from xla_magic import phrases
from xla_magic.integrations import safetensors
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.services import BeginTraining, CurrentRank, Log, TrainerServices
from xla_magic.state.pickle import model_wrappers

_TOTALS = re.compile("_runtime$|_per_second$|_time$|^total_flos$|^epoch$|_tokens_seen$")


def adapt_to_xla(patcher: Patcher, services: CurrentRank) -> None:
    patcher.wrap(catalog.TRANSFORMERS_OPTIMIZER, _unfuse_optimizer)
    patcher.wrap(catalog.TRANSFORMERS_KERNELS, _skip_hub_kernels)
    patcher.wrap(catalog.TRANSFORMERS_FSDP, _wrap_with_optimizer)
    patcher.wrap(catalog.TRANSFORMERS_FSDP_FILES, _with_inner_model)
    patcher.wrap(catalog.TRANSFORMERS_SAVE, _save_plainly)
    patcher.wrap(catalog.PEFT_SAVE, _save_plainly)


def _wrap_with_optimizer(
    original: Original, trainer: Any, model: Any, training: bool = True, *args: Any, **kwargs: Any
) -> Any:
    """Under XLA's FSDP, the Trainer puts off making its optimizer, and then never makes it."""
    wrapped = original(trainer, model, training, *args, **kwargs)
    if training and trainer.is_fsdp_xla_enabled and trainer.optimizer is None:
        trainer.model = wrapped
        trainer.create_optimizer()
    return wrapped


def _with_inner_model(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """It takes FSDPv2's wrapper for a bare module, and would write no config and no adapter."""
    wrapper = trainer.model
    trainer.model = wrapper._modules.get("_orig_module", wrapper)
    try:
        with model_wrappers.removed(trainer.model):
            return original(trainer, *args, **kwargs)
    finally:
        trainer.model = wrapper


def _save_plainly(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """From the CPU, and as if no layer were wrapped. An adapter's frozen base is not copied."""
    with model_wrappers.removed(model):
        if kwargs.get("state_dict") is None and not hasattr(model, "peft_config"):
            kwargs["state_dict"] = safetensors.on_cpu(model.state_dict(keep_vars=True))
        return original(model, *args, **kwargs)


def _unfuse_optimizer(original: Original, arguments: Any) -> None:
    """The default is fused AdamW, which has no XLA kernel. XLA fuses the plain one by itself."""
    if arguments.optim == "adamw_torch_fused":
        arguments.optim = "adamw_torch"
    original(arguments)


def _skip_hub_kernels(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A pretrained model looks for them in `train()` and `eval()`, and raises on XLA."""
    return None if model.device.type == "xla" else original(model, *args, **kwargs)


def forward_metrics(patcher: Patcher, log: Log) -> None:
    def on_log(_: Any, arguments: Any, state: Any, control: Any, logs: Any, **others: Any) -> None:
        numbers = {name: value for name, value in logs.items() if isinstance(value, int | float)}
        curves = {name: value for name, value in numbers.items() if not _TOTALS.search(name)}
        if curves and "train_runtime" not in logs:
            log({"step": state.global_step, **curves})

    def adapt(editor: Editor) -> None:
        callback = type("Metrics", (editor.module.TrainerCallback,), {"on_log": on_log})()

        def run(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
            """The callback is only lent, so that a trainer that is sent back holds none of ours."""
            if callback in trainer.callback_handler.callbacks:
                return original(trainer, *args, **kwargs)
            trainer.add_callback(callback)
            try:
                return original(trainer, *args, **kwargs)
            finally:
                trainer.remove_callback(callback)

        editor.wrap_all(run)

    patcher.apply(catalog.TRANSFORMERS_LOGS, adapt)


def watch_training(patcher: Patcher, begin: BeginTraining) -> None:
    def adapt(editor: Editor) -> None:
        kind = type("Callback", (_Callback, editor.module.TrainerCallback), {})

        def train(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
            callback = kind(begin(trainer.args.world_size))
            trainer.add_callback(callback)
            try:
                result = original(trainer, *args, **kwargs)
                if callback.is_stopping:
                    callback.services.stop("The Trainer's save_strategy did not let it save.")
                return result
            finally:
                trainer.remove_callback(callback)
                callback.services.close()

        editor.wrap("Trainer.train", train)

    patcher.apply(catalog.TRANSFORMERS_TRAIN, adapt)


class _Callback:
    def __init__(self, services: TrainerServices) -> None:
        self.services, self.is_stopping = services, False

    def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step < state.max_steps and self.services.must_stop():
            self.is_stopping = control.should_save = control.should_training_stop = True

    def on_save(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        if self.is_stopping:
            path = os.path.join(arguments.output_dir, f"checkpoint-{state.global_step}")
            self.services.stop(
                f"The Trainer saved {phrases.nearby(path)}. To go on, run the cell with "
                "trainer.train(resume_from_checkpoint=True)."
            )
