"""Collects the writes of a statement that is being read, and knows how they change later reads."""

import dis
import os
import sys
from dataclasses import dataclass, field
from types import CellType, CodeType
from typing import Any

from xla_magic.state.code import facts
from xla_magic.state.edits import kinds
from xla_magic.state.edits.changes import EVERYTHING
from xla_magic.state.edits.parts import Step
from xla_magic.state.resets import calls, values
from xla_magic.state.resets.values import Unknown
from xla_magic.state.resets.writes import ANY_VALUE, EMPTY, Write


@dataclass
class Reading:
    """What one statement writes. It holds none of the notebook's objects."""

    stretches: list[list[Write]] = field(default_factory=lambda: [[]])
    """The writes before the statement's first launch, those before its second, and so on."""
    has_unsure_launch: bool = False
    mentioned: set[str] = field(default_factory=set)


class Effects:
    """The statement has not run yet, so what it will have written is laid over the real objects."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        self.reading = Reading()
        self.has_run_unknown = False
        """Whether a library's code will have run by this point, and may have changed anything."""
        self._written: dict[tuple[int, Step], Any] = {}
        self._refilled: dict[int, object] = {}
        """The containers whose items will have changed, by their ids."""

    def get(self, owner: Any, step: Step) -> Any:
        """Give an attribute or an item as it will be at this point."""
        if type(step.key) in kinds.ATOMS and (id(owner), step) in self._written:
            return self._written[id(owner), step]
        if step.how == "attribute":
            value = values.attribute(owner, step.key)
        elif self.is_refilled(owner):
            return Unknown([owner])
        else:
            value = values.item(owner, step.key)
        return Unknown() if self.has_run_unknown and type(value) in kinds.ATOMS else value

    def get_global(self, space: dict[str, Any], name: str, default: object) -> Any:
        return self._written.get((id(space), Step("item", name)), space.get(name, default))

    def get_cell(self, cell: CellType) -> Any:
        return self.get(cell, Step("attribute", "cell_contents"))

    def is_refilled(self, container: object) -> bool:
        return id(container) in self._refilled

    def refill(self, container: object) -> None:
        self._refilled[id(container)] = container

    def forget(self, owner: object, step: Step) -> None:
        """Note a change that is no reset, as `n += 1` is."""
        if type(step.key) in kinds.ATOMS:
            self._written[id(owner), step] = Unknown([self.get(owner, step)])

    def set(self, owner: Any, step: Step, value: Any, *, is_sure: bool) -> None:
        """Note a write to an attribute or an item. A global is an item of its namespace."""
        is_named = type(step.key) in kinds.ATOMS or _is_plain_tuple(step.key)
        if step is EVERYTHING or not is_named:
            self.refill(owner)
        elif is_sure:
            self._written[id(owner), step] = Unknown() if value is ANY_VALUE else value
        else:
            self._written[id(owner), step] = Unknown([value, self.get(owner, step)])
        if step.how == "item" and kinds.of(owner) is kinds.Kind.DATA:
            step = EVERYTHING
            value = ANY_VALUE
        elif not is_named:  # Any of its parts may be meant.
            step = EVERYTHING
            value = ANY_VALUE
            is_sure = False
        if type(value) not in kinds.ATOMS and value is not EMPTY:
            value = ANY_VALUE
        self._record(owner, step, value, is_sure)

    def set_setting(self, name: str, *, is_sure: bool) -> None:
        self.reading.stretches[-1].append(Write("setting", name, is_sure=is_sure))

    def launch(self, *, is_sure: bool) -> None:
        self.reading.stretches.append([])
        self.reading.has_unsure_launch |= not is_sure

    def doubt_code(self, code: CodeType, space: dict[str, Any], arguments: list[Any]) -> None:
        """Note all that this code may write, where its source cannot be read."""
        for inner in facts.all_code(code):
            self.reading.mentioned.update(inner.co_names)
            named = [space[name] for name in inner.co_names if name in space]
            anything = Unknown([*arguments, *named])
            for instruction in dis.get_instructions(inner):
                operation = instruction.opname
                name = instruction.argval
                if operation in ("STORE_GLOBAL", "STORE_NAME"):
                    self.set(space, Step("item", name), ANY_VALUE, is_sure=False)
                elif operation == "STORE_ATTR":
                    self.set(anything, Step("attribute", name), ANY_VALUE, is_sure=False)
                elif operation in ("STORE_SUBSCR", "STORE_SLICE") or (
                    type(name) is str and name in calls.WHOLESALE
                ):
                    self.set(anything, EVERYTHING, ANY_VALUE, is_sure=False)

    def _record(self, owner: Any, step: Step, value: object, is_sure: bool) -> None:
        writes = self.reading.stretches[-1]
        is_named_item = step.how == "item" and type(step.key) is str
        if type(owner) is Unknown:
            writes += (Write("some part", step, source, value) for source in owner.sources)
        elif owner is self.namespace and is_named_item:
            writes.append(Write("variable", step.key, 0, value, is_sure))
        elif owner is os.environ and is_named_item:
            writes.append(Write("environment", step.key, 0, value, is_sure))
        elif is_named_item and (module := _module_with(owner)):
            writes.append(Write("part", Step("attribute", step.key), id(module), value, is_sure))
        else:
            writes.append(Write("part", step, id(owner), value, is_sure))


def _is_plain_tuple(key: object) -> bool:
    return type(key) is tuple and kinds.of(key) is kinds.Kind.VALUE


def _module_with(space: object) -> object:
    """Give the module whose globals these are, if any."""
    name = space.get("__name__") if type(space) is dict else None
    module = sys.modules.get(name) if type(name) is str else None
    return module if getattr(module, "__dict__", None) is space else None
