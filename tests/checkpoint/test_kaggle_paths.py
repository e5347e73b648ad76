"""The example and the README find their inputs in both of Kaggle's layouts."""

import re
import subprocess

import pytest

from tests.kernel import ROOT
from tests.test_examples import cells


@pytest.mark.parametrize("mount", ["name", "notebooks/owner/name", "datasets/owner/name"])
def test_an_input_is_found_wherever_kaggle_mounts_it(tmp_path, mount):
    (tmp_path / mount / "checkpoints").mkdir(parents=True)
    wheel = tmp_path / mount / "xla_magic-0.1.0-py3-none-any.whl"
    wheel.touch()
    (cell,) = [cell for cell in cells("two_sessions") if "/kaggle/input" in cell]
    exec(cell.replace("/kaggle/input", str(tmp_path)), namespace := {})
    assert namespace["earlier"] == tmp_path / mount / "checkpoints"
    arguments = re.search(r"\| Kaggle .*`%pip install (.*)`", (ROOT / "README.md").read_text())[1]
    assert arguments in (ROOT / "docs/install.md").read_text()
    command = f"echo {arguments}".replace("/kaggle/input", str(tmp_path))
    assert subprocess.check_output(command, shell=True, text=True).strip() == str(wheel)
