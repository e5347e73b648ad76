"""transformers and peft: defaults that do not work on XLA, and a callback for its Trainer."""

import functools
import inspect
import os
import re
import sys
import threading
from typing import Any

from xla_magic import phrases
from xla_magic.integrations import hub, model_wrappers
from xla_magic.integrations.integration import (
    LibrarySetting,
    Reduced,
    TrainerServices,
    is_a,
    services,
    set_attributes,
)
from xla_magic.patches.patch import Library
from xla_magic.patches.patcher import Original

_TRAINER = "transformers.trainer"
_MODELS = "transformers.modeling_utils"
_LOGGING = "transformers.utils.logging"
PRELOADS = ["transformers"]
ONE_RANK_CLASSES = ["transformers.TrainingArguments", "transformers.Trainer"]
SETTINGS = {
    "transformers": LibrarySetting.by_calls(_LOGGING, "get_verbosity", "set_verbosity"),
    "transformers' bars": LibrarySetting(
        _LOGGING,
        lambda log: {"_tqdm_active": log.is_progress_bar_enabled()},
        set_attributes,  # Its own function would switch the Hub's bars too.
    ),
}

_patch = Library("transformers", "4.57", "5.27").patch
_on_xla = functools.partial(_patch, when="torch_xla")
_OPTIMIZER = _on_xla("replace the fused optimizer on XLA", "transformers.training_args")
_AUTOCAST = _on_xla("keep float32 weights under bf16=True on a TPU", _TRAINER)
_FSDP_FILES = _on_xla("save and load the Trainer's model under FSDPv2", _TRAINER)
_KERNELS = _on_xla(
    "skip the Hub's kernels on XLA",
    _MODELS,
    only_if=lambda module: hasattr(module, "kernelize"),  # The fault came with this function.
)
_PEFT_SAVE = Library("peft", "0.21", "0.22").patch(
    "save an adapter that is on XLA", "peft.peft_model", when="torch_xla"
)
_CALLBACK = _patch("show what the Trainer logs, and save and stop it", _TRAINER)

_TOTALS = re.compile("_runtime$|_per_second$|_time$|^total_flos$|^epoch$|_tokens_seen$")
_BFLOAT16_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
_environment_lock = threading.Lock()
"""On a TPU v2 or v3, two ranks share the environment."""


@_on_xla("give the Trainer an optimizer under XLA's FSDP", _TRAINER).wraps("Trainer._wrap_model")
def _wrap_with_optimizer(
    original: Original, trainer: Any, model: Any, training: bool = True, *args: Any, **kwargs: Any
) -> Any:
    """Under XLA's FSDP, the Trainer puts off making its optimizer, and then never makes it."""
    wrapped = original(trainer, model, training, *args, **kwargs)
    if training and trainer.is_fsdp_xla_enabled and trainer.optimizer is None:
        trainer.model = wrapped
        trainer.create_optimizer()
    return wrapped


@_FSDP_FILES.wraps("Trainer.save_model Trainer._load_best_model")
def _with_inner_model(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The Trainer takes FSDPv2's wrapper for a bare module, and would write no config."""
    wrapper = trainer.model
    trainer.model = wrapper._modules.get("_orig_module", wrapper)
    try:
        with model_wrappers.removed(trainer.model):
            return original(trainer, *args, **kwargs)
    finally:
        trainer.model = wrapper


@_PEFT_SAVE.wraps("PeftModel.save_pretrained")
@_on_xla("save a model that is on XLA", _MODELS).wraps("PreTrainedModel.save_pretrained")
def _save_plainly(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Save from the CPU, and as if no layer were wrapped. An adapter's base is not copied."""
    with model_wrappers.removed(model):
        if kwargs.get("state_dict") is None and not hasattr(model, "peft_config"):
            kwargs["state_dict"] = hub.on_cpu(model.state_dict(keep_vars=True))
        return original(model, *args, **kwargs)


@_OPTIMIZER.wraps("TrainingArguments.__post_init__")
def _unfuse_optimizer(original: Original, arguments: Any) -> None:
    """The default is fused AdamW, which has no XLA kernel. XLA fuses the plain one by itself."""
    if arguments.optim == "adamw_torch_fused":
        arguments.optim = "adamw_torch"
    original(arguments)


@_AUTOCAST.wraps("Trainer.create_accelerator_and_postprocess")
def _use_autocast(original: Original, trainer: Any) -> None:
    """Have bf16=True mean autocast on a TPU, as it does everywhere else.

    Accelerate would set XLA_USE_BF16, which rounds the weights too, and so loses small updates.
    """
    with _environment_lock:
        before = {name: os.environ[name] for name in _BFLOAT16_VARIABLES if name in os.environ}
        original(trainer)
        for name in _BFLOAT16_VARIABLES:
            os.environ.pop(name, None)
        os.environ.update(before)
    if trainer.accelerator.mixed_precision == "bf16":
        trainer.accelerator.native_amp = True


@_KERNELS.wraps("kernelize")
def _skip_hub_kernels(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A pretrained model looks for them in `train()` and `eval()`, and raises on XLA."""
    return None if model.device.type == "xla" else original(model, *args, **kwargs)


@_patch("keep the Trainer from scaling a model's own mean loss", _TRAINER).wraps("Trainer.train")
def _keep_mean_loss(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The Trainer multiplies a loss by world_size, even one that ignores the count of tokens."""
    model = getattr(trainer.model, "get_base_model", lambda: trainer.model)()
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    names = (*code.co_names, *code.co_varnames, *code.co_consts) if code else ()
    is_counted = "loss_function" in names or "num_items_in_batch" in names
    is_overridden = not type(trainer).compute_loss.__module__.startswith("transformers.")
    is_replaced = is_overridden or trainer.compute_loss_func or trainer.label_smoother
    if "CrossEntropyLoss" in names and not (is_counted or is_replaced):
        trainer.args.average_tokens_across_devices = False
    return original(trainer, *args, **kwargs)


@_CALLBACK.wraps("Trainer.train Trainer.evaluate Trainer.log")
def _lend_callback(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The callback is only lent, so that a trainer that is sent back holds none of ours."""
    if any(isinstance(other, _Callback) for other in trainer.callback_handler.callbacks):
        return original(trainer, *args, **kwargs)
    callback = type("Callback", (_Callback, sys.modules[_TRAINER].TrainerCallback), {})()
    trainer.add_callback(callback)
    try:
        result = original(trainer, *args, **kwargs)
        if callback.is_stopping:
            callback.training.stop("The Trainer's save_strategy did not let it save.")
        return result
    finally:
        trainer.remove_callback(callback)
        if callback.training:
            callback.training.close()


class _Callback:
    training: "TrainerServices | None" = None
    is_stopping = False

    def on_train_begin(self, arguments: Any, *_: Any, **__: Any) -> None:
        self.training = self.training or services.begin_training(arguments.world_size)

    def on_log(self, arguments: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        numbers = {name: value for name, value in logs.items() if isinstance(value, int | float)}
        curves = {name: value for name, value in numbers.items() if not _TOTALS.search(name)}
        if curves and "train_runtime" not in logs:
            services.log({"step": state.global_step, **curves})

    def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        if self.training and state.global_step < state.max_steps and self.training.must_stop():
            self.is_stopping = control.should_save = control.should_training_stop = True

    def on_save(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
        if self.training and self.is_stopping:
            path = os.path.join(arguments.output_dir, f"checkpoint-{state.global_step}")
            self.training.stop(
                f"The Trainer saved {phrases.nearby(path)}. To go on, run the cell with "
                "trainer.train(resume_from_checkpoint=True)."
            )


def _reduce_model(value: Any) -> Reduced | None:
    if not is_a(type(value), _MODELS, "PreTrainedModel"):
        return None
    make, arguments, state, *_ = value.__reduce_ex__(5)
    return make, arguments, state, None, None, _register_outputs


def _register_outputs(model: Any, state: dict[str, Any]) -> None:
    """Do what `__init__` does. Without it, there are no hidden states and no attentions."""
    model.__setstate__(state)
    registry = getattr(sys.modules[_MODELS], "_CAN_RECORD_REGISTRY", None)
    if registry is not None:
        dict.__setitem__(registry, str(type(model)), model._can_record_outputs)


REDUCERS = [_reduce_model]
