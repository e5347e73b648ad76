"""Packs a rank's results and exceptions for the way back to the notebook."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from xla_magic import diagnostics, phrases
from xla_magic.diagnostics import suppress
from xla_magic.protocol.ranks import RETURN_VALUE
from xla_magic.state import find_unpicklable
from xla_magic.state.edits import fingerprints, kinds, tracking
from xla_magic.state.pickle import definitions, model_wrappers, shared_data, tensors
from xla_magic.state.pickle.buffers import Fills, PickleBuffers
from xla_magic.state.pickle.definitions import Reduced
from xla_magic.state.pickle.pickler import Pickler
from xla_magic.state.pickle.unpickling import FollowedGlobals, UnpickleContext

IDENTITIES = "notebook's objects"
"""Among the results: those that are counterparts of the notebook's objects, by their ids there."""
_MOST_GRADIENT_BYTES = 64 << 20
"""Beyond this, gradients stay behind: they would double a large model."""
_MOST_CODE_BYTES = 1 << 16
_MOST_SEARCHED = 20_000


class _ResultPickler(Pickler):
    def __init__(self, rank: UnpickleContext, run: str) -> None:
        super().__init__(None, rank.definitions)
        self._rank = rank
        self._run = run
        self.globals_ref[id(rank.namespace)] = FollowedGlobals()

    def reduce_definition(self, value: Any) -> Any:
        if token := self._rank.definitions.token_of(value):
            return definitions.by_token_or_name(token, value, _code_of(value, self._rank.namespace))
        reduced = super().reduce_definition(value)
        if getattr(value, "__globals__", None) is self._rank.namespace:
            held, arrived = reduced[2][1]["__globals__"], self._rank.constants
            for name in [name for name in held if arrived.get(name, held) is held[name]]:
                del held[name]  # The notebook has it, and a run's folder is no place for inputs.
            # cloudpickle takes `options.store` for a use of xla_magic.options, which may move.
            submodules = reduced[2][1]["_cloudpickle_submodules"]
            submodules[:] = [module for module in submodules if not _is_ours(module)]
        return reduced

    def new_token(self, definition: Any) -> str:
        """A class from the cell is one class in the notebook, if all ranks made it alike."""
        name = definition.__qualname__
        if self._rank.namespace.get(name) is definition:
            return f"{self._run}:{name}:{_digest_of_values(definition)}"
        return f"{self._run}:{self._rank.rank}:{id(definition)}"


class _CodePickler(Pickler):
    """Refuses a class that holds data, such as a configuration, since those are inputs."""

    def reduce_definition(self, value: Any) -> Any:
        if isinstance(value, type) and self.is_by_value(value):
            own = {name: part for name, part in vars(value).items() if name[:1] != "_"}
            if not all(callable(part) or hasattr(part, "__get__") for part in own.values()):
                raise ValueError
        return super().reduce_definition(value)


def _digest_of_values(definition: object) -> str:
    """Tell `class Settings: seed = rank` on one rank from the same on another."""
    digest = hashlib.sha256()
    for name, part in vars(definition).items():
        if kinds.of(part) is kinds.Kind.DATA and not is_on_device(part):
            digest.update(fingerprints.memory(part))
        elif name[:2] != "__" and _is_literal(part):
            digest.update(ascii((name, part)).encode())
    return digest.hexdigest()[:12]


def _is_literal(value: object) -> bool:
    containers = (*kinds.CONTAINERS, tuple)
    if type(value) not in containers:
        return type(value) in kinds.ATOMS
    return all(type(part) in containers for part in tracking.walk([value], _MOST_SEARCHED))


def _code_of(definition: object, namespace: dict[str, Any]) -> bytes:
    """For a kernel that lacks it. Empty if it is more than code."""
    pickler = _CodePickler(namespace)
    with suppress(Exception):
        pickler.dump(definition)
        if pickler.size[0] < _MOST_CODE_BYTES and not pickler.size[1]:
            return bytes(pickler.buffers().segments[0])
    return b""


def _is_ours(module: ModuleType) -> bool:
    return module.__name__.startswith("xla_magic.")


def is_on_device(value: object) -> bool:
    found = tracking.walk([value], _MOST_SEARCHED)
    return any(kinds.is_a(type(own), "torch", "Tensor") and not own.is_cpu for own in found)


def pack(
    names: Iterable[str], rank: UnpickleContext, run: str, *, with_identities: bool = False
) -> tuple[PickleBuffers, dict[str, str]]:
    """The pickle of the values that can be returned, and why each of the others cannot.

    `with_identities` adds which of the objects within are counterparts of the notebook's.
    """
    names = list(names)
    problems = {
        name: f"`{name}` was never set.{phrases.suggestion(name, rank.namespace)}"
        for name in names
        if name not in rank.namespace
    }
    values = [rank.namespace[name] for name in names if name not in problems]
    sends_gradients, has_nan = _gradient_bytes(values) <= _MOST_GRADIENT_BYTES, False
    views = shared_data.views(values, lambda whole: False)
    fills: Fills = {}

    def stand_in(value: object) -> Reduced | None:
        reduced = views.get(id(value)) or model_wrappers.reduce(value)
        return reduced or tensors.reduce_unread(value, fills)

    while True:
        pickler = _ResultPickler(rank, run)
        pickler.sends_gradients = sends_gradients
        pickler.stand_in = stand_in
        fills.clear()
        if has_nan:
            pickler.refer()
        for name in (name for name in names if name not in problems):
            try:
                pickler.dump(name)
                pickler.dump(rank.namespace[name])
            except Exception as error:  # A __reduce__ may raise anything.
                root = "result" if name == RETURN_VALUE else name
                found = find_unpicklable.find(
                    root, rank.namespace[name], lambda: _ResultPickler(rank, run)
                )
                problems[name] = find_unpicklable.describe(*found, error)
                break  # The pickler is spoiled by a failure, so begin again.
        else:
            if not has_nan and (has_nan := pickler.has_nan()):
                continue
            if with_identities and rank.objects:
                pickled = pickler.memo.copy()
                pickler.dump(IDENTITIES)
                pickler.dump({key: own for key, own in rank.objects.items() if id(own) in pickled})
            return PickleBuffers(pickler.buffers().segments, fills), problems


def _gradient_bytes(values: list[Any]) -> int:
    found = tracking.walk(values, _MOST_SEARCHED)
    tensors = (own for own in found if kinds.is_a(type(own), "torch", "Tensor") and own.is_leaf)
    return sum(own.grad.numel() * own.element_size() for own in tensors if own.grad is not None)


def unpack(data: bytearray, notebook: UnpickleContext) -> tuple[dict[str, Any], dict[str, str]]:
    """The values that load, and why one does not. Those packed after it are lost with it."""
    loaded: dict[str, Any] = {}
    name = "results"
    try:
        values = notebook.unpack(PickleBuffers.within(data))
        for name in values:
            loaded[name] = next(values)
    except BaseException as error:  # A __setstate__ may raise anything, even SystemExit.
        reason = f"{type(error).__name__}: {error}"
        return loaded, {name: f"`{name}` could not be loaded in the notebook: {reason}"}
    return loaded, {}


def pack_exceptions(chain: list[BaseException], rank: UnpickleContext, run: str) -> bytes:
    pickler = _ResultPickler(rank, run)
    try:
        pickler.dump(chain)
    except BaseException as error:  # The report does not depend on it.
        diagnostics.note_error(error)
        return b""
    return b"".join(pickler.buffers().pieces()) if sum(pickler.size) < 1 << 24 else b""


def unpack_exception(
    data: bytes, explicit: list[bool], notebook: UnpickleContext
) -> BaseException | None:
    """The last exception of a packed chain, linked to the earlier ones as it was."""
    with suppress(BaseException):  # Many exception classes pickle but do not load.
        chain: list[BaseException] = next(notebook.unpack(PickleBuffers.within(bytearray(data))))
        for earlier, later, caused in zip(chain, chain[1:], explicit, strict=False):
            setattr(later, "__cause__" if caused else "__context__", earlier)
        return chain[-1]
    return None
