"""What the flag does to a cell, and how it goes with the rest of the product."""

import re

import pytest

from tests.cells import RUN_SCRIPT
from tests.data_parallel.notebooks import IMPORTS
from tests.test_examples import cells
from tests.worker.test_mapping import downloaded

SPAWN = "%%xla_spawn --data-parallel -n 4"
SETUP = f"""{IMPORTS}
device = "cuda" if torch.cuda.is_available() else "cpu"
X, Y = torch.randn(64, 6), torch.arange(64) % 3
loader = DataLoader(TensorDataset(X, Y), 16, shuffle=True, pin_memory=True)
model = nn.Sequential(nn.Linear(6, 10), nn.LayerNorm(10), nn.Linear(10, 3)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)

def step(x, y):
    loss = F.cross_entropy(model(x.to(device)), y.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss

def graphs():
    "Give how many graphs were compiled and run since the last call."
    import torch_xla.debug.metrics as metrics
    torch.cuda.synchronize()
    names = ("CompileTime", "ExecuteReplicatedTime")
    counts = [(metrics.metric_data(name) or [0])[0] for name in names]
    metrics.clear_all()
    return counts
"""
TRAIN = "for x, y in loader:\n    step(x, y)\n"
SAME = "torch.testing.assert_close(model.state_dict(), expected, atol=1e-4, rtol=0)"


def ordinary(kernel, cell=TRAIN):
    """Leave the weights that an ordinary cell gives in `expected`, and set up afresh."""
    kernel.run(f"{SETUP}{cell}expected = model.state_dict()")
    kernel.run(SETUP)


def test_code_for_cuda_runs_on_the_device_and_libraries_hear_of_no_gpu(kernel):
    (kernel.folder / "settings.py").write_text(
        "import torch\nDEVICE = torch.device('cuda' if torch.cuda.is_available() else 'cpu')\n"
        "def ones(at=DEVICE):\n    return torch.ones(2, device=at)\n"
    )
    kernel.run(f"{SETUP}import settings\nrank = 8\nscaler = torch.amp.GradScaler()")
    kernel.run("from torch import manual_seed as imported_seed")
    kernel.run("from torch.cuda import manual_seed_all as imported_cuda_seed")
    cell = kernel.run(f"""{SPAWN} --out device,model
torch.cuda.set_device(0), torch.cuda.empty_cache(), torch.cuda.synchronize()
assert torch.cuda.is_available() and torch.cuda.device_count() == 1 and rank == 8
assert torch._utils._get_available_device_type() is None
moved = [X.cuda(), X.to("cuda:0", torch.float16), X.to(0), X.pin_memory().to(device=device),
         X.new_ones(2, device="cuda"), torch.tensor([1], device=device), settings.ones(),
         X.to(settings.DEVICE, non_blocking=True), nn.Linear(1, 1).cuda().bias]
assert all(tensor.is_xla and tensor.is_cuda for tensor in moved), [t.is_xla for t in moved]
assert X.to("meta").is_meta and torch.zeros_like(moved[0]).is_xla
assert moved[0].cpu().is_cpu and moved[0].to("cpu").is_cpu and torch.ones(1).is_cpu
def draw():
    return F.dropout(X.cuda()).tolist(), torch.rand(3, device="cuda").tolist()
draws = []
for seed in (torch.manual_seed, imported_seed, torch.random.manual_seed, torch.cuda.manual_seed_all,
             torch.cuda.random.manual_seed, imported_cuda_seed):
    seed(3)
    draws.append(draw())
assert draws == [draws[0]] * 6 and not any(part in draws[0] for part in draw())
with torch.autocast(device, torch.float16):
    scores = torch.compile(model)(X.cuda())
assert scores.dtype is torch.bfloat16 and scaler.scale(scores) is scores
assert scores.detach().cpu().numpy().shape == (64, 3)
generator = torch.Generator(device).manual_seed(3)
noise = torch.randn(3, generator=generator, device="cuda")
assert isinstance(generator, torch.Generator) and noise.is_xla
assert noise.cpu().equal(torch.randn(3, generator=torch.Generator().manual_seed(3)))
start, end, stream = torch.cuda.Event(enable_timing=True), torch.cuda.Event(True), torch.cuda.Stream()
start.record()
with torch.cuda.device(0), torch.cuda.stream(stream):
    X.cuda().record_stream(torch.cuda.current_stream())
torch.cuda.current_stream().wait_stream(stream), end.record(), end.synchronize()
assert start.elapsed_time(end) > 0
rows = moved[0][2:4]
rows.zero_()
assert not moved[0][3].any() and moved[0][4].any()
fused = torch.optim.AdamW(model.parameters(), fused=True)
scores.sum().backward()
fused.step()
torch.save({{"model": model, "state": fused.state_dict(), "scores": scores}}, "all.pt")
assert b"xla" not in open("all.pt", "rb").read().partition(b"byteorder")[0]
assert torch.load("all.pt", "cuda", weights_only=False)["scores"].is_xla
""")
    assert cell.text.count("Note: --data-parallel") == 1
    for words in ("settings.DEVICE", "bfloat16", "GradScaler", "data parallel on 4 devices"):
        assert words in cell.text
    assert "Warning:" not in cell.text
    assert kernel.value("device, str(settings.DEVICE), model[0].bias.is_cpu") == (
        "cpu",
        "cpu",
        True,
    )


def test_each_turn_of_a_loop_runs_once_and_compiles_little(kernel):
    kernel.run(SETUP)
    kernel.run(f"""{SPAWN} --out counts
import torch_xla
counts = {{}}
for x, y in loader:
    step(x, y).item()
counts["read after the step"] = graphs()
for x, y in loader:
    loss = F.cross_entropy(model(x.cuda()), y.cuda())
    print(f"{{loss:.2f}}")
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
counts["read before the step"] = graphs()
for start in range(0, 60, 12):
    step(X[start : start + 12], Y[start : start + 12])
counts["sliced on the host"] = graphs()
X, Y = X.cuda(), Y.cuda()
for start in range(0, 64, 8):
    step(X[start : start + 8], Y[start : start + 8])
counts["sliced on the device"] = graphs()
with torch.no_grad():
    scores = [model(x.cuda()) for x, _ in loader]
assert torch.stack([part.cpu() for part in scores]).shape == (4, 16, 3)
counts["evaluation"] = graphs()
bias = model[0].bias
sgd = torch.optim.SGD([bias], 0.1)
for _ in range(3):
    bias.square().sum().backward()
    sgd.step()
counts["no model and no batch"] = graphs()
states = [part for state in optimizer.state.values() for part in state.values() if part.is_xla]
marks = map(torch_xla._XLAC._get_xla_sharding_spec, [*model.parameters(), *states])
assert set(marks) == {{"{{replicated}}"}}
""")
    counts = kernel.value("counts")
    assert {name: runs for name, (_, runs) in counts.items()} == {
        "read after the step": 4,
        "read before the step": 8,  # The forward pass, and then the rest.
        "sliced on the host": 5,
        "sliced on the device": 8,
        "evaluation": 4,
        "no model and no batch": 3,
    }
    assert counts["evaluation"][0] <= 2
    assert all(compiled <= 3 for compiled, _ in counts.values()), counts


def test_the_next_batch_is_sent_while_the_cell_waits_for_its_loss(kernel):
    kernel.run(SETUP)
    kernel.run(f"""{SPAWN}
import torch_xla.debug.metrics as metrics
loader = DataLoader(TensorDataset(X, Y), 16, num_workers=1, persistent_workers=True)
for stop in (1, None):
    for number, (x, y) in enumerate(loader):
        assert x.equal(X[16 * number : 16 * number + 16])
        if number == 2:
            x.numpy()[:] = 0
        before = metrics.metric_data("TransferToDeviceTime") or [0]
        sent = x.cuda()
        was_sent_early = (metrics.metric_data("TransferToDeviceTime") or [0])[0] == before[0]
        assert was_sent_early == (number in (1, 3)), number
        step(sent, y).item()
        assert sent.cpu().equal(x)
        if number == stop:
            break
assert number == 3
""")


def test_normalization_layers_compute_what_the_cpu_does(kernel):
    cell = """
model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4, momentum=None), nn.Tanh(),
                      nn.GroupNorm(2, 4), nn.Tanh(), nn.InstanceNorm1d(4, track_running_stats=True),
                      nn.LayerNorm((4, 3), bias=False), nn.Flatten()).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for rows in (slice(0, 10), slice(10, 20)):
    step(X[rows].view(-1, 2, 3), Y[rows])
    model.eval()
"""
    ordinary(kernel, cell)
    kernel.run(f"{SPAWN} --out model{cell}")
    kernel.run(SAME)


def test_indexing_and_packed_sequences_train_on_a_batch_that_does_not_divide_evenly(kernel):
    cell = """
model = nn.ModuleList([nn.Embedding(3, 6), nn.RNN(3, 3, batch_first=True)]).to(device)
x, y = X[:6].to(device), Y[:6].to(device)
mixed = model[0](y) * x
packed = nn.utils.rnn.pack_padded_sequence(mixed.view(6, 2, 3), Y[:6] % 2 + 1, True, False)
picked = mixed.gather(1, y[:, None]), mixed.max(1)[0], mixed[torch.arange(6), y], mixed.cummax(0)[0]
order = x[:, 0].argsort()
bank = torch.zeros(9, 6, device=device).index_copy_(0, order, mixed).index_fill(0, y, 1)
picked += bank, mixed.index_select(0, order)[:2], F.embedding(order, mixed)[:3]
mask = x > 0
picked += (
    bank.put(order - 7, mixed[:, 0]),
    bank.clone().put_(y, mixed[:, 0], accumulate=True),
    bank.T.clone().index_fill_(-1, y, mixed[0, 0]),
    bank.detach().scatter(0, order[:, None], 1.0, reduce="add") * mixed[0],
    mixed.take(order),
    mixed.masked_scatter(mask[:, :1], bank),
    mixed.clone().masked_scatter_(mask, mixed.cos()),
    mixed.masked_select(mask),
    mixed.masked_select(mask & ~mask),
    F.max_unpool1d(*F.max_pool1d(mixed[:, None], 2, return_indices=True), 2),
)
with torch.no_grad():
    fixed = bank.index_fill(0, y, 2), bank.index_copy(0, order, x), bank.put(order, x[:, 0])
    fixed += (torch.index_copy(bank, 0, order, x, out=torch.empty_like(bank)),)
picked += tuple(part.mul_(mixed[0]) for part in fixed)
no_rows = x[:0].clone().requires_grad_()
picked += (x.masked_scatter(mask & ~mask, no_rows),)
sum(part.square().sum() for part in (*picked, model[1](packed)[1])).backward()
assert no_rows.grad is not None
torch.optim.SGD(model.parameters(), 0.1).step()
"""
    ordinary(kernel, cell)
    kernel.run(f"{SPAWN} --out model{cell}")
    kernel.run(SAME)


def test_a_loader_on_another_thread_trains_the_same(kernel):
    ordinary(kernel, TRAIN * 2)
    prefetch = "from torch_xla.distributed.parallel_loader import MpDeviceLoader\n"
    prefetch += "loader = MpDeviceLoader(loader, 'xla')\n"
    kernel.run(f"{SPAWN} --out model\n{prefetch}{TRAIN * 2}")
    kernel.run(SAME)


def test_kept_ranks_go_on_without_the_flag(kernel):
    ordinary(kernel, TRAIN * 2)
    kernel.run(f"{SPAWN} --keep --out device\n{TRAIN}")
    kernel.run(f"%%xla_spawn --keep --out model\nassert device == 'cuda'\n{TRAIN}")
    kernel.run(SAME)


def test_items_run_side_by_side_on_several_devices_each(kernel):
    ordinary(kernel)
    flags = "--data-parallel -n 2 --each fold=range(2) --parallel --out model"
    cell = kernel.run(f"%%xla_spawn {flags}\n{TRAIN}")
    assert "Each of 2 devices gets 8" in cell.text
    kernel.run(f"for model in list(model):\n    {SAME}")


def test_a_checkpoint_resumes_with_the_same_random_numbers_and_log_has_each_step(kernel):
    cell = """
model.append(nn.Dropout(0.3))
checkpoint = xla_magic.Checkpoint(folder, state={"model": model, "optimizer": optimizer}, every=1)
for number, (x, y) in enumerate(checkpoint.loop(loader)):
    if number == 2 and folder == "broken" and xla_magic.attempt() == 1:
        raise OSError
    xla_magic.log(loss=step(x, y))
"""
    kernel.run(f"{SETUP}folder = 'whole'")
    kernel.run(f"{SPAWN} --out model{cell}")
    assert kernel.value("len(xla_magic.last_run().ranks[0].metrics['loss'])") == 4
    assert kernel.value("xla_magic.last_run().ranks[0].profiled.steps") == 4
    kernel.run(f"expected = model.state_dict(){SETUP}folder = 'broken'")
    kernel.run(f"{SPAWN} --retries 1 --out model{cell}")
    kernel.run(SAME)


def test_an_exported_script_trains_on_the_devices_too(kernel):
    ordinary(kernel)
    kernel.run("rank = 8")
    checks = "assert model[0].bias.is_xla and device == 'cuda' and rank == 8"
    kernel.run(f"{SPAWN} --out model\n{checks}\n{TRAIN}")
    kernel.run("%xla_export train.py")
    kernel.run(RUN_SCRIPT)
    kernel.run(f"model = torch.load('train.results.pt', weights_only=False)['model']\n{SAME}")


@pytest.mark.parametrize("flags", ["-n 1", "--backend torch"])
def test_one_device_runs_the_cell_as_it_is(kernel, flags):
    ordinary(kernel)
    cell = kernel.run(f"%%xla_spawn --data-parallel {flags} --out model\nX.cuda()\n{TRAIN}")
    assert "data parallel on 1 device" in cell.text
    kernel.run(SAME)


def test_the_kaggle_host_splits_each_batch_over_its_eight_chips(kaggle):
    ordinary(kaggle)
    cell = kaggle.run(f"%%xla_spawn --data-parallel --out model\n{TRAIN}")
    assert "TPU v5e (torch_xla, data parallel on 8 devices)" in cell.text
    assert "Each of 8 devices gets 2 of a batch's 16 rows" in cell.text
    kaggle.run(SAME)


@pytest.mark.parametrize(
    "source",
    [
        "import accelerate\naccelerate.Accelerator()",
        "import lightning\nlightning.Trainer()",
        "import transformers as t\nt.Trainer(torch.nn.Linear(1, 1), t.TrainingArguments('out'))",
    ],
    ids=["Accelerate", "Lightning", "transformers"],
)
def test_a_trainer_is_told_that_it_needs_no_flag(frameworks, source):
    cell = frameworks.fail(f"{SPAWN}\nimport torch\n{source}")
    assert "Run it without --data-parallel" in cell.error


def test_the_example_trains_a_pretrained_model(frameworks):
    """It is cut to one step, since each takes a second on CPU."""
    weights = {"file": f"{downloaded('timm/resnet18.a1_in1k')}/model.safetensors"}
    printed = ""
    for cell in cells("data_parallel"):
        cell = cell.replace("pretrained=True", f"pretrained=True, pretrained_cfg_overlay={weights}")
        cell = cell.replace("epochs = 3", "epochs = 1").replace("1536, 261])", "8, 8, 1781])[:2]")
        printed += frameworks.run(cell).text
    assert "Each of 2 devices gets 4" in printed and "Test accuracy" in printed
    assert not re.search("^Warning", printed, re.MULTILINE), printed


def test_a_loop_that_reads_its_loss_from_a_device_loader_gets_no_advice_to_sync(kernel):
    kernel.run(f"{SETUP}from torch_xla.distributed.parallel_loader import MpDeviceLoader")
    kernel.run(f"""{SPAWN}
import torch_xla
for epoch in range(3):
    batches = MpDeviceLoader(loader, torch_xla.device()) if epoch else loader
    for x, y in batches:
        step(x, y).item()""")
    kinds = kernel.value("[finding.kind for finding in xla_magic.last_run().profile]")
    assert kinds and "read" not in kinds
