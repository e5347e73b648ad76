"""gather() orders values by the indices that were really read."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset

import xla_magic
from tests.cells import IMPORTS
from xla_magic.patches.patcher import Patcher
from xla_magic.worker import gathering
from xla_magic.worker.coordination import peers

DATA = torch.arange(16)


class Shuffler:
    def __iter__(self):
        return iter(torch.randperm(16).tolist())

    def __len__(self):
        return 16


@pytest.fixture
def recording():
    """As in a rank."""
    patcher = Patcher()
    gathering.install(patcher)
    assert not patcher.failures
    yield
    patcher.close()


@pytest.mark.parametrize("options", [{"sampler": Shuffler()}, {"shuffle": True}])
@pytest.mark.parametrize("batch_size", [3, None])
def test_a_shuffled_pass_is_put_in_order_even_after_a_peek(recording, options, batch_size):
    loader = DataLoader(DATA, batch_size, **options)
    list(loader)
    batches = list(loader)
    next(iter(loader))
    assert list(map(int, xla_magic.gather(batches, loader))) == list(range(16))


def test_the_latest_pass_counts_even_if_it_has_fewer_batches(recording):
    buckets = [[0], [1], [2, 3]]
    loader = DataLoader(DATA[:4], batch_sampler=buckets)
    list(loader)
    buckets[:] = [[3, 2], [1, 0]]
    assert xla_magic.gather(torch.cat(list(loader)), loader).tolist() == [0, 1, 2, 3]


def test_a_pass_through_a_checkpoint_counts(recording, tmp_path):
    loader = DataLoader(DATA, 3, sampler=Shuffler())
    batches = list(xla_magic.Checkpoint(tmp_path).loop(loader))
    assert xla_magic.gather(batches, loader).equal(DATA)


def test_recording_changes_no_batch(recording):
    words = {"a": 1, "b": 2}
    assert list(DataLoader(words, sampler=["b", "a"], batch_size=None)) == [2, 1]
    loader = DataLoader(DATA, batch_sampler=[iter([3, 4])])
    assert [batch.tolist() for batch in loader] == [[3, 4]]


def test_with_no_record_the_sampler_is_asked():
    loader = DataLoader(DATA[:3], batch_size=None, sampler=[2, 0, 1])
    assert xla_magic.gather(list(loader), loader) == [0, 1, 2]


def test_a_pair_for_each_sample_is_not_taken_for_a_batch_of_columns():
    pairs = [("a", 1), ("b", 2)]
    assert xla_magic.gather(pairs, DataLoader(DATA[:2])) == pairs


def test_with_no_record_a_shuffling_sampler_is_refused():
    loader = DataLoader(DATA, 3, sampler=Shuffler())
    with pytest.raises(ValueError, match="shuffles at random"):
        xla_magic.gather(list(loader), loader)


@pytest.mark.parametrize("sampler", [DistributedSampler(DATA, 8, 0), [2, 5]])
def test_missing_rows_are_an_error_and_a_subset_is_none(recording, sampler):
    loader = DataLoader(DATA, 3, sampler=sampler)
    with pytest.raises(ValueError, match="got 2 of the data set's 16 samples"):
        xla_magic.gather(list(loader), loader)
    loader = DataLoader(Subset(DATA, [2, 5]), 3)
    assert xla_magic.gather(list(loader), loader).tolist() == [2, 5]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_needs_a_pickle_to_reach_the_other_ranks():
    with pytest.raises(peers.NotPlain):
        peers.encode_plain(torch.nested.nested_tensor([DATA, DATA[:1]]))


def test_in_ranks_with_workers_after_set_epoch(kernel):
    kernel.run(IMPORTS)
    error = kernel.fail("""%%xla_spawn -n 2
data = torch.arange(15)
sampler = DistributedSampler(data, world_size, rank)
loader = MpDeviceLoader(DataLoader(data, 3, sampler=sampler, num_workers=1, persistent_workers=True), device)
for epoch in range(2):
    batches = list(loader)
    sampler.set_epoch(epoch + 1)
    assert xla_magic.gather(batches, loader).equal(data)
batches = iter(loader)
assert len(list(batches)) == len(batches) == 3
loader = DataLoader(data, sampler=DistributedSampler(data, 8, rank))
xla_magic.gather(list(loader), loader)""").error
    assert "got 4 of the data set's 15 samples" in error
