"""Refuses XLA operations in a fork of a rank, such as a DataLoader worker, where they would hang.

A fork has none of the threads that XLA's runtime waits for. There, every XLA kernel is replaced
with one that raises. Operations on the host's tensors cost no more than before.
"""

import os
import warnings
from typing import Any, NoReturn

import torch
from torch.utils.data import get_worker_info

from xla_magic.patches import catalog
from xla_magic.patches.patcher import Patcher
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.graph import Graph, Routes
from xla_magic.state.edits.parts import Step

_MOST_SEARCHED = 1000
_libraries: list[Any] = []
"""A library's registrations end when it is collected."""


def install(patcher: Patcher) -> None:
    """Guard the later forks of this rank, whose device must be open."""
    patcher.apply(catalog.XLA_IN_FORKS, lambda _: os.register_at_fork(after_in_child=_refuse_all))


def _refuse_all() -> None:
    if _libraries:  # It is the fork of a fork.
        return
    library: Any = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that a kernel is overridden.
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("XLA"):
            if name.startswith("aten::"):
                library.m.impl(name, "XLA", _refuse, False)


def _refuse(*_: object, **__: object) -> NoReturn:
    worker = get_worker_info()
    who = "A DataLoader worker" if worker else "A fork of the rank"
    name = _first_on_device(worker.dataset) if worker else ""
    hint = f" `{name}` is there." if name else ""
    raise RuntimeError(
        f"{who} cannot use the XLA device, or a tensor that is on it.{hint} Keep the data set on "
        "the CPU, and move each batch with .to(device) in the loop."
    )


def _first_on_device(dataset: object) -> str:
    graph = Graph(reads_data=False, is_passive=True)
    graph.add_roots({Step("variable", "dataset"): dataset}, _MOST_SEARCHED)
    for key, node in graph.nodes.items():
        if kinds.is_a(type(node.value), "torch", "Tensor") and node.value.is_xla:
            return next(map(parts.describe, Routes(graph).to(key)), "")
    return ""
