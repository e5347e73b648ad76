"""Keeps apart the two ranks that share a process on TPU v2 and v3.

Each has its own __main__, Python output and random generators. Native output goes to the first.
"""

from __future__ import annotations

import contextlib
import functools
import os
import random
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from xla_magic.patching import Original, replace, when_imported, wrap
from xla_magic.worker import context
from xla_magic.worker.context import Rank

_DRAWS = re.compile(
    "rand|normal|uniform|bernoulli|multinomial|poisson|dropout|exponential|geometric|cauchy"
    "|_gamma|dirichlet|binomial|gumbel|rrelu|attention"
)
_generator_lock = threading.RLock()


def run_each(ranks: list[Rank], serve: Callable[[Rank, int], None]) -> None:
    sys.modules["__main__"] = _OwnMain("__main__")
    for stream in (sys.stdout, sys.stderr):
        replace(stream, write=_write)
    _split_generator(random, random.Random)
    when_imported("numpy.random", _split_numpy_generator)
    _split_torch_generator()
    wrap(threading.Thread, "start")(_start_in_rank)
    for number, rank in enumerate(ranks):
        context.local.rank = rank
        rank.thread = threading.Thread(target=serve, args=(rank, number), daemon=True)
        rank.thread.start()
    for rank in ranks:
        rank.thread.join()


@contextlib.contextmanager
def own_generator(rank: Rank) -> Iterator[None]:
    """Lend torch's one CPU generator to this rank."""
    import torch

    if len(context.everyone) == 1:
        yield
        return
    with _generator_lock:
        is_outermost = "lent" not in rank.extras
        if is_outermost and "torch state" in rank.extras:
            torch.default_generator.set_state(rank.extras["torch state"])
        rank.extras["lent"] = True
        try:
            yield
        finally:
            if is_outermost:
                del rank.extras["lent"]
                rank.extras["torch state"] = torch.default_generator.get_state()


class _OwnMain(types.ModuleType):
    def __getattribute__(self, name: str) -> Any:
        return getattr(context.current().module, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(context.current().module, name, value)


def _write(text: str) -> int:
    data = text.encode(errors="backslashreplace")
    while data:
        data = data[os.write(context.current().output, data) :]
    return len(text)


def _start_in_rank(original: Original, thread: threading.Thread) -> None:
    import torch

    rank, run = context.current(), thread.run

    class OwnDraws(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if torch.compiler.is_compiling() or not _draws(getattr(func, "__name__", "")):
                return func(*args, **kwargs or {})
            with own_generator(rank):
                return func(*args, **kwargs or {})

    def run_in_rank() -> None:
        context.local.rank = rank
        with OwnDraws():
            run()

    replace(thread, run=run_in_rank)
    original(thread)


@functools.cache
def _draws(name: str) -> bool:
    return bool(_DRAWS.search(name))


def _split_torch_generator() -> None:
    import torch

    def with_own(original: Original, *args: Any, **kwargs: Any) -> Any:
        with own_generator(context.current()):
            return original(*args, **kwargs)

    def renew_lock() -> None:  # The other rank may hold it as a DataLoader worker is forked.
        global _generator_lock
        _generator_lock = threading.RLock()

    for name in ("manual_seed", "seed", "initial_seed", "get_rng_state", "set_rng_state"):
        for owner in (torch, torch.random):
            wrap(owner, name)(with_own)
    os.register_at_fork(after_in_child=renew_lock)


def _split_numpy_generator(module: Any) -> None:
    """scikit-learn and SciPy go past the module's functions, to the generator behind them."""
    own, shared = _split_generator(module, module.RandomState), module.mtrand._rand

    def attribute(_: object, name: str) -> Any:
        return getattr(own[context.current()], name)

    def redirect(stats: Any) -> None:
        for one in vars(stats).values():
            if getattr(one, "__dict__", {}).get("_random_state") is shared:
                one._random_state = module.mtrand._rand

    kind = type("RandomState", (module.RandomState,), {})
    module.mtrand._rand = kind()
    replace(kind, __getattribute__=attribute)
    when_imported("scipy.stats", redirect)


def _split_generator(module: Any, make: Callable[[], Any]) -> dict[Rank, Any]:
    """The module's functions are methods of one hidden generator. Give each rank its own."""
    own = {rank: make() for rank in context.everyone}

    def method(name: str) -> Callable[..., Any]:
        return lambda *args, **kwargs: getattr(own[context.current()], name)(*args, **kwargs)

    for name in dir(own[context.everyone[0]]):
        if not name.startswith("_") and callable(getattr(module, name, None)):
            setattr(module, name, method(name))
    return own
