"""Keeps the values of scalars on a device for later, since reading one now would wait for it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any


class Scalar:
    """A tensor that nothing else changes, and once that is read, its float."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    @property
    def is_read(self) -> bool:
        return type(self.value) is float


class Scalars:
    def keep(self, tensor: Any) -> Scalar:
        return Scalar(tensor.clone())  # A running total may change in place later.

    def is_computed(self, scalar: Scalar) -> bool:
        """Whether it can be read without running anything."""
        return True

    def read(self, scalars: Sequence[Scalar]) -> None:
        for scalar in scalars:
            scalar.value = float(scalar.value)
