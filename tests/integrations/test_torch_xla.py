"""torch_xla in a rank: waiting at a barrier and for a saved file, and recomputation."""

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
class Slow:
    def __reduce__(self):
        time.sleep(0.1 if is_writer else 0)
        return Slow, ()
for epoch, options in enumerate([{}, {}, {'global_master': True}]):
    is_writer = xm.is_master_ordinal(local=not options)
    path = pathlib.Path(f'{epoch}.pt')
    if epoch == 1 and is_writer:
        xm.save('older', path)
    xm.rendezvous('epoch')
    time.sleep(0.1 if is_writer else 0)
    xm.save([epoch, Slow()], path, **options)
    assert torch.load(f'./{path}', weights_only=False)[0] == epoch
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


def test_ranks_that_save_at_different_times_never_hang(kernel):
    kernel.run(IMPORTS)
    cell = """%%xla_spawn -n 2
xla_magic.integrations.torch_xla._PATIENCE_SECONDS['began'] = 0.1
if rank == 0: xm.save('old', 'best.pt')
xm.rendezvous('first')
if rank == 1: xm.save('new', 'best.pt')
{}
assert torch.load('best.pt') == 'old'
xm.rendezvous('last')"""
    assert "may have read an older best.pt (line 7" in kernel.run(cell.format("")).text
    assert "Warning" not in kernel.run(cell.format("xm.rendezvous('saved')")).text


def test_recomputation_outlasts_the_compilers_optimizer(kernel):
    """The other tests turn that off. XLA drops barriers after its passes that would merge work."""
    flags = "--xla_dump_to=dump --xla_dump_hlo_pass_re=cse_barrier_expander"
    kernel.run(f"""%%xla_spawn -n 1 --out grads --env XLA_FLAGS='{flags}'{IMPORTS}
from torch.utils.checkpoint import checkpoint
layer = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).to(device)
x = torch.ones(8, 4).to(device).requires_grad_()
torch_xla.sync()
grads = []
for run in (lambda x: (layer(x) + layer(x)) / 2, lambda x: checkpoint(layer, x, use_reentrant=False)):
    layer.zero_grad()
    run(x).square().sum().backward()
    torch_xla.sync(wait=True)
    grads.append(layer[0].weight.grad.cpu())
""")
    assert kernel.value("grads[0].allclose(grads[1])")

    def passes(pattern):
        programs = [path.read_text() for path in sorted(kernel.folder.glob(f"dump/{pattern}"))]
        return [text.count(" tanh(") for text in programs if " tanh(" in text]

    assert passes("*before_optimizations.txt") == [2, 2]
    assert passes("*after_cse_barrier_expander*.txt") == [1, 2], "only a barrier keeps both"
