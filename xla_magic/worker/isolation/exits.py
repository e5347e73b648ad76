"""Ends a process as the interpreter would, short of freeing its memory, which is slow."""

import atexit
import contextlib
import ctypes
import gc
import io
import logging
import os
import sys
import threading
import traceback
import weakref
from typing import NoReturn

from xla_magic.diagnostics import suppress
from xla_magic.worker.inspection import stacks

_WRITERS = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}
_flush_c_streams = ctypes.CDLL(None).fflush


def flush_files() -> None:
    """A file that the cell wrote and left open should be whole when the cell returns."""
    for candidate in gc.get_objects():  # Only the rank's own: the fork server's are frozen.
        if type(candidate) in _WRITERS:
            with suppress(OSError, RuntimeError), contextlib.suppress(ValueError):  # If closed.
                candidate.flush()
    _flush_c_streams(None)


def forget_inherited_hooks() -> object:
    """Drop the fork server's exit hooks, which are its own to run.

    Keep the value that this gives. Freeing it would finalise the fork server's objects.
    """
    inherited = vars(weakref.finalize)["_registry"]
    for name, value in (("_registry", {}), ("_registered_with_atexit", False)):
        setattr(weakref.finalize, name, value)
    atexit._clear()
    atexit.register(logging.shutdown)
    atexit.register(vars(sys.modules["multiprocessing.util"])["_exit_function"])
    return inherited


def run_hooks() -> None:
    # This hook waits for compile workers that may still be importing torch. They die with the rank.
    inductor = sys.modules.get("torch._inductor.async_compile")
    if hook := getattr(inductor, "shutdown_compile_workers", None):
        atexit.unregister(hook)
    vars(threading)["_shutdown"]()
    atexit._run_exitfuncs()
    flush_files()


def leave_child(error: BaseException | None) -> NoReturn:
    """End a fork that the cell made, once it has left the cell's code, as a script would end."""
    code = 0 if error is None else 1
    try:
        if isinstance(error, SystemExit):
            if isinstance(error.code, int | None):
                code = error.code or 0
            else:
                print(error.code, file=sys.stderr)
        elif error is not None:
            traceback.print_exception(type(error), error, stacks.after_ours(error.__traceback__))
        flush_files()
    finally:
        os._exit(code & 0xFF)
