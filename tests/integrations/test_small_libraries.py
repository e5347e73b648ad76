"""The parts of the libraries' files that need no rank."""

import pickle
import sys
import types

import pytest
import torch

from xla_magic.integrations import hub, model_wrappers


@pytest.mark.parametrize(
    ("packages", "stored", "expected"),
    [
        (["os", "numpy", "my_own_module"], "hf_secret", {}),
        (["transformers"], "hf_secret", {"HF_TOKEN": "hf_secret"}),
        (["transformers"], None, {}),
    ],
)
def test_the_token_is_asked_for_only_if_a_package_uses_the_hub(
    monkeypatch, packages, stored, expected
):
    monkeypatch.delitem(sys.modules, "huggingface_hub", raising=False)
    library = types.SimpleNamespace(get_token=lambda: stored)
    monkeypatch.setattr(hub.importlib, "import_module", lambda name: library)
    assert hub.token_variables(packages) == expected


def test_the_hubs_bars_are_switched_both_ways():
    from huggingface_hub import utils

    setting = hub.SETTINGS["hub's bars"]
    for are_off in (True, False):
        setting.write(utils, are_off)
        assert setting.read(utils) is are_off


def test_a_forward_that_the_user_set_outlasts_mixed_precision():
    model = torch.nn.Identity()
    model._original_forward = torch.neg
    model.forward = lambda x: x.bfloat16()
    make, arguments, state = model_wrappers.reduce(model, lambda value: None)
    copy = make(*arguments)
    copy.__setstate__(pickle.loads(pickle.dumps(state)))
    assert copy(torch.ones(1)).item() == -1
