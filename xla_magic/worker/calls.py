"""The functions of xla_magic that a cell calls."""

from collections.abc import Mapping
from typing import SupportsFloat

from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor
from xla_magic.worker import context
from xla_magic.worker.frontend.metrics import as_number
from xla_magic.worker.frontend.progress import Progress


def log(values: Mapping[str, SupportsFloat] | None = None, /, **metrics: SupportsFloat) -> None:
    """Add a point to each of these curves, as in `log(loss=loss)` or `log({"val/loss": loss})`.

    An XLA scalar is read after the step that computes it, so no graph runs early. Outside a rank,
    as in an ordinary cell or a DataLoader worker, the numbers are checked and dropped.
    """
    if values is not None and not isinstance(values, Mapping):
        raise TypeError("log() needs a name for each number, as in log(loss=loss).")
    _add({**values, **metrics} if values else metrics)


@catalog.UNTRACED_LOG.edit
def _exempt(editor: Editor) -> None:
    """torch.compile must not trace what logging does to a tensor."""
    globals()["_add"] = editor.module.disable(_add)


def _add(metrics: Mapping[str, SupportsFloat]) -> None:
    if rank := context.find_unforked():
        rank.hooks.find(Progress).log(metrics)
        return
    for name, value in metrics.items():
        as_number(name, value)


def attempt() -> int:
    """Which attempt this is under --retries, counting from 1."""
    rank = context.find()
    return rank.job.attempt if rank else 1
