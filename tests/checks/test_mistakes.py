"""Each mistake gets its warning, with its line, and the nearest correct code gets none."""

import re

import pytest

from tests.cells import IMPORTS, PROBLEM
from tests.kernel import ROOT
from xla_magic.checks import mistakes

SETUP = (
    IMPORTS
    + PROBLEM
    + """
import types, pandas as pd
from torch_xla.distributed.parallel_loader import ParallelLoader
data = TensorDataset(X, Y)
oof, large, scores, table = np.zeros(32), np.zeros(1 << 20), [], {}
frame, settings = pd.DataFrame({'p': np.zeros(4)}), types.SimpleNamespace(rate=1)
def record(value):
    table['best'] = value
def sharded(size=4, **options):
    return DataLoader(data, size, sampler=DistributedSampler(data, world_size, rank, **options))
"""
)


def loop(step="xm.optimizer_step(optimizer)", after="", epoch="pass", batches=None, before="pass"):
    return f"""
{before}
net = Net().to(device)
optimizer, loader = torch.optim.SGD(net.parameters(), 0.1), sharded()
once = ParallelLoader(loader, [device]).per_device_loader(device) if {batches == "once"} else None
for epoch in range(3):
    loader.sampler.set_epoch(epoch)
    for x, y in {batches or "MpDeviceLoader(loader, device)"}:
        optimizer.zero_grad()
        loss = F.cross_entropy(net(x.to(device)), y.to(device))
        loss.backward()
        {step}
    {epoch}
{after}
"""


def evaluation(line):
    return f"""
net, total = Net().to(device).eval(), 0
with torch.no_grad():
    for x, y in sharded(1):
        {line}
"""


TOTAL = "\ntotal = xm.all_reduce('sum', torch.ones((), device=device) * rank)\n"
SAVE = "xm.save(net.state_dict(), 'net.pt')"
STEP = "xm.optimizer_step(optimizer)"
WRONG = {
    "an old loader": ("empty-loader", "in once", loop(batches="once")),
    "no sync": ("no-sync", STEP, loop(batches="loader")),
    "no sync but reads": ("no-sync", STEP, loop(f"{STEP}; loss.item()", batches="loader")),
    "no sync in evaluation": (
        "no-sync",
        "sharded(1)",
        evaluation("total += net(x.to(device)).sum()"),
    ),
    "a save off the master": ("not-saved", "net.pt", loop(after=f"if rank == 1: {SAVE}")),
    "a file for each rank": ("not-saved", "1.pt", "\nxm.save({}, f'{rank}.pt')"),
    "NaN": (
        "not-finite",
        "at step 5 on rank 1",
        loop(f"{STEP}; xla_magic.log(loss=loss * (float('nan') if epoch and rank else 1))"),
    ),
    "no reduction": ("diverged", "not a plain optimizer.step()", loop("optimizer.step()", SAVE)),
    "torch.save": (
        "diverged",
        "torch.save",
        loop("optimizer.step()", "if rank == 0: torch.save({'m': net.state_dict()}, 'n')"),
    ),
    "rates": (
        "diverged",
        "0.1 on rank 0, 0.05 on rank 1",
        "--out net" + loop(epoch="optimizer.param_groups[0]['lr'] = 0.1 / (1 + rank)"),
    ),
    "seeds": (
        "diverged",
        "broadcast_master_param",
        loop(before="torch.manual_seed(rank)", after=SAVE),
    ),
    "no set_epoch": ("same-order", "MpDeviceLoader", loop().replace("set_epoch(epoch)", "epoch")),
    "an array": ("lost-write", "oof[rank] = 1", "\noof[rank] = 1"),
    "a large array": ("lost-write", "`large`", "\nif rank: large[500_000] = 1"),
    "a frame": ("lost-write", "frame.loc", "\nframe.loc[[1], 'p'] = 0.5"),
    "a list": ("lost-write", "scores.append", loop(epoch="scores.append(1)")),
    "a helper": ("lost-write", "`table`", "\nrecord(3)"),
    "a record": ("lost-write", "settings.rate", loop(epoch="settings.rate += 1")),
    "a result too large to search": (
        "lost-write",
        "too large to search",
        "--gather rows\nscores.append(1)\nrows = [[] for _ in range(30_000)]",
    ),
    "a score": (
        "out-differs",
        "`total`",
        "--out total" + evaluation("total += net(x.to(device)).sum().item()"),
    ),
    "a lone read": ("lone-read", "total.item()", TOTAL + "if rank == 0: print(total.item())"),
    "a second read": (
        "lone-read",
        "print(total)",
        TOTAL + "total.item()\nif rank == 0: print(total)",
    ),
    "a derived value": (
        "lone-read",
        "print(mean)",
        TOTAL + "mean = total / 2" + TOTAL + "if rank == 0: print(mean)",
    ),
    "weights": (
        "lone-read",
        "bias.cpu()",
        loop(f"{STEP}\n        if rank == 0: net.out.bias.cpu()"),
    ),
    "a lone save": ("lone-read", "xm.save", loop(f"{STEP}\n        if rank == 0: {SAVE}")),
}
RIGHT = {
    "training": "--out net,loss" + loop(after=SAVE, before="oof -= 1; settings.rate = 2"),
    "a barrier": loop("xm.optimizer_step(optimizer, barrier=True)", batches="loader"),
    "a sync each epoch": loop(batches="loader", epoch="torch_xla.sync()"),
    "reads in evaluation": evaluation("total += net(x.to(device)).sum().item()"),
    "reduced reads": evaluation("xm.all_reduce('sum', net(x.to(device)).sum()).item()"),
    "preloading": "\nbatches = [x.to(device) / 2 for x, _ in sharded(1)]",
    "validation that shuffles": loop(
        epoch="with torch.no_grad(): list(MpDeviceLoader(sharded(), device))"
    ),
    "a model each": loop(
        "optimizer.step()", "xm.save(net.state_dict(), f'{rank}.pt', master_only=False)"
    ),
    "a name by loss": loop(after="xm.save(net.state_dict(), f'{loss.item():.3f}.pt')"),
    "a first best": "\nxla_magic.log(best=float('inf'))",
    "returned": "--out oof --gather both\noof[0] = 1\nscores.append(rank)\nboth = [scores]",
    "only read": "\nlarge.sum(), frame.describe(), frame.values, len(table)\nscores = scores + [1]",
    "one rank's result": "--out p\np = [1, 2] if rank == 0 else []",
    "a read after a sync": TOTAL + "torch_xla.sync()\nif rank == 0: print(total.item())",
    "all read": TOTAL + "value = total.item()\nif rank == 0: print(value)",
    "an unrelated read": loop(f"{STEP}\n        if rank == 0: print(loss.item())"),
    "silenced": "--ignore lost-write\noof[0] = 1",
}


def warnings_of(kernel, cell):
    kernel.run(SETUP)
    return re.findall("^Warning: .*", kernel.run(f"%%xla_spawn -n 2 {cell}").text, re.MULTILINE)


@pytest.mark.parametrize("case", WRONG)
def test_a_mistake_is_named(kernel, case):
    name, text, cell = WRONG[case]
    first, *others = warnings_of(kernel, cell)
    assert first.endswith(f"[{name}]") and text in first
    assert not others or case.startswith("no sync"), others


@pytest.mark.parametrize("case", RIGHT)
def test_correct_code_gets_no_warning(kernel, case):
    assert warnings_of(kernel, RIGHT[case]) == []


@pytest.mark.stacks
@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_set_that_raises_under_mp_device_loader_fails_the_run(kernel, workers):
    kernel.run(
        IMPORTS
        + "class Broken(list):\n    def __getitem__(self, index):\n        return 1 / (index - 2)"
    )
    cell = f"%%xla_spawn\nlist(MpDeviceLoader(DataLoader(Broken(range(8)), num_workers={workers}), device))"
    assert "ZeroDivisionError at line 2" in kernel.fail(cell).error


def test_on_a_tpu_rank_0_need_not_be_the_master(kaggle):
    kaggle.run(IMPORTS)
    text = kaggle.run("%%xla_spawn\nif rank == 0: xm.save({}, 'lost.pt')").text
    assert "[not-saved]" in text and not (kaggle.folder / "lost.pt").exists()


def test_a_setting_silences_a_warning_for_every_run(kernel):
    kernel.run("%env XLA_MAGIC_IGNORE=no-sync, lost-write")
    assert warnings_of(kernel, WRONG["an array"][2]) == []


def test_the_page_on_warnings_has_a_row_for_every_name():
    rows = re.findall(
        r"^\| (`.*?`) \|", (ROOT / "docs/reference/warnings.md").read_text(), re.MULTILINE
    )
    assert set(re.findall("`(.*?)`", " ".join(rows))) == set(mistakes.NAMES)


def test_an_optuna_trial_in_the_ranks(kernel):
    kernel.run("import optuna\ntrial = optuna.create_study().ask()\ntrial.suggest_int('a', 0, 9)")
    cell = "%%xla_spawn -n 1\n{}trial.suggest_int('{}', 0, 9)\n{}"
    made_here = "trial = optuna.create_study().ask()\n"
    known = "trial.suggest_int('a', 0, 9)\n"
    report = "trial.report(1, 0)"
    assert "Warning" not in kernel.run(cell.format(known + made_here, "b", report)).text
    assert "every trial gets the same values" in kernel.run(cell.format("", "b", "")).text
    assert "the study never hears" in kernel.run(cell.format("", "a", report)).text


def test_gather_gives_the_data_sets_order_without_padding(kernel):
    kernel.run(IMPORTS + "data = TensorDataset(torch.arange(11))")
    cell = kernel.run("""%%xla_spawn -n 3 --out a,b,c,d
loader = MpDeviceLoader(DataLoader(data, 3, sampler=DistributedSampler(data, world_size, rank)), device)
batches = [x * 2 for x, in loader]
a = xla_magic.gather(batches, loader).tolist()
b = xla_magic.gather({'text': [str(n) for x in batches for n in x.tolist()]}, loader)
c = xla_magic.gather(torch.cat(batches).cpu().numpy(), loader).tolist()
by_hand = DataLoader(torch.utils.data.Subset(data, range(rank, 11, 3)), 2)
d = xla_magic.gather([x * 2 for x, in by_hand], by_hand).tolist()
""")
    doubled = list(range(0, 22, 2))
    assert kernel.value("a, b, c, d") == (doubled, {"text": [*map(str, doubled)]}, doubled, doubled)
    assert "Warning" not in cell.text


REFUSED = {
    "[1], DataLoader(range(4))": "for the 4 samples",
    "[1] * 4, DataLoader(range(4), shuffle=True)": "shuffles at random",
    "[rank] * 4, DataLoader(range(4))": "same indices",
    "[1] * 3, DataLoader(range(4), 3, drop_last=True)": "drop_last=False",
    "[1], [1]": "needs the DataLoader",
}


def test_gather_refuses_what_it_cannot_order(kernel):
    kernel.run(IMPORTS)
    for call, text in REFUSED.items():
        assert text in kernel.fail(f"%%xla_spawn -n 2 --keep\nxla_magic.gather({call})").error


MESH = """import torch_xla.distributed.spmd as xs
count = xr.global_runtime_device_count()
mesh = xs.Mesh(np.arange(count), (count,), ('fsdp',))
xs.set_global_mesh(mesh)
"""
SHARD = """ --spmd --out spec
x = torch.ones(8, device=device)
xs.mark_sharding(x, xs.get_global_mesh(), ('fsdp',))
spec = mesh.size() and torch_xla._XLAC._get_xla_sharding_spec(x)
"""


def test_a_mesh_from_an_ordinary_cell_is_the_tpus(kaggle):
    kaggle.run(IMPORTS + MESH)
    try:
        kaggle.run(f"%%xla_spawn{SHARD}")
        assert "devices=[8]" in kaggle.value("spec")
        error = kaggle.fail(f"%%xla_spawn --device cpu -n 2{SHARD}").error
    finally:
        kaggle.run("xs.set_global_mesh(None)")
    assert "Make the mesh in the %%xla_spawn --spmd cell" in error
