"""Runs every cell of the README and the manual, as a reader would."""

import re
from types import SimpleNamespace

import pytest

from tests.cells import RUN_SCRIPT
from tests.kernel import ROOT
from xla_magic.options import flags
from xla_magic.worker.hooks import Hook, Hooks

PAGES = {"README": ROOT / "README.md"} | {
    str(path.relative_to(ROOT / "docs").with_suffix("")): path
    for path in sorted((ROOT / "docs").rglob("*.md"))
}
# What is true in the notebook after a page's cells. `shown` has all that they printed and raised.
OUTCOMES = {
    "README": "all((trained.weight - 1).abs().max() < 0.01 for trained in (net, model))",
    "install": "'No problems found' in shown",
    "tutorial": "accuracy > 0.95 and abs(sum(total) - points.sum()) < 1e-3 and 'compiling' in shown",
    "guides/across-cells": "weights.tolist() == [11] * 4 and answer == 42 and 'share' not in dir()",
    "guides/dashboard": "xla_magic.last_run().ranks[0].metrics['val_loss'][3] == 0.5",
    "guides/inference": "torch.allclose(logits.softmax(1), scores) and len(out_of_fold) == 250",
    "guides/large-models": "error < 0.5",
    "guides/long-runs": "trained.out_features == 2 and answer == 42",
    "guides/pods": "len(hosts) == 2 and __import__('os').listdir('checkpoints')",
    "guides/speed": "len(xla_magic.last_run().ranks[1].metrics['loss']) == 2",
    "guides/sweeps": "grid[0] > 0.8 and len(study.trials) == 6 and 'CFG.lr' in shown",
    "guides/verify": "0 < shown.find('Each rank clips its own gradient') < shown.find('Verified')",
    "maintainers/state": "ensemble[0] is model and model.bias.item() > first",
    "reference/cpu-world": "xla_magic.last_run().ranks[0].output == '2.0\\n'",
    "reference/extension": "xla_magic.last_run().profile == []",
    "reference/torch-tpu": "'PyTorch' in xla_magic.last_run().hardware",
    "reference/variables": "'] 2' in shown or '\\n2\\n' in shown",
}


def blocks(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def run_cells(kernel, cells):
    """Give all that the cells show. Only those that say so may fail."""
    shown = ""
    for code in cells:
        cell = kernel.fail(code) if "# This fails." in code else kernel.run(code)
        shown += f"{cell.text}\n{cell.error}\n"
    return shown


def warnings_in(shown):
    return re.findall("^Warning.*", shown, re.MULTILINE)


def test_every_page_with_code_is_run_here():
    with_own_test = {"guides/export", "guides/frameworks", "guides/gpu-notebook"}
    expected = {*OUTCOMES, *with_own_test, "maintainers/architecture"}
    assert {page for page in PAGES if blocks(page)} == expected


@pytest.mark.parametrize("page", [page for page in PAGES if page.startswith("guides/")])
def test_a_guide_begins_with_a_cell(page):
    assert "```python\n%load_ext xla_magic\n" in PAGES[page].read_text().partition("\n## ")[0]


@pytest.mark.parametrize("page", OUTCOMES)
def test_a_pages_cells_run(kernel, page):
    kernel.run("del xla_magic")  # The page must import it.
    shown = run_cells(kernel, blocks(page))
    names = [warning.rpartition(" ")[2] for warning in warnings_in(shown)]
    assert names == (["[lone-read]"] if page == "reference/cpu-world" else []), shown
    kernel.run(f"import xla_magic\nshown = {shown!r}")
    assert kernel.value(f"bool({OUTCOMES[page]})"), shown


def test_both_ways_from_a_gpu_notebook_train_and_a_missed_edit_is_found(kernel):
    setup, one_line, function, on_ranks, *check = blocks("guides/gpu-notebook")
    for cells in ([setup, one_line], [function, on_ranks]):
        assert warnings_in(run_cells(kernel, cells)) == []
        assert kernel.value("accuracy") > 0.9
    shown = run_cells(kernel, check)
    assert "Verified" in shown and warnings_in(shown) == []
    kernel.run(re.sub(".*reduce_gradients.*\n", "", function))
    kernel.run(check[0])
    assert "xm.reduce_gradients(optimizer)" in kernel.fail(check[1]).error


def test_the_frameworks_guide_trains_with_each(frameworks):
    assert warnings_in(run_cells(frameworks, blocks("guides/frameworks"))) == []
    for model in ("model", "classifier.layer"):
        assert frameworks.value(f"({model}(points).argmax(1) == labels).sum().item()") > 200


def test_the_export_guides_script_trains_the_same_weights(kernel, tmp_path):
    assert warnings_in(run_cells(kernel, blocks("guides/export"))) == []
    assert "\nLR = 0.1\n" in (tmp_path / "train.py").read_text()
    kernel.run(RUN_SCRIPT)
    saved = "torch.load('train.results.pt', weights_only=False)['model']"
    assert kernel.value(f"torch.equal({saved}.weight, model.weight)")


def test_the_maintainers_flag_and_hook_fit_the_package():
    flag, hook = blocks("maintainers/architecture")
    exec(flag.strip(), names := dict(vars(flags)))
    assert names["warmup"].default_factory() == 0
    exec("from __future__ import annotations\n" + hook, names := {"Hook": Hook})
    warnings = []
    count = names["StepCount"](SimpleNamespace(warn=warnings.append))
    assert Hooks([count], warnings.append).find(type(count)) is count
    assert {name for name in vars(type(count)) if name[0] != "_"} <= vars(Hook).keys()
    count.job_ended(None)
    assert warnings == ["The cell took no step."]


def test_every_link_in_the_readme_leads_somewhere():
    """`./dev docs` checks those of the manual."""
    path = PAGES["README"]
    for name, anchor in re.findall(r"\]\((?!http)([\w./-]+)#?([\w-]*)\)", path.read_text()):
        target = path.parent / name
        assert target.exists(), name
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]
