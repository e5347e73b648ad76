"""What a rank makes of the values that it is to show or to log, and of its errors and waits."""

import sys

import numpy as np
import pytest
import torch

from xla_magic.backends.runtime import Runtime
from xla_magic.integrations.bars import Bars
from xla_magic.protocol.ranks import Waiting
from xla_magic.worker.frontend import metrics, rich_output
from xla_magic.worker.inspection import stacks
from xla_magic.worker.inspection.collectives import CollectiveTracker


class Device(Runtime):
    """Its scalars are meta tensors, which read as 7 while `computed` is set."""

    def __init__(self):
        self.computed = True

    def is_computed(self, tensors):
        return self.computed or not tensors

    def read(self, scalars):
        for scalar in scalars:
            scalar.value = 7.0


def taken(numbers):
    return [value for logged in numbers.take() for value in logged.values["x"]]


def test_a_number_that_is_not_computed_holds_back_later_ones_until_the_end():
    device = Device()
    device.computed = False
    numbers = metrics.Metrics(device)
    for value in (1, torch.ones((), device="meta"), 3):
        numbers.add({"x": value}, 0)
    numbers.collect()
    assert taken(numbers) == [1]
    numbers.collect(at_end=True)
    assert taken(numbers) == [3]
    device.computed = True
    numbers.collect(at_end=True)
    assert taken(numbers) == [7]


def test_a_loop_with_no_steps_has_its_numbers_read_all_the_same(monkeypatch):
    monkeypatch.setattr(metrics, "_MOST_WAITING", 4)
    numbers = metrics.Metrics(Device())
    for _ in range(5):
        numbers.add({"x": torch.ones((), device="meta")}, 0)
    assert taken(numbers) == [7] * 4


def test_what_a_resumed_loop_repeats_is_not_logged_again():
    numbers = metrics.Metrics(Device())
    for is_muted, value in ((True, 1), (False, 2)):
        numbers.is_muted = is_muted
        numbers.add({"x": value}, 0)
    assert taken(numbers) == [2]


@pytest.mark.parametrize("value", [np.array(1), np.ones((1, 1)), np.True_, torch.ones(1)])
def test_log_takes_any_single_number(value):
    assert metrics.as_number("x", value) == 1


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.ones(2), "ndarray. Log its .mean()"),
        ([1, 2], "list. Give each number its own name"),
        (torch.ones(3), "tensor of shape [3]. Log its .mean()"),
    ],
)
def test_log_refuses_anything_else(value, text):
    with pytest.raises(TypeError) as refusal:
        metrics.as_number("x", value)
    assert f"`x` is a {text}" in str(refusal.value)


def test_plain_values_and_their_updates_are_printed(capsys):
    rich_output.display("first", display_id=True).update("second")
    assert capsys.readouterr().out == "'first'\n'second'\n"


def test_a_bar_with_a_broken_field_is_passed_over():
    bars = Bars()
    bars.opened(sys, lambda bar: 1 / 0)
    assert bars.read() == []


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 has no groups")
def test_a_group_of_errors_lists_its_members():
    group = ExceptionGroup("tasks", [KeyError("a"), ValueError("b")])  # noqa: F821
    (raised,) = stacks.Cells().raised([group])
    assert raised.text.splitlines()[1:] == ["  KeyError: 'a'", "  ValueError: b"]


def test_a_wait_that_ends_while_it_is_reported_is_taken_back():
    sent = []

    def end_the_wait():
        collective.__exit__(None, None, None)
        return []

    tracker = CollectiveTracker(2, sent.append, end_the_wait, lambda: 0)
    collective = tracker.enter([0, 1], "all_reduce", holds_gil=False)
    collective.__enter__()
    tracker.poll()
    tracker.poll()
    assert "all_reduce" in [message.operation for message in sent]
    assert sent[-1] == Waiting()
