"""torch's settings, and the patches that make code for CUDA do the same on XLA.

On CUDA, a parameter stays the same object when it moves. On XLA and TorchTPU, torch makes new
ones, which unties weights and leaves optimizers and lists with the old.
"""

import collections
import functools
import threading
import weakref
from typing import Any

from xla_magic.diagnostics import suppress
from xla_magic.integrations.integration import LibrarySetting, Reduced, is_a, set_attributes
from xla_magic.patches.catalog import TORCH
from xla_magic.patches.patcher import Editor, Original

PRELOADS = ["torch._dynamo", "torch.distributed.fsdp", "torchvision"]
PACKAGES_WITH_ALL_SETTINGS = ["torch"]
_CUDNN_FLAGS = ("enabled", "benchmark", "deterministic")
SETTINGS = {
    "grad": LibrarySetting.by_calls("torch", "is_grad_enabled", "set_grad_enabled"),
    "anomalies": LibrarySetting.by_calls("torch", "is_anomaly_enabled", "set_anomaly_enabled"),
    "cudnn": LibrarySetting(
        "torch.backends.cudnn",
        lambda cudnn: {name: getattr(cudnn, name) for name in _CUDNN_FLAGS},
        set_attributes,
    ),
    "torch printing": LibrarySetting(
        "torch._tensor_str",
        lambda module: dict(vars(module.PRINT_OPTS)),
        lambda module, options: set_attributes(module.PRINT_OPTS, options),
    ),
    "sharing": LibrarySetting.by_calls(
        "torch.multiprocessing", "get_sharing_strategy", "set_sharing_strategy"
    ),
    "mesh": LibrarySetting.by_calls(
        "torch_xla.distributed.spmd", "get_global_mesh", "set_global_mesh"
    ),
}

_LAZY = "torch_xla torch_tpu"
_on_xla = functools.partial(TORCH.patch, modules="torch", when="torch_xla")
_KEEP_PARAMETERS = TORCH.required(
    "keep parameters the same objects as they move", "torch", when=_LAZY
)
_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
_moving = threading.local()


@_on_xla("run torch.inference_mode() on XLA").wraps("_C._InferenceMode")
def _infer_with_no_grad(original: Original, is_inference: bool) -> Any:
    """XLA cannot take a view of a tensor in inference mode. no_grad computes the same values."""
    import torch

    # torch.compile enters the original and never leaves it. It ends when it is freed.
    return torch.no_grad() if is_inference else original(False)


@_on_xla("cast attention's inputs under autocast", effect="an AutocastXLA attention kernel").edit
def _autocast_attention(editor: Editor) -> None:
    """Cast attention's inputs to one type, as autocast does on CUDA and on the CPU.

    Attention refuses mixed types, and a Llama gives it float32 keys with bfloat16 values.
    """
    torch = editor.module

    def cast(value: Any) -> Any:
        if torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float64:
            return value.to(torch.get_autocast_dtype("xla"))
        return value

    def attend(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast("xla", enabled=False):
            return torch.ops.aten.scaled_dot_product_attention(*map(cast, args), **kwargs)

    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", attend, "AutocastXLA")
    editor.on_undo(library._destroy)  # This also keeps the library, and so its kernel, alive.


@TORCH.patch("load a file with map_location=device", "torch", when=_LAZY).wraps("load")
def _load(original: Original, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """torch restores storages, which XLA has none of. So load on the host, and then move."""
    if not str(map_location).startswith(("xla", "tpu")):
        return original(f, map_location, *args, **kwargs)
    return _loaded_on(map_location, original(f, "cpu", *args, **kwargs), {})


def _loaded_on(device: Any, value: Any, copies: dict[Any, Any]) -> Any:
    """Move models, and the tensors in containers. A tensor that is held twice gets one copy."""
    import torch

    is_parameter = isinstance(value, torch.nn.Parameter)
    if isinstance(value, torch.nn.Module):
        return value.to(device)
    # An optimizer's `step`, which has no dimensions, must stay on the host.
    if isinstance(value, torch.Tensor) and value.is_cpu and (value.dim() or is_parameter):
        if value not in copies:
            copy = value.detach().to(device).requires_grad_(value.requires_grad)
            copies[value] = torch.nn.Parameter(copy, copy.requires_grad) if is_parameter else copy
        return copies[value]
    if isinstance(value, tuple):
        make = getattr(type(value), "_make", type(value))
        return make([_loaded_on(device, part, copies) for part in value])
    if isinstance(value, list):
        value[:] = [_loaded_on(device, part, copies) for part in value]
    if isinstance(value, dict):
        for key in list(value):
            value[key] = _loaded_on(device, value[key], copies)
    return value


@_KEEP_PARAMETERS.wraps("optim.Optimizer.__init__ optim.Optimizer.__setstate__")
def _note_optimizer(original: Original, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    _optimizers.add(optimizer)


@_KEEP_PARAMETERS.wraps("nn.Module._apply")
def _move_model(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    if getattr(_moving, "now", False):
        return original(model, *args, **kwargs)
    before = [
        (module._parameters, name, parameter)
        for module in model.modules()
        for name, parameter in module._parameters.items()
        if parameter is not None
    ]
    _moving.now = True
    try:
        moved = original(model, *args, **kwargs)
    finally:
        _moving.now = False
    successors: dict[int, Any] = {}
    for owner, name, old in before:
        new = owner[name] if name in owner else None  # noqa: SIM401
        if new is not None and new is not old:
            if id(old) not in successors:
                # In TorchScript the owner is no dict, and holds the tensor from native code.
                successors[id(old)] = _become(old, new) if isinstance(owner, dict) else new
            owner[name] = successors[id(old)]
    if successors:
        for optimizer in list(_optimizers):
            _repoint(optimizer, successors)
    return moved


def _repoint(optimizer: Any, successors: dict[int, Any]) -> None:
    """Give an optimizer the new parameters, and move its state to where these are."""
    import torch

    groups = vars(optimizer).get("param_groups", [])
    state = vars(optimizer).get("state", {})
    for group in groups:
        group["params"][:] = [successors.get(id(old), old) for old in group["params"]]
    is_capturable = any(group.get("capturable") for group in groups)
    for old in [parameter for parameter in state if id(parameter) in successors]:
        new = successors[id(old)]
        state[new] = dict(state.pop(old))
        for key, value in state[new].items():
            if torch.is_tensor(value) and (key != "step" or is_capturable):
                state[new][key] = value.to(new.device)


def _become(old: Any, new: Any) -> Any:
    """Give `old` the contents of `new`, and return it. If torch cannot swap them, return `new`."""
    import torch

    if (
        type(old) is type(new)
        and {old.device.type, new.device.type} & {"xla", "tpu"}
        and not old.is_meta
    ):
        with suppress(RuntimeError):
            torch.utils.swap_tensors(old, new)
            vars(old).update(vars(new))
            for hooks in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                if getattr(old, hooks) is not None:  # Setting them ties them to the new contents.
                    setattr(old, hooks, getattr(old, hooks))
            return old
    return new


def _reduce_hook_handle(value: Any) -> Reduced | None:
    """torch cannot unpickle the handle of a hook whose module is gone, and a model may hold one."""
    if is_a(type(value), "torch.utils.hooks", "RemovableHandle") and value.hooks_dict_ref() is None:
        return type(value), (collections.OrderedDict(),), (None, value.id)
    return None


REDUCERS = [_reduce_hook_handle]
