import functools
import os
import signal
import socket
import subprocess
import sys

import pytest

from tests.cells import RANKS
from tests.checkpoint import cells
from tests.checkpoint.cells import SETUP
from tests.kernel import eventually

training = functools.partial(cells.training, every=3)
"""So `kill = 6` comes just after a save, in the middle of an epoch."""
PLAIN = {"batches": "checkpoint.loop(loader)", "step": "optimizer.step()"}
SYNCED = "optimizer.step(); torch_xla.sync()"
DDP = "model = nn.parallel.DistributedDataParallel(model)"
FSDP = """from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel
model = XlaFullyShardedDataParallel(model)"""
SPMD = """import torch_xla.distributed.spmd as xs
xs.mark_sharding(model[0].weight, xs.Mesh([0, 1], (2,), ('a',)), ('a', None))"""
WITH_DDP = training("-n 2 --backend torch", wrap=DDP, **PLAIN)
_results = {}


def uninterrupted(kernel, cell):
    """Give the weights and curves of a run with no stop. Each cell makes that run only once."""
    kernel.run(SETUP + "folder = 'whole'\ntorch.manual_seed(0)  # It seeds the ranks' devices.")
    if cell not in _results:
        assert "Warning" not in kernel.run(cell).text
        _results[cell] = kernel.value(f"weights, {RANKS}[0].metrics")
    kernel.run("folder = 'cut'")
    return _results[cell]


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param(training(), id="MpDeviceLoader inside", marks=pytest.mark.stacks),
        pytest.param(
            training("-n 2", "tqdm(checkpoint.loop(MpDeviceLoader(loader, device)))").replace(
                "num_workers=workers", "num_workers=2"
            ),
            id="workers",
        ),
        pytest.param(
            training(batches="checkpoint.loop(enumerate(MpDeviceLoader(loader, device)))").replace(
                "for x in", "for _, x in"
            ),
            id="enumerate",
        ),
        pytest.param(WITH_DDP, id="DDP"),
        pytest.param(training(batches=PLAIN["batches"], step=SYNCED, wrap=FSDP), id="FSDP"),
        pytest.param(training("-n 2 --spmd", PLAIN["batches"], SYNCED, SPMD), id="SPMD"),
    ],
)
def test_a_killed_run_ends_with_the_same_weights_and_curves(kernel, cell):
    expected = uninterrupted(kernel, cell)
    kernel.run("kill = 6")
    kernel.fail(cell)
    kernel.run("kill = None")
    last = kernel.run(cell).text
    assert "Resuming from cut/save-" in last and "Warning" not in last
    assert kernel.value(f"weights, {RANKS}[0].metrics") == expected


def test_on_a_tpu_with_a_retry(kaggle):
    cell = training("-n 2 --retries 1", every="3, resume=False")
    expected = uninterrupted(kaggle, cell)
    kaggle.run("kill = 7")
    assert "Resuming from" in kaggle.run(cell).text
    assert kaggle.value(f"weights, {RANKS}[0].metrics") == expected


def test_an_ordinary_cell_goes_on_with_the_devices_random_numbers(kernel):
    kernel.run(f"""{SETUP}
def train(folder, steps):
    torch_xla.manual_seed(0)
    total = torch.zeros(2).to('xla')
    for _ in xla_magic.Checkpoint(folder, total=total).loop(range(steps)):
        total += torch.rand(2, device='xla')
        torch_xla.sync()
    return total.tolist()
train('cut', 1)""")
    assert kernel.value("train('cut', 2) == train('whole', 2)")


def test_another_number_of_ranks(kernel):
    kernel.run(SETUP + "folder, kill = 'cut', 6")
    kernel.fail(WITH_DDP)
    kernel.run("kill = None")
    text = kernel.run(training("-n 3 --backend torch --out steps", wrap=DDP, **PLAIN)).text
    assert "from 2 ranks and this run has 3" in text
    assert kernel.value("steps, weights[0] == weights[2]") == (6, True)
    kernel.run("folder = 'own'")
    kernel.run(training("-n 2 --backend torch", **PLAIN))
    assert "weights of its own" in kernel.fail(training("-n 1 --backend torch", **PLAIN)).error


@pytest.mark.parametrize("how", ["time limit", "interrupt", "SIGTERM"])
def test_the_ranks_save_and_stop(kernel, how):
    options = {"wrap": DDP, "every": "'1h'", **PLAIN}
    cell = training("-n 2 --backend torch --out steps", **options)
    expected = uninterrupted(kernel, WITH_DDP)
    # The limit is not to be spent on imports.
    kernel.run("%%xla_spawn -n 1 --backend torch\ntorch.optim.SGD;")
    limit = "--time-limit 10s" if how == "time limit" else ""
    # Four pauses outlast the time limit, however soon the ranks start.
    kernel.run(f"pause = {2.6 if limit else 1.5}")
    running = kernel.start(cell.replace("-n 2", f"-n 2 {limit}"))
    kernel.wait_for("at-0", "at-1")
    if how == "interrupt":
        kernel.interrupt()
    elif how == "SIGTERM":
        os.kill(int(eventually((kernel.folder / "at-1").read_text)), signal.SIGTERM)
    ended = kernel.finish(running)
    names = {"time limit": None, "interrupt": "KeyboardInterrupt", "SIGTERM": "SpawnError"}
    assert ended.error_name == names[how], ended.error
    assert "run the cell again: it resumes from cut/save-000001" in ended.text + ended.error
    assert kernel.value("'steps' in globals()") == (how == "time limit")
    kernel.run("pause = 0")
    kernel.run(cell)
    assert kernel.value(f"weights, {RANKS}[0].metrics") == expected
    assert kernel.value("steps") < 8


def test_ranks_with_unequal_loops_and_items_of_each(kernel):
    cell = """%%xla_spawn -n 3 --backend torch --each fold=range(2) --gather seen
import torch.distributed as dist
seen = []
checkpoint = xla_magic.Checkpoint('folds', every=2, seen=seen)
for epoch in checkpoint.loop(range(2)):
    for item in checkpoint.loop(range(2 + 3 * rank)):
        assert not (fails and (fold, epoch, item) == (1, 1, 6))
        if item == 7:
            break
        seen.append(fold)
    dist.barrier()
"""
    kernel.run("fails = True")
    kernel.fail(cell)
    kernel.run("fails = False")
    assert "Resuming from folds/fold=1/" in kernel.run(cell).text
    assert kernel.value("seen") == [[[fold] * count for count in (4, 10, 14)] for fold in (0, 1)]


def test_a_save_on_one_rank_alone_is_reported(kernel):
    cell = "%%xla_spawn -n 2\nkept = xla_magic.Checkpoint('one')\nif rank == 0:\n    kept.save()"
    assert "wait in Checkpoint" in kernel.fail(cell).error


def test_a_remote_store(kernel, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (tmp_path / "store").mkdir()
    command = [sys.executable, "-m", "pyftpdlib", "-i127.0.0.1", f"-p{port}", "-w", "-dstore"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL) as server:
        try:
            expected = uninterrupted(kernel, WITH_DDP)
            kernel.run(f"folder, kill = 'ftp://anonymous:x@127.0.0.1:{port}/run', 6")
            kernel.fail(WITH_DDP)
            kernel.run("kill = None")
            text = kernel.run(WITH_DDP).text
        finally:
            server.kill()
    assert "Resuming from ftp://" in text and "Warning" not in text
    assert kernel.value(f"weights, {RANKS}[0].metrics") == expected
    assert len(list(tmp_path.glob("store/run/*/.metadata"))) == 2
