"""Which graphs torch_xla has compiled, from the log that it offers for debugging."""

from __future__ import annotations

import os
import re

import torch_xla

from xla_magic import system

_HASH = re.compile(rb"^Compilation Analysis: +Graph Hash: (\w+)", re.MULTILINE)


class GraphLog:
    """Make it before the first graph runs. Only a host's first process writes that log."""

    def __init__(self) -> None:
        self._file = None
        if not any(name.startswith("PT_XLA_DEBUG") for name in os.environ):
            self._file = system.SharedFile()
            os.environ.update(PT_XLA_DEBUG_LEVEL="1", PT_XLA_DEBUG_FILE=self._file.path)

    def take(self) -> dict[str, float]:
        """The seconds that each took, by its hash, since the last call."""
        if self._file is None:
            return {}
        file = self._file.file
        file.seek(0)
        hashes = _HASH.findall(file.read())
        file.truncate(0)
        _, _, samples = torch_xla._XLAC._xla_metric_data("CompileTime") or (0, 0, ())
        pairs = zip(reversed(hashes), reversed(samples), strict=False)
        return {name.decode(): nanoseconds / 1e9 for name, (_, nanoseconds) in pairs}

    def close(self) -> None:
        if self._file:
            self._file.close()
