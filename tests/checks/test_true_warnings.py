"""A check names only what is so, and runs none of the user's code."""

import pickle
import types

import numpy as np
import pytest
import torch

from xla_magic.checks import batches, comparisons, samples, saves, unreturned
from xla_magic.protocol.ranks import Observed, Saved


@pytest.mark.parametrize(
    "change",
    ["log.append(1)", "log['#'][0] = 1", "log += [1]", "log.best, x = 1, 2", "log.mul_(2)"],
)
def test_a_lost_write_names_the_line_that_writes_and_none_that_reads(change):
    reads = "print(f'{log[-1]=}', 'log.best =')\nif log[0]: best[0] = 1\nprint(log.classes_)"
    assert unreturned._line_that_changes("log", f"{change}\n{reads}") == f" (line 1: {change})"


def test_ranks_that_update_one_file_in_turn_do_not_overwrite_it(tmp_path):
    path = tmp_path / "scores.pkl"
    path.write_bytes(pickle.dumps({}))
    with path.open("r+b") as file:
        assert not saves._path_of(file)


def test_the_search_for_shards_does_not_print_a_key():
    class Key:
        def __str__(self):
            pytest.fail("For a tensor, this would wait for the device.")

    hook = saves.Saves(None)
    hook.cell_started()
    hooks = types.SimpleNamespace(find=lambda kind: hook)
    rank = types.SimpleNamespace(hooks=hooks, place=lambda: "line 1")
    saves._note_shards(rank, {Key(): 1, "model": {"_fsdp_shard.flat_0": torch.ones(1)}}, "a.pt")
    assert hook.saved.shards == ["line 1"]


def warnings_after(*rounds):
    """A round has the step, and each rank's weights and saves."""
    compared = comparisons.Comparisons(2)
    names = []
    for step, *ranks in rounds:
        for rank, (weights, saved) in enumerate(ranks):
            observed = Observed(step, f"{step} {weights}", [], True, {}, saved, False)
            names += [warning.name for warning in compared.add(rank, observed)]
    return names


@pytest.mark.parametrize(("before", "expected"), [("a", []), ("b", ["diverged"])])
def test_weights_that_differ_only_at_the_end_may_have_been_loaded(before, expected):
    rounds = [(2, ("a", Saved()), (before, Saved())), (None, ("c", Saved()), ("d", Saved()))]
    assert warnings_after(*rounds) == expected


@pytest.mark.parametrize(
    ("skipped", "expected"), [("model-1.pt", ["not-saved"]), ("model-nan.pt", [])]
)
def test_a_skipped_save_is_lost_only_if_its_name_goes_by_the_rank(skipped, expected):
    master = Saved(files={"model-0.pt": "line 2"})
    other = Saved(unwritten={skipped: "line 2"})
    assert warnings_after((None, ("a", master), ("a", other))) == expected


def test_equal_texts_in_an_array_have_one_digest_wherever_they_lie():
    arrays = [np.array([str(number)], dtype=object) for number in (100, 100, 101)]
    first, same, other = (samples.digest([array]) for array in arrays)
    assert first == same != other


def test_samples_are_bounded_and_leave_out_what_they_cannot_read():
    assert len(samples.leaves([[0] * 1500] * 100)) == 3000
    assert samples.digest([torch.ones(0, 2)]) != samples.digest([torch.ones(0, 3)])
    assert list(samples.smallest({"sparse": torch.eye(2).to_sparse(), "a": torch.eye(2)})) == ["a"]


def test_a_cycle_and_a_strided_array_have_marks_that_stay():
    cycle = [np.zeros(8)[::2]]
    cycle.append(cycle)
    mark = unreturned.Unreturned(None)._mark
    before = mark(cycle)
    assert mark(cycle) == before
    cycle.append(1)
    assert mark(cycle) != before


def test_loaders_outside_a_cell_are_left_alone():
    made = batches._begin_loading(iter, torch.utils.data.DataLoader([1, 2]))
    assert [batches._next_batch(next, made), batches._next_prefetched(next, made)] == [1, 2]
