import re
from importlib.util import find_spec

import pytest

from tests.cells import IMPORTS
from tests.kernel import ROOT
from tests.worker.test_no_harm import WITHOUT_MONITOR
from xla_magic.patches.patch import every_patch

RESOLVE = """%%xla_spawn -n 1 --out lacking,found,failures
import importlib, importlib.util, IPython
from xla_magic.patches.patch import every_patch
from xla_magic.worker import context
lacking, found = [], []
for patch in every_patch():
    for name in patch.modules:
        is_absent = name.endswith('display_functions') and IPython.version_info < (8,)
        if importlib.util.find_spec(name.partition('.')[0]) and not is_absent:
            module = importlib.import_module(name)
            found.append(name)
            lacking += patch.missing(module) if patch.only_if(module) else ()
failures = [failure.text for failure in context.current().runtime.patcher.failures]
"""
APPLIED = """
from xla_magic.patches.patch import every_patch
from xla_magic.worker import context
applied = context.current().runtime.patcher.applied
monitors = [patch.describe() for patch in every_patch() if patch.is_monitors and patch in applied]
wrapped = [hasattr(function, '__wrapped__') for function in (torch.save, torch.Tensor.item, xm.reduce_gradients, DataLoader.__iter__)]
"""
# A library whose next release has dropped a name that a patch needs.
DROP = """
from xla_magic.patches.catalog import READY_PROCESS_GROUP as patch
patch.targets.append('dropped')
"""


def check_targets(kernel):
    kernel.run(RESOLVE)
    assert kernel.value("lacking, failures") == ([], [])
    assert {"os", "torch", "tqdm.std", "IPython.display"} <= set(kernel.value("found"))


@pytest.mark.stacks
def test_every_patch_fits_the_installed_libraries(frameworks):
    check_targets(frameworks)


@pytest.mark.torch_tpu
@pytest.mark.skipif(not find_spec("torch_tpu"), reason="TorchTPU has its own stack")
def test_every_patch_fits_the_libraries_beside_torch_tpu(four_chips):
    check_targets(four_chips)


@WITHOUT_MONITOR
def test_no_monitor_leaves_out_exactly_the_patches_that_are_marked_as_the_monitors(kernel):
    kernel.run(IMPORTS)
    kernel.run(f"%%xla_spawn -n 1 --out monitors,wrapped{APPLIED}")
    marked = {patch.describe() for patch in every_patch() if patch.is_monitors}
    (only_sets_variables,) = marked - set(kernel.value("monitors"))
    assert only_sets_variables.startswith("PT_XLA_DEBUG_LEVEL")
    assert kernel.value("wrapped") == [True] * 4
    kernel.run(f"%%xla_spawn -n 1 --out monitors,wrapped --no-monitor{APPLIED}")
    assert kernel.value("monitors, wrapped") == ([], [False] * 4)


def test_the_oldest_stack_has_the_oldest_versions_that_the_catalog_claims():
    text = (ROOT / ".ci/stacks/oldest.txt").read_text().replace("torch-xla", "torch_xla")
    pinned = dict(re.findall(r"^(\w+)==(\d+\.\d+)", text, re.M))
    claimed = {patch.library.name: patch.library.oldest for patch in every_patch()}
    del claimed["Python"], claimed["torch_tpu"]  # They have a single stack each.
    assert {name: pinned.get(name) for name in claimed} == claimed


def test_a_library_that_lacks_a_target_still_imports_and_gives_one_notice(kernel):
    (kernel.folder / "lightning_utilities/core").mkdir(parents=True)
    for name in ("__init__", "core/__init__", "core/rank_zero"):
        (kernel.folder / f"lightning_utilities/{name}.py").write_text("")
    cell = (
        "%%xla_spawn -n 2 --out made\nimport sys\nsys.path.insert(0, '.')\n"
        "import importlib\nmade = 'rank_zero_only' in vars(importlib.import_module('lightning_' + 'utilities.core.rank_zero'))"
    )
    said = "cannot tell rank_zero_only its rank"
    assert kernel.run(cell).text.count(said) == 1
    assert kernel.value("made") is False
    assert said not in kernel.run(cell).text
    report = kernel.run(
        "%xla_doctor\nxla_magic.client.session.current().resources.failed_patches.clear()"
    ).printed
    assert f"Failed: With this lightning, xla_magic {said}" in report
    assert all(patch.purpose in report for patch in every_patch())


def test_a_required_patch_that_does_not_fit_refuses_the_run(new_kernel, tmp_path):
    (tmp_path / "hook").mkdir()
    (tmp_path / "hook/sitecustomize.py").write_text(DROP)
    kernel = new_kernel(env={"PYTHONPATH": f"{tmp_path / 'hook'}:{ROOT}"})
    error = kernel.fail("%%xla_spawn --backend torch\nopen('ran', 'w')", "UsageError").error
    assert "cannot set up the process group: torch.distributed has no dropped" in error
    assert not (tmp_path / "ran").exists()
