"""Keeps MpDeviceLoader from ending a pass in silence."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.mistakes import Mistake
from xla_magic.protocol.services import CurrentRank


def install(patcher: Patcher, services: CurrentRank) -> None:
    def begin(original: Original, batches: Any) -> Any:
        if vars(batches._loader).get("_xla_magic_has_ended"):
            services().warn(
                f"This loop gets no batches ({services().place()}), since a ParallelLoader serves "
                "one pass only. Use MpDeviceLoader(loader, device), which begins again each epoch.",
                Mistake.EMPTY_LOADER,
            )
        return original(batches)

    def adapt(editor: Editor) -> None:
        editor.wrap("ParallelLoader._loader_worker", _load)
        editor.wrap("PerDeviceLoader.__iter__", begin)
        editor.wrap("PerDeviceLoader.next", _next)

    patcher.apply(catalog.XLA_LOADER_ERRORS, adapt)


def _next(original: Original, batches: Any) -> Any:
    try:
        return original(batches)
    except StopIteration:
        batches._loader._xla_magic_has_ended = True
        raise


def _load(original: Original, prefetcher: Any) -> None:
    prefetcher._cpu_loader = _Guarded(prefetcher._cpu_loader, prefetcher._exception_queue)
    original(prefetcher)


class _Guarded:
    """Its thread would print the error and end the pass. The cell raises what is in `errors`."""

    def __init__(self, loader: Any, errors: Any) -> None:
        self._loader, self._errors = loader, errors

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._loader
        except (Exception, SystemExit) as error:
            self._errors.put(error)
