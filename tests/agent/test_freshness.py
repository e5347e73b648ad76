import subprocess
import sys
import sysconfig

import psutil
import pytest

from tests.conftest import require_xla
from tests.kernel import ROOT, Kernel
from xla_magic.agent import freshness
from xla_magic.integrations import registry
from xla_magic.protocol.forks import Imported


@pytest.mark.parametrize(
    ("now", "is_same"),
    [
        ({"MINE": "1"}, True),
        ({"XLA_FLAGS": "written"}, True),
        ({"PJRT_DEVICE": "TPU"}, True),
        ({"XLA_FLAGS": "other"}, False),
        ({"OMP_NUM_THREADS": "1"}, False),
        ({"HF_HOME": "/x"}, False),
    ],
)
def test_a_server_goes_stale_when_a_variable_that_imports_read_changes(now, is_same):
    imported = Imported(["HF_HOME", "PJRT_DEVICE"], {"XLA_FLAGS": "written"}, [])
    assert freshness.same_environment({}, imported, now) == is_same


def test_a_server_goes_stale_only_if_a_package_would_come_from_elsewhere(tmp_path):
    first, second = (str(tmp_path / name) for name in "ab")
    for name in "ab":
        (tmp_path / name / "numpy").mkdir(parents=True)
    assert freshness.same_sources([first], [first, second], ["numpy"])
    assert not freshness.same_sources([first], [second, first], ["numpy"])


def test_the_notebooks_own_imports_do_not_replace_the_server(new_kernel):
    kernel = new_kernel()
    kernel.run("import os, torch_xla, sklearn.datasets")
    kernel.run("os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'  # As importing Lightning does.")
    kernel.run(
        "%%xla_spawn -n 1 --out server,loaded\nimport os, sys\nserver, loaded = os.getppid(), list(sys.modules)"
    )
    assert not {"lightning", "accelerate", "transformers"} & set(kernel.value("loaded"))
    (agent,) = psutil.Process(kernel.pid).children()
    assert [child.pid for child in agent.children()] == [kernel.value("server")]


def test_only_known_libraries_are_imported_early():
    names = [
        "mine",
        "sklearn.datasets",
        "tqdm",
        "tqdmx",
        "jax",
        "torch_xla.experimental.pjrt_backend",
    ]
    assert registry.preloadable(names) == ["sklearn.datasets", "tqdm"]


@pytest.mark.slow
def test_an_import_time_variable_and_a_package_just_installed_take_effect(tmp_path):
    require_xla()
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "outer.pth").write_text(f"{sysconfig.get_path('purelib')}\n{ROOT}\n")
    (packages / "einops.py").write_text("version = 1")  # A name that the fork server preloads.
    look = "import einops, torch_xla\nseen = einops.version, torch_xla._XLAC._get_ir_debug()"
    with Kernel(tmp_path, python=str(tmp_path / "venv/bin/python")) as kernel:
        kernel.run(f"%%xla_spawn -n 1 --out seen\n{look}")
        assert kernel.value("seen") == (1, False)
        (packages / "einops.py").unlink()
        (packages / "einops.py").write_text("version = 22")
        kernel.run(f"%%xla_spawn -n 1 --out seen\n{look}")
        assert kernel.value("seen") == (22, False)
        kernel.run("import os\nos.environ['XLA_IR_DEBUG'] = '1'")
        kernel.run(f"%%xla_spawn -n 1 --out seen\n{look}")
        assert kernel.value("seen") == (22, True)
        (packages / "torch_xla.py").write_text("raise ImportError('_XLAC.so: undefined symbol: x')")
        error = kernel.fail("%%xla_spawn\n1").error
        assert "undefined symbol" in error
        assert "do not match" in error


def test_a_library_imported_early_sees_a_folder_added_to_the_path(new_kernel, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/einops.py").write_text("import os\nimporter = os.getpid()")
    kernel = new_kernel()
    kernel.run("%%xla_spawn -n 1\n1")
    kernel.run("import os, sys\nsys.path.append(os.path.abspath('site'))\nimport einops")
    kernel.run("%%xla_spawn -n 1 --out seen\nseen = einops.importer == os.getppid()")
    assert kernel.value("seen") is True


# It stands in for a library whose import starts CUDA, which no fork could then use.
STARTS_CUDA = """
import torch
torch.cuda.is_initialized = lambda: True
"""


def test_a_server_whose_library_starts_cuda_is_replaced_without_it(new_kernel, tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/timm.py").write_text(STARTS_CUDA)
    kernel = new_kernel(env={"PYTHONPATH": f"{tmp_path / 'site-packages'}:{ROOT}"})
    for _ in range(2):
        kernel.run("""%%xla_spawn -n 1 --out was_started
import torch
was_started = torch.cuda.is_initialized()
import timm""")
        assert kernel.value("was_started") is False
