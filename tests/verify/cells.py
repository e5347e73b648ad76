"""The table of --verify: cells that are right, cells that are wrong, and what is said of each."""

from tests.cells import IMPORTS

NOTEBOOK = f"""{IMPORTS}
import torch_xla.core.functions as xf
from torch.nn.parallel import DistributedDataParallel as DDP
torch.manual_seed(0)
X, Y = torch.randn(48, 6), torch.randint(3, (48,))
def mlp(*middle):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, 3))
def shard(*tensors, size=8):
    data = TensorDataset(*tensors)
    return DataLoader(data, size, sampler=DistributedSampler(data, world_size, rank))
class Outer(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner
    def step(self):
        self.inner.step()
"""
_PARTS = {
    "before": "",
    "model": "mlp().to(device)",
    "optimizer": "torch.optim.SGD(model.parameters(), 0.1)",
    "then": "",
    "batches": "MpDeviceLoader(shard(X, Y), device)",
    "loss": "F.cross_entropy(model(x), y)",
    "step": "xm.optimizer_step(optimizer, barrier=True)",
    "epoch": "",
}
_LOOP = """{before}
model = {model}
optimizer = {optimizer}
{then}
for epoch in range(4):
    for i, (x, y) in enumerate({batches}):
        loss = {loss}
        loss.backward()
        {step}
        {zero}
    {epoch}
"""
_ON_TORCH = {
    "flags": "--backend torch",
    "batches": "shard(X, Y)",
    "model": "DDP(mlp())",
    "step": "optimizer.step()",
}
_ADAM = "torch.optim.AdamW(model.parameters(), 1e-4)"
_CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 0.05)"
CLIP_LATE = f"xm.reduce_gradients(optimizer); {_CLIP}; optimizer.step()"
_STEP = _PARTS["step"]
_WHOLE = "[(X[rank::world_size].to(device), Y[rank::world_size].to(device))]"
_TOWERS = "nn.ModuleDict(dict(image=mlp(), text=mlp())).to(device)"
_CONTRAST = "F.cross_entropy(model.image(x) @ {}(model.text(x.flip(1))).T, torch.arange(len(x), device=device) + rank * len(x))"
_PADDED = "MpDeviceLoader(shard(X, Y.where(X[:, 0] > 0, -100), size=12), device)"
_BY_HAND = "((mine[i:i + 8], labels[i:i + 8]) for i in range(0, len(mine), 8))"
_MINE = "mine, labels = X.to(device).chunk(world_size)[rank], Y.to(device).chunk(world_size)[rank]"
_STEP_LR = "scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)"
_NOISE = "F.mse_loss(model(x + (noise := torch.randn_like(x))), noise[:, :3])"


def loop(flags="", zero="optimizer.zero_grad()", **parts):
    return f"%%xla_spawn --verify {flags}\n" + _LOOP.format(**_PARTS | parts, zero=zero)


def on_torch(**parts):
    return loop(**_ON_TORCH | parts)


def on_spmd(**parts):
    before = (
        "import torch_xla.distributed.spmd as xs; mesh = xs.Mesh(np.arange(2), (2,), ('data',))"
    )
    batches = "MpDeviceLoader(DataLoader(TensorDataset(X, Y), 16, True), device, input_sharding=xs.ShardingSpec(mesh, ('data', None)))"
    return loop(
        **{"flags": "--spmd", "before": before, "batches": batches, "step": "optimizer.step()"}
        | parts
    )


def for_one_gpu(**parts):
    batches = "((x.cuda(), y.to('cuda')) for x, y in DataLoader(TensorDataset(X, Y), 16, True))"
    model = "mlp(nn.BatchNorm1d(8), nn.Dropout()).cuda()"
    step = f"{_CLIP}; optimizer.step(); torch.cuda.synchronize()"
    return loop(
        **{"flags": "--data-parallel", "model": model, "batches": batches, "step": step} | parts
    )


def accelerate(flags="", scheduler="", **parts):
    then = f"""from accelerate import Accelerator
accelerator, loader = Accelerator(), DataLoader(TensorDataset(X, Y), 4, True)
scheduler = {scheduler or "torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 4 * len(loader))"}
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)"""
    step = (
        "accelerator.clip_grad_norm_(model.parameters(), 0.05); optimizer.step(); scheduler.step()"
    )
    return loop(
        flags, **{"model": "mlp()", "then": then, "batches": "loader", "step": step} | parts
    )


def lightning(loss="F.cross_entropy(self.net(x), y)", options="accelerator='tpu', devices=2"):
    return f"""%%xla_spawn --verify
import lightning as L
class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp(nn.Dropout())
    def training_step(self, batch):
        x, y = batch
        return {loss}
    def validation_step(self, batch):
        self.net(batch[0])
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01)
trainer = L.Trainer({options}, max_epochs=4, logger=False, enable_checkpointing=False, accumulate_grad_batches=2)
trainer.fit(Module(), DataLoader(TensorDataset(X, Y), 8, True), DataLoader(TensorDataset(X[:8], Y[:8]), 4))
"""


TRAINER = """%%xla_spawn --verify
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
config = LlamaConfig(vocab_size=32, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, attention_dropout=0.1)
texts = torch.randint(32, (64, 6))
rows = [{'input_ids': text, 'labels': text.where(torch.arange(6) <= 1 + n % 5, -100)} for n, text in enumerate(texts)]
arguments = TrainingArguments('out', per_device_train_batch_size=4, gradient_accumulation_steps=2, warmup_steps=1, report_to=[])
Trainer(LlamaForCausalLM(config), arguments, train_dataset=rows).train()
"""

CLASSIFIER = """%%xla_spawn --verify
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
config = BertConfig(vocab_size=32, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
rows = [{'input_ids': torch.randint(1, 32, (4,)), 'labels': n % 2} for n in range(48)]
Trainer(BertForSequenceClassification(config), TrainingArguments('out', report_to=[]), train_dataset=rows).train()
"""


# fmt: off
RIGHT = {
    "plain": loop(),
    "dropout, batch norm and a frozen layer": loop(model="mlp(nn.BatchNorm1d(8), nn.Dropout()).to(device)", optimizer=_ADAM, then="model[-1].requires_grad_(False)"),
    "a scaled rate with a schedule, and clipping after averaging": loop(optimizer="torch.optim.SGD(model.parameters(), 0.1 * world_size, 0.9)", then=_STEP_LR, step=f"{CLIP_LATE}; scheduler.step()"),
    "accumulation, and weights from rank 0": loop(before="torch.manual_seed(rank)", then="xm.broadcast_master_param(model)", loss="F.cross_entropy(model(x), y) / 2", step=f"if i % 2 == 0: continue\n        {_STEP}"),
    "two optimizers": loop(optimizer="torch.optim.SGD(model[0].parameters(), 0.1)", then="second = torch.optim.Adam(model[2].parameters())", step=f"{_STEP}; xm.optimizer_step(second)", zero="model.zero_grad()"),
    "the whole shard, after xmp.spawn": loop(before="import torch_xla.distributed.xla_multiprocessing as xmp; xmp.spawn(int, nprocs=2)", batches=_WHOLE),
    "batches cut by hand": loop(then=_MINE, batches=_BY_HAND),
    "random rows": loop(then="torch.manual_seed(rank)", batches="[(X[rows].to(device), Y[rows].to(device)) for rows in [torch.randint(48, (8,))]]"),
    "autocast": loop(model="mlp().to('xla')", loss="torch.autocast('xla', torch.bfloat16)(lambda: F.cross_entropy(model(x), y))()"),
    "a gather with gradients": loop(model=_TOWERS, loss="world_size * F.cross_entropy(xf.all_gather(model.image(x)) @ xf.all_gather(model.text(x.flip(1))).T, torch.arange(world_size * len(x), device=device))"),
    "tokens counted over all ranks": loop(batches=_PADDED, loss="F.cross_entropy(model(x), y, reduction='sum') / (xm.all_reduce('sum', (y >= 0).sum()) / world_size)"),
    "diffusion noise": loop(then="torch_xla.manual_seed(rank)", loss=_NOISE.replace("x + ", "x + torch.randint(9, (len(x), 1), device=device) * ")),
    "a VAE's noise": on_torch(then="torch.manual_seed(rank)", loss="F.cross_entropy(torch.distributions.Normal(model(x), 1).rsample(), y)"),
    "DDP on XLA": loop(before="dist.init_process_group('xla', init_method='xla://')", then="model = DDP(model, gradient_as_bucket_view=True)", step="optimizer.step()"),
    "SPMD": on_spmd(then="xs.mark_sharding(model[0].weight, mesh, ('data', None))"),
    "FSDPv2": on_spmd(then="from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel as FSDP; model = FSDP(model, mesh=xs.Mesh(np.arange(2), (2,), ('fsdp',)))"),
    "one GPU's cell": for_one_gpu(),
    "one GPU's slices under autocast": for_one_gpu(then="mine, labels = X.cuda(), Y.cuda()", batches=_BY_HAND, loss="torch.autocast('cuda')(lambda: F.cross_entropy(model(x), y))()"),
    "DDP with clipping, and a schedule by the loader's length": on_torch(then="scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 4 * len(shard(X, Y)))", step=f"{_CLIP}; optimizer.step(); scheduler.step()"),
    "split batches, single rows and many slices": on_torch(then=f"{_MINE}; [X[:1] for _ in range(800)]", batches="zip(mine.split(8), labels.split(8))", loss="F.cross_entropy(model(x * X[0]), y)"),
    "an optimizer within another, and frozen statistics": on_torch(model="mlp(nn.BatchNorm1d(8).eval())", then="model[0].bias.data.normal_(); model = DDP(model); optimizer = Outer(optimizer)"),
    "a steep schedule by world_size": on_torch(then="scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 6 // world_size)", step="optimizer.step(); scheduler.step()"),
    "a batch cut in the loop": on_torch(batches="DataLoader(TensorDataset(X, Y), 16, True)", loss="F.cross_entropy(model(x[rank::world_size]), y[rank::world_size])"),
    "a data set for each rank": on_torch(batches="DataLoader(TensorDataset(X[rank::world_size], Y[rank::world_size]), 8, True)"),
    "validation on rank 0": on_torch(batches="shard(X, Y, size=16)", epoch="if rank == 0: [model.module(x) for x, in DataLoader(TensorDataset(X[:24]), 8)]"),
    "torch's gather with gradients": on_torch(before="import torch.distributed.nn", loss="F.cross_entropy((z := model(x)) @ torch.cat(dist.nn.all_gather(z.cos())).T, torch.arange(len(x)) + rank * len(x))"),
    "a sparse embedding": on_torch(model="DDP(nn.Embedding(3, 3, sparse=True))", optimizer="torch.optim.SparseAdam(model.parameters())", loss="F.mse_loss(model(y), x[:, :3])"),
    "attention": on_torch(model="DDP(nn.TransformerEncoderLayer(6, 2, 8, batch_first=True))", loss="F.cross_entropy(model(torch.stack([x, x.cos()], 1))[:, 0], y)"),
    "an LSTM": on_torch(model="DDP(nn.LSTM(6, 3, 2, dropout=0.5))", loss="F.cross_entropy(model(x[None])[0][0], y)"),
}
RIGHT_WITH_FRAMEWORKS = {
    "Accelerate": accelerate(),
    "Lightning": lightning(),
    "Accelerate with a warm-up": accelerate(scheduler="torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3)"),
    "the Trainer": TRAINER,
    "the Trainer with a model that takes its own mean": CLASSIFIER,
}
WRONG = {
    "clipping before averaging": (loop(step=f"{_CLIP}; {_STEP}"), r"step 1: the gradient of `model.0.weight`.*xm.reduce_gradients"),
    "no averaging": (loop(step="optimizer.step()"), r"step 1.*gradient of `model.0.weight`.*its own gradient.*xm.optimizer_step"),
    "clipping and no averaging": (loop(step=f"{_CLIP}; optimizer.step()"), r"\A(?!.*xm.optimizer_step).*rank 1 differs.*xm.reduce_gradients\(optimizer\); clip"),
    "labels from 1": (loop(loss="F.cross_entropy(model(x), y + 1)"), r"Target 3 is out of bounds.*line 8|line 8.*Target 3 is out of bounds"),
    "an index past the embedding": (loop(model="nn.Embedding(2, 3).to(device)", loss="F.mse_loss(model(y), x[:, :3])"), r"index out of range"),
    "a gather with no gradient": (loop(model=_TOWERS, loss=_CONTRAST.format("xm.all_gather")), r"`model.text.0.weight`.*no gradient.*functions.all_gather"),
    "no gather": (loop(model=_TOWERS, loss=_CONTRAST.format("").replace(" + rank * len(x)", "")), r"compare samples across ranks"),
    "a loss divided by world_size": (loop(loss="F.cross_entropy(model(x), y) / world_size"), r"0.5 times.*not divided by world_size"),
    "a summed loss": (loop(loss="F.cross_entropy(model(x), y, reduction='sum')"), r"0.5 times.*mean"),
    "summed gradients": (loop(step="xm.all_reduce('sum', [p.grad for p in model.parameters()]); optimizer.step()"), r" 2 times"),
    "unequal tokens": (loop(batches=_PADDED), r"unequal numbers of\stokens"),
    "XLA_USE_BF16": (loop(before="pass; os.environ['XLA_USE_BF16'] = '1'", optimizer=_ADAM), r"step 1: the update of.*rounds it away.*autocast"),
    "bfloat16 weights": (loop(model="mlp().bfloat16().to(device)", optimizer=_ADAM, loss="F.cross_entropy(model(x.bfloat16()), y)"), r"the update of.*rounds it away"),
    "a fault in batches cut by hand": (loop(then=_MINE, batches=_BY_HAND, loss="F.cross_entropy(model(x), y) / world_size"), r"0.5 times"),
    "a seed for each rank's model": (loop(before="torch.manual_seed(rank)"), r"in the weights of.*broadcast_master_param"),
    "a scheduler on rank 0": (on_torch(then=_STEP_LR, step="optimizer.step(); rank == 0 and scheduler.step()"), r"step 2.*in the rate"),
    "a scheduler stepped for each rank": (on_torch(then=_STEP_LR, step="optimizer.step(); [scheduler.step() for _ in range(world_size)]"), r"step 2: the rate is 0.025 on the ranks and 0.05"),
    "a fault in a model made on the device": (loop(model="nn.Linear(6, 3, device=device)", loss="F.cross_entropy(model(x), y) / world_size"), r"step 2.*0.5 times"),
    "other parameters on each rank": (on_torch(model="mlp()", then="model[0].requires_grad_(rank == 0)"), r"differ in their steps, or in the parameters"),
    "no DDP": (on_torch(model="mlp()"), r"its own gradient"),
    "a fault beside dropout and BatchNorm": (on_torch(model="DDP(mlp(nn.BatchNorm1d(8), nn.Dropout()))", loss="F.cross_entropy(model(x), y) * world_size"), r" 2 times"),
    "a fault beside noise": (on_torch(loss=f"{_NOISE} / world_size"), r"0.5 times"),
    "a fault beside NumPy's draws": (on_torch(then="rng = np.random.default_rng(rank)", batches="((X[rows], Y[rows]) for rows in [rng.choice(48, 8)])", loss="F.cross_entropy(model(x), y) * np.random.uniform(1, 2) / world_size"), r"step 1.*0.5 times"),
    "labels from 1 in one GPU's cell": (for_one_gpu(loss="F.cross_entropy(model(x), y + 1)"), r"Target 3 is out of bounds"),
    "labels from 1 under SPMD": (on_spmd(loss="F.cross_entropy(model(x), y + 1)"), r"Target 3 is out of bounds"),
}
WRONG_WITH_FRAMEWORKS = {
    "a prepared ReduceLROnPlateau": (accelerate(scheduler="torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)", step="optimizer.step()", epoch="scheduler.step(1 / (1 + epoch))"), r"ReduceLROnPlateau once for each rank"),
    "Lightning with a divided loss": (lightning("F.cross_entropy(self.net(x), y) / world_size"), r"`Module.net.0.weight`.*0.5 times"),
}
UNTOLD = {
    "a sum over a fixed batch size": (on_torch(loss="F.cross_entropy(model(x), y, reduction='sum') / 8"), r"fixed batch size, 8. Divide by len"),
    "random rows of the batch": (on_torch(loss="((z := model(x)) * z[torch.randint(len(z), (len(z),))]).mean()"), r"random numbers that could not be repeated \(line 8.*the ranks with each other, the updates and the rates"),
    "a random order": (on_torch(loss="((z := model(x)) * z.flip(0) * torch.randperm(len(z))[:, None]).mean()"), r"random numbers that could not be repeated"),
    "gradients that are not finite": (on_torch(loss="model(x).sum() / 0"), r"not finite"),
    "a collective that takes no host tensor": (loop(then="xm.all_to_all(torch.ones(2).to(device), 0, 0, world_size)"), r"raised the error below"),
    "NumPy's noise": (on_torch(then="_rng = np.random.default_rng(rank)", loss="F.mse_loss(model(x), torch.tensor(_rng.random((len(x), 3))).float())"), r"from NumPy or Python"),
    "noise from a generator in a dict": (on_torch(then="noise = dict(rng=np.random.default_rng(rank))", loss="F.mse_loss(model(x), torch.tensor(noise['rng'].random((len(x), 3))).float())"), r"from NumPy or Python"),
    "noise from a generator in a closure": (on_torch(then="noise = (lambda rng: lambda n: rng.random((n, 3)))(np.random.default_rng(rank))", loss="F.mse_loss(model(x), torch.tensor(noise(len(x))).float())"), r"from NumPy or Python"),
    "data that cannot be joined": (on_torch(batches="[(torch.tensor(X.numpy()[8 * rank:][:8]), torch.tensor(Y.numpy()[8 * rank:][:8]))]"), r"data could not be joined"),
    "a fixed batch size": (on_torch(loss="F.cross_entropy(model(x.view(8, 6)), y)"), r"raised the error below.*line 8"),
    "no optimizer": ("%%xla_spawn --verify\nprint(X.sum())", r"no optimizer took a step"),
    "endless inference": ("%%xla_spawn --verify\nfor batch in DataLoader(range(10**9)): pass", r"no optimizer took a step"),
    "too large": (on_torch(flags="--backend torch").replace("--verify", "--verify 1000000000000"), r"would need .* fewer steps"),
    "FSDP": (loop(before="from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel as FSDP", model="FSDP(mlp().to(device))", step="optimizer.step()"), r"only shards"),
}
# fmt: on
