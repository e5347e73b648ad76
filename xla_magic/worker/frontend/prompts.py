"""input(), getpass() and pdb, through the notebook's input box."""

import io
import os
import pdb
import sys
from types import FrameType, TracebackType

from xla_magic import origins
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Patcher
from xla_magic.protocol.profiles import Kind
from xla_magic.protocol.ranks import Prompt, YieldInput
from xla_magic.worker import context
from xla_magic.worker.hooks import Hook
from xla_magic.worker.inspection import stacks


def post_mortem(traceback: TracebackType | None) -> None:
    """Open the debugger on the deepest frame of the user's own code."""
    traceback = stacks.after_ours(traceback)
    if traceback:
        debugger = _Debugger()
        debugger.reset()
        debugger.interaction(None, traceback)


class Prompts(Hook):
    _has_input = False

    @staticmethod
    def install(patcher: Patcher) -> None:
        patcher.replace(catalog.INPUT, _input)
        patcher.replace(catalog.GETPASS, _getpass)
        patcher.replace(catalog.BREAKPOINT, _breakpoint)
        patcher.replace(catalog.SET_TRACE, _breakpoint)

    def cell_ended(self) -> None:
        """Stepping past the end of the cell would lead into the launcher."""
        if isinstance(getattr(sys.gettrace(), "__self__", None), _Debugger):
            sys.settrace(None)

    def ask(self, text: str, prompt: str, secret: bool = False) -> str:
        self._has_input = True
        answer = self._rank.channel.ask(lambda ticket: Prompt(ticket, text, prompt, secret))
        if answer.refusal:
            raise RuntimeError(
                f"The cell asked for input (input() or breakpoint()), but {answer.refusal}. "
                "Remove the call, or run the cell in the foreground of an open notebook."
            )
        return answer.data.decode(errors="replace")

    def yield_input(self, text: str = "") -> None:
        if self._has_input:
            self._has_input = False
            self._rank.channel.send(YieldInput(text))


def _input(prompt: object = "", secret: bool = False) -> str:
    rank = context.current()
    prompts = rank.hooks.find(Prompts)
    try:
        return rank.timed(Kind.PROMPT, lambda: prompts.ask("", str(prompt), secret))
    finally:
        prompts.yield_input()


def _getpass(prompt: str = "Password: ", stream: object = None) -> str:
    return _input(prompt, secret=True)


def _breakpoint(*_: object, **__: object) -> None:
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        _Debugger().set_trace(sys._getframe(1))


class _Console(io.StringIO):
    """What pdb has written goes along with its next prompt."""

    def take(self) -> str:
        text = self.getvalue()
        self.seek(0)
        self.truncate()
        return text

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        text, newline, prompt = self.take().rpartition("\n")
        return context.current().hooks.find(Prompts).ask(text + newline, prompt) + "\n"


class _Debugger(pdb.Pdb):
    stdout: _Console

    def __init__(self) -> None:
        console = _Console()
        super().__init__(stdin=console, stdout=console, skip=["xla_magic.*"], nosigint=True)
        self._rank = context.current()
        self._listed: object = None

    def setup(self, f: FrameType | None, tb: TracebackType | None) -> None:
        super().setup(f, tb)
        if f is not None:
            self.stack = self.stack[: self.curindex + 1]
        shown = [entry for entry in self.stack if self._rank.cells.places([entry])]
        self.stack = shown or self.stack
        self.curindex = len(self.stack) - 1
        if f is None:  # After a failure, begin at the user's deepest frame.
            for index, (frame, _) in enumerate(self.stack):
                if origins.is_users(frame.f_code.co_filename):
                    self.curindex = index
        self.curframe = self.stack[self.curindex][0]
        self.curframe_locals = self.curframe.f_locals

    def format_stack_entry(self, frame_lineno: tuple[FrameType, int], lprefix: str = ": ") -> str:
        frame, line = frame_lineno
        place = self._rank.cells.place(frame.f_code.co_filename, line or 0, frame.f_code.co_name)
        return f"{place.file}, line {place.line}, in {place.function}{lprefix}{place.text}"

    def _cmdloop(self) -> None:
        """Let an interrupt end the cell. pdb would only ask for the line again."""
        self._rank.timed(Kind.PROMPT, self.cmdloop)

    def preloop(self) -> None:
        super().preloop()
        if self.curframe and self.curframe.f_code is not self._listed:
            self._listed = self.curframe.f_code
            self.do_list("")
            self.lineno = None

    def set_continue(self) -> None:
        super().set_continue()
        self._rank.hooks.find(Prompts).yield_input(self.stdout.take())
