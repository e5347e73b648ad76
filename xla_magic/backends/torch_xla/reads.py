"""Sees each read of an XLA tensor's value, which runs the graph that leads to it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Patcher

OnRead = Callable[[Any, Callable[[], Any]], Any]
"""Takes the tensor, and the call that reads it. Printing one goes through `to`."""


def install(patcher: Patcher, on_read: OnRead) -> None:
    def watched(name: str) -> Callable[..., Any]:
        original, is_compiling = getattr(torch.Tensor, name), torch.compiler.is_compiling

        @functools.wraps(original)
        def method(tensor: Any, *args: Any, **kwargs: Any) -> Any:
            if (
                is_compiling()
                or not tensor.is_xla
                or (name == "to" and not _is_to_cpu(args, kwargs))
            ):
                return original(tensor, *args, **kwargs)
            return on_read(tensor, lambda: original(tensor, *args, **kwargs))

        return method

    def watch(editor: Editor) -> None:
        for path in catalog.TENSOR_READS.targets:
            editor.replace(path, watched(path.removeprefix("Tensor.")))

    patcher.apply(catalog.TENSOR_READS, watch)


def _is_to_cpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    target = args[0] if args else kwargs.get("device")
    target = target.device if isinstance(target, torch.Tensor) else target
    return isinstance(target, str | torch.device) and str(target).startswith("cpu")
