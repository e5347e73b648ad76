"""Keeps apart the two ranks that share a process on TPU v2 and v3.

Each has its own __main__, Python output and random generators. Native output goes to the first.
"""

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

import torch

from xla_magic.patches import catalog
from xla_magic.patches.import_hook import when_imported
from xla_magic.patches.patcher import Editor, Original, Patcher
from xla_magic.worker import context
from xla_magic.worker.context import RankContext

_DRAWS = re.compile(
    "rand|normal|uniform|bernoulli|multinomial|poisson|dropout|exponential|geometric|cauchy"
    "|_gamma|dirichlet|binomial|gumbel|rrelu|attention"
)


class RankThreads:
    def __init__(self, ranks: list[RankContext], patcher: Patcher) -> None:
        self._ranks = ranks
        self._torch_states: dict[RankContext, Any] = {}
        self._renew_lock()
        # The other rank may hold the lock as a DataLoader worker is forked.
        os.register_at_fork(after_in_child=self._renew_lock)
        sys.modules["__main__"] = _OwnMain("__main__")
        patcher.replace(catalog.THREAD_OUTPUT, _write)
        patcher.apply(catalog.THREAD_RANDOM, lambda editor: self._split(editor, random.Random))
        patcher.apply(catalog.THREAD_NUMPY_RANDOM, self._split_numpy)
        patcher.wrap(catalog.THREAD_TORCH_RANDOM, self._with_own_generator)
        patcher.wrap(catalog.THREAD_RANK, self._start_in_rank)

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()
        self._is_lent = False

    def run(self, serve: Callable[[RankContext, int], None]) -> None:
        for number, rank in enumerate(self._ranks):
            context.local.rank = rank
            rank.thread = threading.Thread(target=serve, args=(rank, number), daemon=True)
            rank.thread.start()
        for rank in self._ranks:
            rank.thread.join()

    @contextlib.contextmanager
    def own_process(self) -> Iterator[None]:
        """Keep the other rank out, and lend torch's one CPU generator to the caller's."""
        rank = context.current()
        with self._lock:
            if self._is_lent:
                yield
                return
            if rank in self._torch_states:
                torch.default_generator.set_state(self._torch_states[rank])
            self._is_lent = True
            try:
                yield
            finally:
                self._is_lent = False
                self._torch_states[rank] = torch.default_generator.get_state()

    def _with_own_generator(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        with self.own_process():
            return original(*args, **kwargs)

    def _start_in_rank(self, original: Original, thread: threading.Thread) -> None:
        rank = context.current()
        run = thread.run

        def run_in_rank() -> None:
            context.local.rank = rank
            with _OwnDraws(self._with_own_generator):
                run()

        vars(thread)["run"] = run_in_rank
        original(thread)

    def _split_numpy(self, editor: Editor) -> None:
        """scikit-learn and SciPy go past the module's functions, to the generator behind them."""
        module = editor.module
        generators = self._split(editor, module.RandomState)
        shared = module.mtrand._rand

        def redirect(stats: Any) -> None:
            for distribution in vars(stats).values():
                if getattr(distribution, "__dict__", {}).get("_random_state") is shared:
                    distribution._random_state = module.mtrand._rand

        kind: Any = type("RandomState", (module.RandomState,), {})
        editor.replace("mtrand._rand", kind())
        kind.__getattribute__ = lambda _, name: getattr(generators[context.current()], name)
        when_imported("scipy.stats", redirect)

    def _split(self, editor: Editor, make: Callable[[], Any]) -> dict[RankContext, Any]:
        """The module's functions are methods of one hidden generator. Give each rank its own."""
        generators = {rank: make() for rank in self._ranks}

        def method(name: str) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                return getattr(generators[context.current()], name)(*args, **kwargs)

            return call

        for name in dir(generators[self._ranks[0]]):
            if not name.startswith("_") and callable(getattr(editor.module, name, None)):
                editor.replace(name, method(name))
        return generators


class _OwnDraws(torch.overrides.TorchFunctionMode):
    """Passes each of a thread's operations that draws random numbers to `call`."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or not _draws(getattr(func, "__name__", "")):
            return func(*args, **kwargs or {})
        return self._call(func, *args, **kwargs or {})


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


@functools.cache
def _draws(name: str) -> bool:
    return bool(_DRAWS.search(name))
