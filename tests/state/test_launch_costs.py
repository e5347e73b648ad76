"""The shortcuts that keep a launch quick must give the answers of the long way."""

import gc
from types import ModuleType

import numpy as np
import pandas as pd
import pytest

from xla_magic.ipython.extension import _without_collections
from xla_magic.state import packing
from xla_magic.state.code.names import analyse
from xla_magic.state.loading import Loader
from xla_magic.state.modules.baseline import Baseline
from xla_magic.state.pickle.unpickling import UnpickleContext
from xla_magic.state.planning import PackRequest

MODULE = """
import json
RATE, SHAPE, TEXT, NAMES, TABLE = 0.5, (1, 2), "x" * 5000, ["a"], {"inner": {"key": 1}}
def scale(x, by=2): return x * by
class Settings:
    size = 3
settings = Settings()
"""


@pytest.mark.parametrize(
    "change",
    [
        "RATE = 0.25",
        "del SHAPE; SHAPE = tuple([1, 3])",
        "TEXT = None; TEXT = 'y' * 5000",
        "NAMES.append('b')",
        "TABLE['inner']['key'] = 2",
        "TABLE['other'] = TABLE.pop('inner')",
        "scale.__defaults__ = (3,)",
        "Settings.size = 4",
        "settings.size = 3",
        "del settings",
        "import os as json",
    ],
)
def test_a_module_is_current_until_anything_in_it_changes(change):
    module = ModuleType("__main__")  # So its definitions count as the user's.
    exec(MODULE, vars(module))
    baseline = Baseline(module)
    assert baseline.is_current(module)
    exec(change, vars(module))
    assert not baseline.is_current(module)


class Counted:
    pickles = 0

    def __reduce__(self):
        Counted.pickles += 1
        return str, ("counted",)


def test_a_frame_with_text_columns_is_pickled_once():
    text = pd.Series(["a"], dtype=pd.StringDtype(na_value=np.nan))
    frame = pd.DataFrame({"text": text, "other": [Counted()]})
    packed = packing.pack(PackRequest({"frame": frame}, analyse("frame")))
    assert Counted.pickles == 1
    arrived = Loader(UnpickleContext()).load(packed.buffers).variables["frame"]
    assert arrived["text"].dtype == text.dtype
    assert arrived.iloc[0].tolist() == ["a", "counted"]


def test_an_import_without_collections_leaves_the_collector_as_it_was():
    with pytest.raises(ImportError), _without_collections():
        with _without_collections():
            assert not gc.isenabled()
        assert not gc.isenabled()
        raise ImportError
    assert gc.isenabled()
