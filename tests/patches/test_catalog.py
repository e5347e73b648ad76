import subprocess
import sys

import pytest

from tests.kernel import ROOT
from xla_magic.patches import catalog

RESOLVE = """
import importlib, importlib.util
from xla_magic.patches import catalog
def is_absent(name):
    return name.endswith('display_functions') and importlib.import_module('IPython').version_info < (8,)
for patch in catalog.ALL:
    for name in patch.modules:
        if importlib.util.find_spec(name.partition('.')[0]) and not is_absent(name):
            module = importlib.import_module(name)
            print(name, *(patch.missing(module) if patch.only_if(module) else ()), sep=' lacks ')
"""
# A library whose next release has dropped a name that a patch needs.
DROP = """
from xla_magic.patches.catalog import READY_PROCESS_GROUP as patch
object.__setattr__(patch, 'targets', (*patch.targets, 'dropped'))
"""


@pytest.mark.slow
@pytest.mark.stacks
@pytest.mark.torch_tpu
def test_every_patch_finds_its_targets_in_the_installed_libraries():
    resolved = subprocess.check_output([sys.executable, "-c", RESOLVE], text=True).splitlines()
    assert [line for line in resolved if " lacks " in line] == []
    assert {"os", "torch", "tqdm.std", "IPython.display"} <= set(resolved)


def test_every_patch_is_applied_somewhere():
    source = "".join(path.read_text() for path in (ROOT / "xla_magic").rglob("*.py"))
    names = [name for name, value in vars(catalog).items() if value in catalog.ALL]
    assert [name for name in names if f"catalog.{name}" not in source] == []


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
    assert all(patch.purpose in report for patch in catalog.ALL)


def test_a_required_patch_that_does_not_fit_refuses_the_run(new_kernel, tmp_path):
    (tmp_path / "hook").mkdir()
    (tmp_path / "hook/sitecustomize.py").write_text(DROP)
    kernel = new_kernel(env={"PYTHONPATH": f"{tmp_path / 'hook'}:{ROOT}"})
    error = kernel.fail("%%xla_spawn --backend torch\nopen('ran', 'w')", "UsageError").error
    assert "cannot set up the process group: torch.distributed has no dropped" in error
    assert not (tmp_path / "ran").exists()
