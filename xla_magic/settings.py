"""Settings that rarely change, read from XLA_MAGIC_* environment variables."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from xla_magic.errors import UsageError


@dataclass(frozen=True)
class Setting:
    name: str
    default: float

    def get(self, env: Mapping[str, str]) -> float:
        text = env.get(self.name, "").strip()
        try:
            value = float(text or self.default)
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            raise UsageError(
                f"{self.name} must be a number, 0 or more, not {text!r}. "
                f"Unset it to get the default, {self.default:g}."
            )
        return value


TAKEOVER = Setting("XLA_MAGIC_TAKEOVER", 1)
MONITOR = Setting("XLA_MAGIC_MONITOR", 1)
CACHE_GB = Setting("XLA_MAGIC_CACHE_GB", 4)
BUSY_SECONDS = Setting("XLA_MAGIC_BUSY_SECONDS", 45)
QUIET_SECONDS = Setting("XLA_MAGIC_QUIET_SECONDS", 30)
REACH_SECONDS = Setting("XLA_MAGIC_REACH_SECONDS", 18)
LINK_SECONDS = Setting("XLA_MAGIC_LINK_SECONDS", 20)
RESCUE_SECONDS = Setting("XLA_MAGIC_RESCUE_SECONDS", 20)
SAVE_SECONDS = Setting("XLA_MAGIC_SAVE_SECONDS", 60)
STORE_RESULTS = Setting("XLA_MAGIC_STORE_RESULTS", 1)
KEEP_INPUTS = Setting("XLA_MAGIC_KEEP_INPUTS", 0.1)
KEEP_RUNS = Setting("XLA_MAGIC_KEEP_RUNS", 100)
KEEP_GB = Setting("XLA_MAGIC_KEEP_GB", 4)
LOG_MB = Setting("XLA_MAGIC_LOG_MB", 256)


def check(env: Mapping[str, str]) -> None:
    """Refuse a bad value now, since some settings are first read in the middle of a run."""
    for setting in globals().values():
        if isinstance(setting, Setting):
            setting.get(env)


def has_monitor(env: Mapping[str, str]) -> bool:
    return bool(MONITOR.get(env))


def ignored(env: Mapping[str, str]) -> list[str]:
    """Name the warnings that no run is to show."""
    return env.get("XLA_MAGIC_IGNORE", "").replace(",", " ").split()
