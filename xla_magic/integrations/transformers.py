"""transformers and peft: defaults that do not work on XLA, and a callback for its Trainer."""

import inspect
import os
import re
import sys
import threading
from typing import Any

from xla_magic import phrases
from xla_magic.integrations import model_wrappers, safetensors
from xla_magic.integrations.integration import (
    Integration,
    LibrarySetting,
    Reduced,
    is_a,
    set_attributes,
)
from xla_magic.patches.patch import Library
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.services import BeginTraining, CurrentRank, Log, TrainerServices

_patch = Library("transformers", "4.57", "5.27").patch
_TRAINER = "transformers.trainer"
_MODELS = "transformers.modeling_utils"
_LOGGING = "transformers.utils.logging"
OPTIMIZER = _patch(
    "replace the fused optimizer on XLA",
    "transformers.training_args",
    "TrainingArguments.__post_init__",
)
AUTOCAST = _patch(
    "keep float32 weights under bf16=True on a TPU",
    _TRAINER,
    "Trainer.create_accelerator_and_postprocess",
)
TRAIN = _patch("save and stop the Trainer", _TRAINER, "Trainer.train")
LOGS = _patch("show what the Trainer logs", _TRAINER, "Trainer.train Trainer.evaluate Trainer.log")
FSDP = _patch("give the Trainer an optimizer under XLA's FSDP", _TRAINER, "Trainer._wrap_model")
FSDP_FILES = _patch(
    "save and load the Trainer's model under FSDPv2",
    _TRAINER,
    "Trainer.save_model Trainer._load_best_model",
)
SAVE = _patch("save a model that is on XLA", _MODELS, "PreTrainedModel.save_pretrained")
KERNELS = _patch(
    "skip the Hub's kernels on XLA",
    _MODELS,
    "kernelize",
    only_if=lambda module: hasattr(module, "kernelize"),  # The fault came with this function.
)
PEFT_SAVE = Library("peft", "0.21", "0.22").patch(
    "save an adapter that is on XLA", "peft.peft_model", "PeftModel.save_pretrained"
)

_TOTALS = re.compile("_runtime$|_per_second$|_time$|^total_flos$|^epoch$|_tokens_seen$")
_BFLOAT16_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
_environment_lock = threading.Lock()
"""On a TPU v2 or v3, two ranks share the environment."""


def adapt_to_xla(patcher: Patcher, services: CurrentRank) -> None:
    patcher.wrap(OPTIMIZER, _unfuse_optimizer)
    patcher.wrap(AUTOCAST, _use_autocast)
    patcher.wrap(KERNELS, _skip_hub_kernels)
    patcher.wrap(FSDP, _wrap_with_optimizer)
    patcher.wrap(FSDP_FILES, _with_inner_model)
    patcher.wrap(SAVE, _save_plainly)
    patcher.wrap(PEFT_SAVE, _save_plainly)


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
    """The Trainer takes FSDPv2's wrapper for a bare module, and would write no config."""
    wrapper = trainer.model
    trainer.model = wrapper._modules.get("_orig_module", wrapper)
    try:
        with model_wrappers.removed(trainer.model):
            return original(trainer, *args, **kwargs)
    finally:
        trainer.model = wrapper


def _save_plainly(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Save from the CPU, and as if no layer were wrapped. An adapter's base is not copied."""
    with model_wrappers.removed(model):
        if kwargs.get("state_dict") is None and not hasattr(model, "peft_config"):
            kwargs["state_dict"] = safetensors.on_cpu(model.state_dict(keep_vars=True))
        return original(model, *args, **kwargs)


def _unfuse_optimizer(original: Original, arguments: Any) -> None:
    """The default is fused AdamW, which has no XLA kernel. XLA fuses the plain one by itself."""
    if arguments.optim == "adamw_torch_fused":
        arguments.optim = "adamw_torch"
    original(arguments)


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


def _skip_hub_kernels(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    """A pretrained model looks for them in `train()` and `eval()`, and raises on XLA."""
    return None if model.device.type == "xla" else original(model, *args, **kwargs)


def follow_trainer(patcher: Patcher, begin: BeginTraining, log: Log) -> None:
    _watch_training(patcher, begin)
    _forward_metrics(patcher, log)


def _forward_metrics(patcher: Patcher, log: Log) -> None:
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

    patcher.apply(LOGS, adapt)


def _watch_training(patcher: Patcher, begin: BeginTraining) -> None:
    def adapt(editor: Editor) -> None:
        kind = type("Callback", (_Callback, editor.module.TrainerCallback), {})

        def train(original: Original, trainer: Any, *args: Any, **kwargs: Any) -> Any:
            if _has_plain_mean_loss(trainer):  # Else the Trainer multiplies it by world_size.
                trainer.args.average_tokens_across_devices = False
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

    patcher.apply(TRAIN, adapt)


def _has_plain_mean_loss(trainer: Any) -> bool:
    """Say whether the loss is the model's own mean, which ignores the count of all tokens."""
    model = getattr(trainer.model, "get_base_model", lambda: trainer.model)()
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    names = (*code.co_names, *code.co_varnames, *code.co_consts) if code else ()
    is_counted = "loss_function" in names or "num_items_in_batch" in names
    is_overridden = not type(trainer).compute_loss.__module__.startswith("transformers.")
    is_replaced = is_overridden or trainer.compute_loss_func or trainer.label_smoother
    return "CrossEntropyLoss" in names and not (is_counted or is_replaced)


class _Callback:
    def __init__(self, services: TrainerServices) -> None:
        self.services = services
        self.is_stopping = False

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


INTEGRATION = Integration(
    preloads=("transformers",),
    settings={
        "transformers": LibrarySetting(
            _LOGGING, lambda log: log.get_verbosity(), lambda log, level: log.set_verbosity(level)
        ),
        "transformers' bars": LibrarySetting(
            _LOGGING,
            lambda log: {"_tqdm_active": log.is_progress_bar_enabled()},
            set_attributes,  # Its own function would switch the Hub's bars too.
        ),
    },
    one_rank_classes=("transformers.TrainingArguments", "transformers.Trainer"),
    reduce=_reduce_model,
    adapt_to_xla=adapt_to_xla,
    follow_trainer=follow_trainer,
)
