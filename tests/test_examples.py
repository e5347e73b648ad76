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


def check(printed):
    assert float(re.search(r"(?:Test|Mean) accuracy: ([\d.]+)%", printed)[1]) > 90, printed
    assert not re.search("^Warning", printed, re.MULTILINE), printed


@pytest.mark.parametrize("name", EXAMPLES)
@pytest.mark.slow
def test_an_example_learns_the_digits_with_no_warning(name):
    require_virtual_tpu() if name == "colab" else require_xla()
    host = on_virtual_tpu("colab") if name == "colab" else []
    command = [*host, sys.executable, ROOT / "examples/run.py", name]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    check(printed)
    assert ("1 rank on TPU v5e" in printed) == (name == "colab")


@pytest.mark.slow
def test_the_slow_example_gets_advice_and_its_mended_loop_none():
    require_xla()
    command = [sys.executable, ROOT / "examples/run.py", "slow_to_fast"]
    slow, _, fast = subprocess.check_output(command, text=True).rpartition("Fix: ")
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
def test_the_torch_tpu_example_learns_the_digits_on_four_chips():
    command = [*on_virtual_tpu("v5p-8"), sys.executable, ROOT / "examples/run.py", "torch_tpu"]
    printed = subprocess.check_output(command, text=True)
    check(printed)
    assert "4 ranks on TPU v5p (TorchTPU)" in printed


def test_the_readmes_cells_run(kernel):
    *cells, last = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    assert "\nWarning" not in "".join(kernel.run(cell).text for cell in cells)
    assert "Parameter" in kernel.run(last).printed
    assert kernel.value("float((model.weight.detach() - 1).abs().max())") < 0.01


def test_the_tutorials_cells_run(kernel):
    page = (ROOT / "docs/tutorial.md").read_text().replace("--nprocs 8", "--nprocs 2")
    cells = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    printed = "\n".join(kernel.run(cell).text for cell in cells)
    assert "\nWarning" not in printed and "Nothing avoidable" in printed
    assert kernel.value("accuracy") > 0.95


def test_every_link_in_the_docs_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            target = page.parent / path
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [
                heading.lower().replace(" ", "-") for heading in headings
            ]
