"""The Python API. It needs no IPython."""

from __future__ import annotations

import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, overload

from xla_magic import phrases
from xla_magic.client import kept
from xla_magic.client.handle import RunHandle
from xla_magic.client.prepare import Program
from xla_magic.errors import UsageError
from xla_magic.options import DisplayName, Each, Options, parse_ranks
from xla_magic.protocol.hosts import BackendName, DeviceName
from xla_magic.store import history
from xla_magic.store.run import Run
from xla_magic.views import viewers
from xla_magic.worker import context

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
Words = str | Iterable[str]
Items = Mapping[str, Iterable[object]] | tuple[str, Iterable[object]]


class SpawnOptions(TypedDict, total=False):
    out: Words
    gather: Words
    in_: Words
    skip: Words
    env: Mapping[str, object]
    timeout: float
    grace: float
    retries: int
    keep: bool
    ranks: int | str | Iterable[int]
    debug: bool
    spmd: bool
    device: DeviceName
    backend: BackendName
    hosts: Words
    display: DisplayName
    put: Words
    fetch: Words


@overload
def spawn(
    fn: Callable[..., T],
    args: Iterable[object] = (),
    nprocs: int | None = None,
    *,
    each: None = None,
    background: Literal[False] = False,
    **options: Unpack[SpawnOptions],
) -> list[T]: ...


@overload
def spawn(
    fn: Callable[..., T],
    args: Iterable[object] = (),
    nprocs: int | None = None,
    *,
    each: Items,
    background: Literal[False] = False,
    **options: Unpack[SpawnOptions],
) -> list[list[T]]: ...


@overload
def spawn(
    fn: Callable[..., object],
    args: Iterable[object] = (),
    nprocs: int | None = None,
    *,
    each: Items | None = None,
    background: Literal[True],
    **options: Unpack[SpawnOptions],
) -> Run: ...


def spawn(
    fn: Callable[..., object],
    args: Iterable[object] = (),
    nprocs: int | None = None,
    **options: Any,
) -> Any:
    """Call `fn(rank, *args)` on every rank, and give the results in rank order.

    The options are the flags of %%xla_spawn, with `in_` for --in. With `each={"fold": range(5)}`,
    `fold` is a global of the ranks, and the results are a list by item. With `background=True`,
    this gives the Run at once, and its `wait()` gives the results.

    Raises:
        UsageError: The run was refused before any rank began.
        SpawnError: A rank failed.
    """
    if not callable(fn):
        raise UsageError(f"spawn() takes a function first, not a {type(fn).__name__}.")
    if isinstance(args, str) or not isinstance(args, tuple | list):
        raise UsageError(f"args is a tuple, not a {type(args).__name__}. For one, write args=(x,).")
    own = getattr(fn, "__globals__", {})
    namespace = own if own.get("__name__") == "__main__" else vars(sys.modules["__main__"])
    return start(Program(namespace, call=(fn, tuple(args))), _options(nprocs=nprocs, **options))[1]


def start(work: Program, options: Options) -> tuple[RunHandle, Any]:
    """Launch, and follow the run unless it is in the background."""
    if context.find():
        raise UsageError(
            "This is a rank already, and cannot spawn more. Call the function directly."
        )
    launch = RunHandle(work, options)
    if options.background:
        viewers.show_in_background(launch.run, options.display, launch.stop_request)
        return launch, launch.run
    return launch, launch.follow(lambda: viewers.choose(launch.run, options.display))


def last_run() -> Run | None:
    """This process's latest run, or else the latest that this directory has a record of."""
    if RunHandle.last:
        return RunHandle.last.run
    return next(filter(None, map(history.load, reversed(history.directories(os.getcwd())))), None)


def runs() -> list[Run]:
    """The runs of this directory, oldest first, also those from before a kernel restart."""
    own = {one.run.directory: one.run for one in (*RunHandle.unjoined, RunHandle.last) if one}
    found = (own.get(path) or history.load(path) for path in history.directories(os.getcwd()))
    return list(filter(None, found))


def stop() -> list[str]:
    """Stop the background runs and free the kept ranks. Says what it ended."""
    running = [launch for launch in RunHandle.unjoined if launch.is_running]
    for launch in running:
        launch.stop_request()
    for launch in running:
        launch.join()
        RunHandle.unjoined.remove(launch)
    freed = kept.free()
    return [f"run {one.run.id}" for one in running] + ([freed.describe()] if freed else [])


def _options(**given: Any) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    if "in" in given:
        given["in_"] = given.pop("in")
    for name in given.keys() - set(known):
        raise UsageError(f"spawn() has no option {name}.{phrases.suggestion(name, known)}")
    given = {name: value for name, value in given.items() if value is not None}
    for name, value in given.items():
        try:
            given[name] = _convert(name, value)
        except (TypeError, AttributeError):
            raise UsageError(f"spawn() cannot use {name}={value!r}. See help(spawn).") from None
    return Options(**given)


def _convert(name: str, value: Any) -> Any:
    if name in ("out", "gather", "in_", "skip"):
        return tuple(value.replace(",", " ").split() if isinstance(value, str) else map(str, value))
    if name in ("put", "fetch"):
        return tuple(map(os.fspath, [value] if isinstance(value, str | os.PathLike) else value))
    if name == "hosts":
        return value if isinstance(value, str) else ",".join(value)
    if name == "env":
        return {str(key): str(text) for key, text in value.items()}
    if name == "ranks":
        return parse_ranks(
            str(value) if isinstance(value, int | str) else ",".join(map(str, value))
        )
    if name == "each":
        pairs = list(value.items()) if isinstance(value, Mapping) else [value]
        if len(pairs) != 1 or len(pairs[0]) != 2:
            raise UsageError("each takes one name with its items, as in each={'fold': range(5)}.")
        return Each.of(*pairs[0])
    return value
