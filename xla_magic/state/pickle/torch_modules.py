"""Pickling for the models that torch will not pickle: parametrized ones, and TorchScript."""

import functools
import io
import sys
from typing import Any

from xla_magic.integrations.integration import Reduced


def reduce(value: Any) -> Reduced | None:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(value, torch.nn.Module | torch.jit.ScriptFunction):
        return None
    if isinstance(value, torch.jit.ScriptFunction):
        return _load_script, (value.save_to_buffer(),)
    if isinstance(value, torch.jit.ScriptModule):
        # The archive has copies of the tensors, but an optimizer must hold the model's own.
        tensors = [
            *value.named_parameters(remove_duplicate=False),
            *value.named_buffers(remove_duplicate=False),
        ]
        return _load_script, (_archive(value, tensors),), tensors, None, None, set_tensors
    parametrize = torch.nn.utils.parametrize
    if type(value).__module__ == parametrize.__name__ and parametrize.is_parametrized(value):
        plain = parametrize.type_before_parametrizations(value)
        state = vars(value), list(value.parametrizations)
        return object.__new__, (plain,), state, None, None, _parametrize
    return None


def is_script(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), torch.jit.ScriptModule)


def script_state(model: Any) -> dict[str, Any]:
    """Give what can change in a TorchScript model, by paths that `set_tensors` takes."""
    modes = {f"{path}.training".lstrip("."): m.training for path, m in model.named_modules()}
    return dict([*model.named_parameters(), *model.named_buffers()], **modes)


def _archive(model: Any, tensors: list[tuple[str, Any]]) -> Any:
    """TorchScript cannot save a tensor that is on XLA, so an empty one stands in for it."""
    import torch

    away = [(path, tensor) for path, tensor in tensors if not tensor.is_cpu]
    try:
        set_tensors(model, [(path, torch.empty(0)) for path, _ in away])
        return model.save_to_buffer()
    finally:
        set_tensors(model, away)


def _load_script(archive: bytes) -> Any:
    import torch

    return torch.jit.load(io.BytesIO(archive), map_location="cpu")


def set_tensors(model: Any, tensors: list[tuple[str, Any]]) -> None:
    for path, tensor in tensors:
        *way, name = path.split(".")
        setattr(functools.reduce(getattr, way, model), name, tensor)


def _parametrize(module: Any, state: tuple[dict[str, Any], list[str]]) -> None:
    from torch.nn.utils import parametrize

    attributes, names = state
    module.__setstate__(attributes)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
