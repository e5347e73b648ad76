"""Sees each read of a value from a lazy device, and each tensor that the cell sends there."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from xla_magic.integrations.integration import OutsideRank, services
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor
from xla_magic.protocol.profiles import Kind
from xla_magic.watching import harmlessly


def watch(on_read: Callable[[Any], bool]) -> None:
    """Add this to the monitor. `on_read` takes a tensor, and says if reading it runs a graph."""

    def watched(name: str) -> Callable[..., Any]:
        original = getattr(torch.Tensor, name)
        is_to = name == "to"  # It moves tensors both ways, and printing one goes through it.

        @functools.wraps(original)
        def method(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or tensor.is_meta or (tensor.is_cpu and not is_to):
                return original(tensor, *args, **kwargs)
            try:
                rank = services.rank()
            except OutsideRank:
                return original(tensor, *args, **kwargs)
            if not tensor.is_cpu and (not is_to or _is_to_cpu(args, kwargs)):
                kind = Kind.DEVICE
                with harmlessly:
                    if on_read(tensor):
                        kind = Kind.READ
                value = rank.timed(kind, lambda: original(tensor, *args, **kwargs), [tensor])
                rank.hooks.call_in_cell("device_read")
                return value
            moved = original(tensor, *args, **kwargs)
            with harmlessly:
                if rank.clock and tensor.is_cpu and not moved.is_cpu:
                    rank.clock.note_upload(sys._getframe(1), moved)
            return moved

        return method

    @catalog.TENSOR_READS.edit
    def replace_methods(editor: Editor) -> None:
        for path in catalog.TENSOR_READS.targets:
            editor.replace(path, watched(path.removeprefix("Tensor.")))


def _is_to_cpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    target = args[0] if args else kwargs.get("device")
    if isinstance(target, torch.Tensor):
        return target.is_cpu
    return isinstance(target, str | torch.device) and str(target).startswith("cpu")
