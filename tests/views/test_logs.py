from pathlib import Path

import pytest

from tests.views.test_dashboard import running
from xla_magic.errors import UsageError
from xla_magic.protocol.events import (
    AttemptBegan,
    AttemptEnded,
    Logged,
    Output,
    RunBegan,
    RunEnded,
    RunState,
)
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


def test_logs_that_a_run_does_not_have_are_refused_or_said_to_be_empty():
    with pytest.raises(UsageError, match="has ranks 0 to 1, not 2"):
        logs.stored_text(folds(), [2])
    with pytest.raises(UsageError, match="Leave out --item"):
        logs.stored_text(running(1), None, "0")
    run = folds()
    run.apply(1, None, AttemptBegan(2, 1, "item-2", [0, 1]))
    assert logs.stored_text(run, None, "2").endswith("Nothing was printed.\n")


def test_of_very_many_items_the_one_that_failed_keeps_its_tab_and_the_last_have_curves():
    run = Run(Path("run"))
    run.apply(0, None, RunBegan(1, "CPU", 1, [f"k={item}" for item in range(50)]))
    for item in range(50):
        run.apply(0, None, AttemptBegan(item, 1, "", [0]))
        run.apply(0, 0, Output(b"log of %d\n" % item))
        run.apply(0, 0, Logged({f"metric {number}": [item] for number in range(4)}))
        run.apply(1, None, AttemptEnded(RunState.SUCCEEDED if item else RunState.FAILED))
    run.apply(1, None, RunEnded(RunState.FAILED))
    html = dashboard.saved(run)["text/html"]
    assert 'data-first="item0.1"' in html and ">log of 0</span></pre>" in html
    assert "The curves are those of the last 10" in html
    assert "● k=40" in html and "● k=39" not in html
    assert "1 more in Run.history(): metric 3" in html
