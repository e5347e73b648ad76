"""input(), getpass() and pdb, through the notebook's input box."""

from __future__ import annotations

import builtins
import getpass
import io
import os
import pdb
import sys
from types import FrameType, TracebackType
from typing import Any

from xla_magic import origins
from xla_magic.patching import replace
from xla_magic.protocol.ranks import Prompt, YieldInput
from xla_magic.worker import context, stacks
from xla_magic.worker.context import Rank


def install() -> None:
    replace(builtins, input=_input)
    replace(getpass, getpass=lambda prompt="Password: ", stream=None: _input(prompt, secret=True))
    replace(sys, breakpointhook=_breakpoint)
    replace(pdb, set_trace=_breakpoint)


def post_mortem(traceback: TracebackType | None) -> None:
    """Open on the deepest frame of the user's own code."""
    while traceback and stacks.is_ours(traceback.tb_frame.f_code.co_filename):
        traceback = traceback.tb_next
    if traceback:
        debugger = _Debugger(context.current())
        debugger.reset()
        debugger.interaction(None, traceback)


def stop_tracing() -> None:
    """Stepping past the end of the cell would lead into the launcher."""
    if isinstance(getattr(sys.gettrace(), "__self__", None), _Debugger):
        sys.settrace(None)


def yield_input(rank: Rank, text: str = "") -> None:
    if rank.extras.pop("has input", False):
        rank.channel.send(YieldInput(text))


def _ask(rank: Rank, text: str, prompt: str, secret: bool = False) -> str:
    rank.extras["has input"] = True
    answer = rank.channel.ask(lambda ticket: Prompt(ticket, text, prompt, secret))
    if answer.refusal:
        raise RuntimeError(
            f"The cell asked for input (input() or breakpoint()), but {answer.refusal}. "
            "Remove the call, or run the cell in the foreground of an open notebook."
        )
    return answer.data.decode(errors="replace")


def _input(prompt: object = "", secret: bool = False) -> str:
    rank = context.current()
    try:
        return _ask(rank, "", str(prompt), secret)
    finally:
        yield_input(rank)


def _breakpoint(*_: object, **__: object) -> None:
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        _Debugger(context.current()).set_trace(sys._getframe(1))


class _Console(io.StringIO):
    """What pdb has written goes along with its next prompt."""

    def __init__(self, rank: Rank) -> None:
        super().__init__()
        self._rank = rank

    def take(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        text, newline, prompt = self.take().rpartition("\n")
        return _ask(self._rank, text + newline, prompt) + "\n"


class _Debugger(pdb.Pdb):
    def __init__(self, rank: Rank) -> None:
        self._rank, self._console = rank, _Console(rank)
        console: Any = self._console
        super().__init__(stdin=console, stdout=console, skip=["xla_magic.*"], nosigint=True)
        self.use_rawinput = False
        self._listed: object = None

    def setup(self, f: FrameType | None, tb: TracebackType | None) -> None:
        super().setup(f, tb)
        if f is not None:
            self.stack = self.stack[: self.curindex + 1]
        shown = [one for one in self.stack if self._rank.cells.places([one])]
        self.stack = shown or self.stack
        own = [n for n, one in enumerate(self.stack) if origins.is_users(one[0].f_code.co_filename)]
        self.curindex = own[-1] if own and f is None else len(self.stack) - 1
        self.curframe = self.stack[self.curindex][0]
        self.curframe_locals = self.curframe.f_locals

    def format_stack_entry(self, frame_lineno: tuple[FrameType, int], lprefix: str = ": ") -> str:
        places = self._rank.cells.places([frame_lineno])
        if not places:
            return super().format_stack_entry(frame_lineno, lprefix)
        (place,) = places
        return f"{place.file}, line {place.line}, in {place.function}{lprefix}{place.text}"

    def preloop(self) -> None:
        super().preloop()
        if self.curframe and self.curframe.f_code is not self._listed:
            self._listed = self.curframe.f_code
            self.do_list("")
            self.lineno = None

    def set_continue(self) -> None:
        super().set_continue()
        yield_input(self._rank, self._console.take())
