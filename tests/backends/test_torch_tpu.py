"""Real TorchTPU on the virtual TPU. CI runs these in a stack of their own."""

import importlib.util
import os
import sys

import pytest

from tests.cells import PROBLEM, RANKS, TORCH
from tests.conftest import require
from tests.controller.hosts import pod
from tests.kernel import eventually, on_virtual_tpu

pytestmark = [
    pytest.mark.torch_tpu,
    pytest.mark.skipif(
        not importlib.util.find_spec("torch_tpu"), reason="TorchTPU has its own stack"
    ),
]
TRAIN = """
net = nn.parallel.DistributedDataParallel(model.to(device))
optimizer = torch.optim.SGD(net.parameters(), 0.5)
for step in range(3):
    optimizer.zero_grad()
    loss = F.cross_entropy(net(X[rank::world_size].to(device)), Y[rank::world_size].to(device))
    loss.backward()
    xla_magic.log(loss=loss)
    optimizer.step()
"""
SUM = "\ntotal = torch.tensor(rank + 1.0).to(device)\ndist.all_reduce(total)\ntotal = total.item()"
HOLDS = "any('vfio' in os.path.realpath(f'/proc/self/fd/{n}') for n in os.listdir('/proc/self/fd'))"


@pytest.fixture
def kernel(four_chips):
    """PROBLEM seeds and trains in the kernel, which must not take the chips."""
    four_chips.run(TORCH + PROBLEM)
    return four_chips


def test_four_ranks_reach_the_weights_of_one_process_and_print_nothing(kernel):
    cell = kernel.run(
        f"%%xla_spawn --out model --gather env{TRAIN}env = os.environ['TORCH_TPU_DEVICES_PER_HOST']"
    )
    assert kernel.value("distance(model)") < 1e-4
    assert kernel.value("model.out.weight.device.type, env") == ("cpu", ["4"] * 4)
    assert "4 ranks on TPU v5p (TorchTPU)" in cell.text
    assert "Warning" not in cell.text
    # TorchTPU says this itself where the stand-in takes the place of the package.
    said = "" if importlib.util.find_spec("libtpu") else "libtpu not found.\n"
    assert (
        kernel.value(f"[(rank.output, len(rank.metrics['loss'])) for rank in {RANKS}]")
        == [(said, 3)] * 4
    )
    assert eventually(
        lambda: (
            kernel.value("list(pathlib.Path('/dev/shm').glob('*/*')), len(os.listdir('/dev/shm'))")
            == ([], 1)
        )
    )


def test_the_kernel_stays_off_the_chips_and_a_script_gets_them(kernel):
    kernel.run("import torch_tpu\ndevice = torch.device('tpu')\nmodel(X).sum().backward()")
    kernel.run("torch.optim.Adam(model.parameters()).step(); list(DataLoader(X, pin_memory=True))")
    assert kernel.value(HOLDS) is False
    assert (
        "model.to(device) in a %%xla_spawn cell"
        in kernel.fail("model.to(device)", "RuntimeError").error
    )
    kernel.run("home = device")
    assert "Warning" not in kernel.run("%%xla_spawn -n 1 --out same\nsame = home == device").text
    assert kernel.value("same") is True
    script = "import torch; print(repr(torch.ones(2, device='tpu').sum()))"
    assert "tensor(2., device='tpu:0')" in kernel.run(f'!{{sys.executable}} -c "{script}"').printed


def test_a_kernel_that_imported_torch_first_is_kept_off_too_and_uses_eight_chips(new_kernel):
    kernel = new_kernel("kaggle", load=False)
    kernel.run(f"{TORCH}\n%load_ext xla_magic")
    kernel.run(PROBLEM)
    assert kernel.value(HOLDS) is False
    kernel.run(f"%%xla_spawn --gather total{SUM}")
    assert kernel.value("total") == [36] * 8
    assert "1, 4 or 8" in kernel.fail("%%xla_spawn -n 2\n1", "UsageError").error


def test_cpu_ranks_need_none_of_its_variables_and_take_no_chip(kernel):
    kernel.run("import torch_tpu")
    cell = kernel.run(
        f"%%xla_spawn --device cpu --out model,holds\ntorch_tpu, torch.manual_seed(0){TRAIN}holds = {HOLDS}"
    )
    assert kernel.value("distance(model) < 1e-4, holds") == (True, False)
    assert "pip install" not in cell.text
    assert "Write `device`" in kernel.fail("%%xla_spawn --device cpu\ntorch.device('tpu')").error


def test_the_device_starts_from_the_notebooks_seed_and_its_own_precision(kernel):
    drawn = []
    for seed in (1, 2, 1):
        kernel.run(f"torch.manual_seed({seed})")
        kernel.run(
            "%%xla_spawn -n 1 --out seen\nfirst = torch.rand(2, device=device).tolist()\n"
            f"torch.manual_seed({seed})\nassert first == torch.rand(2, device=device).tolist()\n"
            "seen = first, torch.get_float32_matmul_precision()"
        )
        drawn.append(kernel.value("seen"))
    assert drawn[0] == drawn[2] != drawn[1]
    assert drawn[0][1] == "medium"


def test_kept_ranks_hold_their_tensors_and_tied_weights(kernel):
    kernel.run(
        "tied = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))\ntied[1].weight = tied[0].weight"
    )
    kernel.run("%%xla_spawn -n 2 --keep\ntied.to(device)\nx = torch.ones(1, device=device) * rank")
    assert "still have their variables" in kernel.fail("%%xla_spawn --keep\n1 / rank").error
    kernel.run(
        f"%%xla_spawn --keep --gather seen{SUM}\nseen = x.item(), total, tied[0].weight is tied[1].weight"
    )
    assert kernel.value("seen") == [(0, 3, True), (1, 3, True)]


def test_later_items_load_what_the_first_compiled_unless_the_cache_is_off(kernel):
    cell = "%%xla_spawn -n 2 --each k=[1, 2] --out x {}\nx = (torch.ones(77, device=device) * 3).tanh().sum().item()"
    seconds = "[attempt.ranks[0].pulse.health.compile_seconds + attempt.ranks[1].pulse.health.compile_seconds for attempt in xla_magic.last_run().attempts]"
    kernel.run(cell.format("--env XLA_MAGIC_CACHE_GB=0"))
    assert all(kernel.value(seconds))
    kernel.run(cell.format("--env TORCH_TPU_INTERNAL_TIER3_COMPILATION_CACHE_LOCAL_BACKUP_TASK=0"))
    assert [bool(spent) for spent in kernel.value(seconds)] == [True, False]
    assert kernel.value("x") == pytest.approx([77 * 0.995055] * 2, abs=1e-3)


@pytest.mark.parametrize("defers", ["0", "1"])
def test_log_reads_no_value_early_and_the_dashboard_has_compiles_and_memory(kernel, defers):
    cell = kernel.run(f"""%%xla_spawn -n 1 --out reads --env VIRTUAL_TPU_MEMORY_MIB=512 TORCH_TPU_DEFER_AND_FUSE={defers}
reads = []
class Reads(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        reads.extend({{func.__name__}} & {{'item', '__float__', 'cpu', 'tolist'}})
        return func(*args, **kwargs or {{}})
total = torch.zeros((), device=device)
with Reads():
    for step in range(4):
        total += step
        xla_magic.log(total=total)
""")
    assert kernel.value(f"reads, {RANKS}[0].metrics") == ([], {"total": [0, 1, 3, 6]})
    health = kernel.value(f"vars({RANKS}[0].pulse.health)")
    assert health["compilations"] > 0
    assert 0 < health["device_memory"] < health["device_memory_limit"] == 512 << 20
    assert "Compiles" in cell.html


def test_accelerate_trains_on_the_chips_as_one_world(kernel):
    kernel.run("""%%xla_spawn -n 2 --out model --gather seen
from accelerate import Accelerator
accelerator = Accelerator()
net, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.5), DataLoader(TensorDataset(X, Y), 16))
for epoch in range(3):
    for x, y in loader:
        optimizer.zero_grad()
        accelerator.backward(F.cross_entropy(net(x), y))
        optimizer.step()
accelerator.wait_for_everyone()
seen = x.device.type, accelerator.num_processes, accelerator.process_index, len(accelerator.gather(y))""")
    assert kernel.value("seen") == [("tpu", 2, 0, 32), ("tpu", 2, 1, 32)]
    assert kernel.value("distance(model)") < 1e-4


@pytest.mark.parametrize(
    ("cell", "said"),
    [
        (f"\n1 / (rank - 1){SUM}", ["rank 1 raised ZeroDivisionError at line 2"]),
        ("\nx = torch.ones(1, device=device)\nif rank: dist.all_reduce(x); x.item()", ["rank 0 finished the cell while the others wait", "at line 3"]),
        ("\ntorch.ones(2, device=device) + torch.ones(2)", ["Move it with .to(device)"]),
        ("--env VIRTUAL_TPU_MEMORY_MIB=64\ntorch.ones(10**8).to(device).sum().item()", ["out of memory"]),
        ("--env VIRTUAL_TPU_CHIPS=0\n1", ["while opening the device", "libtpu found no chip"]),
    ],
    ids=["exception", "hang", "devices", "memory", "no chip"],
)  # fmt: skip
def test_a_failure_gets_a_short_report(kernel, cell, said):
    error = kernel.fail(f"%%xla_spawn -n 2 {cell}").error
    assert all(part in error for part in said), error
    assert len(error.splitlines()) <= 30


def test_the_doctor_finds_nothing_wrong_and_its_self_test_passes(kernel):
    report = kernel.run("%xla_doctor --check launch,relaunch").printed
    assert "No problems found" in report
    assert "2 passed, 0 FAILED" in report


def test_two_hosts_of_a_pod_compute_together_and_one_can_work_alone(new_kernel, tmp_path):
    require(os.geteuid() == 0 and pod.SSHD, "needs root and sshd")
    pod.make_keys(keys := tmp_path / "keys")
    kernel = new_kernel("v5p-16", env={"PATH": f"{keys}/bin:{os.environ['PATH']}"})
    sshd = [*on_virtual_tpu("v5p-16:1"), sys.executable, pod.__file__, str(keys), "127.0.0.3"]
    kernel.run(
        f"{TORCH}import subprocess\nsshd = subprocess.Popen({sshd}, stderr=-1)\nsshd.stderr.readline()"
    )
    try:
        assert "2 hosts" in kernel.run(f"%%xla_spawn --gather total{SUM}").text
        assert kernel.value("total") == [36] * 8
        kernel.run(f"%%xla_spawn --hosts local --gather total{SUM}")
        assert kernel.value("total") == [10] * 4
    finally:
        kernel.run("sshd.kill()")


def test_the_profile_names_a_changing_shape_and_a_slow_loader(kernel):
    first = "next((finding.where, finding.kind) for finding in xla_magic.last_run().profile if finding.fix)"
    kernel.run("""%%xla_spawn -n 1
for n in range(1, 14):
    x = torch.ones(4, n).to(device)
    x.sin().sum().item()""")
    assert kernel.value(first) == ("line 3", "shape")
    kernel.run("""%%xla_spawn -n 1
for x in DataLoader(X[:8], collate_fn=lambda rows: __import__('time').sleep(0.2) or rows[0]):
    x.to(device).sum().item()""")
    assert kernel.value(first) == ("line 2", "input")


def test_a_checkpoint_resumes_with_the_devices_generator(kernel):
    cell = """%%xla_spawn -n 1 --retries 1 --out total
total = torch.zeros(2, device=device)
checkpoint = xla_magic.Checkpoint({folder!r}, every=1, total=total)
for step in checkpoint.loop(range(4)):
    if step == {fails} and not os.path.exists('failed'):
        open('failed', 'w'), 1 / 0
    total += torch.rand(2, device=device)"""
    totals = []
    for folder, fails in (("whole", None), ("resumed", 2)):
        kernel.run("torch.manual_seed(0)")
        kernel.run(cell.format(folder=folder, fails=fails))
        totals.append(kernel.value("total.tolist()"))
    assert totals[0] == totals[1]
