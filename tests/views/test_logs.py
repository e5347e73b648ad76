from pathlib import Path

import pytest

from xla_magic.errors import UsageError
from xla_magic.protocol.events import AttemptBegan, AttemptEnded, Output, RunBegan, RunState
from xla_magic.store.run import Run
from xla_magic.views import dashboard, logs


def folds():
    """A run on two ranks that has finished folds 1 and 2, and has yet to begin fold 3."""
    run = Run(Path("run"))
    run.apply(0, None, RunBegan(1, "CPU", 2, ["fold=1", "fold=2", "fold=3"]))
    for item in range(2):
        run.apply(0, None, AttemptBegan(item, 1, f"item-{item}", [0, 1]))
        for rank in range(2):
            run.apply(0, rank, Output(b"fold %d on rank %d\n" % (item + 1, rank)))
        run.apply(1, None, AttemptEnded(RunState.SUCCEEDED))
    return run


@pytest.mark.parametrize("item", ["1", "fold=2"])
def test_an_item_is_picked_by_its_position_or_its_label(item):
    lines = logs.stored_text(folds(), [1], item).splitlines()
    assert lines[1:] == ["--- fold=2, rank 1", "fold 2 on rank 1"]


@pytest.mark.parametrize(
    ("item", "problem"),
    [("3", "from 0 to 2, or a label such as fold=1"), ("", "no item"), ("2", "not run .* fold=3")],
)
def test_an_item_that_has_no_log_is_refused(item, problem):
    with pytest.raises(UsageError, match=problem):
        logs.stored_text(folds(), None, item)


def test_a_sweeps_text_counts_its_items_and_singles_none_out():
    title, *lines = dashboard.text(folds()).splitlines()
    assert title.startswith("3 items of 2 ranks on CPU: ")
    assert [line for line in lines if "fold=" in line] == [
        "  fold=1: succeeded",
        "  fold=2: succeeded",
    ]
