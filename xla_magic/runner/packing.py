"""What a run is to do, and the variables that go with it. Refusals come before any rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from xla_magic import phrases
from xla_magic.errors import UsageError
from xla_magic.options import GIVEN_NAMES, Options
from xla_magic.shipping import ambient, variables
from xla_magic.shipping.ledger import Ledger
from xla_magic.shipping.module import CellModule, leading_environment
from xla_magic.shipping.names import Names, analyse
from xla_magic.shipping.variables import Order, Shipment


@dataclass
class Work:
    """A cell, or a function with its arguments."""

    namespace: dict[str, Any]
    cell: CellModule | None = None
    call: tuple[Callable[..., object], tuple[object, ...]] | None = None
    label: str = "an earlier cell"
    names: Names = field(init=False)

    def __post_init__(self) -> None:
        self.names = analyse(self.cell.tree) if self.cell else Names()

    @property
    def environment(self) -> dict[str, str]:
        return leading_environment(self.cell.tree) if self.cell else {}


def pack(work: Work, options: Options, ledger: Ledger | None, is_first: bool) -> Shipment:
    for name in options.in_:
        if name not in work.namespace:
            known = phrases.suggestion(name, work.namespace)
            raise UsageError(f"--in {name}: the notebook has no such variable.{known}")
    state = ambient.capture()
    changed = ledger.changed_ambient(state) if ledger else state
    extras: dict[str, object] = {"<ambient>": changed | (ambient.seeds(state) if is_first else {})}
    if work.call:
        extras["<function>"] = work.call
    if options.each:
        extras["<each>"] = options.each.name, options.each.items
    withheld = frozenset([*options.skip, *_given(options)])
    shipment = variables.pack(
        Order(work.namespace, work.names, extras, options.in_, withheld), ledger
    )
    _check_results(work, options, shipment, ledger)
    return shipment


def modules_to_preload(work: Work, shipment: Shipment) -> set[str]:
    modules = set(shipment.modules)
    if {"environ", "putenv"} & work.names.attributes:  # It may set what its imports will read.
        modules -= work.names.imports
    if "get_ipython" in shipment.wanted:
        modules.add("IPython.core.interactiveshell")
    return modules


def hidden_names(work: Work, options: Options, shipment: Shipment) -> Iterator[str]:
    """A warning for each notebook variable that the cell reads and a given name hides."""
    for name in GIVEN_NAMES:
        is_read = name in shipment.wanted and name not in (*options.in_, *options.skip)
        if is_read and name in work.namespace:
            value = work.namespace[name]
            if name != "device" or not str(getattr(value, "type", value)).startswith("xla"):
                yield (
                    f"The notebook's `{name}` is hidden by each rank's own. To use the notebook's, "
                    f"add --in {name}."
                )


def about_name(work: Work, options: Options, shipment: Shipment, name: str) -> str:
    """Advice for a NameError in a rank."""
    if name in shipment.dropped:
        return shipment.dropped[name].replace("\n", " ")
    if name in options.skip:
        return f"`{name}` was withheld by --skip."
    if name in work.namespace and name not in shipment.sizes:
        return f"The notebook has `{name}`, but the cell seemed not to need it. Add --in {name}."
    return ""


def _given(options: Options) -> tuple[str, ...]:
    return (*GIVEN_NAMES, *([options.each.name] if options.each else []))


def _check_results(work: Work, options: Options, shipment: Shipment, ledger: Ledger | None) -> None:
    if work.names.dynamic or work.call or {"globals", "exec"} & shipment.helper_reads:
        return
    settable = {*work.names.binds, *shipment.helper_writes, *_given(options)}
    settable |= {*shipment.sizes, *(ledger.in_ranks if ledger else ())}
    for flag, names in (("--out", options.out), ("--gather", options.gather)):
        for name in names:
            if name not in settable:
                hint = phrases.suggestion(name, filter(str.isidentifier, settable))
                raise UsageError(f"{flag} {name}: the cell never sets `{name}`.{hint}")
