"""dist.barrier() on the xla backend waits for its group."""

import pytest

from tests.cells import IMPORTS

CELL = """%%xla_spawn -n 4 --gather seen
dist.init_process_group('xla', init_method='xla://')
pairs = [dist.new_group(members) for members in ([0, 1], [2, 3])]
total = xm.all_reduce('sum', torch.ones((), device=device))  # It is pending at the first barrier.
seen = []
for name, writer, group in [('all', 0, None), (f'pair-{rank // 2}', rank // 2 * 2, pairs[rank // 2])]:
    if rank == writer:
        time.sleep(0.5)
        open(name, 'w').close()
    dist.barrier(group)
    seen.append(os.path.exists(name))
seen.append(total.item())
"""


def check_that_ranks_wait(kernel):
    kernel.run(IMPORTS)
    assert "\nWarning" not in kernel.run(CELL).text
    assert kernel.value("seen") == [[True, True, 4]] * 4


@pytest.mark.stacks
def test_the_others_wait_while_one_rank_prepares_a_file(kernel):
    check_that_ranks_wait(kernel)


def test_they_wait_on_a_tpu_too(kaggle):
    check_that_ranks_wait(kaggle)


def test_a_barrier_that_one_rank_never_reaches_is_reported(kernel):
    kernel.run(IMPORTS)
    cell = "%%xla_spawn -n 2\ndist.init_process_group('xla', init_method='xla://')\nif rank: dist.barrier()"
    assert "line 3" in kernel.fail(cell).error
