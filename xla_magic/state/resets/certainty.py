"""Whether the point that the reader has come to is sure to be reached.

There are two kinds of reason why it may not be. It may lie in a *region* that may not run, as the
body of `if ask():` does. Or a *jump* before it may have been taken, as after `if ask(): return`.
A region's reason ends with the region, and a jump's ends where that jump leads.
"""

import ast
import contextlib
from collections.abc import Iterator

ONCE = "a region that runs once at most"
MANY_TIMES = "a region whose one reading stands for any number of runs"
Reason = str | type[ast.stmt]
"""A jump goes by its node's class, such as `ast.Return`."""


class Jump(Exception):
    """The reader has come to a `return`, `break` or `continue`. The argument is its class."""


class Certainty:
    def __init__(self, reasons: frozenset[Reason] = frozenset()) -> None:
        self.reasons = reasons

    @property
    def is_sure(self) -> bool:
        return not self.reasons

    def within_call(self) -> "Certainty":
        """Give the certainty at the start of a function that is called from this point."""
        if self.is_sure:
            return Certainty()
        return Certainty((self.reasons & {MANY_TIMES}) | {ONCE})

    @contextlib.contextmanager
    def maybe(self, region: Reason = ONCE, *, when: bool = True) -> Iterator[None]:
        """Read code that may not run. A jump in it only may be taken, so the reading goes on."""
        if not when:
            yield
            return
        with self.until(region):
            self.reasons |= {region}
            yield

    @contextlib.contextmanager
    def until(self, reason: Reason) -> Iterator[None]:
        """Read code at whose end this reason ends, as `break` does at the end of its loop."""
        before = self.reasons & {reason}
        try:
            yield
        except Jump as jump:
            # After a `break` that may have been taken, even a `return` only may be.
            if jump.args[0] is not reason and reason not in self.reasons:
                raise
            self.reasons |= {jump.args[0]}
        finally:
            self.reasons = (self.reasons - {reason}) | before

    @contextlib.contextmanager
    def as_at(self, earlier: frozenset[Reason]) -> Iterator[None]:
        """Read a `finally` block, which runs whichever jump was taken since its `try`."""
        later = self.reasons
        self.reasons = earlier
        try:
            yield
        finally:
            self.reasons |= later
