import math

import pytest

from tests.cells import IMPORTS, RANKS


@pytest.mark.parametrize("module", ["tqdm", "tqdm.auto", "tqdm.notebook"])
@pytest.mark.stacks
def test_nested_bars_reach_the_dashboard_and_not_the_log(kernel, module):
    kernel.run(f"import time\nfrom {module} import tqdm")
    cell = kernel.run(
        "%%xla_spawn -n 2 --display html\nfor epoch in tqdm(range(2), 'outer'):\n"
        "    for step in tqdm(range(7), 'inner', leave=False):\n        time.sleep(0.1)"
    )
    frames = [update["data"]["text/html"] for update in cell.of_type("update_display_data")]
    assert any("outer" in frame and "inner" in frame and "/7" in frame for frame in frames)
    assert "rank 1: done, outer 2/2" in cell.text.replace("ranks 0-1", "rank 1")
    (line,) = kernel.value(f"{RANKS}[1].output").splitlines()
    assert line.startswith("outer: 100%")


@pytest.mark.stacks
def test_richs_bars_reach_the_dashboard(kernel):
    kernel.run("""%%xla_spawn -n 2
from rich.progress import Progress
with Progress() as progress:
    progress.add_task("hidden", visible=False)
    progress.advance(progress.add_task("[bold]epoch", total=9), rank + 4)
""")
    bars = kernel.value(
        f"[[(bar.label, bar.done, bar.total) for bar in status.pulse.bars] for status in {RANKS}]"
    )
    assert bars == [[("epoch", 4, 9)], [("epoch", 5, 9)]]


@pytest.mark.stacks
def test_logging_lazy_scalars_runs_no_extra_graph(kernel):
    kernel.run(IMPORTS + "import torch_xla.debug.metrics as met")
    loop = """
weight, total = torch.ones((), device=device, requires_grad=True), torch.zeros((), device=device)
for step in range(4):
    loss = weight * torch.tensor(step + 2.0).to(device)
    total += loss.detach()
    log(total=total, step=step)
    torch_xla.sync()
    log(loss=loss, after=total)
xm.wait_device_ops()
executions = met.metric_data("ExecuteTime")[0]
"""
    kernel.run("%%xla_spawn -n 1 --out executions\nlog = lambda **_: None" + loop)
    without = kernel.value("executions")
    cell = kernel.run("%%xla_spawn -n 1 --out executions\nlog = xla_magic.log" + loop)
    assert kernel.value("executions") == without
    totals = [2, 5, 9, 14]
    expected = {"total": totals, "step": [0, 1, 2, 3], "loss": [2, 3, 4, 5], "after": totals}
    assert kernel.value(f"{RANKS}[0].metrics") == expected
    assert "4 steps" in cell.text
    assert "Compiles" in cell.html


@pytest.mark.stacks
def test_a_scalar_that_changes_in_place_is_logged_as_it_was(kernel):
    kernel.run(f"""%%xla_spawn -n 2\n{IMPORTS}
weight = torch.ones((), device=device, requires_grad=True)
for epoch in range(2):
    running = 0
    for step in range(3):
        loss = weight * torch.tensor(step + 2.0).to(device)
        running += loss
        reduced = loss.detach() * 1
        torch_xla.sync()
        xla_magic.log(running=running, own=reduced, loss=loss.detach())
        xm.all_reduce("sum", [reduced])
""")
    losses = [2, 3, 4] * 2
    expected = {"running": [2, 5, 9] * 2, "own": losses, "loss": losses}
    assert kernel.value(f"{RANKS}[0].metrics") == expected


@pytest.mark.parametrize("flags", ["-n 2", "--spmd"])
@pytest.mark.stacks
def test_a_synced_scalar_keeps_its_value_whatever_is_done_to_it(kernel, flags):
    kernel.run(f"""%%xla_spawn {flags}\n{IMPORTS}
changes = [
    "pass", "loss /= 100", "loss.data.add_(1)", "loss.copy_(loss * 3)", "loss += 1; loss.item()",
    "xm.all_reduce('sum', [loss] * (world_size > 1))", "loss += 1; xm.save(loss, os.devnull)",
    "torch_xla.experimental.eager_mode(True); loss += 1",
]
for step, change in enumerate(changes):
    loss = torch.tensor(step + 2.0).to(device) * 2
    torch_xla.sync()
    xla_magic.log(loss=loss, constant=torch.tensor(1.0).to(device))
    exec(change)
    torch_xla.sync()
""")
    expected = {"loss": [4, 6, 8, 10, 12, 14, 16, 18], "constant": [1] * 8}
    assert kernel.value(f"{RANKS}[0].metrics") == expected


def test_log_takes_a_dict_and_works_under_torch_compile(kernel):
    kernel.run(f"""%%xla_spawn -n 1\n{IMPORTS}
@torch.compile(backend="openxla")
def double(x):
    y = x * 2
    xla_magic.log({{"train/y": y}}, one=1)
    return y + 1
for n in range(3):
    double(torch.tensor([n + 2.0]).to(device))
weight = torch.ones(1, requires_grad=True)
weight.sum().backward()
torch.compile(torch.optim.SGD([weight], 1).step, backend="eager")()
xla_magic.log(weight=weight)
""")
    expected = {"train/y": [4, 6, 8], "one": [1] * 3, "weight": [0]}
    assert kernel.value(f"{RANKS}[0].metrics") == expected


def test_curves_survive_nan_and_a_million_points(kernel):
    cell = kernel.run(
        "%%xla_spawn -n 1\nfor n in range(1_000_000): xla_magic.log(loss=1 / (n + 1))\n"
        "xla_magic.log(loss=float('nan'), only=float('inf'))"
    )
    count, last = kernel.value(f"len(v := {RANKS}[0].metrics['loss']), str(v[-1])")
    assert count == 1_000_001
    assert math.isnan(float(last))
    assert "min 1e-06" in cell.html and "1 NaN or infinite" in cell.html
    assert len(cell.html) < 30_000


@pytest.mark.parametrize(("size", "is_warned"), [("step + 1", True), ("3", False)])
def test_a_loop_that_recompiles_at_every_step_is_pointed_out(kernel, size, is_warned):
    kernel.run(IMPORTS)
    cell = kernel.run(
        f"%%xla_spawn -n 1\nfor step in range(14):\n    x = torch.ones({size}, device=device) * 3\n"
        "    torch_xla.sync()"
    )
    assert ("new graph at every step (line 3" in cell.text) == is_warned


def test_operations_that_fell_back_to_cpu_are_named(kernel):
    cell = kernel.run("%%xla_spawn -n 1\nimport torch\ntorch.ones(3, device=device).nonzero();")
    assert "aten::nonzero" in cell.html


def test_plt_show_sends_each_figure_at_once_and_only_once(kernel):
    cell = kernel.run("""%%xla_spawn -n 1
import matplotlib.pyplot as plt
plt.plot([1, 2])
plt.show()
assert not plt.get_fignums()""")
    assert sum("image/png" in bundle for bundle in cell.outputs) == 1
