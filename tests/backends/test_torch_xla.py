"""torch_xla's real TPU path, on the virtual TPU."""

import signal
import subprocess
import sys

import pytest

from tests.cells import IMPORTS, PROBLEM, RANKS, TRAIN
from tests.conftest import require_virtual_tpu
from tests.kernel import eventually, is_alive, on_virtual_tpu

WHO = """
print('I am', rank)
who = rank, xr.global_ordinal(), xr.world_size(), xr.device_type(), local_rank, os.getpid()
assert (torch.ones(2, device=device) * rank).sum().item() == 2 * rank
"""
HOLD = "subprocess.Popen(['flock', '-F', '/dev/vfio/3', 'sleep', '600'])"


def check_world(kernel, flags, ranks, processes, hosts=1):
    cell = kernel.run(f"%%xla_spawn --gather who {flags}" + WHO)
    who = kernel.value("who")
    assert [row[:4] for row in who] == [(n, n, ranks, "TPU") for n in range(ranks)]
    assert sorted(row[4] for row in who) == sorted([*range(ranks // hosts)] * hosts)
    assert len({row[5] for row in who}) == processes
    assert not any(is_alive(row[5]) for row in who)
    outputs = kernel.value(f"[item.output for item in {RANKS}]")
    assert all(f"I am {n}" in output for n, output in enumerate(outputs))
    assert " on TPU " in cell.text
    return who


@pytest.mark.stacks
def test_kaggles_presets_just_work_and_stay_as_they_were(kaggle):
    kaggle.run(IMPORTS)
    who = check_world(kaggle, "", 8, 8)
    assert who[0][4] != 0, "rank 0 is not process 0 here"
    assert kaggle.value("os.environ['TPU_PROCESS_ADDRESSES']") == "local"
    kaggle.run("xr.set_device_type('TPU')")
    assert kaggle.value("xm.xla_device_hw(torch_xla.device())") == "CPU"
    for count in (4, 2, 1):
        check_world(kaggle, f"-n {count}", count, count)
    assert "on CPU" in kaggle.run("%%xla_spawn -n 3 --device cpu\nxm.rendezvous('x');").text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("host", "said"),
    [
        ("v2-8", "TPU v2 (v2-8), 4 chips. It takes --nprocs 1, 2, 4 or 8"),
        ("v3-8", "TPU v3 (v3-8), 4 chips. It takes --nprocs 1, 2, 4 or 8"),
        ("v4-8", "TPU v4 (v4-8), 4 chips. It takes --nprocs 1, 2 or 4"),
        ("v5p-8", "TPU v5p (v5p-8), 4 chips. It takes --nprocs 1, 2 or 4"),
        ("v6e-8", "TPU v6e (v6e-8), 8 chips. It takes --nprocs 1, 2, 4 or 8"),
    ],
)
def test_every_generation_is_recognised(host, said, tmp_path):
    """Ranks run on v3, v4, v5e and 7x in other tests. The rest are laid out as one of those."""
    require_virtual_tpu()
    command = [*on_virtual_tpu(host), sys.executable, "-m", "xla_magic", "doctor"]
    assert said in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_each_core_of_a_7x_chip_is_a_device(new_kernel):
    kernel = new_kernel("7x-8")
    imports = "\nimport os, torch, torch_xla.runtime as xr"
    check_world(kernel, imports, 8, 8)
    assert "which has 8 device" in kernel.fail("%%xla_spawn -n 16\n1", "UsageError").error
    for count in (2, 4):
        kernel.run(
            f"%%xla_spawn --spmd -n {count} --out n{imports}\nn = xr.global_runtime_device_count()"
        )
        assert kernel.value("n") == count


def test_two_ranks_in_one_process_are_kept_apart(new_kernel):
    kernel = new_kernel("v3-8")
    kernel.run(
        IMPORTS
        + "import random\nshared = []\nclass Net(nn.Linear):\n    def who(self): return rank"
    )
    draw = "random.random(), float(np.random.rand()), Net(9, 9).weight.sum().item(), int(next(iter(loader)))"
    draw += ", train_test_split(range(9)), float(norm.rvs())"
    kernel.run("from sklearn.model_selection import train_test_split\nfrom scipy.stats import norm")
    kernel.run("loader = DataLoader(range(99), shuffle=True)\ntorch.manual_seed(0)")
    kernel.run(
        "%%xla_spawn --gather seen,drawn\nshared.append(rank)\nxm.master_print('master')\n"
        f"time.sleep(0.3)\ndrawn = {draw}\ntorch.save(Net(1, 1), f'{{rank}}.pt')\nprint('own', rank)\n"
        "seen = shared, Net(1, 1).who(), str(device), sys.modules['__main__'].rank"
    )
    assert kernel.value("seen") == [([n], n, f"xla:{n % 2}", n) for n in range(8)]
    assert kernel.value("drawn") == [kernel.value(draw)] * 8
    outputs = kernel.value(f"[item.output for item in {RANKS}]")
    assert [out.count("own ") for out in outputs] == [1] * 8
    assert all(
        f"own {n}\n" in out and ("master" in out) == (n == 0) for n, out in enumerate(outputs)
    )
    kernel.run(
        "%%xla_spawn\nfrom concurrent.futures import ThreadPoolExecutor\n"
        "helper = ThreadPoolExecutor(1)\ntotal = torch.zeros((), device=device)\n"
        "for step in range(50):\n    total += rank + 2\n    torch_xla.sync()\n"
        "    xla_magic.log(total=total)\n    helper.submit(xla_magic.log, aside=total).result()"
    )
    for name in ("total", "aside"):
        totals = kernel.value(f"[item.metrics[{name!r}] for item in {RANKS}]")
        assert totals == [[(n + 2) * step for step in range(1, 51)] for n in range(8)]
    for fault in ("1 / 0", "import ctypes; ctypes.string_at(0)"):
        error = kernel.fail(
            f"%%xla_spawn\nif rank == 5:\n    {fault}\nwhile True: time.sleep(0.01)"
        ).error
        assert error.startswith("SpawnError: rank 5 ")
    check_world(kernel, "-n 2", 2, 1)
    check_world(kernel, "", 8, 4)


@pytest.mark.stacks
def test_a_collective_into_a_view_is_kept_so_that_clipped_gradients_are_averaged(kaggle):
    kaggle.run(IMPORTS)
    kaggle.run("""%%xla_spawn -n 2 --gather seen
layer = nn.Linear(2, 2, bias=False).to(device)
nn.init.zeros_(layer.weight)
layer(3 * torch.eye(2)[rank : rank + 1].to(device))[0, 0].backward()
nn.utils.clip_grad_norm_(layer.parameters(), 1)
xm.optimizer_step(torch.optim.SGD(layer.parameters(), 1), barrier=True)
table = torch.ones(3, 2).to(device)
xm.all_reduce("sum", [table[0]])
xm.all_gather(torch.tensor([5.0 + rank]).to(device), output=table[1], pin_layout=False)
xm.reduce_scatter("sum", torch.full((4,), 4.0).to(device), 1, 0, 2, output=table[2])
seen = layer.weight[0].tolist(), table.tolist()""")
    expected = pytest.approx([-0.5, -0.5]), [[2, 2], [5, 6], [8, 8]]
    assert kaggle.value("seen") == [expected] * 2


def test_spmd_owns_all_chips_in_one_process(kaggle):
    kaggle.run(IMPORTS)
    kaggle.run(
        "%%xla_spawn --spmd --gather seen\nseen = xr.is_spmd(), xr.global_runtime_device_count()"
    )
    assert kaggle.value("seen") == [(True, 8)]


def test_a_second_run_gets_no_error_from_a_cache_and_is_told_once_what_keep_would_save(kaggle):
    kaggle.run(IMPORTS + "from xla_magic.controller import resources\nresources.WORTH_SECONDS = 0")
    cell = "%%xla_spawn -n 2 --env XLA_MAGIC_CACHE_GB=1\n(torch.ones({}, device=device) * 3).sum().item();"
    try:
        texts = [kaggle.run(cell.format(size)).text for size in (71, 72, 72, 72)]
    finally:
        kaggle.run("resources.WORTH_SECONDS = 10")
    assert ["--keep avoids that" in text for text in texts] == [False, False, True, False]
    assert not any("deserialize" in text for text in texts)


@pytest.mark.parametrize("flags", ["", "--spmd"])
def test_two_chips_are_tried_in_their_other_orientation(kaggle, flags):
    cell = f"%%xla_spawn -n 2 {flags} --env VIRTUAL_TPU_PAIR_BOUNDS={{}}\n1"
    texts = [kaggle.run(cell.format(bounds)).text for bounds in ("2,1,1", "2,1,1", "1,2,1")]
    assert ["the other one is used" in text for text in texts] == [True, False, True]
    assert "Use all of them, or --nprocs 1" in kaggle.fail(cell.format("1,1,2")).error


def test_a_missing_device_gets_advice(kaggle):
    assert (
        "libtpu found no chip" in kaggle.fail("%%xla_spawn -n 1 --env VIRTUAL_TPU_CHIPS=0\n1").error
    )


def test_eight_chips_reach_the_weights_of_one_process(kaggle):
    kaggle.run(IMPORTS + PROBLEM)
    assert "Warning" not in kaggle.run(f"%%xla_spawn --out model{TRAIN}").text
    assert kaggle.value("distance(model)") < 1e-4


IN_BFLOAT16 = """
from accelerate import Accelerator
Accelerator(mixed_precision='bf16')
x = (torch.tensor([1.001, 2]).to(device) * 3)[0].item()
"""


@pytest.mark.parametrize(("early", "is_late"), [("", False), ("sent", True)])
def test_bfloat16_that_comes_too_late_is_pointed_out(kaggle, early, is_late):
    kaggle.run(IMPORTS + "sent = torch.ones(2).to('xla')")
    cell = kaggle.run(f"%%xla_spawn -n 1 --out x\n{early}{IN_BFLOAT16}")
    assert ("[precision]" in cell.text) == is_late
    assert (kaggle.value("x") != 3) == is_late


def test_bfloat16_by_env_comes_in_time_and_the_launch_barrier_of_jax_is_undone(kaggle):
    """These share a launch, since each variable needs a new fork server."""
    kaggle.run(IMPORTS + "sent = torch.ones(2).to('xla')")
    barrier = "--xla_tpu_use_enhanced_launch_barrier="
    env = f"--env XLA_USE_BF16=1 --env LIBTPU_INIT_ARGS={barrier}true"
    cell = kaggle.run(
        f"%%xla_spawn -n 1 --out x,flags {env}\nsent{IN_BFLOAT16}flags = os.getenv('LIBTPU_INIT_ARGS')"
    )
    assert "[precision]" not in cell.text and kaggle.value("x") == 3
    assert f"{barrier}false" in kaggle.value("flags")
    assert f"{barrier}true" not in kaggle.value("flags")


def test_a_held_chips_owner_is_named_and_left_alone(kaggle):
    kaggle.run(f"import subprocess\nholder = {HOLD}")
    pid = kaggle.value("holder.pid")
    try:
        assert eventually(lambda: "sleep" in kaggle.run("%xla_doctor").printed)
        assert f"held by pid {pid}: sleep 600" in kaggle.fail("%%xla_spawn\n1", "UsageError").error
        kaggle.run("%%xla_spawn -n 2\n1")
        assert is_alive(pid)
    finally:
        kaggle.run("holder.kill(); holder.wait()")


def test_a_chip_that_is_busy_with_no_visible_owner_is_tried_again(kaggle):
    # The lock is on the file, so a holder that opened it under another name cannot be seen.
    kaggle.run(
        "import fcntl, os\nos.link('/dev/vfio/0', '/dev/alias')\n"
        "hidden = open('/dev/alias'); fcntl.flock(hidden, fcntl.LOCK_EX)\n"
        "os.environ['XLA_MAGIC_BUSY_SECONDS'] = '0'"
    )
    try:
        error = kaggle.fail("%%xla_spawn -n 2\n1").error
        assert "Device or resource busy" in error
        assert "while opening the device" in error
        kaggle.run(
            "del os.environ['XLA_MAGIC_BUSY_SECONDS']\n_ = get_ipython().run_cell_magic('xla_spawn', '-n 2 --background', '1')"
        )
        assert eventually(lambda: "busy" in kaggle.run("%xla_status").text)
    finally:
        kaggle.run("hidden.close(); os.unlink('/dev/alias')")
    kaggle.run("%xla_wait")


@pytest.mark.stacks
def test_a_failed_initialisation_gives_libtpus_own_message(kaggle):
    error = kaggle.fail("%%xla_spawn --env VIRTUAL_TPU_NODE=/dev/nowhere\n1").error
    assert "TPU initialization failed: open(/dev/nowhere" in error
    assert "SIGABRT" not in error
    assert len(error.splitlines()) <= 30


def test_a_killed_ranks_worker_does_not_keep_the_chip(kaggle):
    kaggle.fail(
        f"%%xla_spawn -n 1\nimport os, time\nif os.fork() == 0:\n    os.setsid()\n    time.sleep(600)\n"
        f"os.kill(os.getpid(), {signal.SIGKILL.value})"
    )
    assert "Note" not in kaggle.run("%%xla_spawn -n 1\n1").text


def test_a_rank_that_skips_a_rendezvous_is_named(kaggle):
    kaggle.run(IMPORTS)
    error = kaggle.fail("%%xla_spawn -n 2\nif rank == 0:\n    xm.rendezvous('x')").error
    assert "rank 1 finished the cell while the others wait in rendezvous" in error
    assert "at line 3" in error


def test_kept_ranks_hold_their_tensors_and_their_chips(kaggle):
    kaggle.run(IMPORTS)
    kaggle.run("%%xla_spawn --keep\nx = torch.ones(1, device=device) * rank")
    assert "%xla_stop" in kaggle.fail("%%xla_spawn\n1", "UsageError").error
    assert "No problems" in kaggle.run("%xla_doctor").printed
    kaggle.fail("%%xla_spawn --keep\n1 / rank")
    kaggle.run("%%xla_spawn --keep --gather seen\nseen = x.item()")
    assert kaggle.value("seen") == list(range(8))
    kaggle.run("%xla_stop")
    assert "Note" not in kaggle.run("%%xla_spawn\n1").text


def test_one_host_of_a_pod_never_hangs_and_can_work_alone(new_kernel):
    kernel = new_kernel("v4-16")
    error = kernel.fail("%%xla_spawn\n1", "UsageError").error
    assert "127.0.0.3" in error
    assert "--hosts local" in error
    check_world(kernel, "--hosts local\nimport os, torch, torch_xla.runtime as xr", 4, 4)


def test_items_side_by_side_agree_on_the_other_orientation(kaggle):
    flags = "-n 2 --each item=[1,2] --parallel --out size --env VIRTUAL_TPU_PAIR_BOUNDS={}"
    for bounds in ("2,1,1", "1,2,1"):
        kaggle.run(f"%%xla_spawn {flags.format(bounds)}\nsize = world_size")
        assert kaggle.value("size") == [2, 2]
