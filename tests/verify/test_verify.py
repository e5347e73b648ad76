import re

import pytest

from tests.verify import cells
from tests.verify.cells import loop, on_torch

SAME_NUMBERS = "All ranks draw the same random numbers"


@pytest.fixture
def kernel(kernel):
    kernel.run(cells.NOTEBOOK)
    return kernel


def misjudged(kernel, table, error_name, verdict):
    """Run a whole table in one test, since resetting the kernel takes as long as a cell."""
    wrong = {}
    for name, row in table.items():
        source, pattern = row if isinstance(row, tuple) else (row, "")
        cell = kernel.attempt(source)
        text = cell.printed + cell.error
        is_said = verdict in text and re.search(pattern, text, re.DOTALL)
        has_stray_words = "_xla_magic" in text or ("Verified" in text) != (verdict == "Verified")
        if cell.error_name != error_name or not is_said or has_stray_words:
            wrong[name] = text
    return "\n\n".join(f"{name}:\n{text}" for name, text in wrong.items())


def test_right_cells_are_verified(kernel):
    assert len(cells.RIGHT) >= 20
    assert not misjudged(kernel, cells.RIGHT, None, "Verified")


def test_wrong_cells_are_errors_that_name_the_step_the_parameters_and_the_fix(kernel):
    assert len(cells.WRONG) >= 15
    assert not misjudged(kernel, cells.WRONG, "SpawnError", "")


def test_what_cannot_be_compared_is_never_called_agreement(kernel):
    assert not misjudged(kernel, cells.UNTOLD, None, "cannot tell")


def test_the_frameworks_are_judged_too(frameworks):
    frameworks.run(
        cells.NOTEBOOK + "import accelerate, lightning\nfrom transformers import Trainer"
    )
    assert not misjudged(frameworks, cells.RIGHT_WITH_FRAMEWORKS, None, "Verified")
    assert not misjudged(frameworks, cells.WRONG_WITH_FRAMEWORKS, "SpawnError", "")


@pytest.mark.parametrize(
    "parts",
    [
        {"model": "mlp(nn.Dropout()).to(device)"},
        {"loss": "(model(x) - torch.randn(3).to(device)).square().mean()"},
    ],
    ids=["dropout on the device", "noise on the host"],
)
def test_shared_random_numbers_are_a_finding_that_its_lines_mend(kernel, parts):
    printed = kernel.run(loop(**parts)).printed
    assert "Verified" in printed and f"{SAME_NUMBERS} (line 8" in printed
    [seeding] = re.findall(r"torch.manual_seed.*", printed)
    assert "Warning" not in kernel.run(loop(then=seeding, **parts)).printed


@pytest.mark.parametrize(("cell", "wrapped"), [(loop, "{}.to(device)"), (on_torch, "DDP({})")])
def test_unlike_batch_norm_statistics_are_a_finding_that_its_lines_mend(kernel, cell, wrapped):
    model = wrapped.format("mlp(layer := nn.BatchNorm1d(8))")
    assert "Warning" not in kernel.run(cell(model=model)).printed
    source = cell(
        model=model, batches="[(x.to(device), y.to(device)) for x, y in shard(X + 9 * rank, Y)]"
    )
    printed = kernel.run(source).printed
    assert "Verified" in printed
    assert "BatchNorm's statistics differ much" in printed
    mend = "\n".join(re.findall(r"^    (.*)", printed, re.MULTILINE))
    kernel.run(f"{source.replace('--verify', '--gather mean')}{mend}\nmean = layer.running_mean")
    assert kernel.value("mean[0].equal(mean[1])")


def test_mistakes_that_these_steps_do_not_show_are_findings(kernel):
    cell = loop(
        model="mlp(nn.SyncBatchNorm(8)).to(device)",
        step="nn.utils.clip_grad_norm_(model.parameters(), 99); xm.optimizer_step(optimizer)",
    )
    printed = kernel.run(cell).printed
    for words in ("Verified", "SyncBatchNorm syncs on CUDA only", "clips its own"):
        assert words in printed
    printed = kernel.run(loop(batches="[(X.to(device), Y.to(device))]")).printed
    assert "Verified" in printed and "All ranks train on the same batches" in printed


def test_it_leaves_the_notebook_as_it_was(kernel):
    kernel.run("model = mlp()\nbefore = model[0].weight.clone()\nnames = set(globals())")
    flags = "2 --out model --gather loss --track tensorboard"
    cell = kernel.run(loop(flags, model="model.to(device)", epoch="open('epoch', 'w')") + "1 + 1")
    assert re.fullmatch(r"Verified: .* in 2 steps. The largest difference is \S+\n", cell.printed)
    assert kernel.value("model[0].weight.equal(before)")
    assert kernel.value("[name for name in globals().keys() - names if name[:2] != '_i']") == [
        "names"
    ]
    assert not cell.of_type("execute_result")
    assert not [*kernel.folder.glob("epoch"), *kernel.folder.rglob("*tfevents*")]
    assert "No run" in kernel.fail("%xla_recover", "UsageError").error


def test_a_checkpoint_neither_loads_nor_saves(kernel):
    then = "checkpoint = xla_magic.Checkpoint('saves', every=1, model=model); checkpoint.save()"
    source = on_torch(then=then).replace("in range(4)", "in checkpoint.loop(range(4))")
    assert "Verified" in kernel.run(source).printed
    assert not (kernel.folder / "saves").exists()
    kernel.run(source.replace("--verify", ""))
    files = {path: path.stat().st_mtime_ns for path in kernel.folder.glob("saves/**/*")}
    assert "in 3 steps" in kernel.run(source).printed  # Resumed, it would have none left to take.
    assert files == {path: path.stat().st_mtime_ns for path in kernel.folder.glob("saves/**/*")}


def test_nothing_of_it_runs_without_the_flag(kernel):
    kernel.run(on_torch())
    kernel.run("""%%xla_spawn -n 1 --backend torch --out traces
traces = 'xla_magic.verify.steps' in sys.modules, hasattr(F.dropout, '__wrapped__')""")
    assert kernel.value("traces") == (False, False)


def test_a_function_is_verified_too(kernel):
    body = on_torch().split("\n", 1)[1].replace("\n", "\n    ")
    kernel.run(f"def train(rank):\n    {body}")
    cell = kernel.run("result = xla_magic.spawn(train, backend='torch', verify=True)")
    assert "Verified" in cell.printed
    assert kernel.value("result") is None


def test_a_failure_of_the_ranks_is_reported_as_usual(kernel):
    assert "ZeroDivisionError" in kernel.fail(on_torch(then="1 / 0")).error


def test_a_plain_process_that_dies_gives_no_verdict(kernel):
    cell = kernel.fail(on_torch(then="world_size > 1 or os._exit(3)"))
    assert "code 3" in cell.error and "Verified" not in cell.printed


def test_a_virtual_tpu_uses_full_precision_and_the_plain_process_stays_off_it(kaggle):
    kaggle.run(cells.NOTEBOOK)
    then = (
        "import torch_xla.backends; print('precision', torch_xla.backends.get_mat_mul_precision())"
    )
    assert "Verified" in kaggle.run(loop("-n 2", then=then, step=cells.CLIP_LATE)).printed
    assert "precision highest" in kaggle.value("xla_magic.last_run().ranks[0].output")
