"""The Python API. It needs no IPython."""

import sys
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, TypeVar, overload

from xla_magic.client import host_commands, session
from xla_magic.client.handle import Handle
from xla_magic.errors import UsageError
from xla_magic.options import flags, parsing
from xla_magic.options.flags import Options
from xla_magic.state.code.program import Program
from xla_magic.store.run import Run
from xla_magic.verify import launching
from xla_magic.views import viewers
from xla_magic.worker import context

T = TypeVar("T")
Items = Mapping[str, Iterable[object]] | tuple[str, Iterable[object]]


@overload
def spawn(
    fn: Callable[..., T],
    args: Iterable[object] = (),
    nprocs: int | None = None,
    *,
    each: None = None,
    background: Literal[False] = False,
    **options: Any,
) -> list[T]: ...


@overload
def spawn(
    fn: Callable[..., T],
    args: Iterable[object] = (),
    nprocs: int | None = None,
    *,
    each: Items,
    background: Literal[False] = False,
    **options: Any,
) -> list[list[T]]: ...


@overload
def spawn(
    fn: Callable[..., object],
    args: Iterable[object] = (),
    nprocs: int | None = None,
    *,
    each: Items | None = None,
    background: Literal[True],
    **options: Any,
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
    this gives the Run at once, and its `wait()` gives the results. With `verify=True`, it
    gives None.

    Raises:
        UsageError: The run was refused before any rank began.
        SpawnError: A rank failed.
    """
    if not callable(fn):
        raise UsageError(f"spawn() takes a function first, not a {type(fn).__name__}.")
    if not isinstance(args, tuple | list):
        raise UsageError(f"args is a tuple, not a {type(args).__name__}. For one, write args=(x,).")
    namespace = getattr(fn, "__globals__", {})
    if namespace.get("__name__") != "__main__":
        namespace = vars(sys.modules["__main__"])
    program = Program(namespace, call=(fn, tuple(args)))
    return start(program, parsing.from_arguments({"nprocs": nprocs, **options}))[1]


spawn.__doc__ = f"{spawn.__doc__}\n{textwrap.indent(flags.HELP, '    ')}"


def start(program: Program, options: Options) -> tuple[Handle, Any]:
    """Launch, and follow the run unless it is in the background."""
    if context.find():
        raise UsageError(
            "This is a rank already, and cannot spawn more. Call the function directly."
        )
    if options.verify:
        return launching.verify(program, options), None
    handle = session.current().submit(program, options)
    if options.background:
        viewers.show_in_background(handle.run, options.display, handle.request_stop, options.detach)
        return handle, handle.run
    return handle, handle.follow(lambda: viewers.choose(handle.run, options.display))


def last_run() -> Run | None:
    """Give this process's latest run, or else the latest that this directory has a record of."""
    return session.current().last_run()


def runs() -> list[Run]:
    """List the runs of this directory, oldest first, also those from before a kernel restart."""
    return list(session.current().runs.newest_first())[::-1]


def stop() -> list[str]:
    """Stop the background and detached runs, free the kept ranks, and list what was ended."""
    return session.current().stop()


def shell(command: str, hosts: str = "auto") -> dict[str, str]:
    """Run a shell command on every host at once, and give the end of each one's output.

    Raises:
        SpawnError: It failed on some host.
    """
    return host_commands.shell(session.current(), command, hosts)


def put(*paths: str, hosts: str = "auto") -> list[str]:
    """Copy files, folders or patterns from the notebook's directory to every host's."""
    return host_commands.put(session.current(), paths, hosts)


def fetch(*paths: str, hosts: str = "auto") -> list[str]:
    """Copy files, folders or patterns here from the hosts. Of two with one name, the newer wins."""
    return host_commands.fetch(session.current(), paths, hosts)
