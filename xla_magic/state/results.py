"""Packs a rank's results and exceptions, and loads them in the notebook."""

from collections.abc import Iterable, Mapping
from typing import Any

from xla_magic import diagnostics, phrases
from xla_magic.diagnostics import suppress
from xla_magic.integrations import model_wrappers, registry
from xla_magic.integrations.integration import Reduced
from xla_magic.protocol.ranks import RETURN_VALUE
from xla_magic.state import digests, find_unpicklable
from xla_magic.state.edits import changes, editing, fingerprints, kinds, parts, walk
from xla_magic.state.edits.editing import Edit
from xla_magic.state.edits.graph import Graph
from xla_magic.state.edits.kinds import ObjectKind
from xla_magic.state.pickle import definitions, shared_data, tensors
from xla_magic.state.pickle.buffers import Fills, PickleBuffers
from xla_magic.state.pickle.pickler import Pickler
from xla_magic.state.pickle.unpickling import FollowedGlobals, Lost, UnpickleContext

IDENTITIES = "notebook's objects"
"""This entry of the results has the counterparts of the notebook's objects, by their ids there."""
_MOST_GRADIENT_BYTES = 64 << 20
"""Beyond this, gradients stay behind: they would double a large model."""
_MOST_CODE_BYTES = 1 << 16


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
            held = reduced[2][1]["__globals__"]
            arrived = self._rank.constants
            for name in [name for name in held if arrived.get(name, held) is held[name]]:
                del held[name]  # The notebook has it, and a run's folder is no place for inputs.
            # cloudpickle takes `options.store` for a use of xla_magic.options, which may move.
            submodules = reduced[2][1]["_cloudpickle_submodules"]
            submodules[:] = [m for m in submodules if not m.__name__.startswith("xla_magic.")]
        return reduced

    def new_token(self, definition: Any) -> str:
        """A class from the cell is one class in the notebook, if all ranks made it alike."""
        name = definition.__qualname__
        if self._rank.namespace.get(name) is definition:
            # This tells `class Settings: seed = rank` on one rank from the same on another.
            digest = digests.RankDigests(self._is_new).of(definition)
            if digest != digests.UNREAD:
                return f"{self._run}:{name}:{digest}"
        return f"{self._run}:{self._rank.rank}:{id(definition)}"

    def _is_new(self, definition: Any) -> bool:
        """Say whether the rank has defined it, and was not sent it."""
        is_from_cell = getattr(definition, "__module__", "") == "__main__"
        return is_from_cell and not self._rank.definitions.token_of(definition)


class _CodePickler(Pickler):
    """Refuses a class that holds data, such as a configuration, since those are inputs."""

    def reduce_definition(self, value: Any) -> Any:
        if isinstance(value, type) and self.is_by_value(value):
            public = [part for name, part in vars(value).items() if name[:1] != "_"]
            if not all(callable(part) or hasattr(part, "__get__") for part in public):
                raise ValueError
        return super().reduce_definition(value)


def _code_of(definition: object, namespace: dict[str, Any]) -> bytes:
    """Pickle a definition for a kernel that lacks it. If it is more than code, give nothing."""
    pickler = _CodePickler(namespace)
    with suppress(Exception):
        pickler.dump(definition)
        if pickler.size[0] < _MOST_CODE_BYTES and not pickler.size[1]:
            return bytes(pickler.buffers().segments[0])
    return b""


def is_on_device(value: object) -> bool:
    """Say whether it holds a tensor that is on a device. If it is too large to tell, say yes."""
    search = walk.objects([value])
    return any(kinds.is_tensor(part) and not part.is_cpu for part in search) or search.is_cut_short


def pack(
    names: Iterable[str], rank: UnpickleContext, run: str, *, with_identities: bool = False
) -> tuple[PickleBuffers, dict[str, str]]:
    """Give the pickle of the values that can be returned, and why each of the others cannot.

    `with_identities` adds which of the objects within are counterparts of the notebook's.
    """
    values = {}
    problems = {}
    for name in names:
        if name in rank.namespace:
            values[name] = rank.namespace[name]
        else:
            problems[name] = f"`{name}` was never set.{phrases.suggestion(name, rank.namespace)}"
    sends_gradients = _gradient_bytes(values.values()) <= _MOST_GRADIENT_BYTES
    views = shared_data.views(values.values())
    fills: Fills = {}

    def stand_in(value: object) -> Reduced | None:
        reduced = views.get(id(value)) or model_wrappers.reduce(value, registry.reduce)
        return reduced or tensors.reduce_unread(value, fills)

    def pickle_all(*, names_nans: bool) -> Pickler:
        """Nothing can be taken back out of a pickle. So after a surprise, this starts again."""
        fills.clear()
        pickler = _ResultPickler(rank, run)
        pickler.sends_gradients = sends_gradients
        pickler.stand_in = stand_in
        if names_nans:
            pickler.refer()
        for name, value in values.items():
            try:
                pickler.dump(name)
                pickler.dump(value)
            except Exception as error:  # A __reduce__ may raise anything.
                label = "result" if name == RETURN_VALUE else name
                path, part = find_unpicklable.find(label, value, lambda: _ResultPickler(rank, run))
                problems[name] = find_unpicklable.describe(path, part, error)
                del values[name]
                return pickle_all(names_nans=names_nans)
        return pickle_all(names_nans=True) if not names_nans and pickler.has_nan() else pickler

    pickler = pickle_all(names_nans=False)
    if with_identities and rank.objects:
        pickled = pickler.pickled_ids()
        pickler.dump(IDENTITIES)
        pickler.dump({key: value for key, value in rank.objects.items() if id(value) in pickled})
    return PickleBuffers(pickler.buffers().segments, fills), problems


def _gradient_bytes(values: Iterable[object]) -> int:
    """If the search is cut short, the count is too low, and that only costs memory."""
    leaves = (part for part in walk.objects(values) if kinds.is_tensor(part) and part.is_leaf)
    return sum(leaf.grad.numel() * leaf.element_size() for leaf in leaves if leaf.grad is not None)


def unpack(data: bytearray, notebook: UnpickleContext) -> tuple[dict[str, Any], dict[str, str]]:
    """Give the values that load, and why each of the others does not."""
    loaded: dict[str, Any] = {}
    errors: dict[str, BaseException] = {}
    name = "results"
    try:
        values = notebook.unpack(PickleBuffers.within(data), salvages=True)
        for name in values:
            loaded[name] = next(values)
            if type(loaded[name]) is Lost:
                errors[name] = loaded.pop(name).error
    except BaseException as error:  # The file is damaged.
        errors[name] = error
    if len(errors) > 1:
        errors.pop(IDENTITIES, None)  # It refers to the parts of the result that was lost.
    return loaded, {
        name: f"`{name}` could not be loaded in the notebook: {type(error).__name__}: {error}"
        for name, error in errors.items()
    }


def merge(values: dict[str, Any], copies: Mapping[int, Any], originals: Graph) -> dict[int, Any]:
    """Change the notebook's objects in place, to the state of the copies that have come back.

    Afterwards `values` hold the originals. The result is as for `editing.apply`.
    """
    edits = []
    for key, copy in copies.items():
        node = originals.nodes.get(key)
        if not node or node.kind is ObjectKind.HOLDER or kinds.is_code(copy):
            continue
        now = parts.read(copy)
        has_content = node.kind is ObjectKind.DATA
        if not has_content and (node.kind is ObjectKind.OPAQUE or now.derived is not None):
            new, _ = fingerprints.of_pickle(now.derived or copy)
            old, _ = fingerprints.of_pickle(parts.read(node.value).derived or node.value)
            has_content = new != old
        edits.append(Edit([], changes.whole(now, has_content=has_content), key, copy=copy))
    return editing.apply(edits, lambda edit: originals.nodes[edit.key].value, [values])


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
    """Give the last exception of a packed chain, linked to the earlier ones as it was."""
    with suppress(BaseException):  # Many exception classes pickle but do not load.
        chain: list[BaseException] = next(notebook.unpack(PickleBuffers.within(bytearray(data))))
        for earlier, later, caused in zip(chain, chain[1:], explicit, strict=False):
            setattr(later, "__cause__" if caused else "__context__", earlier)
        return chain[-1]
    return None
