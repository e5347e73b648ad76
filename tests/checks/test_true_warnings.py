"""A check names only what is so, and runs none of the user's code."""

import pickle
import types

import pytest
import torch

from xla_magic.checks import saves, unreturned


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
