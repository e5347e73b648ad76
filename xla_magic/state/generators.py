"""The state of a rank's random generators: the process's, the device's, and those in variables."""

import random
import sys
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from xla_magic.state.generator_search import Search, is_generator

States = dict[str, Any]
_TORCH_TPU = "torch_tpu._internal.device._device_ops_backend"
"""Its public functions for the generator refuse every caller but torch."""
_WORD = 1 << 64
_MOST_DRAWS = 100_000


class Generators:
    def __init__(self, flush_rank: Callable[[], None] | None = None) -> None:
        self._flush_rank = flush_rank
        self.device_type = "cpu"
        self.sources: dict[str, Any] = {}
        """The generators and DataLoaders that the variables lead to, by their paths."""

    def find(self, variables: Mapping[str, Any]) -> str:
        """Add those that these variables lead to. If that is cut short, name the last variable."""
        search = Search(variables)
        self.sources = self.sources | search.sources  # A prefetching thread may read the old ones.
        return search.stopped_within

    def on_host(self, exempt: Container[str] = ()) -> States:
        return {path: read(generator) for path, generator in self._host_generators(exempt).items()}

    def read(self) -> States:
        """Give all states quickly. On XLA, that leaves out what only `flush` can tell."""
        kind = self.device_type
        return {"host": self.on_host(), "device_type": kind, "device": _read_device(kind)}

    def write(self, states: States, exempt: Container[str] = ()) -> None:
        for path, generator in self._host_generators(exempt).items():
            if path in states["host"]:
                write(generator, states["host"][path])
        if self.device_type == states.get("device_type"):
            _write_device(self.device_type, states["device"])

    def flush(self) -> States:
        """Run the device's pending work, and give all states, which stay as they were.

        XLA has a seed that moves on at each sync, and a running seed that starts from it and moves
        on at each draw. Only the running one can be read. Undoing the sync gives the other.
        """
        states = self.read()
        if self.device_type != "xla":
            return states
        running, _ = states["device"]
        if self._flush_rank:
            self._flush_rank()
        else:
            xla = sys.modules["torch_xla"]._XLAC
            xla._xla_step_marker(xla._xla_get_default_device(), [], wait=False, reset_scope=False)
        seed = drawn = (_read_device("xla")[0] - 1012031) * pow(7012063, -1, _WORD) % _WORD
        for draws in range(_MOST_DRAWS):
            if drawn == running:
                states["device"] = seed, draws
                break
            drawn = (2531011 + 214013 * drawn) % _WORD
        _write_device("xla", states["device"])
        return states

    def _host_generators(self, exempt: Container[str]) -> dict[str, Any]:
        """The process's go by their modules, since two ranks in one process each have their own."""
        generators = {path: value for path, value in self.sources.items() if is_generator(value)}
        generators |= {"<random>": random, "<torch>": torch}
        if numpy := sys.modules.get("numpy.random"):
            generators["<numpy>"] = numpy
        return {path: value for path, value in generators.items() if path not in exempt}


def read(generator: Any) -> Any:
    """Give its state, which holds no tensor."""
    if generator is torch:
        return to_bytes(torch.get_rng_state())
    if isinstance(generator, torch.Generator):
        return to_bytes(generator.get_state())
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if isinstance(generator, sys.modules["numpy.random"].Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def write(generator: Any, state: Any) -> None:
    if generator is torch:
        torch.set_rng_state(to_tensor(state))
    elif isinstance(generator, torch.Generator):
        generator.set_state(to_tensor(state))
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    elif isinstance(generator, sys.modules["numpy.random"].Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def to_bytes(state: torch.Tensor) -> bytes:
    buffer = bytearray(state.numel())
    torch.frombuffer(buffer, dtype=torch.uint8).copy_(state)
    return bytes(buffer)


def to_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _read_device(kind: str) -> Any:
    if kind == "xla":
        return sys.modules["torch_xla"]._XLAC._xla_get_rng_seed("") % _WORD, 0
    if kind == "tpu":
        return to_bytes(sys.modules[_TORCH_TPU].get_rng_state(-1))
    return None if kind == "cpu" else to_bytes(torch.get_device_module(kind).get_rng_state())


def _write_device(kind: str, state: Any) -> None:
    if kind == "xla":
        seed, draws = state
        sys.modules["torch_xla"]._XLAC._xla_set_rng_seed(seed, "")
        for _ in range(draws):
            torch.empty((), device="xla").uniform_()  # It is dropped before it is computed.
    elif kind == "tpu":
        sys.modules[_TORCH_TPU].set_rng_state(to_tensor(state), -1)
    elif kind != "cpu":
        torch.get_device_module(kind).set_rng_state(to_tensor(state))
