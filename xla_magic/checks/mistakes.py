"""The list of all the warnings that have a name."""

from xla_magic.protocol.events import Notice
from xla_magic.protocol.messages import StrEnum


class Mistake(StrEnum):
    SAME_BATCHES = "same-batches"
    SAME_ORDER = "same-order"
    EMPTY_LOADER = "empty-loader"
    NO_SYNC = "no-sync"
    LONE_READ = "lone-read"
    NOT_SAVED = "not-saved"
    NOT_FINITE = "not-finite"
    DIVERGED = "diverged"
    NO_GRADIENTS = "no-gradients"
    NOT_RETURNED = "not-returned"
    LOST_WRITE = "lost-write"
    OUT_DIFFERS = "out-differs"
    COPIED_TRIAL = "copied-trial"
    UNDEFINED_NAME = "undefined-name"
    HIDDEN_NAME = "hidden-name"
    ONE_DEVICE = "one-device"
    PRECISION = "precision"
    RECOMPILES = "recompiles"
    SLOW = "slow"

    def warning(self, text: str, about: str = "") -> Notice:
        """Of those about the same thing, a run shows the first."""
        return Notice(f"{text} [{self}]", "warning", self.value, about)
