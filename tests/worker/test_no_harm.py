"""The monitor changes no value, hides no error, and crashes no run."""

import pytest

from tests.cells import IMPORTS, RANKS
from xla_magic.errors import UsageError

# Ranks with no monitor need a fork server of their own, which these tests then start only once.
WITHOUT_MONITOR = pytest.mark.xdist_group("no-monitor")
CORRECT = """
import collections, random, warnings
class AttrDict(dict):
    __getattr__ = dict.__getitem__
class Strict:
    def __getattr__(self, name):
        if name.startswith('__'): raise AttributeError(name)
        raise KeyError(name)
def batches(collate):
    return DataLoader(range(8), 2, sampler=DistributedSampler(range(8), world_size, rank), collate_fn=collate)
def train(device, loader, numbers, make=torch.optim.SGD, every=1, check=lambda step, loss: loss):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(2, 4), nn.Dropout(0.2), nn.Linear(4, 1)).to(device)
    optimizer, losses = make(net.parameters(), 0.01), []
    for step, batch in enumerate(loader):
        loss = check(step, net(numbers(batch).to(device)).square().mean())
        loss.backward()
        if (step + 1) % every == 0:
            xm.optimizer_step(optimizer); optimizer.zero_grad()
        xla_magic.log(loss=loss)
        torch_xla.sync()
        losses.append(loss.detach())
    return [loss.item() for loss in losses], net[2].weight.tolist(), torch.rand(1).item()
def floats(rows): return torch.tensor(rows, dtype=torch.float32)
def nested(rows): return torch.nested.nested_tensor([floats(rows), torch.ones(3)])
def closure(device):
    weight = nn.Parameter(torch.ones(2)); optimizer = torch.optim.LBFGS([weight], max_iter=2)
    def evaluate():
        optimizer.zero_grad(); loss = weight.square().sum(); loss.backward(); return loss
    for _ in range(3): optimizer.step(evaluate)
    return weight.tolist()
def draws(device):
    random.seed(1); np.random.seed(1); torch.manual_seed(1)
    order = [batch.tolist() for _ in range(2) for batch in DataLoader(range(4), 2, shuffle=True)]
    return order, random.random(), np.random.rand(), torch.rand(1).item()
CELLS = {
    'plain': lambda device: train(device, batches(floats), lambda batch: batch),
    'attribute dict': lambda device: train(device, batches(lambda rows: AttrDict(x=floats(rows))), lambda batch: batch.x),
    'strict object': lambda device: train(device, batches(lambda rows: (Strict(), floats(rows))), lambda batch: batch[1]),
    'nested': lambda device: train(device, batches(nested), lambda batch: batch.unbind()[0]),
    'sparse': lambda device: train(device, batches(lambda rows: floats(rows).to_sparse()), lambda batch: batch.to_dense()),
    'prefetched': lambda device: train(device, MpDeviceLoader(batches(floats), device), lambda batch: batch, every=2),
    'closure': closure,
    'draws': draws,
    'wrong shape': lambda device: train(device, batches(floats), lambda batch: batch[:1]),
    'failing data': lambda device: train(device, batches(lambda rows: rows[9]), floats),
}
def outcome(cell, device):
    try: return cell(device)
    except Exception as error: return type(error).__name__, str(error)[:40]
def run_out_of_memory(device, at):
    def check(step, loss):
        return loss + torch.ones(1 << 44, device=device).cumsum(0)[-1] if step == at else loss
    train(device, [torch.ones(2)] * 4, lambda batch: batch, check=check)
"""


def prepared(kernel):
    kernel.run(IMPORTS + "world_size, rank = 1, 0")
    kernel.run(CORRECT)
    return kernel


def compare(kernel, flags):
    for name, switch in (("watched", ""), ("bare", "--no-monitor")):
        kernel.run(
            f"%%xla_spawn {flags} --gather {name} {switch}\n"
            f"{name} = {{name: outcome(cell, device) for name, cell in CELLS.items()}}"
        )
    watched = kernel.value("watched")
    assert watched == kernel.value("bare")
    raised = [name for name, value in watched[0].items() if isinstance(value[0], str)]
    assert raised == ["wrong shape", "failing data"]
    for switch in ("", "--no-monitor"):
        each = f"--each at=range(4) --keep-going {switch}"
        kernel.attempt(f"%%xla_spawn {flags} {each}\nrun_out_of_memory(device, at)")
        errors = kernel.value(
            "[str([rank.error for rank in item.ranks]) for item in xla_magic.last_run().attempts]"
        )
        assert ["Out of memory" in error for error in errors] == [True] * 4, errors


@WITHOUT_MONITOR
@pytest.mark.parametrize("flags", ["-n 2", "--spmd"])
def test_values_and_errors_are_the_same_without_the_monitor(kernel, flags):
    compare(prepared(kernel), flags)


@WITHOUT_MONITOR
def test_a_death_by_a_signal_names_the_way_out_unless_it_was_taken(kernel):
    cell = "%%xla_spawn -n 1 {}\nimport ctypes\nctypes.string_at(0)"
    assert "--no-monitor" in kernel.fail(cell.format("")).error
    assert "--no-monitor" not in kernel.fail(cell.format("--no-monitor")).error
    assert "--no-monitor" not in kernel.fail("%%xla_spawn -n 1\n1 / 0").error


@WITHOUT_MONITOR
@pytest.mark.parametrize(
    ("before", "flag"), [("", "--no-monitor"), ("%env XLA_MAGIC_MONITOR=0", "")]
)
def test_without_the_monitor_progress_is_shown_and_nothing_is_checked(kernel, before, flag):
    kernel.run(f"{IMPORTS}{before}")
    cell = kernel.run(f"""%%xla_spawn -n 2 {flag}
net = nn.Linear(1, 1).to(device)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for batch in DataLoader(torch.arange(4.0)[:, None]):
    net(batch.to(device)).sum().backward(); optimizer.step(); xla_magic.log(loss=1); torch_xla.sync()""")
    assert "Warning" not in cell.text
    assert kernel.value(
        f"[rank.pulse.health.steps for rank in {RANKS}], len(xla_magic.last_run().history())"
    ) == ([4, 4], 8)
    assert "--no-monitor" in kernel.run("%xla_profile").text


def test_they_are_the_same_on_a_tpu(kaggle):
    compare(prepared(kaggle), "-n 2")


def test_a_graph_that_changes_at_each_step_runs_under_spmd(kernel):
    kernel.run(IMPORTS + "import torch_xla.distributed.spmd as xs")
    kernel.run("""%%xla_spawn --spmd --out total
count = xr.global_runtime_device_count()
x = torch.ones(2048, 2048, device=device)
xs.mark_sharding(x, xs.Mesh(np.arange(count), (count,), ('data',)), ('data', None))
for step in range(8):
    x = x + x[:, : step + 1].mean() * 0 + 1
    torch_xla.sync()
total = x[0, 0].item()""")
    assert kernel.value("total") == 9


def test_the_checks_read_nothing_from_the_device_in_a_loop_that_does_not(kernel):
    kernel.run(IMPORTS + "import torch_xla.debug.metrics as met")
    kernel.run("""%%xla_spawn -n 2 --gather reads
net = nn.Linear(2, 1).to(device)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for batch in MpDeviceLoader(DataLoader(torch.ones(20, 2) * rank), device):
    net(batch).sum().backward(); optimizer.step()
reads = met.metric_data('TransferFromDeviceTime')""")
    assert kernel.value("reads") == [None, None]


STRANDED = """
best, loss = 7, torch.ones((), device=device) * rank
total = xm.all_reduce('sum', loss + 100)
xla_magic.log(loss=total)
if rank == 1:
    time.sleep(0.5)
    raise ValueError('late')
torch_xla.sync(wait=True)
"""


def test_a_failure_is_reported_and_host_values_are_rescued_while_a_device_hangs(kaggle):
    kaggle.run(IMPORTS)
    assert "ValueError: late" in kaggle.fail(f"%%xla_spawn -n 2 --out best{STRANDED}").error
    kaggle.run("%xla_recover")
    assert kaggle.value("best") == 7


def test_ranks_are_kept_after_a_failure_only_with_their_devices_at_rest(kaggle):
    kaggle.run(IMPORTS)
    error = kaggle.fail(f"%%xla_spawn -n 2 --keep{STRANDED}").error
    assert "still have their variables" in error
    kaggle.run(
        "%%xla_spawn --keep --gather seen\n"
        "seen = best, xm.all_reduce('sum', torch.tensor(rank + 1.0, device=device)).item()"
    )
    assert kaggle.value("seen") == [(7, 3), (7, 3)]


def test_ranks_whose_devices_never_come_to_rest_are_not_kept(kaggle):
    kaggle.run(IMPORTS)
    error = kaggle.fail("""%%xla_spawn -n 2 --keep --grace 0.5 --env XLA_MAGIC_RESCUE_SECONDS=1
if rank == 1:
    time.sleep(0.5)
    raise ValueError('before the collective')
xm.all_reduce('sum', torch.ones((), device=device)).item()""").error
    assert "still have their variables" not in error
    kaggle.run(
        "%%xla_spawn -n 2 --keep --gather fresh\nfresh = (torch.ones((), device=device) + 2).item()"
    )
    assert kaggle.value("fresh") == [3, 3]


@pytest.mark.parametrize("fetch", ["self.table[index]", "torch.ones(1).to(self.table.device)"])
def test_a_data_loaders_worker_that_uses_the_device_is_told_so(kernel, fetch):
    kernel.run(IMPORTS)
    error = kernel.fail(f"""%%xla_spawn -n 1 --timeout 60
class Rows:
    def __init__(self): self.table = torch.ones(4, 2, device=device)
    def __len__(self): return 4
    def __getitem__(self, index): return {fetch}
list(DataLoader(Rows(), num_workers=1))""").error
    assert "A DataLoader worker cannot use the XLA device" in error
    assert "`dataset.table` is there" in error and "line 5, in __getitem__" in error


def test_kept_ranks_cannot_drop_their_monitor(notebook):
    notebook.run("%%xla_spawn --keep\n1")
    with pytest.raises(UsageError, match="asks for --no-monitor"):
        notebook.run("%%xla_spawn --keep --no-monitor\n1")
