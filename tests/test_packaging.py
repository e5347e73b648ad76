import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.cells import IMPORTS, PROBLEM, TRAIN
from tests.conftest import require, require_xla
from tests.kernel import ROOT, Kernel

pytestmark = pytest.mark.slow


def install(tmp_path, source):
    require_xla()
    uv = shutil.which("uv") or shutil.which("uv", path=ROOT / ".venv-uv/bin")
    require(uv and (ROOT / ".git").exists(), "needs uv, and a git checkout")

    def run(*command):
        subprocess.run(command, cwd=tmp_path, check=True)

    wanted = f"xla-magic @ git+{ROOT.as_uri()}"
    if source == "wheel":
        run(uv, "build", "--quiet", "--wheel", "--out-dir", tmp_path, ROOT)
        (wanted,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    python = str(tmp_path / "venv/bin/python")
    run(uv, "pip", "install", "--quiet", "--no-deps", "--python", python, wanted)
    # This lends torch and the rest, but not the checkout, which is linked there by a .pth file.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "lent.pth").write_text(sysconfig.get_path("purelib"))
    for name in ("py.typed", "views/dashboard.css", "views/keeper.js", "earlier/on_hosts.py"):
        assert (packages / "xla_magic" / name).exists()
    return python, packages


def test_it_installs_from_a_git_address(tmp_path):
    python, packages = install(tmp_path, "git")
    code = "import xla_magic.api; print(xla_magic.__file__)"
    home = subprocess.check_output([python, "-c", code], cwd=tmp_path, text=True)
    assert home.strip() == str(packages / "xla_magic/__init__.py")


def test_its_wheel_runs_the_main_job_outside_the_checkout(tmp_path):
    python, packages = install(tmp_path, "wheel")
    with Kernel(tmp_path, python=python) as kernel:
        kernel.run(IMPORTS + PROBLEM)
        cell = kernel.run(f"%%xla_spawn -n 2 --out model,home{TRAIN}home = xla_magic.__file__")
        assert kernel.value("distance(model)") < 1e-4
        assert kernel.value("home") == str(packages / "xla_magic/__init__.py")
        assert "xm-card" in cell.html
