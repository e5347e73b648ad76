"""Takes off a result what only its rank can use: FSDPv2, recomputation, a trainer's forward."""

import collections
import contextlib
import copyreg
import inspect
import operator
from collections.abc import Callable, Iterator
from typing import Any

from xla_magic.integrations.integration import Reduced, is_a

_RECOMPUTED = ("_xla_checkpointed_forward_original", "_xla_checkpointed_forward_no_kwargs")
_MIXED_PRECISION = "_original_forward"


def reduce(value: Any, reduce_plainly: Callable[[Any], Reduced | None]) -> Reduced | None:
    """Pickle a model without its wrappers. `reduce_plainly` is how its library would have it."""
    if not is_a(type(value), "torch.nn", "Module"):
        return None
    if _is_wrapper(value):
        return operator.getitem, ((value._orig_module,), 0)
    state = dict(vars(value))
    all_hooks = state.get("_backward_hooks", {})
    hooks = {key: hook for key, hook in all_hooks.items() if not _is_torch_xlas(hook)}
    # Recomputation may be put on a model that Accelerate has wrapped, or the other way round.
    forwards = [state[name] for name in (_RECOMPUTED[0], _MIXED_PRECISION) if name in state]
    if _is_trls(state.get("forward")):
        forwards.append(state["forward"])
    forwards = [_without_trls(forward) for forward in forwards]
    if len(hooks) == len(all_hooks) and not forwards:
        return None
    state["_backward_hooks"] = collections.OrderedDict(hooks)
    if not hooks:
        state["_is_full_backward_hook"] = None
    if forwards:
        for name in (*_RECOMPUTED, _MIXED_PRECISION, "forward"):
            state.pop(name, None)
        functions = [getattr(forward, "__func__", None) for forward in forwards]
        if type(value).forward not in functions:
            state["forward"] = forwards[0]
    state_setter = (reduce_plainly(value) or ())[3:]
    return copyreg.__newobj__, (type(value),), state, *state_setter  # type: ignore[attr-defined]


@contextlib.contextmanager
def removed(model: Any) -> Iterator[None]:
    """For a while, each wrapped layer within the model takes its wrapper's place."""
    places = [
        (parent._modules, name, child)
        for parent in model.modules()
        for name, child in parent._modules.items()
        if _is_wrapper(child)
    ]
    for owner, name, wrapper in places:
        owner[name] = wrapper._orig_module
    try:
        yield
    finally:
        for owner, name, wrapper in places:
            owner[name] = wrapper


def _is_wrapper(module: object) -> bool:
    return type(module).__name__ == "SpmdFullyShardedDataParallel"


def _is_trls(forward: Any) -> bool:
    """trl's trainers give the model a forward that computes the loss without the logits."""
    code = getattr(forward, "__code__", None)
    if code is None or code.co_name != "_fused_forward":
        return False
    return "original_forward" in code.co_freevars


def _without_trls(forward: Any) -> Any:
    while _is_trls(forward):
        forward = inspect.getclosurevars(forward).nonlocals["original_forward"]
    return forward


def _is_torch_xlas(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch_xla.")
