"""Every example learns with no warning, and so does the script that is exported from it."""

import importlib.util
import re
import subprocess
import sys

import nbformat
import pytest

from tests.cells import RUN_SCRIPT
from tests.conftest import require_xla
from tests.kernel import ROOT

PLAIN = ["kaggle", "kfold", "train_then_inspect", "two_sessions"]
WITH_FRAMEWORKS = ["lightning", "llama_lora", "transformers"]
FEWER_EPOCHS = {
    r"(max_epochs=|num_train_epochs=)\d+": r"\g<1>2",
    r"tqdm\(range\(8\)\)": "tqdm(range(4))",
    r"\brange\(16\)": "range(8)",
    r"fit\(12\)": "fit(5)",
}
"""Guessing gives an accuracy of 10%. The quick start and the Kaggle stack train for as long as written."""
EXPORT = """
import xla_magic
trained = [run.id for run in xla_magic.runs() if run.outs][-1]
%mkdir script
%xla_export script/train.py $trained
%xla_stop
%cd -q script
"""
COMPARE = """
theirs = torch.load("train.results.pt", weights_only=False)["model"]
for pair in zip(model, theirs, strict=True) if type(model) is list else [(model, theirs)]:
    torch.testing.assert_close(*(own.state_dict() for own in pair), rtol=0, atol=0)
"""


def cells(name):
    notebook = nbformat.read(ROOT / f"examples/{name}.ipynb", 4)
    return [cell.source for cell in notebook.cells if cell.cell_type == "code"]


def check(printed, least=90):
    assert float(re.search(r"(?:Test|Mean) accuracy: ([\d.]+)%", printed)[1]) > least, printed
    assert not re.search("^Warning", printed, re.MULTILINE), printed


def shortened(cell):
    for epochs, fewer in FEWER_EPOCHS.items():
        cell = re.sub(epochs, fewer, cell)
    return cell


def run_and_export(kernel, name):
    """Gives what it printed, once its script has given the same weights."""
    printed = "\n".join(kernel.run(shortened(cell)).text for cell in cells(name))
    kernel.run(EXPORT)
    assert "\nWarning" not in kernel.run(RUN_SCRIPT).text
    kernel.run(COMPARE)
    return printed


def test_every_example_is_run_here():
    others = [
        "colab",
        "data_parallel",
        "embeddings",
        "kaggle_two_gpus",
        "quickstart",
        "sft_lora",
        "slow_to_fast",
        "torch_tpu",
    ]
    names = [path.stem for path in (ROOT / "examples").glob("*.ipynb")]
    assert sorted(names) == sorted(PLAIN + WITH_FRAMEWORKS + others)


@pytest.mark.slow
def test_the_readmes_command_trains_the_quick_start_on_eight_ranks():
    require_xla()
    check(printed := subprocess.check_output([sys.executable, ROOT / "examples/run.py"], text=True))
    assert "8 ranks on CPU" in printed
    assert re.findall(r"epoch (\d+): loss", printed) == [str(n) for n in range(16)]


@pytest.mark.parametrize("name", PLAIN)
def test_an_example_learns(kernel, name):
    check(run_and_export(kernel, name))


@pytest.mark.parametrize("name", WITH_FRAMEWORKS)
def test_an_example_of_a_framework_learns(frameworks, name):
    check(run_and_export(frameworks, name), least=90 if name == "llama_lora" else 60)


def test_the_colab_example_learns_on_its_one_chip(new_kernel):
    kernel = new_kernel("colab")
    check(printed := run_and_export(kernel, "colab"))
    assert "1 rank on TPU v5e" in printed
    assert "which has 1 device" in kernel.fail("%%xla_spawn -n 16\n1", "UsageError").error


def test_the_slow_example_gets_advice_and_its_mended_loop_none(kernel):
    slow, _, fast = run_and_export(kernel, "slow_to_fast").rpartition("Fix: ")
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


@pytest.mark.torch_tpu
@pytest.mark.skipif(not importlib.util.find_spec("torch_tpu"), reason="TorchTPU has its own stack")
def test_the_torch_tpu_example_learns_on_four_chips(four_chips):
    check(printed := run_and_export(four_chips, "torch_tpu"))
    assert "4 ranks on TPU v5p (TorchTPU)" in printed
