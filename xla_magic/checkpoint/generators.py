"""The state of a rank's random generators: the process's, the device's, and those in variables."""

import collections
import itertools
import random
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from xla_magic import origins
from xla_magic.worker import context

States = dict[str, Any]
_DEPTH = 5
_MOST_OBJECTS = 2000
_MOST_ITEMS = 50
_TORCH_TPU = "torch_tpu._internal.device._device_ops_backend"
"""Its public functions for the generator refuse every caller but torch."""
_WORD = 1 << 64
_MOST_DRAWS = 100_000
_HOLDERS = ("torch.utils.data", "torch_xla.distributed", "torchvision", "albumentations", "tqdm")


def find(variables: Mapping[str, Any]) -> dict[str, Any]:
    """Give the generators and DataLoaders in or near these variables, by their paths."""
    sources = {}
    seen = {id(torch.default_generator)}
    waiting = collections.deque(
        (name, variables[name], 0) for name in sorted(variables) if not name.startswith("_")
    )
    while waiting and len(seen) < _MOST_OBJECTS:
        path, value, depth = waiting.popleft()
        if id(value) in seen or issubclass(type(value), str | int | float):
            continue
        seen.add(id(value))
        if is_generator(value) or issubclass(type(value), DataLoader):
            sources[path] = value
        if depth < _DEPTH:
            waiting += ((f"{path}.{key}", part, depth + 1) for key, part in _parts(value))
    return sources


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    kind = type(value)
    if kind in (list, tuple, dict):
        pairs = value.items() if kind is dict else enumerate(value)
        return itertools.islice(pairs, _MOST_ITEMS)
    is_holder = str(kind.__module__).startswith(_HOLDERS) or origins.is_users_definition(kind)
    if issubclass(kind, type | types.ModuleType) or not is_holder:
        return iter(())
    attributes = list(getattr(value, "__dict__", {}).items())
    return (pair for pair in attributes if pair[0] not in ("_iterator", "_parallel_loader"))


def is_generator(value: object) -> bool:
    kinds: tuple[type, ...] = (torch.Generator, random.Random)
    if numpy := sys.modules.get("numpy.random"):
        kinds += (numpy.Generator, numpy.RandomState)
    return issubclass(type(value), kinds) and not issubclass(type(value), random.SystemRandom)


def read(generator: Any) -> Any:
    """Give its state in a form that == compares, and that holds no tensor."""
    if isinstance(generator, torch.Generator):
        return to_bytes(generator.get_state())
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "bit_generator"):
        return _plain(generator.bit_generator.state)
    return _plain(generator.get_state(legacy=False))


def write(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(to_tensor(state))
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _plain(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def to_bytes(state: torch.Tensor) -> bytes:
    buffer = bytearray(state.numel())
    torch.frombuffer(buffer, dtype=torch.uint8).copy_(state)
    return bytes(buffer)


def to_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def now(sources: Mapping[str, Any], device_type: str) -> States:
    return {"host": on_host(sources), "device_type": device_type, "device": on_device(device_type)}


def restore(states: States, sources: Mapping[str, Any], device_type: str) -> None:
    restore_on_host(states["host"], sources)
    if device_type == states["device_type"]:
        restore_on_device(device_type, states["device"])


def on_host(sources: Mapping[str, Any]) -> States:
    """Use the modules' functions, since two ranks in one process each have their own."""
    states = {path: read(value) for path, value in sources.items() if is_generator(value)}
    states |= {"<random>": random.getstate(), "<torch>": to_bytes(torch.get_rng_state())}
    if numpy := sys.modules.get("numpy.random"):
        states["<numpy>"] = _plain(numpy.get_state(legacy=False))
    return states


def restore_on_host(states: States, sources: Mapping[str, Any]) -> None:
    random.setstate(states["<random>"])
    torch.set_rng_state(to_tensor(states["<torch>"]))
    if "<numpy>" in states and (numpy := sys.modules.get("numpy.random")):
        numpy.set_state(states["<numpy>"])
    for path in states.keys() & sources.keys():
        if is_generator(sources[path]):
            write(sources[path], states[path])


def on_device(kind: str) -> Any:
    """Give the device's state quickly. On XLA, that leaves out what only `flush` can tell."""
    if kind == "xla":
        return sys.modules["torch_xla"]._XLAC._xla_get_rng_seed("") % _WORD, 0
    if kind == "tpu":
        return to_bytes(sys.modules[_TORCH_TPU].get_rng_state(-1))
    return None if kind == "cpu" else to_bytes(torch.get_device_module(kind).get_rng_state())


def flush(kind: str) -> Any:
    """Run the device's pending work, and give its generator's state, which stays as it was.

    XLA has a seed that moves on at each sync, and a running seed that starts from it and moves on
    at each draw. Only the running one can be read. Undoing the sync's arithmetic gives the other.
    """
    if kind != "xla":
        return on_device(kind)
    running, _ = on_device(kind)
    _sync_xla()
    seed = (on_device(kind)[0] - 1012031) * pow(7012063, -1, _WORD) % _WORD
    drawn = itertools.accumulate(
        range(_MOST_DRAWS), lambda value, _: (2531011 + 214013 * value) % _WORD, initial=seed
    )
    state = next(((seed, n) for n, value in enumerate(drawn) if value == running), (running, 0))
    restore_on_device(kind, state)
    return state


def restore_on_device(kind: str, state: Any) -> None:
    if kind == "xla":
        seed, draws = state
        sys.modules["torch_xla"]._XLAC._xla_set_rng_seed(seed, "")
        for _ in range(draws):
            torch.empty((), device="xla").uniform_()  # It is dropped before it is computed.
    elif kind == "tpu":
        sys.modules[_TORCH_TPU].set_rng_state(to_tensor(state), -1)
    elif kind != "cpu":
        torch.get_device_module(kind).set_rng_state(to_tensor(state))


def _sync_xla() -> None:
    if rank := context.find():
        rank.runtime.flush()
    else:
        native = sys.modules["torch_xla"]._XLAC
        native._xla_step_marker(native._xla_get_default_device(), [], wait=False, reset_scope=False)
