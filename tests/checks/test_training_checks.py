import pytest

from tests.cells import IMPORTS, PROBLEM, TRAIN

STEP = "\ntorch.optim.SGD(model.parameters()).step()"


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
    ],
)
def test_a_silent_mistake_gets_one_line_with_the_fix(kernel, flags, right, wrong, fix):
    (warning,) = warnings_of(kernel, f"%%xla_spawn -n 2 {flags}" + TRAIN.replace(right, wrong))
    assert fix in warning


def test_an_optimizer_of_another_model_is_named(kernel):
    cell = "%%xla_spawn -n 2" + TRAIN.replace("SGD(model", "SGD(Net()")
    (warning,) = warnings_of(
        kernel, cell.replace("xm.optimizer_step(optimizer)", "optimizer.step()")
    )
    assert "has no gradients" in warning
    assert "has no gradients" in kernel.fail(cell).error


@pytest.mark.parametrize(
    "cell",
    [
        "--out state" + TRAIN + "state = model.state_dict()",
        "--gather model" + TRAIN.replace("xm.optimizer_step(optimizer)", "optimizer.step()"),
        "\nmodel.load_state_dict(expected.state_dict())\nmodel.to(device, torch.bfloat16)",
        "\nwith torch.no_grad():\n    list(MpDeviceLoader(DataLoader(X, 8), device))" + STEP,
        "\nlist(DataLoader(X[rank::world_size], 8))" + STEP,
        "--out model\nnext(iter(DataLoader(X, 8)))" + TRAIN + "    list(DataLoader(X, 8))",
        "\nmodel.eval()\nfor x in DataLoader(X, 8):\n    with torch.no_grad(): model(x)",
        "\nx = next(iter(DataLoader(X, 8)))",
        "--out norm\nnorm = nn.BatchNorm1d(6)\nnorm(X[rank::2]);",
    ],
    ids=[
        "state_dict",
        "a model each",
        "inference",
        "evaluation",
        "own shard",
        "peek and validation",
        "evaluation alone",
        "a peek alone",
        "batch norm",
    ],
)
def test_sound_code_gets_no_warning(kernel, cell):
    assert warnings_of(kernel, f"%%xla_spawn -n 2 {cell}") == []


def test_an_average_that_is_not_returned_is_named(kernel):
    kernel.run(IMPORTS + PROBLEM + "smooth = torch.optim.swa_utils.AveragedModel(model)")
    cell = kernel.run(f"%%xla_spawn -n 2 --out model{TRAIN}smooth.update_parameters(model)")
    assert "Add --out smooth" in cell.text


@pytest.mark.parametrize("last", ["pass", "xm.save(net.state_dict(), 'net.pt')"])
def test_a_function_that_trains_its_argument_must_return_or_save_it(kernel, last):
    body = TRAIN.replace("model", "net").replace("\n", "\n    ")
    kernel.run(f"{IMPORTS}{PROBLEM}def train(rank, net):{body}{last}")
    cell = kernel.run("xla_magic.spawn(train, (Net(),), 2)")
    assert ("`args[0]` was trained in the ranks but not returned" in cell.text) == (last == "pass")


def test_steps_are_the_optimizers_and_not_the_loaders_syncs(kernel):
    kernel.run(IMPORTS + PROBLEM)
    assert "3 steps" in kernel.run(f"%%xla_spawn -n 2 --out model{TRAIN}").text


def test_an_unsharded_loader_is_noticed_without_an_optimizer(kernel):
    cell = "%%xla_spawn -n 2\nfor x in DataLoader(X, 8): model(x).sum().backward()"
    (warning,) = warnings_of(kernel, cell)
    assert "DistributedSampler" in warning
