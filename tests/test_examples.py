import importlib.util
import os
import re
import subprocess
import sys

import nbformat
import pytest

from tests.conftest import require_virtual_tpu, require_xla
from tests.kernel import ROOT, on_virtual_tpu

EXAMPLES = sorted(path.stem for path in (ROOT / "examples").glob("*.ipynb"))
EXAMPLES.remove("torch_tpu")
EXAMPLES.remove("slow_to_fast")
if os.environ.get("XLA_MAGIC_CI"):
    EXAMPLES.remove("kaggle")  # It runs under papermill, on Kaggle's stack.
EXPORT = """
import os, subprocess, sys
os.mkdir("script")
trained = [run.id for run in __import__("xla_magic").runs() if run.outs][-1]
%xla_export script/train.py $trained
done = subprocess.run([sys.executable, "train.py"], cwd="script", capture_output=True, text=True)
assert done.returncode == 0 and "\\nWarning" not in done.stdout, done.stdout + done.stderr
theirs = torch.load("script/train.results.pt", weights_only=False)["model"]
for pair in zip(model, theirs, strict=True) if type(model) is list else [(model, theirs)]:
    torch.testing.assert_close(*(own.state_dict() for own in pair), rtol=0, atol=0)
"""


def check(printed):
    assert float(re.search(r"(?:Test|Mean) accuracy: ([\d.]+)%", printed)[1]) > 90, printed
    assert not re.search("^Warning", printed, re.MULTILINE), printed


def run_and_export(name, folder, host=None):
    """Gives what it printed, once its script has given the same weights."""
    notebook = nbformat.read(ROOT / f"examples/{name}.ipynb", 4)
    notebook.cells.append(nbformat.v4.new_code_cell(EXPORT))
    nbformat.write(notebook, path := folder / "example.ipynb")
    command = [
        *(on_virtual_tpu(host) if host else ()),
        sys.executable,
        ROOT / "examples/run.py",
        path,
    ]
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_an_example_learns_the_digits_with_no_warning_and_so_does_its_script(name, tmp_path):
    require_virtual_tpu() if name == "colab" else require_xla()
    check(printed := run_and_export(name, tmp_path, "colab" if name == "colab" else None))
    assert ("1 rank on TPU v5e" in printed) == (name == "colab")
    if name == "quickstart":
        assert re.findall(r"epoch (\d+): loss", printed) == [str(n) for n in range(16)]


@pytest.mark.slow
def test_the_slow_example_gets_advice_and_its_mended_loop_none(tmp_path):
    require_xla()
    slow, _, fast = run_and_export("slow_to_fast", tmp_path).rpartition("Fix: ")
    assert "compiling again" in slow and "cuts the step's graph" in slow
    assert "Nothing avoidable" in fast
    check(fast)


@pytest.mark.stacks
@pytest.mark.slow
def test_under_papermill_the_kaggle_example_prints_text(tmp_path):
    if not importlib.util.find_spec("papermill"):
        pytest.skip("papermill is in Kaggle's stack only")
    out = tmp_path / "out.ipynb"
    command = [sys.executable, "-m", "papermill", ROOT / "examples/kaggle.ipynb", out]
    subprocess.run(command, cwd=tmp_path, check=True)
    outputs = [output for cell in nbformat.read(out, 4).cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    check(printed)
    assert "[1] epoch 15" in printed


@pytest.mark.slow
@pytest.mark.torch_tpu
@pytest.mark.skipif(not importlib.util.find_spec("torch_tpu"), reason="TorchTPU has its own stack")
def test_the_torch_tpu_example_learns_the_digits_on_four_chips(tmp_path):
    check(printed := run_and_export("torch_tpu", tmp_path, "v5p-8"))
    assert "4 ranks on TPU v5p (TorchTPU)" in printed
