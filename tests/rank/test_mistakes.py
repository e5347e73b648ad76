import pytest

from tests.cells import IMPORTS, PROBLEM, TRAIN


def warnings_of(kernel, cell):
    kernel.run(IMPORTS + PROBLEM)
    return [line for line in kernel.run(cell).text.splitlines() if line.startswith("Warning")]


@pytest.mark.parametrize(
    ("flags", "right", "wrong", "fix"),
    [
        (
            "--out model",
            ", sampler=DistributedSampler(data, world_size, rank)",
            ", shuffle=True",
            "DistributedSampler",
        ),
        ("--out model", "xm.optimizer_step(optimizer)", "optimizer.step()", "xm.optimizer_step"),
        ("", "", "", "Add --out model"),
    ],
)
def test_a_silent_mistake_gets_one_line_with_the_fix(kernel, flags, right, wrong, fix):
    (warning,) = warnings_of(kernel, f"%%xla_spawn -n 2 {flags}" + TRAIN.replace(right, wrong))
    assert fix in warning


@pytest.mark.parametrize(
    "cell",
    [
        "--out state" + TRAIN + "state = model.state_dict()",
        "--gather model" + TRAIN.replace("xm.optimizer_step(optimizer)", "optimizer.step()"),
        "\nmodel.load_state_dict(expected.state_dict())\nmodel.to(device, torch.bfloat16)",
        "\nwith torch.no_grad():\n    list(MpDeviceLoader(DataLoader(X, 8), device))",
        "\nlist(DataLoader(X[rank::world_size], 8))",
        "--out norm\nnorm = nn.BatchNorm1d(6)\nnorm(X[rank::2]);",
    ],
    ids=["state_dict", "a model each", "inference", "evaluation", "own shard", "batch norm"],
)
def test_sound_code_gets_no_warning(kernel, cell):
    assert warnings_of(kernel, f"%%xla_spawn -n 2 {cell}") == []
