"""How the ranks' batches are joined for the plain process."""

import pytest
import torch

from xla_magic.verify import plain_process, records


def test_texts_are_padded_to_the_longest_of_all_ranks():
    def batch(length):
        return dict.fromkeys(("attention_mask", "labels"), torch.ones(1, length, dtype=int))

    joined = records._join([batch(1), batch(2)])
    assert joined["attention_mask"].tolist() == [[1, 0], [1, 1]]
    assert joined["labels"].tolist() == [[1, -100], [1, 1]]


def test_names_are_joined_and_a_setting_is_given_once():
    joined = records._join([{"names": ["a"], "task": "sort"}, {"names": ["b"], "task": "sort"}])
    assert joined == {"names": ["a", "b"], "task": "sort"}
    with pytest.raises(TypeError, match="cannot join batches that hold a str"):
        records._join([{"task": "sort"}, {"task": "count"}])


def test_a_reduction_in_a_world_of_one_only_scales():
    values = [torch.ones(())]
    assert plain_process._all_reduce(None, "sum", values[0], 0.5) == 0.5
    plain_process._all_reduce(None, "sum", values, scale=2)
    assert values == [2]
