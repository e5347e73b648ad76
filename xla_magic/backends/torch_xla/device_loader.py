"""Keeps MpDeviceLoader from ending a pass in silence."""

import weakref
from collections.abc import Iterator
from typing import Any

from xla_magic.checks import mistakes
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.protocol.services import CurrentRank
from xla_magic.watching import harmlessly


def install(patcher: Patcher, services: CurrentRank) -> None:
    patcher.wrap(catalog.XLA_LOADER_ERRORS, _load)


def warn_of_reuse(patcher: Patcher, services: CurrentRank) -> None:
    ended: weakref.WeakSet[Any] = weakref.WeakSet()

    def begin(original: Original, batches: Any) -> Any:
        with harmlessly:
            if batches._loader in ended:
                services().warn(mistakes.EMPTY_LOADER.warning(place=services().place()))
        return original(batches)

    def take(original: Original, batches: Any) -> Any:
        try:
            return original(batches)
        except StopIteration:
            with harmlessly:
                ended.add(batches._loader)
            raise

    def adapt(editor: Editor) -> None:
        editor.wrap("PerDeviceLoader.__iter__", begin)
        editor.wrap("PerDeviceLoader.next", take)

    patcher.apply(catalog.XLA_LOADER_REUSE, adapt)


def _load(original: Original, prefetcher: Any) -> None:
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
