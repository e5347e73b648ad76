"""A run's scores and the axes of its charts, on the card, in the list and in a comparison."""

import math
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernel import ROOT
from xla_magic.protocol import events
from xla_magic.protocol.events import RankState, RunState
from xla_magic.state.digests import PARTLY_READ
from xla_magic.store import history, provenance
from xla_magic.store.run import Run
from xla_magic.views import charts, plots, run_lists, scores


class Script:
    """Builds a run from the calls of log() that its ranks would make."""

    def __init__(self, size=1, items=0, name="run"):
        self.run = Run(Path(name))
        self.size = size
        self.calls = 0
        self.say(events.RunBegan(1, "CPU", size, [f"fold={n}" for n in range(items)]))
        if not items:
            self.begin(-1)

    def say(self, event, rank=None):
        self.run.apply(1, rank, event)

    def begin(self, item, number=1):
        self.say(events.AttemptBegan(item, number, "", list(range(self.size))))

    def log(self, optimizer=0, rank=0, **values):
        self.calls += 1
        columns = {name: [value] for name, value in values.items()}
        calls, steps = ({name: [n] for name in values} for n in (self.calls, optimizer))
        self.say(events.Logged(columns, calls, steps), rank)

    def end(self, state=RunState.SUCCEEDED):
        self.say(events.AttemptEnded(state))

    @property
    def text(self):
        return "\n".join(charts.captions(charts.of_run(self.run)))

    @property
    def html(self):
        return charts.section(self.run, is_live=True)


def sweep(name, accuracies):
    """Each fold takes more steps than the one before, and logs its accuracy once."""
    script = Script(items=len(accuracies), name=name)
    for fold, accuracy in enumerate(accuracies):
        script.begin(fold)
        for epoch in range(3):
            script.log((10 + fold) * (epoch + 1), val_loss=3 - epoch + fold)
        script.log(30 + 3 * fold, accuracy=accuracy)
        script.end()
    return script.run


def test_sweeps_are_listed_and_compared_by_their_means_with_one_line_each():
    runs = [sweep("a", [0.93] * 7 + [0.77]), sweep("b", [0.8] * 7 + [0.88])]
    listed = run_lists.listing(runs)["text/plain"]
    assert "accuracy 0.91 ± 0.057, val_loss 4.5 ± 2.4 (8 items)" in listed
    compared = run_lists.comparison(runs, {})
    assert "0.91 ± 0.057 (8 items)  0.81 ± 0.028 (8 items)" in compared["text/plain"]
    assert "val_loss, a: min 4.5 at step 51 · max 6.5 at step 17" in compared["text/plain"]
    keys = re.findall(r'color:(#\w+)">● (\w+)', compared["text/html"])
    assert len(keys) == 4 and len(set(keys)) == len(dict(keys)) == 2
    assert "single items 0.77 to 0.93" in compared["text/html"]


def test_released_folders_are_listed_and_compared_as_far_as_they_allow():
    runs = [history.load(path.parent) for path in (ROOT / "tests").rglob("events.jsonl")]
    assert len(run_lists.listing(runs)["text/plain"].splitlines()) == len(runs) + 1 > 3
    text = run_lists.comparison(runs[:10], {})["text/plain"]
    assert "Not compared: functions, modules and variables" in text and "same cell" not in text


def test_a_fold_that_stops_early_stays_in_the_mean():
    script = Script(items=2)
    for fold, losses in enumerate([[9, 8], [3, 2, 4, 6]]):
        script.begin(fold)
        for epoch, loss in enumerate(losses):
            script.log(epoch=epoch, val_loss=loss)
        script.end()
    (trace,) = charts.of_runs([("a", script.run.attempts)])["val_loss"]
    assert (list(trace.curve.means), trace.axis) == ([6, 5, 6, 7], "epoch")
    assert scores.of(script.run)["val_loss"].figure == "7 ± 1.4"


def test_only_finished_items_count_and_a_returned_number_wins():
    script = Script(items=3)
    for item, number, value, state in [(0, 1, 9, "failed"), (0, 2, 1, "succeeded")]:
        script.begin(item, number)
        script.log(loss=value, accuracy=0)
        script.end(RunState(state))
    script.say(events.Returned(0, {"accuracy": 0.5}))
    script.begin(1)
    script.log(loss=7)
    texts = {name: score.text for name, score in scores.of(script.run).items()}
    assert texts == {"accuracy": "0.5 (1 of 3 items)", "loss": "1 (1 of 3 items)"}


def test_ranks_that_end_at_different_steps_all_count():
    script = Script(2)
    script.log(10, 0, accuracy=0.5)
    script.log(9, 1, accuracy=1)
    script.end()
    assert scores.of(script.run)["accuracy"].text == "0.75"


def test_a_run_that_only_restored_says_so_unless_its_own_attempt_had_trained():
    for first, remark in [("all", "restored a checkpoint, trained nothing"), ("", "")]:
        script = Script()
        script.say(events.Pulse(restored=first), 0)
        script.begin(-1, 2)
        script.say(events.Pulse(restored="all"), 0)
        assert scores.remark(script.run) == remark
        assert remark in run_lists.listing([script.run])["text/plain"]
        assert (
            remark in run_lists.comparison([script.run, Script(name="other").run], {})["text/plain"]
        )


@pytest.mark.parametrize(
    ("last", "best"), [(0.1, "0.1 at step 30 ·"), (9, "1 at step 20 (epoch 3)")]
)
def test_a_point_after_the_loop_gets_no_epoch(last, best):
    script = Script()
    for epoch in range(6):
        script.log(5 * (epoch + 1), epoch=epoch, val_loss=abs(epoch - 3) + 1)
    script.log(30, val_loss=last)
    assert f"min {best}" in script.text and ">epoch<" not in script.html


def test_a_last_point_of_all_ranks_is_not_mixed_into_rank_zeros_epochs():
    script = Script(2)
    script.log(5, epoch=0, val_loss=4)
    script.log(10, 1, val_loss=2)
    script.log(10, epoch=1, val_loss=3)
    script.log(10, val_loss=0)
    assert list(script.run.current.curves["val_loss"].means) == [4, 3, 1]


def test_with_accumulation_both_losses_are_on_the_optimizers_axis():
    script = Script()
    for batches in range(1, 41):
        script.log(batches // 4, step=batches, loss=1 / batches)
    script.log(10, epoch=0, val_loss=0.5)
    first = script.html.split("xm-figure")[1]
    assert "min 0.025 at optimizer step 10 (step 40)" in first
    assert ">0.5 at step 10 (epoch 0)" in first


@pytest.mark.parametrize(
    ("step", "loss", "val_loss"),
    [
        (lambda epoch, n: 3 * epoch + n, "step 8 (epoch 2)", "step 8 (epoch 2)"),
        (lambda epoch, n: n, "optimizer step 9 (epoch 2, step 2)", "epoch 2 (step 2)"),
    ],
)
def test_a_point_with_a_step_keeps_its_epoch(step, loss, val_loss):
    script = Script()
    for epoch in range(3):
        for n in range(3):
            script.log(3 * epoch + n + 1, epoch=epoch, step=step(epoch, n), loss=9 - 3 * epoch - n)
        script.log(3 * epoch + 3, epoch=epoch, step=step(epoch, 2), val_loss=3 - epoch)
    assert f" loss: min 1 at {loss}" in script.text
    assert f"val_loss: min 1 at {val_loss}" in script.text


def test_after_a_failure_a_curve_ends_where_all_ranks_were():
    script = Script(2)
    for epoch, by_rank in enumerate([(2, 6), (1, 5), (1,)]):
        for rank, loss in enumerate(by_rank):
            script.log(0, rank, epoch=epoch, val_loss=loss)
    script.say(events.RankChanged(RankState.DONE), 0)
    script.say(events.RankChanged(RankState.FAILED), 1)
    script.end(RunState.FAILED)
    assert "min 3 at epoch 1" in script.text and "1 later point left out" in script.text
    assert scores.of(script.run)["val_loss"].text == "3"


@pytest.mark.parametrize("names", [["val_loss"], ["accuracy"], ["eval/f1", "loss"]])
def test_many_training_metrics_do_not_crowd_out_the_telling_ones(names):
    script = Script()
    for step in range(1, 5):
        script.log(step, **{f"norm_{n}": n for n in range(9)})
        if step % 2:
            script.log(step, **dict.fromkeys(names, 1))
    assert all(f"  {name}: min" in script.text for name in names)


def test_axis_labels_are_round():
    script = Script()
    script.log(1, loss=1.184)
    script.log(23_456, loss=0.003776)
    labels = re.findall(r">([^<]+)</text>", script.html)
    assert labels == ["0", "0.5", "1", "1.5", "5000", "10k", "15k", "20k", "optimizer step"]


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=2))
def test_any_range_has_a_few_distinct_levels(bounds):
    levels = plots.round_levels(*sorted(bounds))
    assert 1 <= len(levels) == len({f"{level:g}" for level in levels}) <= 7
    assert all(map(math.isfinite, levels))


def test_a_value_that_was_only_partly_read_is_not_said_to_be_the_same():
    inputs = {"table": f"<5f0c>{PARTLY_READ}"}
    differences = provenance.Differences()
    differences.add(inputs, inputs)
    assert differences.caveat == "Not compared: parts of `table`, libraries and data files."


def test_a_comparison_has_twelve_scores_among_them_each_runs_first():
    scripts = Script(name="a"), Script(name="b")
    scripts[0].log(**{f"score_{number}": number for number in range(14)})
    scripts[1].log(other=1)
    lines = run_lists.comparison([script.run for script in scripts], {})["text/plain"].splitlines()
    titles = [line.split("  ")[0] for line in lines[3:16]]
    assert titles == ["score_0", "other", *(f"score_{n}" for n in range(1, 11)), "3 more"]
