"""A training cell that uses every source of randomness, and that kills itself where it is told to."""

from tests.cells import IMPORTS

SETUP = (
    IMPORTS
    + """
import random, signal
from tqdm import tqdm
class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 48
    def __getitem__(self, index):
        return torch.rand(4) + random.random() + index / 48
def digest(model):
    return [value.cpu().tolist() for value in model.state_dict().values()]
kill, workers, pause = None, 0, 0
"""
)

BODY = """
torch.manual_seed(0), random.seed(rank), np.random.seed(rank)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1)).to(device)
{wrap}
optimizer = torch.optim.AdamW(model.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
sampler = DistributedSampler(Noisy(), world_size, rank)
loader = DataLoader(sampler.dataset, 12 // world_size, sampler=sampler, num_workers=workers)
checkpoint = xla_magic.Checkpoint(folder, every={every}, model=model, optimizer=optimizer, scheduler=scheduler)
steps = 0
for epoch in checkpoint.loop(range(3)):
    sampler.set_epoch(epoch)
    for x in {batches}:
        if steps == kill:
            checkpoint._saver.wait()  # tests/soak.py kills during a save.
            os.kill(os.getpid(), signal.SIGKILL)
        steps += 1
        optimizer.zero_grad()
        loss = (model(x.to(device)) * np.random.rand()).square().mean()
        loss.backward()
        {step}
        xla_magic.log(loss=loss)
        if pause and epoch == 1:
            pathlib.Path(f'at-{{rank}}').write_text(str(os.getpid()))
            time.sleep(pause)
    scheduler.step()
    xla_magic.log(epoch=epoch)
weights = digest(model)
"""


def training(
    flags="-n 2",
    batches="checkpoint.loop(MpDeviceLoader(loader, device))",
    step="xm.optimizer_step(optimizer)",
    wrap="",
    every=1,
):
    body = BODY.format(batches=batches, step=step, wrap=wrap, every=every)
    return f"%%xla_spawn --gather weights {flags}{body}"
