"""What the user asked to run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from xla_magic.state.code.cell_module import CellModule, leading_environment
from xla_magic.state.code.names import Names, analyse


@dataclass
class Program:
    """A cell, or a function with its arguments, and the live namespace that it belongs to."""

    namespace: dict[str, Any]
    cell: CellModule | None = None
    call: tuple[Callable[..., object], tuple[object, ...]] | None = None
    label: str = "an earlier cell"
    names: Names = field(init=False)

    def __post_init__(self) -> None:
        self.names = analyse(self.cell.source) if self.cell else Names()

    @property
    def environment(self) -> dict[str, str]:
        return leading_environment(self.cell.tree) if self.cell else {}
