"""Cells with one planted cause of slowness each, and the same cells after our advice.

In a cell, `«slow‖fast»` stands for the two versions, and `# here` marks the line to blame.
"""

import re
from typing import NamedTuple

from tests.cells import IMPORTS

SETUP = (
    IMPORTS
    + """
X, Y = torch.randn(128, 16), torch.randint(3, (128,))
LENGTH = 200
class Rows(torch.utils.data.Dataset):
    def __init__(self, pause=0, lengths=1):
        self.pause, self.lengths = pause, lengths
    def __len__(self):
        return 64
    def __getitem__(self, index):
        if self.pause: time.sleep(self.pause)
        return {'x': X[index].expand(1 + index // 4 % self.lengths, 16), 'labels': Y[index]}
class Net(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.hidden, self.out = nn.Linear(16, width), nn.Linear(width, 3)
    def forward(self, x, labels):
        return {'loss': F.cross_entropy(self.out(self.hidden(x).tanh()).mean(1), labels)}
def start(device, width=8):
    model = Net(width).to(device)
    return model, torch.optim.SGD(model.parameters(), 0.1), X[:4, None].to(device), Y[:4].to(device)
def finish(loss, optimizer):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if loss.is_xla:
        torch_xla.sync()
"""
)
ADVISED = "[(finding.where, finding.kind, finding.cause) for finding in xla_magic.last_run().profile if finding.fix]"
START = "\nmodel, optimizer, x, y = start(device)\n"
STEP = "    finish(model(x, y)['loss'], optimizer)\n"
BATCH = "    finish(model(**batch)['loss'], optimizer)\n"
TRAINER = """
import transformers
arguments = transformers.TrainingArguments('out', per_device_train_batch_size=4, num_train_epochs=1, report_to=[], save_strategy='no', dataloader_pin_memory=False, train_sampling_strategy='sequential')
transformers.Trainer(Net(), arguments, train_dataset=Rows(«{}‖»)).train();  # here
"""
TEXT_TRAINER = """
from transformers import BertTokenizer, DataCollatorWithPadding, Trainer, TrainingArguments
class Words(Net):
    def forward(self, input_ids, labels):
        return super().forward(input_ids[..., None].expand(-1, -1, 16).float(), labels)
def train(pad_to_multiple_of=None, **options):
    tokenizer = BertTokenizer(model_input_names=['input_ids'])
    collator = DataCollatorWithPadding(tokenizer, pad_to_multiple_of=pad_to_multiple_of)
    rows = [{'input_ids': [1] * n, 'labels': n % 3} for n in range(1, 23)]
    arguments = TrainingArguments('out', per_device_train_batch_size=4, num_train_epochs=1, report_to=[], save_strategy='no', dataloader_pin_memory=False, train_sampling_strategy='sequential', **options)
    Trainer(Words(), arguments, collator, rows).train()
"""
LIGHTNING = """
import lightning as L
class Module(L.LightningModule, Net):
    forward = Net.forward
    def training_step(self, batch, _):
        return self(**batch)['loss']
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
trainer = L.Trainer(accelerator='tpu', max_epochs=1, logger=False, enable_checkpointing=False)
trainer.fit(Module(), DataLoader(Rows(«{}‖»), 4))  # here
"""


class Case(NamedTuple):
    kind: str
    text: str
    flags: str = "-n 1"

    def cell(self, *, is_slow=True):
        return f"%%xla_spawn {self.flags}" + re.sub(
            "«(.*?)‖(.*?)»", r"\1" if is_slow else r"\2", self.text
        )

    @property
    def line(self):
        return next(n for n, text in enumerate(self.cell().splitlines(), 1) if "# here" in text)


CASES = {
    "a slow data set": Case(
        "input",
        f"{START}for batch in MpDeviceLoader(DataLoader(Rows(0.04), 4«‖, num_workers=4»), device):  # here\n{BATCH}",
    ),
    "a slow data set, plain": Case(
        "input",
        f"{START}for batch in DataLoader(Rows(0.02), 4«‖, num_workers=4»):  # here\n{BATCH}",
        "-n 1 --backend torch",
    ),
    "lengths in a loader": Case(
        "shape",
        f"{START}for batch in MpDeviceLoader(DataLoader(Rows(«lengths=16‖»), 4), device):  # here\n{BATCH}",
    ),
    "lengths by hand": Case(
        "shape",
        f"{START}for n in range(1, 14):\n    x = torch.ones(4, «n‖14», 16).to(device)  # here\n{STEP}",
    ),
    "a slice on the device": Case(
        "shape",
        f"{START}long = torch.ones(4, 20, 16).to(device)\nfor n in range(1, 16):\n    x = long[:, :«n‖16»] * 2  # here\n{STEP}",
    ),
    "a baked number": Case(
        "number",
        f"{START}long = torch.ones(20, 4, 1, 16).to(device)\nfor n in range(2, 17):\n    x = long[«n‖torch.tensor([n]).to(device)»].view(4, 1, 16)  # here\n{STEP}",
    ),
    "a changing path": Case(
        "path",
        f"{START}first = x\nfor n in range(1, 16):\n    x = first + 2\n    for k in range(«n‖16»): x = «x.sin()‖torch.where(torch.tensor([k < n]).to(device), x.sin(), x)»  # here\n{STEP}",
    ),
    "shapes in evaluation": Case(
        "shape",
        f"{START}for n in range(1, 14):\n    x = torch.ones(4, «n‖14», 16).to(device)  # here\n    with torch.no_grad(): model(x, y)['loss'].item()\n",
    ),
    "no sync": Case(
        "no sync",
        f"{START}for n in range(9):\n    optimizer.zero_grad()\n    loss = model(x, y)['loss']\n    loss.backward()\n    optimizer.step()«‖; torch_xla.sync()»\n    loss.item()  # here\n",
    ),
    "reads": Case(
        "read",
        "\nmodel, optimizer, x, y = start(device, 4096)\nx = torch.ones(4, LENGTH, 16).to(device)\nfor n in range(16):\n    loss = model(x, y)['loss']\n    «[loss.item() for _ in range(12)]‖xla_magic.log(loss=loss)»  # here\n    finish(loss, optimizer)\n",
    ),
    "a fallback": Case(
        "fallback",
        f"{START}many = torch.rand(1_000_000).to(device)\nfor n in range(14):\n    «torch.unique(many)‖many.max()»  # here\n{STEP}",
    ),
    "work on the host": Case(
        "host", f"{START}for n in range(14):\n    «time.sleep(0.1)‖pass»  # here\n{STEP}"
    ),
    "a slow rank": Case(
        "slow rank",
        f"{START}for n in range(14):\n    time.sleep(«0.2 * rank‖0.1»)  # here\n    model(x, y)['loss'].backward()\n    xm.optimizer_step(optimizer, True)\n",
        "-n 2",
    ),
    "a slow rank under DDP": Case(
        "slow rank",
        f"{START}model = nn.parallel.DistributedDataParallel(model)\nfor n in range(14):\n    time.sleep(«0.1 * rank‖0.05»)  # here\n{STEP}",
        "-n 2 --backend torch",
    ),
}
FRAMEWORK_CASES = {
    "Trainer, lengths": Case("shape", TRAINER.format("lengths=16")),
    "Lightning, a slow data set": Case("input", LIGHTNING.format("0.05")),
}
HEALTHY = {
    **{
        name: CASES[name].cell(is_slow=False)
        for name in ("lengths in a loader", "shapes in evaluation", "reads", "lengths by hand")
    },
    "Adam on two ranks": f"""%%xla_spawn -n 2{START}optimizer = torch.optim.Adam(model.parameters())
for n in range(30):
    loss = model(x, y)['loss']
    loss.backward()
    xm.optimizer_step(optimizer, True)
    loss.item()""",
}
