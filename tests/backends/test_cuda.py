"""The torch backend on every GPU of this machine. CI has none, so these skip there."""

import glob

import psutil
import pytest

from tests.cells import LIGHTNING, PROBLEM
from tests.kernel import Kernel, eventually, is_alive

GPUS = len(glob.glob("/dev/nvidia[0-9]*"))
SPAWN = "%%xla_spawn --device cuda"
IMPORTS = "import os, torch, torch.nn as nn, torch.nn.functional as F, torch.distributed as dist\n"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not GPUS, reason="needs an NVIDIA GPU")]


@pytest.fixture
def kernel(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run(IMPORTS + PROBLEM)
        yield kernel


def test_ddp_trains_over_nccl_and_logs_scalars_from_the_gpu(kernel):
    cell = kernel.run(f"""{SPAWN} --out model --gather seen
net = nn.parallel.DistributedDataParallel(model.to(device))
optimizer = torch.optim.SGD(net.parameters(), 0.5)
for step in range(3):
    optimizer.zero_grad()
    loss = F.cross_entropy(net(X[rank::world_size].cuda()), Y[rank::world_size].cuda())
    loss.backward()
    optimizer.step()
    xla_magic.log(loss=loss)
dist.barrier()
seen = dist.get_backend(), str(loss.device)
""")
    assert kernel.value("distance(model)") < 1e-4
    assert kernel.value("seen") == [("nccl", f"cuda:{n}") for n in range(GPUS)]
    assert len(kernel.value("list(xla_magic.last_run().ranks[0].metrics['loss'])")) == 3
    assert "CUDA (plain PyTorch)" in cell.text
    assert "NCCL" not in cell.text
    assert "UserWarning" not in cell.text
    assert not kernel.value("torch.cuda.is_initialized()")


def test_what_the_notebook_put_on_a_gpu_arrives_on_the_ranks(kernel):
    kernel.run("""
gpu = torch.device('cuda')
model.to(gpu)
sgd = torch.optim.SGD(model.parameters(), 0.5)
inputs, labels = X.to(gpu), Y.to(gpu)
generator = torch.Generator(gpu).manual_seed(5)
torch.backends.cudnn.deterministic = True
torch.rand(3, device=gpu)
""")
    kernel.run(f"""{SPAWN} --out model,drawn --gather seen
for step in range(3):
    sgd.zero_grad()
    F.cross_entropy(model(inputs), labels).backward()
    sgd.step()
seen = gpu == device == inputs.device, torch.backends.cudnn.deterministic
drawn = [torch.rand(3, device=gpu, generator=item).tolist() for item in (None, generator)]
""")
    assert kernel.value("distance(model)") < 1e-4
    assert kernel.value("seen") == [(True, True)] * GPUS
    here = "[torch.rand(3, device=gpu, generator=item).tolist() for item in (None, generator)]"
    assert kernel.value("drawn") == kernel.value(here)


def test_the_notebooks_seed_holds_on_the_gpu(kernel):
    kernel.run("torch.manual_seed(7)")
    kernel.run(f"{SPAWN} --out drawn\ndrawn = torch.rand(3, device=device).tolist()")
    assert kernel.value("drawn") == kernel.value("torch.rand(3, device='cuda').tolist()")


def test_failures_are_explained_and_leave_the_gpu_free(kernel):
    assert f"--nprocs {GPUS}" in kernel.fail(f"{SPAWN} -n {GPUS + 1}\n1", "UsageError").error
    error = kernel.fail(f"{SPAWN}\ntorch.empty(1 << 40, device=device)").error
    assert "CUDA out of memory" in error
    assert "batch" in error
    error = kernel.fail(f"{SPAWN}\nX.to(device)[torch.tensor([99], device=device)]; None").error
    assert "device-side assert" in error
    kernel.run(f"{SPAWN} --gather pids\npids = os.getpid(); X.to(device)")
    pids = kernel.value("pids")
    assert eventually(lambda: not any(map(is_alive, pids)))
    maps = [mapping.path for child in kernel.descendants() for mapping in memory_maps(child)]
    assert "/dev/nvidia-uvm" not in maps


def memory_maps(process):
    try:
        return process.memory_maps()
    except psutil.NoSuchProcess:
        return []


def test_kept_ranks_outlive_an_exception_but_not_a_broken_context(kernel):
    kernel.run(f"{SPAWN} --keep\nkept = torch.ones(2, device=device)")
    kernel.fail(f"{SPAWN} --keep\nkept += 1; 1 / 0")
    kernel.run(f"{SPAWN} --keep --out total\ndist.all_reduce(kept); total = kept.sum().item()")
    assert kernel.value("total") == 4 * GPUS
    error = kernel.fail(f"{SPAWN} --keep\nkept[torch.tensor([99], device=device)].item()").error
    assert "gone" in error
    kernel.run(f"{SPAWN} --keep\ntorch.ones(2, device=device).sum().item()")


def test_libraries_that_look_for_a_gpu_on_import_do_not_spoil_the_forks(kernel):
    kernel.run(f"""{LIGHTNING}
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
seen = []
module, data = Module(), torch.utils.data.TensorDataset(X, Y, torch.arange(32))
bert = BertForSequenceClassification(BertConfig(
    vocab_size=32, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8))
""")
    kernel.run(f"""{SPAWN} --out module
loader = torch.utils.data.DataLoader(data, 32 // world_size, num_workers=1, pin_memory=True)
L.Trainer(accelerator='gpu', devices=world_size, max_epochs=3, logger=False).fit(module, loader)
""")
    assert kernel.value("distance(module)") < 1e-4
    kernel.run(f"""{SPAWN} --gather seen
rows = [dict(input_ids=torch.full((4,), n), labels=n % 2) for n in range(32)]
Trainer(bert, TrainingArguments('out', num_train_epochs=1, report_to=[]), train_dataset=rows).train()
seen = str(bert.device)
""")
    assert kernel.value("seen") == [f"cuda:{n}" for n in range(GPUS)]


def test_a_rank_that_compiled_leaves_by_itself(kernel):
    cell = kernel.run(f"""{SPAWN} --out total --env TORCHINDUCTOR_CACHE_DIR={kernel.folder}
total = torch.compile(lambda x: (x + 1).sum())(torch.ones(3, device=device)).item()
""")
    assert kernel.value("total") == 6
    assert "shutdown" not in cell.text


def test_a_gpu_notebook_runs_unchanged_under_data_parallel_and_is_verified(kernel):
    loop = """
model.to("cuda")
optimizer = torch.optim.SGD(model.parameters(), 0.5)
for step in range(3):
    optimizer.zero_grad()
    F.cross_entropy(model(X.cuda()), Y.cuda()).backward()
    optimizer.step()"""
    assert "Verified" in kernel.run(f"{SPAWN} -n 1 --data-parallel --verify{loop}").text
    kernel.run(f"{SPAWN} -n 1 --data-parallel --out model{loop}")
    assert kernel.value("distance(model)") < 1e-4
