"""Keeps a loader from ending a pass in silence, and its workers from hanging on the device."""

import functools
import os
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch.utils.data import get_worker_info

from xla_magic.checks import mistakes
from xla_magic.integrations.integration import RankServices
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original
from xla_magic.state.edits import kinds, parts
from xla_magic.state.edits.graph import Graph, Routes
from xla_magic.watching import harmlessly

_MOST_SEARCHED = 1000
_used_up: weakref.WeakSet[Any] = weakref.WeakSet()


@catalog.XLA_LOADER_REUSE.edit
def _warn_of_reuse(editor: Editor) -> None:
    def begin(rank: RankServices, batches: Any) -> None:
        if batches._loader in _used_up:
            rank.warn(mistakes.EMPTY_LOADER.warning(place=rank.place()))

    def take(original: Original, batches: Any) -> Any:
        try:
            return original(batches)
        except StopIteration:
            with harmlessly:
                _used_up.add(batches._loader)
            raise

    editor.observe("PerDeviceLoader.__iter__", begin)
    editor.wrap("PerDeviceLoader.next", take)


def pass_on_errors(original: Original, prefetcher: Any) -> None:
    prefetcher._cpu_loader = _Guarded(prefetcher._cpu_loader, prefetcher._exception_queue)
    original(prefetcher)


class _Guarded:
    """Puts a loader's error into `errors`, from where the cell raises it.

    Without this, the prefetching thread would only print the error, and end the pass.
    """

    def __init__(self, loader: Any, errors: Any) -> None:
        self._loader = loader
        self._errors = errors

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._loader
        except (Exception, SystemExit) as error:
            self._errors.put(error)


def refuse_xla_in_forks(_: Editor) -> None:
    """A fork, such as a DataLoader worker, has none of the threads that XLA's runtime waits for.

    So there, every XLA kernel is replaced with one that raises. The host's tensors cost no more.
    """
    os.register_at_fork(after_in_child=_replace_kernels)


@functools.cache  # It holds the library, without which the kernels would go.
def _replace_kernels() -> Any:
    library: Any = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that a kernel is overridden.
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("XLA"):
            if name.startswith("aten::"):
                library.m.impl(name, "XLA", _refuse, False)
    return library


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
    graph.add_roots({parts.Step("variable", "dataset"): dataset}, _MOST_SEARCHED)
    for key, node in graph.nodes.items():
        if kinds.is_a(type(node.value), "torch", "Tensor") and node.value.is_xla:
            return next(map(parts.describe, Routes(graph).to(key)), "")
    return ""
