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
from xla_magic.integrations.integration import (
    Integration,
    LibrarySetting,
    Reduced,
    is_a,
    set_attributes,
)
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.services import CurrentRank

_patch = catalog.KEEP_PARAMETERS.library.patch
INFERENCE_MODE = _patch("run torch.inference_mode() on XLA", "torch", "_C._InferenceMode")
ATTENTION = _patch(
    "cast attention's inputs under XLA's autocast",
    "torch",
    effect="an AutocastXLA kernel for scaled_dot_product_attention",
)
LOAD = _patch("load a file with map_location=device", "torch", "load")
BARRIER = catalog.XLA_STEPS.library.patch(
    "make dist.barrier() wait", "torch_xla.distributed.xla_backend", "ProcessGroupXla.barrier"
)


def adapt_to_xla(patcher: Patcher, services: CurrentRank) -> None:
    _adapt_to_device(patcher, services)
    patcher.apply(INFERENCE_MODE, _infer_with_no_grad)
    patcher.apply(ATTENTION, _autocast_attention)
    patcher.wrap(BARRIER, functools.partial(_wait_for_group, services))


def _infer_with_no_grad(editor: Editor) -> None:
    """XLA cannot take a view of a tensor in inference mode. no_grad computes the same values."""
    torch = editor.module
    original = torch._C._InferenceMode

    def choose_context(is_inference: bool) -> Any:
        # torch.compile enters the original and never leaves it. It ends when it is freed.
        return torch.no_grad() if is_inference else original(False)

    editor.replace("_C._InferenceMode", choose_context)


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


def _wait_for_group(services: CurrentRank, original: Original, group: Any, opts: Any) -> Any:
    """Wait for the group's other ranks. torch_xla's barrier returns at once."""
    import torch
    import torch_xla

    members = torch.distributed.get_process_group_ranks(group)
    if len(members) == services().plan.world_size:
        torch_xla.core.xla_model.rendezvous("barrier")
        return original(group, opts)
    # A rendezvous takes all ranks, so a smaller group meets through the controller.
    torch_xla.sync()  # Another member may be waiting in a collective that is pending here.
    rank = torch.distributed.get_rank()
    with services().collective(members, "barrier") as number:
        name = f"{services().generation()}/barrier/{members}/{number}"
        for member in members:
            services().put(f"{name}/{rank}/{member}", b"")
        for member in members:
            services().get(f"{name}/{member}/{rank}", removes=True)
    return original(group, opts)


def _adapt_to_device(patcher: Patcher, _: object) -> None:
    patcher.apply(catalog.KEEP_PARAMETERS, _ParameterKeeper().adapt)
    patcher.wrap(LOAD, _load)


def _load(original: Original, f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """torch restores storages, which XLA has none of. So load on the host, and then move."""
    if not str(map_location).startswith(("xla", "tpu")):
        return original(f, map_location, *args, **kwargs)
    return _loaded_on(map_location, original(f, "cpu", *args, **kwargs))


def _loaded_on(device: Any, value: Any) -> Any:
    """Move models, and the tensors in containers. An optimizer's `step` must stay on the host."""
    import torch

    if isinstance(value, torch.nn.Module):
        return value.to(device)
    if isinstance(value, torch.nn.Parameter):
        return torch.nn.Parameter(value.detach().to(device), value.requires_grad)
    if isinstance(value, torch.Tensor) and value.dim():
        return value.detach().to(device).requires_grad_(value.requires_grad)
    if isinstance(value, tuple):
        make = getattr(type(value), "_make", type(value))
        return make([_loaded_on(device, part) for part in value])
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = _loaded_on(device, value[key])
    return value


class _ParameterKeeper:
    def __init__(self) -> None:
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._moving = threading.local()

    def adapt(self, editor: Editor) -> None:
        editor.wrap("optim.Optimizer.__init__", self._note_optimizer)
        editor.wrap("optim.Optimizer.__setstate__", self._note_optimizer)
        editor.wrap("nn.Module._apply", self._move)

    def _note_optimizer(
        self, original: Original, optimizer: Any, *args: Any, **kwargs: Any
    ) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.add(optimizer)

    def _move(self, original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self._moving, "now", False):
            return original(model, *args, **kwargs)
        before = [
            (module._parameters, name, parameter)
            for module in model.modules()
            for name, parameter in module._parameters.items()
            if parameter is not None
        ]
        self._moving.now = True
        try:
            moved = original(model, *args, **kwargs)
        finally:
            self._moving.now = False
        successors: dict[int, Any] = {}
        for owner, name, old in before:
            new = owner[name] if name in owner else None  # noqa: SIM401
            if new is not None and new is not old:
                if id(old) not in successors:
                    # In TorchScript the owner is no dict, and holds the tensor from native code.
                    successors[id(old)] = _become(old, new) if isinstance(owner, dict) else new
                owner[name] = successors[id(old)]
        if successors:
            for optimizer in list(self._optimizers):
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


_CUDNN_FLAGS = ("enabled", "benchmark", "deterministic")
INTEGRATION = Integration(
    preloads=(
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch_xla.amp",
        "torch_xla.distributed.fsdp",
        "torch_xla.distributed.zero_redundancy_optimizer",
        "torchvision",
    ),
    settings={
        "grad": LibrarySetting(
            "torch", lambda t: t.is_grad_enabled(), lambda t, on: t.set_grad_enabled(on)
        ),
        "anomalies": LibrarySetting(
            "torch", lambda t: t.is_anomaly_enabled(), lambda t, on: t.set_anomaly_enabled(on)
        ),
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
        "sharing": LibrarySetting(
            "torch.multiprocessing",
            lambda module: module.get_sharing_strategy(),
            lambda module, strategy: module.set_sharing_strategy(strategy),
        ),
        "mesh": LibrarySetting(
            "torch_xla.distributed.spmd",
            lambda spmd: spmd.get_global_mesh(),
            lambda spmd, mesh: spmd.set_global_mesh(mesh),
        ),
    },
    has_all_settings=("torch",),
    reduce=_reduce_hook_handle,
    adapt_to_xla=adapt_to_xla,
    adapt_to_torch_tpu=_adapt_to_device,
)
