"""What --out means for the notebook's other variables."""

import pytest

from tests.cells import IMPORTS, PROBLEM, TORCH

STEP = """
model.to(device)
sgd.zero_grad()
F.cross_entropy(model(X.to(device)), Y.to(device)).backward()
xm.optimizer_step(sgd, barrier=True)
"""


def test_a_cell_that_is_run_again_trains_on_with_the_notebooks_optimizer(kernel):
    kernel.run(IMPORTS + PROBLEM + "sgd = torch.optim.SGD(model.parameters(), 0.5)")
    for _ in range(3):
        assert "Warning" not in kernel.run(f"%%xla_spawn -n 2 --out model{STEP}").text
    assert kernel.value("distance(model)") < 1e-4


def test_a_scheduler_that_would_keep_the_old_optimizer_is_named(kernel):
    kernel.run(IMPORTS + PROBLEM + "sgd = torch.optim.SGD(model.parameters(), 0.5)")
    kernel.run("decay = torch.optim.lr_scheduler.StepLR(sgd, 1)")
    cell = kernel.run(f"%%xla_spawn -n 1 --out model,sgd,decay{STEP}decay.step()")
    assert "Warning" not in cell.text
    cell = kernel.run(f"%%xla_spawn -n 1 --out model,sgd{STEP}decay.step()")
    assert "`decay` will still hold the old one. Add `decay` to --out." in cell.text


def test_layers_lists_and_schedulers_follow_a_result(kernel):
    kernel.run(IMPORTS + PROBLEM + "sgd = torch.optim.SGD(model.parameters(), 0.5)")
    kernel.run("decay = torch.optim.lr_scheduler.StepLR(sgd, 1)")
    kernel.run("head, bias, every = model.out, model.out.bias, list(model.parameters())")
    kernel.run(f"%%xla_spawn -n 1 --out model,sgd{STEP}")
    same = "head is model.out, bias is head.bias, every[-1] is bias, decay.optimizer is sgd"
    assert kernel.value(same) == (True,) * 4


def test_a_layer_of_another_model_stays_that_models(notebook):
    notebook.run(TORCH + PROBLEM + "base, head = model, model.out")
    notebook.run("%%xla_spawn -n 1 --out model\nmodel = copy.deepcopy(model)")
    assert notebook.value("head is base.out, head is model.out") == (True, False)


def test_the_optimizer_of_a_parametrized_layer_follows_it(kernel):
    kernel.run(IMPORTS + "layer = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))")
    kernel.run("sgd = torch.optim.SGD(layer.parameters())")
    kernel.run("%%xla_spawn -n 1 --out layer\nlayer.to(device)")
    assert kernel.value("sgd.param_groups[0]['params'][0] is layer.bias")


def test_parameters_stay_the_same_objects_on_the_device(kernel):
    kernel.run(IMPORTS + PROBLEM + "every = list(model.parameters())")
    kernel.run("every[0].register_hook(lambda grad: grad * 0)")
    kernel.run("""%%xla_spawn -n 1 --out norms
model.to(device)
F.cross_entropy(model(X.to(device)), Y.to(device)).backward()
norms = [float(item.grad.norm()) for item in every]""")
    kernel.run("F.cross_entropy(model(X), Y).backward()")
    expected = kernel.value("[float(item.grad.norm()) for item in every]")
    assert expected[0] == 0 < expected[1]
    assert kernel.value("norms") == pytest.approx(expected, abs=1e-5)


def test_a_notebook_class_is_no_result(kernel):
    kernel.run("class CFG:\n    lr = 0.1")
    assert "stay untouched" in kernel.fail("%%xla_spawn --out CFG\nCFG.lr = 3", "UsageError").error


def test_a_parameters_hooks_go_there_and_back(notebook):
    notebook.run(TORCH + "net = nn.Linear(1, 1)\nnet.bias.register_hook(lambda grad: grad * 5);")
    grad = "float(torch.autograd.grad(net(torch.ones(1)), net.bias)[0])"
    notebook.run(f"%%xla_spawn -n 1 --out net,seen\nseen = {grad}")
    assert notebook.value(f"seen, {grad}") == (5, 5)


@pytest.mark.parametrize(
    "wrapped",
    [
        "nn.Sequential(parametrizations.weight_norm(nn.Linear(3, 4)), nn.Linear(4, 1))",
        "nn.Sequential(parametrizations.spectral_norm(nn.Linear(3, 4)), nn.Linear(4, 1))",
        "torch.jit.script(nn.Sequential(nn.Linear(3, 4), nn.Dropout().eval(), nn.Linear(4, 1)))",
        "torch.jit.trace(nn.Sequential(nn.Linear(3, 1)), torch.ones(1, 3))",
    ],
)
def test_models_that_torch_will_not_pickle_train_and_come_back(kernel, wrapped):
    kernel.run(f"""{IMPORTS}
from torch.nn.utils import parametrizations
@torch.jit.script
def mish(x): return x * torch.tanh(F.softplus(x))
torch.manual_seed(0)
model, x = {wrapped}, torch.randn(8, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def train(model, x):
    for _ in range(2):
        optimizer.zero_grad(); (mish(model(x)) - 1).square().mean().backward(); optimizer.step()
    return model
""")
    kernel.run("%%xla_spawn -n 1 --out back\nback = train(model.to(device), x.to(device))")
    kernel.run("train(model, x)")
    kernel.run("torch.testing.assert_close(back.state_dict(), model.state_dict())")
    kernel.run("torch.testing.assert_close(back(x), model(x))")


def test_home_made_configuration_objects_go_there_and_back(notebook):
    notebook.run("""
class Wrapper:
    def __init__(self, **values): self.values = values
    def __getattr__(self, key): return self.values[key]
class Dotted(dict):
    __getattr__, __setattr__ = dict.get, dict.__setitem__
class Own(dict):
    def __init__(self, **values):
        super().__init__(values)
        self.__dict__ = self
wrapper, dotted, own = Wrapper(a=1), Dotted(a=2), Own(a=3)
""")
    notebook.run("%%xla_spawn -n 1 --out wrapper,dotted,own\nown.a += wrapper.a + dotted.a")
    assert notebook.value("wrapper.a, dotted.a, own['a'], vars(own) is own") == (1, 2, 6, True)
