"""Each warning's advice is followed to the letter, and must end the warning and mend the result.

In a cell, `«wrong‖mended»` stands for the two versions. A case's `advice` is the part of the
warning that the mended version follows, and `proof` holds in the notebook after that version.
"""

import re
from typing import NamedTuple

import pytest

from tests.cells import IMPORTS, PROBLEM
from xla_magic.checks import mistakes

SETUP = (
    IMPORTS
    + PROBLEM
    + """
import csv, itertools, json, pickle, pandas as pd, PIL.Image
from torch_xla.distributed.parallel_loader import ParallelLoader
data, scores, DEVICE = TensorDataset(X, Y), [], torch.device('cpu')
class Noisy(torch.utils.data.Dataset):
    def __init__(self, rows=X):
        self.rows = rows
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        return self.rows[index] + torch.randn(6), Y[index]
class Framed(Noisy):
    def __getitem__(self, index):
        return torch.tensor(self.rows.values[index]), Y[index]
def sharded():
    return DataLoader(data, 32 // world_size, sampler=DistributedSampler(data, world_size, rank))
def step(net, optimizer, x, y):
    optimizer.zero_grad()
    F.cross_entropy(net(x.to(device)), y.to(device)).backward()
    xm.optimizer_step(optimizer, barrier=True)
def my_part(batch):
    return batch[rank::world_size]
"""
)
BEGIN = (
    "\nnet = copy.deepcopy(model).to(device)\noptimizer = torch.optim.SGD(net.parameters(), 0.5)\n"
)
TRAINED = "distance(net) < 1e-5"


def epochs(body, loader="sharded()", before=BEGIN, batches="MpDeviceLoader(loader, device)"):
    return f"""{before}loader = {loader}
for epoch in range(3):
    getattr(loader.sampler, 'set_epoch', int)(epoch)
    for x, y in {batches}:
        {body}
"""


def stream(samples, workers=0):
    return f"""--gather seen{BEGIN}seen = []
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        samples, worker = iter(range(16)), torch.utils.data.get_worker_info()
        return {samples}
for n in DataLoader(Stream(), 2, num_workers={workers}):
    seen += n.tolist()
    step(net, optimizer, X[n], Y[n])
"""


def on_host(choice, name="device", flags="-n 1 --out net,where"):
    return f"""{flags}
{choice}
net = copy.deepcopy(model).to({name})
optimizer, where = torch.optim.SGD(net.parameters(), 0.5), net.out.bias.device.type
for _ in range(3):
    optimizer.zero_grad()
    F.cross_entropy(net(X.to({name})), Y.to({name})).backward()
    optimizer.step()
"""


class Case(NamedTuple):
    name: str
    advice: str
    cell: str
    proof: str = "True"
    notebook: str = ""


STEP = "step(net, optimizer, x, y)"
BACKWARD = "optimizer.zero_grad(); F.cross_entropy(net(x), y).backward(); "
ONCE = "sorted(sum(seen, [])) == list(range(16))"
MOVED = f"where == 'xla' and {TRAINED}"
GPU_OR_CPU = "torch.device('cuda' if torch.cuda.is_available() else 'cpu')"
AUTOCAST = "torch.autocast('xla', dtype=torch.bfloat16)"
TOTAL = "\ntotal = xm.all_reduce('sum', torch.ones((), device=device))\n"
CASES = {
    "other seeds": Case(
        "same-batches",
        "sampler=DistributedSampler(data, world_size, rank), and drop shuffle=True",
        "--out net\ntorch.manual_seed(rank)"
        + epochs(STEP, "DataLoader(data, 16, «shuffle=True‖sampler=DistributedSampler(data, world_size, rank)»)"),
        TRAINED,
    ),
    "a stream": Case(
        "same-batches",
        "itertools.islice(samples, rank, None, world_size)",
        stream("«samples‖itertools.islice(samples, rank, None, world_size)»"),
        ONCE,
    ),
    "a stream of Hugging Face's": Case(
        "same-batches",
        "split_dataset_by_node(data, rank, world_size)",
        """--gather seen
import datasets.distributed
data, seen = datasets.Dataset.from_dict({'n': range(16)}).to_iterable_dataset(), []
«‖data = datasets.distributed.split_dataset_by_node(data, rank, world_size)»
for batch in DataLoader(data, 2):
    seen += batch['n'].tolist()
    model(X[batch['n']]).sum().backward()""",
        ONCE,
    ),
    "workers": Case(
        "same-in-workers",
        "itertools.islice(samples, worker.id, None, worker.num_workers)",
        "-n 1 " + stream("«samples‖itertools.islice(samples, worker.id, None, worker.num_workers)»", 2),
        ONCE,
    ),
    "one order": Case(
        "same-order",
        "sampler.set_epoch(epoch)",
        f"""{BEGIN}sampler = DistributedSampler(data, world_size, rank)
for epoch in range(2):
    «pass‖sampler.set_epoch(epoch)»
    for x, y in DataLoader(data, 8, sampler=sampler): {STEP}""",
    ),
    "an old loader": Case(
        "empty-loader",
        "MpDeviceLoader(loader, device)",
        "--out net" + epochs(
            STEP,
            "sharded()\nbatches = «ParallelLoader(loader, [device]).per_device_loader(device)‖MpDeviceLoader(loader, device)»",
            batches="batches",
        ),
        TRAINED,
    ),
    "no sync": Case(
        "no-sync",
        "End each step with torch_xla.sync()",
        f"-n 1{BEGIN}x, y = X.to(device), Y.to(device)\nfor _ in range(12):\n    {BACKWARD}optimizer.step()«‖; torch_xla.sync()»",
    ),
    "a lone read": Case(
        "lone-read",
        "torch_xla.sync() on every rank before it",
        TOTAL + "«‖torch_xla.sync()»\nif rank == 0: print(total.item())",
    ),
    "a plain step, with nothing saved": Case(
        "diverged",
        "xm.optimizer_step(optimizer)",
        "--gather gap" + epochs(BACKWARD + "«optimizer.step()‖xm.optimizer_step(optimizer)»") + "gap = distance(net.cpu())",
        "max(gap) < 1e-5",
    ),
    "other starts": Case(
        "diverged",
        "xm.broadcast_master_param(model)",
        epochs(STEP, before=BEGIN + "net.out.bias.data += rank\n«‖xm.broadcast_master_param(net)»\n"),
    ),
    "other rates": Case(
        "diverged",
        "xm.mesh_reduce('loss', loss, sum)",
        epochs(STEP) + "    optimizer.param_groups[0]['lr'] = 0.1 * «(1 + rank)‖xm.mesh_reduce('loss', 1 + rank, sum)»",
    ),
    "a device line": Case(
        "on-host", f"delete line 2: device = {GPU_OR_CPU}", on_host(f"«device = {GPU_OR_CPU}‖»"), MOVED
    ),
    "a cell for one GPU": Case(
        "on-host",
        "also add --data-parallel",
        on_host(f"«device = {GPU_OR_CPU}‖»", flags="-n 2 --out net,where«‖ --data-parallel»"),
        MOVED,
    ),
    "another name's line": Case(
        "on-host", "Write `dev = device` in place of line 2", on_host("dev = «'cpu'‖device»", "dev"), MOVED
    ),
    "the notebook's choice": Case(
        "on-host", "Begin the cell with `DEVICE = device`", on_host("«‖DEVICE = device»", "DEVICE"), MOVED
    ),
    "never moved": Case("on-host", "with .to(device)", on_host("", "«'cpu'‖device»"), MOVED),
    "a scaler": Case(
        "still-scaled",
        "Drop the scaler, and call loss.backward()",
        "--out net" + epochs(
            "optimizer.zero_grad(); loss = F.cross_entropy(net(x), y); «scaler.scale(loss)‖loss».backward(); xm.optimizer_step(optimizer)",
            before=BEGIN + "«scaler = torch.cuda.amp.GradScaler()‖»\n",
        ),
        TRAINED,
    ),
    "CUDA's autocast": Case(
        "precision",
        AUTOCAST,
        f"-n 1 --out kind{BEGIN}with «torch.cuda.amp.autocast()‖{AUTOCAST}»:\n    kind = net(X.to(device)).dtype",
        "kind == torch.bfloat16",
    ),
    "bfloat16 too late": Case(
        "precision",
        f"Drop that setting, and run the forward pass within {AUTOCAST}",
        f"""-n 1 --out kind,moved
norm, layer = nn.LayerNorm(6).to(device), nn.Linear(6, 3).to(device)
«os.environ['XLA_USE_BF16'] = '1'‖»
with «torch.enable_grad()‖{AUTOCAST}»:
    out = layer(norm(X.to(device)))
out.sum().backward()
torch.optim.AdamW(norm.parameters(), 1e-4).step()
kind, moved = out.dtype, bool((norm.weight != 1).all())""",
        "kind == torch.bfloat16 and moved",
    ),
    "an old optimizer": Case(
        "no-gradients",
        "create it in the cell",
        "-n 1 --out net\nnet = copy.deepcopy(model).to(device)\n«‖old = torch.optim.SGD(net.parameters(), 0.5)»\nfor _ in range(3):\n    old.zero_grad(); F.cross_entropy(net(X.to(device)), Y.to(device)).backward(); old.step()",
        TRAINED,
        "old = torch.optim.SGD(Net().parameters(), 0.5)",
    ),
    "too high a rate": Case(
        "not-finite",
        "Lower the learning rate",
        "-n 1\nweight = 1.0\nfor _ in range(400):\n    weight -= «100‖0.1» * weight\n    xla_magic.log(loss=weight * weight)",
    ),
    "a save off the master": Case(
        "not-saved",
        "Call it on every rank with one path",
        "\n«if rank == 1: ‖»xm.save({}, 'net.pt')",
        "os.path.exists('net.pt')",
    ),
    "a shard": Case(
        "one-shard",
        "xm.save({'model': model.state_dict(), 'shard_metadata': model.get_shard_metadata()}, f'shard-{rank}.pt', master_only=False)",
        """
import torch_xla.distributed.fsdp
model = torch_xla.distributed.fsdp.XlaFullyShardedDataParallel(expected.to(device))
«xm.save(model.state_dict(), 'net.pt')‖xm.save({'model': model.state_dict(), 'shard_metadata': model.get_shard_metadata()}, f'shard-{rank}.pt', master_only=False)»""",
        "distance(torch_xla.distributed.fsdp.consolidate_sharded_model_checkpoints('shard-', '*.pt')[0]) == 0",
        "import torch_xla.distributed.fsdp",
    ),
    "a shard that rank 0 saves": Case(
        "one-shard",
        "f'shard-{rank}.pt', master_only=False)",
        """
model = torch_xla.distributed.fsdp.XlaFullyShardedDataParallel(expected.to(device))
«if rank == 0: torch.save(model.state_dict(), 'net.pt')‖xm.save(model.state_dict(), f'shard-{rank}.pt', master_only=False)»""",
        notebook="import torch_xla.distributed.fsdp",
    ),
    "a submission": Case(
        "same-path",
        "xla_magic.gather(values, loader), and write them `if rank == 0`",
        """
loader = sharded()
values = torch.cat([y for _, y in loader])
«‖values = xla_magic.gather(values, loader)»
«‖if rank == 0: »pd.DataFrame({'y': values}).to_csv('submission.csv')""",
        "pd.read_csv('submission.csv').y.tolist() == Y.tolist()",
    ),
    "a model": Case(
        "not-returned",
        "Add --out model",
        "«‖--out model»" + epochs(STEP, before=BEGIN.replace("copy.deepcopy(model)", "model")),
        "distance(model) < 1e-5",
    ),
    "a scheduler": Case(
        "not-returned",
        "Add `schedule` to --out",
        "--out sgd«‖,schedule»\nsgd.step(); schedule.step()",
        "schedule.last_epoch == 1",
        "sgd = torch.optim.SGD(model.parameters(), 1)\nschedule = torch.optim.lr_scheduler.StepLR(sgd, 1)",
    ),
    "shared memory": Case(
        "lost-write",
        "Return it with --gather",
        "«‖--gather total»\nif rank > 9: total += 1",
        "len(total) == 2",
        "total = torch.zeros(3).share_memory_()",
    ),
    "a list": Case("lost-write", "--gather scores", "«‖--gather scores»\nscores.append(rank)", "scores == [[0], [1]]"),
    "predictions": Case(
        "out-differs",
        "xla_magic.gather(p, loader)",
        "--out p\nloader = sharded()\np = torch.cat([y for _, y in loader])\n«‖p = xla_magic.gather(p, loader)»",
        "p.equal(Y)",
    ),
    "a trial": Case(
        "copied-trial",
        "Call trial.suggest_... in the notebook, and pass the values on",
        "--out size\nsize = «trial.suggest_int('other', 0, 9)‖chosen»",
        "size == trial.params['size']",
        "import optuna\ntrial = optuna.create_study().ask()\nchosen = trial.suggest_int('size', 0, 9)",
    ),
    "a misspelt name": Case("undefined-name", "scores?", "\nif rank > 9: «scors‖scores»"),
    "a hidden name": Case("hidden-name", "add --in rank", "--gather r«‖ --in rank»\nr = rank", "r == [16, 16]", "rank = 16"),
}  # fmt: skip
# See test_timing.py, test_mapping.py and test_torchmetrics.py.
FOLLOWED_ELSEWHERE = {"recompiles", "slow", "one-device", "local-metric"}


def warnings_of(kernel, cell):
    flags = "" if cell.startswith("-n") else "-n 2 "
    return re.findall("^Warning: .*", kernel.run(f"%%xla_spawn {flags}{cell}").text, re.MULTILINE)


@pytest.mark.parametrize("title", CASES)
def test_following_the_advice_mends_the_cell(kernel, title):
    case = CASES[title]
    kernel.run(SETUP + case.notebook)
    (warning,) = warnings_of(kernel, re.sub("«(.*?)‖(.*?)»", r"\1", case.cell))
    assert warning.endswith(f"[{case.name}]") and case.advice in warning
    assert warnings_of(kernel, re.sub("«(.*?)‖(.*?)»", r"\2", case.cell)) == []
    assert kernel.value(f"bool({case.proof})")


def test_every_warning_has_a_case():
    assert {case.name for case in CASES.values()} | FOLLOWED_ELSEWHERE >= set(mistakes.NAMES)


def one_pass(loader, body="net(x).sum().backward()"):
    return f"for x, y in {loader}:\n    {body}\n"


PLAIN = "\ntorch.manual_seed(rank)\nnet = Net()\n"
REPEATING = [
    "DataLoader(Noisy(), 8)",
    "DataLoader(Noisy(list(X)), 8, collate_fn=lambda rows: (rows[0][0], Y))",
    "DataLoader(torch.utils.data.Subset(Noisy(), range(20)), 8, shuffle=True)",
    "DataLoader(data, 8, sampler=torch.utils.data.SubsetRandomSampler(range(20)))",
    "DataLoader(Framed(pd.DataFrame(X.numpy())), 8, shuffle=True)",
    "DataLoader(Noisy(), 8, sampler=[3, 1, 2] * 6)",
]
SHARING = [
    one_pass("DataLoader(Noisy(X[rank::2]), 8, shuffle=True)"),
    one_pass("DataLoader(torch.utils.data.Subset(data, range(rank, 32, 2)), 8, shuffle=True)"),
    one_pass("DataLoader(data, 8, sampler=torch.utils.data.SubsetRandomSampler(range(rank, 32, 2)))"),
    one_pass("DataLoader(data, 8, sampler=range(rank, 32, 2))"),
    one_pass("DataLoader(Framed(pd.DataFrame(X.numpy())[rank::2]), 8, shuffle=True)"),
    "for n, (x, y) in enumerate(DataLoader(data, 4)):\n    if n % 2 == rank: net(x).sum().backward()\n",
    one_pass("DataLoader(data, 8)", "net(x.narrow(0, 4 * rank, 4)).sum().backward()"),
    "class Mine(Noisy):\n    def __getitem__(self, n): return data[(2 * n + rank) % 32]\n"
    + one_pass("DataLoader(Mine(), 8)"),
    one_pass("DataLoader(data, 8)", "net(x[rank::2]).sum().backward()"),
    one_pass("DataLoader(data, 8)", "net(x.chunk(world_size)[rank]).sum().backward()"),
    "first = rank * 4\n" + one_pass("DataLoader(data, 8)", "net(x[first:first + 4]).sum().backward()"),
    one_pass("DataLoader(data, 8)", "net(my_part(x)).sum().backward()"),
    one_pass("DataLoader(data, 8)", "mean = x.mean(0)") + "net(X[rank::2]).sum().backward()\n",
]  # fmt: skip


def test_ranks_that_each_read_the_whole_set_are_named_whatever_their_seeds(kernel):
    """A run shows this warning once, so each loader gets one. Kept ranks make that quick."""
    kernel.run(SETUP)
    for loader in REPEATING:
        (warning,) = warnings_of(kernel, "--keep" + PLAIN + one_pass(loader))
        assert "[same-batches]" in warning and "line 4" in warning, loader


def test_ranks_that_share_the_set_by_hand_or_take_statistics_get_no_warning(kernel):
    kernel.run(SETUP)
    assert warnings_of(kernel, PLAIN + "".join(SHARING)) == []


WRITERS = [
    "np.save('a.npy', np.arange(3) + n)",
    "np.savez('b.npz', p=np.arange(3) + n)",
    "np.savetxt('c.txt', [n])",
    "torch.save({'p': torch.ones(2, device=device) * n}, 'd.pt')",
    "xm.save([n], 'e.pt', master_only=False)",
    "with open('f.pkl', 'wb') as file: pickle.dump(torch.ones(2) * n, file)",
    "with open('g.json', 'w') as file: json.dump([n], file)",
    "with open('h.csv', 'w') as file: csv.writer(file).writerow([n])",
    "open('i.txt', 'w').write(str(n))",
    "pathlib.Path('j.txt').write_text(str(n))",
    "pd.Series([n]).to_json('k.json')",
    "pd.DataFrame({'p': [n]}).to_parquet('l.parquet')",
    "pd.DataFrame({'p': [n]}).to_feather('l.feather')",
    "pd.DataFrame({'p': [n]}).to_pickle(path='m.pkl')",
    "PIL.Image.new('L', (2, 2), 99 * n).save('n.jpg')",
    "PIL.Image.new('L', (2, 2), 99 * n).save(pathlib.Path('o.png'))",
    "np.save('p', [n])",
    "with pathlib.Path('q.txt').open('w') as file: print(n, file=file)",
    "pathlib.Path('r.bin').write_bytes(bytes([n]))",
]
HARMLESS = """
np.save(f'{rank}.npy', [rank])
pd.DataFrame({'p': [rank]}).to_parquet(compression='gzip')
pd.Series([rank]).to_csv('appended.csv', mode='a')
with open(os.devnull, 'w') as file: print(rank, file=file)
if rank == 0: np.save('a.npy', [9])
class Holder: opener = open
assert Holder().opener('mine%d' % rank, 'w').write('text') and open('mine%d' % rank).read() == 'text'
"""


def test_each_way_to_write_is_named_only_if_the_contents_differ(kernel):
    kernel.run(SETUP)
    named = "".join(warnings_of(kernel, "\nn = rank\n" + "\n".join(WRITERS)))
    assert [writer for writer in WRITERS if f"{writer})" not in named] == []
    assert warnings_of(kernel, "\nn = 1\n" + "\n".join(WRITERS) + HARMLESS) == []


@pytest.mark.parametrize("value", [GPU_OR_CPU, "'cuda:0'", "'cpu'"])
def test_the_notebooks_own_device_is_replaced_in_silence(notebook, value):
    notebook.run(f"import torch\ndevice = {value}")
    assert notebook.run("%%xla_spawn\nx = torch.ones(1).to(device)") == []


def test_no_warning_about_ranks_fires_under_data_parallel(kernel):
    kernel.run(SETUP)
    step = "x, y = x.to(device), y.to(device); " + BACKWARD + "optimizer.step()"
    body = epochs(step, "DataLoader(data, 32, shuffle=True)", batches="loader")
    assert warnings_of(kernel, f"--data-parallel --out net{body}np.save('a.npy', X)") == []
    assert kernel.value(TRAINED)


def test_sound_uses_of_the_host_a_scaler_and_a_constant_stream_get_no_warning(kernel):
    kernel.run(SETUP)
    cell = f"""-n 1{BEGIN}scaler = torch.amp.GradScaler('cuda', enabled=False)
with torch.autocast('cuda', enabled=False): scaler.scale(net(X.to(device)).sum()).backward()
optimizer.step()
head, scaler = Net(), torch.amp.GradScaler('cpu')
scaler.scale(head(X).sum()).backward()
scaler.step(torch.optim.SGD(head.parameters()))
class Zeros(torch.utils.data.IterableDataset):
    __iter__ = lambda self: iter([0] * 8)
list(DataLoader(Zeros(), 2, num_workers=2));"""
    assert warnings_of(kernel, cell) == []
