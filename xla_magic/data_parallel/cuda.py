"""Gives CUDA's functions, autocast, GradScaler and saved files a meaning on the rank's device."""

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from xla_magic import origins
from xla_magic.patches import catalog
from xla_magic.patches.patcher import Editor, Original
from xla_magic.worker.context import RankContext


class Cuda:
    def __init__(self, rank: RankContext) -> None:
        self._rank = rank
        self.device = rank.rank_device.device
        self.replaced: dict[str, None] = {}
        """What the note says, in the order in which it came up."""

    def translate(self, device: Any) -> Any:
        """Give the rank's device in place of a GPU. Anything else stays as it is."""
        is_named = isinstance(device, str | torch.device) and str(device).startswith("cuda")
        if not is_named and type(device) is not int:
            return device
        self.replaced[f'"cuda" means {self.device}'] = None
        return self.device

    def is_on_device(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.device.type == self.device.type

    def answer_for_cuda(self, editor: Editor) -> None:
        name = self._rank.plan.device.upper()
        answers = {
            "is_available": True,
            "is_bf16_supported": True,
            "device_count": 1,
            "current_device": 0,
            "get_device_name": name,
            "mem_get_info": (0, 0),
            "get_device_capability": (8, 0),
            "get_device_properties": SimpleNamespace(name=name, total_memory=0, major=8, minor=0),
        }
        for path in catalog.CUDA_FUNCTIONS.targets:
            answer = answers.get(path, 0 if "memory" in path else None)
            editor.wrap(path, functools.partial(self._answer, answer))

    def adapt(self, editor: Editor) -> None:
        editor.wrap("manual_seed", self._seed)
        editor.wrap("random.manual_seed", self._seed)  # An imported manual_seed is this one.
        editor.wrap("load", self._load)
        editor.wrap("Tensor._reduce_ex_internal", self._pickle)
        editor.wrap("compile", self._compile)
        editor.replace("Generator", _Generator)
        editor.replace("Tensor.record_stream", lambda tensor, stream: None)
        editor.wrap("set_default_device", lambda original, device: original(self.translate(device)))
        editor.wrap("autocast.__init__", self._autocast)
        # A property also reaches the scalers that an earlier cell has made.
        editor.replace("amp.GradScaler._enabled", property(self._is_scaling, _keep_enabled))

    def _answer(self, answer: object, original: Original, *args: Any, **kwargs: Any) -> Any:
        """Answer the user's own code. A library still hears that there is no GPU."""
        if not origins.is_users(sys._getframe(2).f_code.co_filename):
            return original(*args, **kwargs)
        if original.__name__ == "__new__" or original.__name__.endswith("stream"):
            is_timed = kwargs.get("enable_timing", True in args[1:2])
            return _Timeline(self._rank.runtime.sync, is_timed=is_timed)
        if original.__name__ == "synchronize":
            self._rank.runtime.sync()
        elif original.__name__.startswith("manual_seed"):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(int(*args, *kwargs.values()))
                self._rank.runtime.seed()
        return answer

    def _seed(self, original: Original, seed: Any) -> Any:
        generator = original(seed)
        if not self._rank.is_child:
            self._rank.runtime.seed()
        return generator

    def _load(
        self, original: Original, f: Any, map_location: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        return original(f, self.translate(map_location or "cpu"), *args, **kwargs)

    def _pickle(self, original: Original, tensor: Any, proto: int) -> Any:
        """Write a tensor as one on the host, so that the file loads anywhere."""
        if tensor.is_cpu or not self.is_on_device(tensor):
            return original(tensor, proto)
        return original(tensor.detach().cpu().requires_grad_(tensor.requires_grad), proto)

    def _compile(self, _: Original, model: Any = None, **options: Any) -> Any:
        self.replaced["torch.compile does nothing"] = None
        return torch.compiler.disable(model)

    def _autocast(
        self,
        original: Original,
        autocast: Any,
        device_type: Any,
        dtype: Any = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        device_type = str(device_type).partition(":")[0]
        if device_type in ("cuda", self.device.type):
            device_type = self.device.type
            enabled = enabled and dtype is not torch.float32
            dtype = torch.bfloat16
            if enabled:
                self.replaced["autocast uses bfloat16"] = None
        original(autocast, device_type, dtype, enabled, cache_enabled)

    def _is_scaling(self, scaler: Any) -> bool:
        if vars(scaler).get("_enabled"):
            self.replaced["GradScaler scales nothing"] = None
        return False


def _keep_enabled(scaler: Any, is_enabled: bool) -> None:
    vars(scaler)["_enabled"] = is_enabled


class _Timeline(contextlib.nullcontext[None]):
    """A stream or an event. The device runs its work in order, so neither has to wait."""

    def __init__(self, wait: Callable[[], None], *, is_timed: bool) -> None:
        super().__init__()
        self.synchronize = wait
        self._is_timed = is_timed

    def record(self, *_: object, **__: object) -> "_Timeline":
        if self._is_timed:
            self.synchronize()
        self.time = time.perf_counter()
        return self

    record_event = wait = wait_event = wait_stream = query = record

    def elapsed_time(self, end_event: "_Timeline") -> float:
        return 1000 * (end_event.time - self.time)


class _AnyGenerator(type):
    def __call__(cls, device: Any = "cpu") -> Any:
        return torch._C.Generator("cpu" if str(device).startswith(("cuda", "xla")) else device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch._C.Generator)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, torch._C.Generator)


class _Generator(metaclass=_AnyGenerator):
    """For a GPU it makes a generator on the host, which torch_xla accepts for its device too."""
