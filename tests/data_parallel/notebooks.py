"""Notebooks as people write them for one GPU. Each is a cell that sets up, and one that runs.

They know nothing of xla_magic. Random numbers are drawn on the host, where both runs get the same.
"""

from typing import NamedTuple


class Notebook(NamedTuple):
    setup: str
    cell: str
    models: str = "model"
    batch: int = 24
    """No layer is this wide, so the number marks a tensor that has a whole batch."""


IMPORTS = """
import copy, random
import numpy as np, pandas as pd, torch, torch.nn as nn, torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.cuda.manual_seed_all(seed)
    torch.backends.cudnn.deterministic = True

seed_everything(0)
"""

IMAGES = Notebook(
    """
import timm, torchmetrics
from torchvision.transforms import v2

class CFG:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    epochs, lr, batch_size, patience, amp = 4, 1e-4, 24, 1, False

class Pictures(Dataset):
    def __init__(self, count, transform=None):
        self.labels = torch.arange(count) % 3
        self.images = torch.randn(count, 3, 8, 8) + self.labels.view(-1, 1, 1, 1)
        self.transform = transform
    def __len__(self):
        return len(self.labels)
    def __getitem__(self, index):
        image = self.images[index]
        return self.transform(image) if self.transform else image, self.labels[index]

@torch.no_grad()
def predict(model, loader, device=CFG.device):
    model.eval()
    return torch.cat([model(x.to(device)).softmax(1).cpu() for x, _ in loader])

train = Pictures(24, v2.Compose([v2.RandomHorizontalFlip(), v2.RandomCrop(8, padding=1)]))
valid = Pictures(24)
train_loader = DataLoader(train, CFG.batch_size, shuffle=True, pin_memory=True)
valid_loader = DataLoader(valid, CFG.batch_size)
""",
    """
model = timm.create_model("resnet18", num_classes=3, channels=(8, 8, 16, 16)).to(CFG.device)
ema = timm.utils.ModelEmaV2(model, decay=0.5)
optimizer = torch.optim.SGD(model.parameters(), CFG.lr)
scaler = torch.amp.GradScaler(enabled=CFG.amp)
criterion = nn.CrossEntropyLoss(label_smoothing=0.1)
accuracy = torchmetrics.Accuracy("multiclass", num_classes=3).to(CFG.device)
best, waited = -1, 0
for epoch in range(CFG.epochs):
    model.train()
    for x, y in train_loader:
        x, y = x.to(CFG.device, non_blocking=True), y.to(CFG.device, non_blocking=True)
        with torch.autocast("cuda", dtype=torch.float16, enabled=CFG.amp):
            loss = criterion(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        ema.update(model)
    accuracy.reset()
    accuracy.update(predict(ema.module, valid_loader).to(CFG.device), valid.labels.to(CFG.device))
    score = accuracy.compute().item()
    print(f"epoch {epoch}: loss {loss.item():.5f}, accuracy {score:.5f}")
    if score > best + 0.2:
        best, waited = score, 0
        torch.save(ema.module.state_dict(), "best.pt")
    elif (waited := waited + 1) >= CFG.patience:
        break
    torch.cuda.empty_cache()
model.load_state_dict(torch.load("best.pt", map_location=CFG.device))
pd.DataFrame(predict(model, valid_loader).numpy()).to_csv("submission.csv", index=False)
""",
    "model,ema",
)

TEXT = Notebook(
    """
from transformers import BatchEncoding, DistilBertConfig, DistilBertForSequenceClassification
from transformers import get_linear_schedule_with_warmup

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
sizes = dict(vocab_size=50, dim=16, hidden_dim=32, n_layers=1, n_heads=2, max_position_embeddings=7)
off = dict(dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0)
model = DistilBertForSequenceClassification(DistilBertConfig(**sizes, **off))
model.to(DEVICE)
rows = [
    {"input_ids": torch.randint(1, 50, (7,)), "attention_mask": (torch.arange(7) < 3 + n % 4).long(),
     "labels": torch.tensor(n % 2)}
    for n in range(72)
]
loader = DataLoader(rows, 24, shuffle=True,
                    collate_fn=lambda rows: BatchEncoding(torch.utils.data.default_collate(rows)))
optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-6)
""",
    """
schedule = get_linear_schedule_with_warmup(optimizer, 0, 4)
model.train()
for batch in loader:
    loss = model(**batch.to(DEVICE)).loss
    loss.backward()
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
    print(f"loss {loss.item():.5f}")
""",
)

CONTRASTIVE = Notebook(
    """
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
pairs = DataLoader(TensorDataset(torch.randn(82, 10), torch.randn(82, 14)), 24, shuffle=True)
left = nn.Sequential(nn.Linear(10, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 8)).to(device)
right = nn.Linear(14, 8).to(device)
temperature = nn.Parameter(torch.ones(1, device=device))
optimizer = torch.optim.SGD([*left.parameters(), *right.parameters(), temperature], 0.1)
""",
    """
for a, b in pairs:
    logits = F.normalize(left(a.to(device))) @ F.normalize(right(b.to(device))).T * temperature
    target = torch.arange(len(a), device=device)
    loss = F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"loss {loss:.5f}, temperature {temperature.item():.5f}")
""",
    "left,right",
)

GAN = Notebook(
    """
use_cuda = torch.cuda.is_available()
G = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 10))
D = nn.Sequential(nn.Linear(10, 16), nn.LeakyReLU(0.2), nn.Linear(16, 1))
loader = DataLoader(torch.randn(96, 10) + 2, 24, shuffle=True)
""",
    """
if use_cuda:
    G, D = G.cuda(), D.cuda()
G, D = nn.DataParallel(G), nn.DataParallel(D)
opt_g, opt_d = (torch.optim.Adam(net.parameters(), 1e-3, betas=(0.5, 0.999)) for net in (G, D))
bce = nn.BCEWithLogitsLoss()
for real in loader:
    noise, ones = torch.randn(len(real), 4), torch.ones(len(real), 1)
    if use_cuda:
        real, noise, ones = real.cuda(), noise.cuda(), ones.cuda()
    fake = G(noise)
    loss_d = bce(D(real), ones) + bce(D(fake.detach()), 1 - ones)
    opt_d.zero_grad()
    loss_d.backward()
    opt_d.step()
    loss_g = bce(D(fake), ones)
    opt_g.zero_grad()
    loss_g.backward()
    opt_g.step()
    print(f"D {loss_d.item():.5f} G {loss_g.item():.5f}")
""",
    "G,D",
)

DIFFUSION = Notebook(
    """
def get_device():
    if torch.cuda.is_available():
        return "cuda"
    return "cpu"

config = {"device": get_device(), "steps": 50}
betas = torch.linspace(1e-4, 0.02, config["steps"]).to(config["device"])
alpha_bar = torch.cumprod(1 - betas, 0)

class Denoiser(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.device = device
        self.first, self.last = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 1, 3, padding=1)
    def forward(self, x, t):
        waves = torch.sin(t[:, None] / torch.arange(1, 9, device=self.device))
        return self.last(F.silu(self.first(x) + waves[:, :, None, None]))

class EMA:
    def __init__(self, model):
        self.shadow = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    def state_dict(self):
        return self.shadow
    def update(self, model):
        for name, weight in model.named_parameters():
            self.shadow[name].lerp_(weight.detach(), 0.1)

model = Denoiser(config["device"]).to(config["device"])
ema = EMA(model)
loader = DataLoader(torch.randn(72, 1, 5, 5), 24)
""",
    """
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
for x in loader:
    x = x.to(config["device"])
    t = torch.randint(config["steps"], (len(x),)).to(x.device)
    noise = torch.randn(x.shape).to(x.device)
    kept = alpha_bar[t].view(-1, 1, 1, 1)
    loss = F.mse_loss(model(kept.sqrt() * x + (1 - kept).sqrt() * noise, t), noise)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    ema.update(model)
print(f"loss {loss.item():.5f}")
torch.save(ema.shadow, "ema.pt")
""",
    "model,ema",
)

TABULAR = Notebook(
    """
from dataclasses import dataclass

@dataclass(frozen=True)
class Config:
    batch_size: int = 24
    device: str = "cuda" if torch.cuda.is_available() else "cpu"

class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(11, 4) for _ in range(2))
        self.head = nn.Sequential(nn.Linear(13, 16), nn.ReLU(), nn.Linear(16, 1))
    def forward(self, categories, numbers):
        embedded = [table(categories[:, n]) for n, table in enumerate(self.embeddings)]
        return self.head(torch.cat([*embedded, numbers], 1)).squeeze(1)

cfg = Config()
categories, numbers = torch.randint(11, (120, 2), device=cfg.device), torch.randn(120, 5).to(cfg.device)
target = numbers.sum(1)
""",
    """
model = Tabular().to(Config().device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
for epoch in range(2):
    order = torch.randperm(len(target)).to(cfg.device)
    for start in range(0, len(target), cfg.batch_size):
        rows = order[start : start + cfg.batch_size]
        loss = F.mse_loss(model(categories[rows], numbers=numbers[rows]), target[rows])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: {loss.item():.5f}")
""",
)

ACCUMULATION = Notebook(
    """
import argparse
args = argparse.Namespace(accumulate=3, device="cuda" if torch.cuda.is_available() else "cpu")
loader = DataLoader(TensorDataset(torch.randn(216, 10), torch.arange(216) % 3), 24, num_workers=1)
criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0, 3.0]).to(args.device))
""",
    """
model = nn.Sequential(nn.Linear(10, 16), nn.GELU(), nn.Linear(16, 3)).to(args.device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
total = 0
for step, (x, y) in enumerate(loader, 1):
    loss = criterion(model(x.to(args.device)), y.to(args.device)) / args.accumulate
    loss.backward()
    total += loss.item()
    if step % args.accumulate == 0:
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
print(f"loss {total:.5f}")
""",
)

INFERENCE = Notebook(
    """
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(36, 5))
torch.save(model.state_dict(), "trained.pt")
images = np.random.rand(106, 1, 5, 5).astype("float32")
""",
    """
model.load_state_dict(torch.load("trained.pt", map_location=device))
model.to(device).eval()
scores = []
with torch.inference_mode():
    for start in range(0, len(images), 24):
        x = torch.from_numpy(images[start : start + 24]).to(device)
        scores.append(model(x).softmax(1).cpu().numpy())
pd.DataFrame(np.concatenate(scores)).to_csv("submission.csv", index=False)
print(f"mean {np.concatenate(scores)[:, 0].mean():.5f}")
""",
)

NOTEBOOKS = {
    "images": IMAGES,
    "text": TEXT,
    "contrastive": CONTRASTIVE,
    "gan": GAN,
    "diffusion": DIFFUSION,
    "tabular": TABULAR,
    "accumulation": ACCUMULATION,
    "inference": INFERENCE,
}
