import re

import pytest

from tests.cells import IMPORTS, RANKS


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


def test_a_full_dev_shm_is_named(new_kernel):
    mount = 'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"'
    kernel = new_kernel("colab", ["sh", "-c", mount, "sh"])
    kernel.run("import numpy as np\ndata = np.ones(100 << 20, np.uint8)")
    assert "104857600" in kernel.run("%%xla_spawn\nint(data.sum())").text
    error = kernel.fail(
        "%%xla_spawn\nnp.memmap('/dev/shm/x', mode='w+', shape=data.shape)[:] = data"
    ).error
    assert "SIGBUS at line 2" in error
    assert "/dev/shm is probably full" in error
