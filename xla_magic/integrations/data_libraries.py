"""NumPy, pandas and their kind, which have settings to carry and are slow to import."""

import functools
import sys
from typing import Any

from xla_magic.integrations.integration import LibrarySetting, Reduced, is_a
from xla_magic.patches.patch import Library

PACKAGES_WITH_ALL_SETTINGS = ["numpy", "sklearn", "matplotlib", "pandas"]
PRELOADS = [*PACKAGES_WITH_ALL_SETTINGS, "IPython", "PIL", "einops", "scipy", "timm"]
OPAQUE_PACKAGES = ["pandas"]
PANDAS = Library("pandas", "2.2", "3.1")


def _changed_rc_params(matplotlib: Any) -> dict[str, object]:
    defaults = dict(dict.items(matplotlib.rcParamsOrig))
    return {
        key: value
        for key, value in dict.items(matplotlib.rcParams)
        if value != defaults.get(key) and key not in ("backend", "interactive")
    }


def _changed_pandas_options(pandas: Any) -> dict[str, object]:
    config = pandas._config.config
    changed = {}
    for key in config._registered_options.keys() - config._deprecated_options.keys():
        value = functools.reduce(dict.__getitem__, key.split("."), config._global_config)
        if value != config._registered_options[key].defval:
            changed[key] = value
    return changed


def _set_pandas_options(pandas: Any, options: dict[str, object]) -> None:
    for key, value in options.items():
        pandas.set_option(key, value)


class _NumpysNan:
    def __reduce__(self) -> Reduced:
        return getattr, (sys.modules["numpy"], "nan")


def _reduce_text_dtype(value: Any) -> Reduced | None:
    """Every frame of pandas 3 has this NaN, and a pickle with a NaN in it is written twice."""
    if is_a(type(value), "pandas", "StringDtype") and type(vars(value).get("_na_value")) is float:
        return type(value), (value.storage, _NumpysNan())
    return None


REDUCERS = [_reduce_text_dtype]
SETTINGS = {
    "numpy errors": LibrarySetting.by_calls("numpy", "geterr", "seterr"),
    "numpy printing": LibrarySetting.by_calls("numpy", "get_printoptions", "set_printoptions"),
    "sklearn": LibrarySetting.by_calls("sklearn", "get_config", "set_config"),
    "matplotlib": LibrarySetting(
        "matplotlib", _changed_rc_params, lambda mpl, changed: mpl.rcParams.update(changed)
    ),
    "pandas": LibrarySetting("pandas", _changed_pandas_options, _set_pandas_options),
}
