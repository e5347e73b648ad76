"""Settings that a notebook makes by calling a library, and that its ranks should have too."""

from __future__ import annotations

import functools
import importlib
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from xla_magic.patches.import_hook import when_imported


class _Setting(NamedTuple):
    module: str
    read: Callable[[Any], object]
    """Gives None where there is nothing to carry."""
    write: Callable[[Any, Any], object]


def _changed_rc(matplotlib: Any) -> dict[str, object]:
    now, first = matplotlib.rcParams, dict(dict.items(matplotlib.rcParamsOrig))
    changed = {key: value for key, value in dict.items(now) if value != first.get(key)}
    return {key: changed[key] for key in changed.keys() - {"backend", "interactive"}}


def _changed_pandas_options(pandas: Any) -> dict[str, object]:
    config = pandas._config.config
    first = {key: option.defval for key, option in config._registered_options.items()}
    keys = first.keys() - config._deprecated_options.keys()
    now = {
        key: functools.reduce(dict.__getitem__, key.split("."), config._global_config)
        for key in keys
    }
    return {key: value for key, value in now.items() if value != first[key]}


def _set_attributes(module: object, values: dict[str, object]) -> None:
    for name, value in values.items():
        setattr(module, name, value)


def _are_bars_off(module: Any) -> bool:
    return bool(module.are_progress_bars_disabled())


def _turn_bars_off(module: Any, are_off: bool) -> None:
    if are_off != _are_bars_off(module):
        (module.disable_progress_bars if are_off else module.enable_progress_bars)()


_SETTINGS = {
    "recursion": _Setting(
        "sys", lambda m: m.getrecursionlimit(), lambda m, limit: m.setrecursionlimit(limit)
    ),
    "grad": _Setting("torch", lambda m: m.is_grad_enabled(), lambda m, on: m.set_grad_enabled(on)),
    "anomalies": _Setting(
        "torch", lambda m: m.is_anomaly_enabled(), lambda m, on: m.set_anomaly_enabled(on)
    ),
    "cudnn": _Setting(
        "torch.backends.cudnn",
        lambda m: {name: getattr(m, name) for name in ("enabled", "benchmark", "deterministic")},
        _set_attributes,
    ),
    "torch printing": _Setting(
        "torch._tensor_str",
        lambda m: dict(vars(m.PRINT_OPTS)),
        lambda m, options: _set_attributes(m.PRINT_OPTS, options),
    ),
    "sharing": _Setting(
        "torch.multiprocessing",
        lambda m: m.get_sharing_strategy(),
        lambda m, strategy: m.set_sharing_strategy(strategy),
    ),
    "numpy errors": _Setting("numpy", lambda m: m.geterr(), lambda m, modes: m.seterr(**modes)),
    "numpy printing": _Setting(
        "numpy", lambda m: m.get_printoptions(), lambda m, options: m.set_printoptions(**options)
    ),
    "sklearn": _Setting("sklearn", lambda m: m.get_config(), lambda m, c: m.set_config(**c)),
    "matplotlib": _Setting("matplotlib", _changed_rc, lambda m, rc: m.rcParams.update(rc)),
    "pandas": _Setting(
        "pandas", _changed_pandas_options, lambda m, own: [m.set_option(*o) for o in own.items()]
    ),
    "tqdm.pandas": _Setting(
        "pandas",
        lambda m: hasattr(m.DataFrame, "progress_apply") or None,
        lambda *_: importlib.import_module("tqdm").tqdm.pandas(),
    ),
    "mesh": _Setting(
        "torch_xla.distributed.spmd",
        lambda m: m.get_global_mesh(),
        lambda m, own: m.set_global_mesh(own),
    ),
    "transformers": _Setting(
        "transformers.utils.logging", lambda m: m.get_verbosity(), lambda m, n: m.set_verbosity(n)
    ),
    "transformers' bars": _Setting(
        "transformers.utils.logging",
        lambda m: {"_tqdm_active": m.is_progress_bar_enabled()},
        _set_attributes,  # Its own function would switch the Hub's bars too.
    ),
    "hub's bars": _Setting("huggingface_hub.utils.tqdm", _are_bars_off, _turn_bars_off),
    "datasets' bars": _Setting("datasets.utils.tqdm", _are_bars_off, _turn_bars_off),
    "datasets' cache": _Setting(
        "datasets.fingerprint",
        lambda m: m.is_caching_enabled(),
        lambda m, is_on: m.enable_caching() if is_on else m.disable_caching(),
    ),
}


def capture() -> dict[str, Any]:
    """Those of the libraries that the notebook has imported."""
    found = {}
    for name, setting in _SETTINGS.items():
        try:
            found[name] = setting.read(sys.modules[setting.module])
        except (KeyError, AttributeError):  # Not imported, or another module of that name.
            continue
    return found


def restore(state: Mapping[str, Any]) -> None:
    for name, setting in _SETTINGS.items():
        if state.get(name) is not None:
            when_imported(setting.module, functools.partial(_write, setting, state[name]))


def _write(setting: _Setting, value: object, module: object) -> None:
    try:
        setting.write(module, value)
    except Exception as error:  # This may run inside the user's `import`.
        reason = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"A setting of {setting.module} did not reach the rank. {reason}", stacklevel=1
        )
