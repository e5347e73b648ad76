"""What needs real ranks: stops that fall anywhere, shards, and runs that meet in a folder."""

import os
import signal

import psutil

from tests.cells import IMPORTS
from tests.kernel import ROOT, eventually

COUNTING = """
total, steps = torch.zeros(1), 0
checkpoint = xla_magic.Checkpoint(folder, total=total)
"""
LOOP = """
for epoch in checkpoint.loop(range(2)):
    for item in checkpoint.loop(DataLoader(range(4), num_workers=workers)):
        total += 1
        steps += 1
        if (epoch, item) == (1, 2):
            wait('item')
    print(item)
    wait('validation')
"""
SETUP = (
    IMPORTS
    + """
folder, workers, slow = 'saves', 0, None
def wait(place):
    if place == slow:
        pathlib.Path(f'at-{rank}').write_text(str(os.getpid()))
        time.sleep(100)
"""
)
SPAWN = "%%xla_spawn -n 2 --ignore same-batches --gather total,steps"


def finishes(kernel, cell=SPAWN + COUNTING + LOOP):
    """Give the count of steps that were left."""
    kernel.run("slow, workers = None, 0")
    text = kernel.run(cell).text
    assert "Resuming from" in text and "Warning" not in text, text
    assert kernel.value("[tensor.item() for tensor in total]") == [8, 8]
    return kernel.value("steps[0]")


def rank_pids(kernel):
    kernel.wait_for("at-0", "at-1")
    return [int(eventually((kernel.folder / f"at-{rank}").read_text)) for rank in range(2)]


def test_a_time_limit_in_a_long_validation_saves_the_last_item(kernel):
    kernel.run(SETUP + "slow = 'validation'")
    kernel.run(f"{SPAWN}{COUNTING}")  # The limit is not to be spent on imports.
    cell = kernel.run(f"{SPAWN} --time-limit 4s{COUNTING}{LOOP}")
    assert "and 4 of 4 items" in cell.text and cell.seconds < 15, cell.text
    assert finishes(kernel) == 4


def test_sigterm_to_ranks_and_their_workers_saves(kernel):
    kernel.run(SETUP + "slow, workers = 'item', 1")
    running = kernel.start(f"{SPAWN} --grace 2{COUNTING}{LOOP}")
    ranks = list(map(psutil.Process, rank_pids(kernel)))
    for process in [*(child for rank in ranks for child in rank.children()), *ranks]:
        process.terminate()
    assert "it resumes from saves/save-000001" in kernel.finish(running).error
    assert finishes(kernel) <= 4


def test_ranks_save_when_their_kernel_is_gone(new_kernel, kernel):
    first = new_kernel()
    first.run(SETUP + "slow = 'validation'")
    first.start(f"{SPAWN} --grace 2{COUNTING}{LOOP}")
    ranks = list(map(psutil.Process, rank_pids(first)))
    kernel.run(SETUP)
    error = kernel.fail(SPAWN + COUNTING + LOOP).error
    assert "is still saving to saves" in error and "%xla_wait 2" in error
    os.kill(first.pid, signal.SIGKILL)
    assert not psutil.wait_procs(ranks, 30)[1]
    assert finishes(kernel) == 4


def test_only_the_loops_cell_is_run_again_in_kept_ranks(kernel):
    kernel.run(SETUP + "slow = 'mistake'")
    kernel.run(f"{SPAWN} --keep{COUNTING}".replace(" --gather total,steps", ""))
    cell = f"{SPAWN} --keep{LOOP}"
    kernel.fail(cell.replace("wait('item')", "1 / 0"))
    finishes(kernel, cell)
    assert "nothing was trained" in kernel.run(cell).text
    assert kernel.value("total[0].item()") == 8


ONE_LOOP = """
seen = []
for _ in Checkpoint('saves', seen=seen).loop(range(length)):
    seen.append(op)"""


def test_items_whose_labels_differ_in_signs_only_have_a_folder_each(notebook):
    cell = f"%%xla_spawn --each op=['*','/'] --out seen{ONE_LOOP}"
    notebook.run("from xla_magic import Checkpoint\nlength = 1")
    notebook.run(cell)
    assert notebook.value("seen") == [["*"], ["/"]]
    first = min(notebook.folder.glob("saves/*"), key=os.path.getmtime)
    first.rename(first.with_name("op=_"))  # Earlier releases named it so.
    notebook.run("length = 2")
    notebook.run(cell.replace("append(op)", "append(2 * op)"))
    assert notebook.value("seen") == [["*", "**"], ["/", "//"]]


def test_items_whose_labels_are_cut_short_have_a_folder_each(notebook):
    notebook.run("from xla_magic import Checkpoint\nlength = 1\nops = [99 * 'a' + n for n in 'bc']")
    notebook.run(f"%%xla_spawn --each op=ops --out seen{ONE_LOOP}")
    assert notebook.value("seen == [[op] for op in ops]")
    assert sorted(os.listdir(notebook.folder / "saves")) == ["item-0", "item-1"]


def test_a_cell_whose_loops_have_all_ended_says_that_it_trained_nothing(notebook):
    cell = """%%xla_spawn
checkpoint = __import__('xla_magic').Checkpoint('saves')
for fold in range({}):
    list(checkpoint.loop('ab'))"""
    assert not notebook.run(cell.format(2))
    assert "nothing was trained" in notebook.run(cell.format(2))[0]
    assert not notebook.run(cell.format(3))


def test_a_helper_from_an_earlier_cell_is_read_in_a_rank(notebook):
    notebook.run("from xla_magic import Checkpoint\nsteps = 0\ndef rate():\n    return 1 / steps")
    cell = "%%xla_spawn\nfor _ in Checkpoint('saves').loop('ab'):\n    steps += 1\n    rate()"
    (warning,) = notebook.run(cell)
    assert "The loop changes `steps`" in warning


def test_a_stop_whose_save_fails_says_that_there_is_none(kernel):
    cell = kernel.run("""%%xla_spawn -n 1 --time-limit 100s
from xla_magic.checkpoint.storage.store import Store
from xla_magic.worker.context import hook
from xla_magic.worker.coordination.orderly_stop import OrderlyStop, StopReason
Store.write_pieces = None
for _ in xla_magic.Checkpoint('saves').loop('ab'):
    hook(OrderlyStop).request(StopReason.TIME_LIMIT)""")
    assert "No checkpoint could be saved" in cell.text


SHARDED = """%%xla_spawn -n 4 --spmd --out compiled,specs,values
import torch_xla.debug.metrics as met, torch_xla.distributed.spmd as xs
def compilations():
    torch_xla.sync(wait=True)
    return (met.metric_data('CompileTime') or [0])[0]
torch.manual_seed(0)
model = nn.Linear(6, 5).to(device)
marked = xs.mark_sharding(model.weight, xs.Mesh(range(4), (2, 2), ('a', 'b')), spec)
optimizer = torch.optim.Adam(model.parameters())
state = {'later': []}
compiled = [compilations()]
checkpoint = xla_magic.Checkpoint('saves', model=model, optimizer=optimizer, state=state, marked=marked)
compiled.append(compilations())
if not state['later']:
    model(torch.ones(2, 6, device=device)).square().sum().backward()
    optimizer.step()
    state['later'] += [model.weight.detach() * 2, torch.ones(2, device=device) * 3]
    compiled = [compilations()]
    checkpoint.save()
    compiled.append(compilations())
tensors = [model.weight, optimizer.state[model.weight]['exp_avg'], model.weight.grad, *state['later']]
specs = [(tensor.device.type, torch_xla._XLAC._get_xla_sharding_spec(tensor)) for tensor in tensors[:4]]
values = [(tensor.device.type, tensor.cpu().tolist()) for tensor in tensors]
"""


def test_under_spmd_shards_are_saved_and_loaded_with_no_compilation(kernel):
    import torch
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    results = []
    for spec in (("a", None), ("a", None), ("a", "b")):
        kernel.run(f"{IMPORTS}spec = {spec}")
        assert "Warning" not in kernel.run(SHARDED).text
        results.append(kernel.value("compiled[1] - compiled[0], specs, values"))
    saved, loaded, on_another_mesh = results
    assert saved == loaded and saved[0] == 0 and all("devices" in spec for _, spec in saved[1])
    assert on_another_mesh[2] == saved[2] and "[2,2]" in on_another_mesh[1][0][1]
    dcp_to_torch_save(kernel.folder / "saves/save-000001", kernel.folder / "all.pt")
    assert torch.load(kernel.folder / "all.pt")["model"]["weight"].tolist() == saved[2][0][1]


BUCKET = f"""
import runpy
bucket = runpy.run_path('{ROOT}/tests/checkpoint/bucket.py')['Bucket']()
env = dict(STORAGE_EMULATOR_HOST=bucket.url, GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT='false')
"""
IN_THE_BUCKET = """%%xla_spawn -n 2 --device cpu --out total
os.environ.update(env)
import fsspec
fsspec.config.conf['gs'] = fsspec.config.conf['gcs'] = dict(token='anon', project='test')
total = torch.zeros(1)
for item in xla_magic.Checkpoint('gs://bucket/run', every=1, keep=1, total=total).loop(range(length)):
    total += 1
"""


def test_gcsfs_errors_lose_no_save(kaggle):
    """The virtual TPU's kernel is in a network namespace with no route out."""
    kaggle.run(f"{IMPORTS}{BUCKET}length = 3\nbucket.faults = [['save-00000[23]/__1', 401, 99]]")
    try:
        text = kaggle.run(IN_THE_BUCKET).text
        assert "could not be written to gs://bucket/run" in text, text
        assert "The last good one is gs://bucket/run/save-000001" in text
        kaggle.run("length, bucket.faults = 5, [['GET .*distcp', 503, 1]]")
        text = kaggle.run(IN_THE_BUCKET).text
        assert "Resuming from gs://bucket/run/save-" in text and "Warning" not in text, text
        assert kaggle.value("total.item(), bucket.faults[0][2]") == (5, 0)
        assert len(kaggle.value("{name.split('/')[1] for name in bucket.objects}")) == 1
    finally:
        kaggle.run("bucket.shutdown()")


def test_sigterm_to_ranks_and_then_their_workers_saves(kernel):
    kernel.run(IMPORTS)
    running = kernel.start("""%%xla_spawn -n 2
for item in xla_magic.Checkpoint('saves').loop(DataLoader(range(99), num_workers=1)):
    pathlib.Path(f'at-{rank}').write_text(str(os.getpid()))
    time.sleep(1)""")
    ranks = list(map(psutil.Process, rank_pids(kernel)))
    for process in [*ranks, *(child for rank in ranks for child in rank.children())]:
        process.terminate()
    assert "it resumes from saves/save-000001" in kernel.finish(running).error
