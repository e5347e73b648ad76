"""Runs the code of the README and the docs."""

import re
from types import SimpleNamespace

import pytest

from tests.cells import RUN_SCRIPT
from tests.kernel import ROOT
from xla_magic.options import flags
from xla_magic.worker.hooks import Hook, Hooks

LEFT_TO_THE_READER = """
import torch, torch_xla, torch_xla.core.xla_model as xm, xla_magic
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset
from torch_xla.distributed.parallel_loader import MpDeviceLoader

class Net(nn.Linear):
    def __init__(self, size=2):
        super().__init__(4, size)

class CFG:
    lr = 0.1

def train_with_checkpoints(folder):
    checkpoint = xla_magic.Checkpoint(folder, state={})
    list(checkpoint.loop(range(2)))

model, train = Net(), TensorDataset(torch.randn(128, 4), torch.arange(128) % 2)
points = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
labels = (points.sum(1) > 0).long()
with open("config.py", "w") as file:
    file.write("SIZE = 9\\ndef use_small_model():\\n    global SIZE\\n    SIZE = 2\\n")
"""
OUTCOMES = {
    "across-cells": "len(accuracy) == 8 and min(accuracy) > 0.75 and len(study.trials) == 6",
    "cpu-world": "xla_magic.last_run().ranks[0].output == '2.0\\n'",
    "dashboard": "xla_magic.last_run().ranks[0].metrics['val_loss'][3] == 0.5",
    "extension": "xla_magic.last_run().profile == []",
    "long-runs": "__import__('glob').glob('checkpoints/save-*/xla_magic.json')",
    "pods": "len(hosts) == 2 and __import__('os').listdir('checkpoints')",
    "speed": "len(xla_magic.last_run().ranks[1].metrics['loss']) == 2",
    "state": "ensemble[0] is model and model.bias.item() > first",
    "torch-tpu": "'PyTorch' in xla_magic.last_run().hardware",
    "variables": "config.SIZE == 2 and xla_magic.last_run().state == 'succeeded'",
    "warnings": "out_of_fold.shape == (128, 2)",
}


def blocks(page):
    text = (ROOT / ("README.md" if page == "README" else f"docs/{page}.md")).read_text()
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def test_every_page_with_code_is_run_here():
    pages = {page.stem for page in (ROOT / "docs").glob("*.md") if blocks(page.stem)}
    with_their_features_tests = {"data-parallel", "inference", "verify"}
    assert pages == {*OUTCOMES, "tutorial", "export", "architecture", *with_their_features_tests}


@pytest.mark.parametrize("page", OUTCOMES)
def test_a_pages_cells_run(kernel, page):
    kernel.run(LEFT_TO_THE_READER)
    head = "%%xla_spawn --backend torch" if page == "torch-tpu" else "%%xla_spawn"
    printed = "".join(kernel.run(own.replace("%%xla_spawn", head)).text for own in blocks(page))
    warnings = re.findall("^Warning.*", printed, re.MULTILINE)
    assert len(warnings) == ("[lone-read]" in printed) == (page == "cpu-world"), printed
    assert kernel.value(f"bool({OUTCOMES[page]})")


def test_the_side_by_side_cell_gives_results_in_the_items_order(kernel):
    kernel.run("def train_fold(fold, device):\n    return fold")
    kernel.run(next(own for own in blocks("across-cells") if "--parallel" in own))
    assert kernel.value("accuracy") == [*range(8)]


def test_the_export_pages_script_trains_the_same_weights(kernel, tmp_path):
    for cell in blocks("export"):
        assert "Warning" not in kernel.run(cell).text
    assert "\nLR = 0.1\n" in (tmp_path / "train.py").read_text()
    kernel.run(RUN_SCRIPT)
    saved = "torch.load('train.results.pt', weights_only=False)['model']"
    assert kernel.value(f"torch.equal({saved}.weight, model.weight)")


def test_the_maintainers_flag_and_hook_fit_the_package():
    flag, hook = blocks("architecture")
    exec(flag.strip(), names := dict(vars(flags)))
    assert names["warmup"].default_factory() == 0
    exec("from __future__ import annotations\n" + hook, names := {"Hook": Hook})
    warnings = []
    count = names["StepCount"](SimpleNamespace(warn=warnings.append))
    assert Hooks([count], warnings.append).find(type(count)) is count
    assert {name for name in vars(type(count)) if name[0] != "_"} <= vars(Hook).keys()
    count.job_ended(None)
    assert warnings == ["The cell took no step."]


def test_the_readmes_cells_run(kernel):
    *cells, last = blocks("README")
    assert "\nWarning" not in "".join(kernel.run(cell).text for cell in cells)
    assert "Parameter" in kernel.run(last).printed
    for name in ("net", "model"):
        assert kernel.value(f"float(({name}.weight.detach() - 1).abs().max())") < 0.01


def test_the_tutorials_cells_run(kernel):
    cells = [own.replace("--nprocs 8", "--nprocs 2") for own in blocks("tutorial")]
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
