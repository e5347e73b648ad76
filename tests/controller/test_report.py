import re
from asyncio import sleep
from types import SimpleNamespace

import pytest

from tests.cells import IMPORTS, RANKS
from xla_magic.controller.outcome import RankStatus
from xla_magic.controller.reports import advice, hangs
from xla_magic.protocol.events import Pulse
from xla_magic.protocol.hosts import Exited
from xla_magic.protocol.places import THIS_CELL, Place
from xla_magic.protocol.ranks import Failed, Raised, Reached, Stage


@pytest.mark.stacks
def test_the_first_cause_is_blamed_with_the_source_of_both_cells(kernel):
    (defining,) = kernel.run(IMPORTS + "def share(n):\n    return 1 / (n - 5)").of_type(
        "execute_input"
    )
    error = kernel.fail("%%xla_spawn -n 8\nx = share(rank)\nxm.rendezvous('never')").error
    lines = error.splitlines()
    assert lines[0] == "SpawnError: rank 5 raised ZeroDivisionError at line 2"
    assert lines[1] == "  line 2: x = share(rank)"
    number = defining["execution_count"]
    assert lines[2] == f"  cell In[{number}], line 8, in share: return 1 / (n - 5)"
    assert lines[3] == "ZeroDivisionError: division by zero"
    assert len(lines) == 5
    assert (
        kernel.value(f"[item.state for item in {RANKS}]")
        == ["stopped"] * 5 + ["failed"] + ["stopped"] * 2
    )


def test_the_error_carries_the_rank_the_run_and_the_chain_of_causes(kernel):
    kernel.run(
        "class Mine(Exception): pass\n"
        "def work(rank):\n    try: {}['key'] if rank else 0\n"
        "    except KeyError as error: raise Mine('outer') from error\n"
        "try: xla_magic.spawn(work, nprocs=2)\nexcept xla_magic.SpawnError as error: caught = error"
    )
    assert kernel.value("caught.rank, caught.run is xla_magic.last_run()") == (1, True)
    assert kernel.value("type(caught.__cause__) is Mine, repr(caught.__cause__.__cause__)") == (
        True,
        "KeyError('key')",
    )
    assert re.search(
        r"KeyError: 'key'\n  which caused:\n.*\nMine: outer", kernel.value("str(caught)")
    )


def test_the_same_error_shows_once_and_different_errors_each(kernel):
    kernel.run(IMPORTS)
    error = kernel.fail("%%xla_spawn -n 8\nxm.rendezvous('x')\nraise ValueError('same')").error
    assert error.startswith("SpawnError: ranks 0-7 raised ValueError at line 3")
    assert error.count("ValueError: same") == 1
    error = kernel.fail(
        "%%xla_spawn -n 4\nxm.rendezvous('x')\nif rank == 3: [][0]\nraise OSError(f'is {rank % 2}')"
    ).error
    for part in ("rank 3 raised IndexError", "[0,2] OSError: is 0", "[1] OSError: is 1"):
        assert part in error


@pytest.mark.parametrize(
    "body",
    [
        "def down(n): return up(n)\ndef up(n): return down(n)\ndown(0)",
        "raise ValueError('line\\n' * 500 + str(rank))",
        "error = None\nfor n in range(50):\n    try: raise KeyError(n) from error\n    except KeyError as e: error = e\nraise error",
        "raise type(f'Error{rank}', (Exception,), {})('a\\nb\\nc\\nd\\ne')",
        "class Odd(Exception):\n    def __init__(self, a, b): self.lock = open(os.devnull, 'w')\n    def __str__(self): 1 / 0\nraise Odd(1, 2)",
    ],
    ids=["recursion", "long message", "long chain", "all different", "hostile"],
)
def test_a_report_is_at_most_thirty_lines(kernel, body):
    kernel.run(IMPORTS)
    error = kernel.fail(f"%%xla_spawn -n 8\nxm.rendezvous('x')\n{body}").error
    assert " raised " in error.splitlines()[0]
    assert len(error.splitlines()) <= 30


@pytest.mark.parametrize("backend", ["xla", "torch"])
def test_ranks_that_lost_their_peer_are_not_blamed(kernel, backend):
    meet = "xm.rendezvous('x')" if backend == "xla" else "dist.barrier()"
    kernel.run(IMPORTS if backend == "xla" else "import os, torch.distributed as dist")
    error = kernel.fail(
        f"%%xla_spawn -n 4 --backend {backend}\n{meet}\nif rank == 2:\n"
        f"    os.write(2, b'F0000 check failed\\n'); os.abort()\n{meet}"
    ).error
    assert error.startswith("SpawnError: rank 2 was killed by SIGABRT at line 4")
    assert "| F0000 check failed" in error
    assert "raised" not in error


def test_sys_exit_zero_finishes_a_rank(kernel):
    kernel.run("%%xla_spawn -n 2 --gather x\nimport sys\nx = 1\nif rank: sys.exit(0)\nx = 2")
    assert kernel.value("x") == [2, 1]


@pytest.fixture
def small_shm(kaggle):
    """The virtual host has a /dev/shm of its own."""
    remount = "__import__('subprocess').check_call('mount -o remount,size={} /dev/shm', shell=True)"
    kaggle.run(remount.format("64m"))
    yield kaggle
    kaggle.run("!rm -f /dev/shm/x\n" + remount.format("50%"))


def test_a_full_dev_shm_is_named(small_shm):
    kernel = small_shm
    kernel.run("import numpy as np\ndata = np.ones(100 << 20, np.uint8)")
    assert "104857600" in kernel.run("%%xla_spawn -n 1\nint(data.sum())").text
    error = kernel.fail(
        "%%xla_spawn -n 1\nnp.memmap('/dev/shm/x', mode='w+', shape=data.shape)[:] = data"
    ).error
    assert "SIGBUS at line 2" in error
    assert "/dev/shm is probably full" in error


def test_a_crowd_of_different_errors_keeps_each_ones_own_line(simulation):
    async def script(rank):
        stack = [Place(THIS_CELL, 10 * rank.number + n, "f", "g()", "cell") for n in range(1, 6)]
        rank.send(Failed([Raised("ValueError", "bad", stack)]))

    lines = simulation.run(script, nprocs=7).report.splitlines()
    assert lines[:3] == [
        "rank 0 raised ValueError at line 5",
        "  line 5, in f: g()",
        "ValueError: bad",
    ]
    assert len(lines) <= 30


def test_of_many_failed_items_the_later_get_one_line_each(simulation):
    async def script(rank):
        raise ValueError(f"item {rank.job.item}")

    items = tuple(f"k={n}" for n in range(7))
    report = simulation.run(script, nprocs=1, items=items, keep_going=True).report
    assert "k=4: rank 0 raised" in report and "\nk=5: ValueError: item 5\nk=6:" in report


def test_a_timeout_names_what_ranks_do_and_at_most_ten_places(simulation):
    async def script(rank):
        rank.line = rank.number + 1
        if rank.number == 0:
            rank.send(Pulse(doing="compiling"))
        elif rank.number == 1:
            rank.send(Reached(Stage.RETURNING))
        await sleep(1e6)

    report = simulation.run(script, nprocs=12, timeout=5).report
    assert "rank 0 at line 1, compiling" in report
    assert "rank 1 at line 2, returning results" in report
    assert "rank 8 at line 9: code_9()\n  and 3 more places" in report


def test_ranks_whose_numbers_are_unknown_or_that_have_failed_are_shown_so():
    worker = SimpleNamespace(rank=None, exit=None)
    opening = [RankStatus(worker, n, host) for n, host in enumerate("ab")]
    dead = RankStatus(SimpleNamespace(rank=2, exit=Exited(-9)), 2)
    assert (
        hangs.picture([*opening, dead])
        == "  2 ranks on a and b opening the device\n  rank 2 failed"
    )


def test_a_lack_of_memory_while_running_is_summed_up():
    text = (
        "Attempting to allocate 1.50G. That was not possible. There are 512.00M free.; (0x0x0_HBM0)"
    )
    assert advice.memory_summary(text) == [
        "Out of device memory: 1.50 GiB more is needed, and 512.00 MiB is free."
    ]
