"""Loops and objects that differ from the manual's, outside a rank."""

import collections
import io
import itertools

import pytest
import torch
from torch import nn
from tqdm import tqdm

from tests.checkpoint.test_alone import Killed
from xla_magic import Checkpoint, UsageError


def stopped_and_resumed(program, stop_at):
    """`program` takes a function to call at each step. Give what its second run gives."""
    steps = itertools.count()

    def step():
        if next(steps) == stop_at:
            raise Killed

    with pytest.raises(Killed):
        program(step)
    return program(step)


def test_keys_that_print_alike_are_distinct(tmp_path):
    def make(values):
        a, b, c, d = map(torch.tensor, values)
        return {1: a, "1": b, "a.b": c, "a": {"b": d}}

    Checkpoint(tmp_path, state=make([1, 2, 3, 4])).save()
    for state in (make([0] * 4), {}):
        Checkpoint(tmp_path, state=state)
        assert state == make([1, 2, 3, 4])


def test_what_cannot_be_saved_is_found_at_once(tmp_path):
    with pytest.raises(UsageError, match=r"cannot save `counts`.*defaultdict\(int\)"):
        Checkpoint(tmp_path, model=nn.Linear(1, 1), counts=collections.defaultdict(lambda: 0))
    Checkpoint(tmp_path, counts=collections.defaultdict(int)).save()


def test_a_lazy_model_resumes(tmp_path):
    def program(step):
        torch.manual_seed(0)
        model = nn.LazyLinear(1)
        for _ in Checkpoint(tmp_path, every=1, model=model).loop(range(3)):
            step()
            model(torch.ones(2))
            model.weight.data += 1
        return model.weight

    assert stopped_and_resumed(program, 2).min() > 2


def test_after_a_break_running_again_changes_nothing(tmp_path, capsys):
    def program(trains_on):
        weight = torch.zeros(1)
        checkpoint = Checkpoint(tmp_path, weight=weight)
        for epoch in checkpoint.loop(range(9)):
            weight += 1
            if epoch == 2:
                break
        for _ in checkpoint.loop(range(2)) if trains_on else ():
            weight += 10
        return weight.item()

    assert program(False) == 3 and "Warning" not in capsys.readouterr().err
    assert program(False) == 3 and "add another checkpoint.loop" in capsys.readouterr().err
    assert program(True) == 23


@pytest.mark.parametrize("form", ["islice(loop(items), 4)", "zip(range(4), loop(items))"])
def test_a_wrapper_that_counts_is_named_and_the_advice_works(tmp_path, capsys, form):
    def program(step, is_inside=False):
        done = []
        loop, items = Checkpoint(tmp_path / str(is_inside), every=1, done=done).loop, range(9)
        if is_inside:
            for item in loop(itertools.islice(items, 4)):
                step(), done.append(item)
        elif "zip" in form:
            for _, item in zip(range(4), loop(items), strict=False):
                step(), done.append(item)
        else:
            first_four = itertools.islice(loop(items), 4)
            for item in first_four:
                step(), done.append(item)
        return done

    assert stopped_and_resumed(lambda step: program(step, True), 2) == [0, 1, 2, 3]
    assert "Warning" not in capsys.readouterr().err
    stopped_and_resumed(program, 2)
    assert f"This {form.partition('(')[0]}() counts from 0 again" in capsys.readouterr().err


def test_a_resumed_bar_goes_on(tmp_path):
    def program(step):
        counts = []
        with tqdm(
            Checkpoint(tmp_path, every=1).loop(range(10)), mininterval=0, file=io.StringIO()
        ) as bar:
            for _ in bar:
                step()
                counts.append((bar.n, bar.total))
        return counts, bar.n

    assert stopped_and_resumed(program, 4) == ([(n, 10) for n in range(4, 10)], 10)


def test_a_fresh_start_says_so(tmp_path, capsys):
    Checkpoint(tmp_path / "a")
    printed = capsys.readouterr()
    assert "has no checkpoint yet, so the run starts from the beginning" in printed.out
    assert not printed.err
    Checkpoint(tmp_path / "a", resume=tmp_path / "b")
    assert f"Warning: {tmp_path / 'b'} has no checkpoint" in capsys.readouterr().err
