"""Slow variants of tests whose code the rest run too. XLA_MAGIC_TEST_ALL=1 brings them in."""

import os
import re
import sys

RUNS_ALL = bool(os.environ.get("XLA_MAGIC_TEST_ALL"))
_VARIANTS = [
    r"test_transports.py::test_(shell|keeping|a_cut_link|a_detached|items_side).*\[(gcloud|ray)\]",
    r"test_a_dead_host_fails_the_run.*\[(gcloud|ray)\]",
    r"test_every_generation_uses_all_its_cores\[(colab|v4-8|v5p-8|v6e-8)",
    r"test_a_killed_run_ends_as_one_without_checkpoints\[(lasting )?workers-kills[123]",
    r"test_a_killed_run_ends_with_the_same_weights_and_curves\[(enumerate|workers)",
    r"test_a_value_over_two_gib",
    r"test_installed_outside_the_checkout.*\[git",
    r"test_a_fault_is_blamed.*\[kaggle-.*-(?!opening|running)\w+\]",
    r"test_bars_advance_a_log_opens.*\[(notebook-widget|lab-html)",
    r"test_fsdp_v2_gives_a_plain_trained_model.*\[whole",
    r"test_an_example.*\[(lightning|transformers|train_then_inspect|kfold|colab|two_sessions)",
]
# The main stack has the same torch_xla as those of Python 3.10 and 3.13.
if os.path.basename(sys.prefix) in (".venv-oldest", ".venv-colab"):
    _VARIANTS += ["test_a_killed_run", "test_eight_ranks", "test_a_failed_initialisation"]
    _VARIANTS += ["test_kaggles_presets"]
if os.path.basename(sys.prefix) == ".venv-oldest":
    _VARIANTS += ["test_every_patch_finds", "test_rich_output"]


def is_left_out(test):
    return not RUNS_ALL and any(re.search(own, test) for own in _VARIANTS)
