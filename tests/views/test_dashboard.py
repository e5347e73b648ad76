import math
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from xla_magic.protocol.events import (
    About,
    AttemptBegan,
    AttemptEnded,
    Bar,
    Health,
    Logged,
    Output,
    Pulse,
    RankChanged,
    RankState,
    Returned,
    RunBegan,
    RunEnded,
    RunState,
    Shown,
    StopBegan,
)
from xla_magic.store.run import Run
from xla_magic.store.screen import Line
from xla_magic.views import dashboard, logs, readings
from xla_magic.views.logs import merge


def clean_html(text):
    from nbconvert.filters import strings  # The other stacks collect this file, and lack it.

    return strings.clean_html(text)


def running(size, slow=()):
    run = Run(Path("run"))
    run.apply(0, None, RunBegan(1, "TPU v5e", size))
    run.apply(0, None, AttemptBegan(-1, 1, "", list(range(size))))
    for rank in range(size):
        steps = 20 if rank in slow else 50
        run.apply(0, rank, RankChanged(RankState.RUNNING))
        run.apply(0, rank, Pulse([Bar("train", steps, 100, 5.0)], Health(steps), 1 << 30))
        run.apply(0, rank, Output(b"same\nown %d\n" % rank * 400))
    return run


def test_a_row_has_its_state_in_words_its_rate_and_its_time_left():
    html = dashboard.overview(running(2))
    assert html.count("50/100 · 5.0 it/s · 10.0 s left") == 2
    assert html.lower().count("</span> running") == 3
    assert "1.0 GiB" in html
    assert "own 1" in html


def test_a_saved_card_of_a_running_run_gives_the_time_of_its_end_and_not_the_time_left():
    html = dashboard.saved(running(2))["text/html"]
    assert len(re.findall(r"50/100 · 5.0 it/s · due \w+ \d\d:\d\d", html)) == 2
    assert "Was running" in html and "Running" not in html and " s left" not in html


def test_each_item_that_runs_has_its_bars_and_a_failure_is_given_whole():
    run = Run(Path("run"))
    run.apply(0, None, RunBegan(1, "CPU", 1, ["fold=0", "fold=1", "fold=2"]))
    for item in range(3):
        run.apply(0, None, AttemptBegan(item, 1, "", [0]))
        run.apply(0, 0, Pulse([Bar("epoch", item, 9, None), Bar("batch", 7, 20 + item, None)]))
    error = "line 15: RuntimeError: " + "the shapes differ, " * 9
    run.apply(0, 0, RankChanged(RankState.FAILED, error=error), attempt=1)
    text = re.sub("<.*?>", "", dashboard.overview(run))
    assert all(f"epoch {item}/9 &rsaquo; batch 7/{20 + item}" in text for item in range(3))
    assert f"fold=1 failed on rank 0 {error}" in text


def test_what_all_ranks_display_alike_is_held_once_and_counts_once_against_the_bound():
    run = running(64)
    for figure in "ab":
        for rank in range(64):
            run.apply(0, rank, Shown({"image/png": figure * 500_000}))
    assert [len(ranks) for ranks, _ in run.shown] == [64, 64] and not run.unshown


def test_stragglers_are_those_behind_or_waited_for():
    assert readings.stragglers(running(8).ranks) == set()
    assert readings.stragglers(running(8, slow=[3]).ranks) == {3}
    run = running(4)
    for rank in (0, 1, 3):
        run.apply(0, rank, RankChanged(RankState.WAITING))
    assert readings.stragglers(run.ranks) == {2}


def test_with_256_ranks_each_has_a_tile_and_only_those_in_trouble_a_row():
    run = running(256, slow=[77])
    run.apply(0, 200, RankChanged(RankState.FAILED))
    html = dashboard.saved(run)["text/html"]
    assert html.count("xm-tile") == 256
    assert [rank.number for rank in readings.notable(run.ranks)] == [0, 77, 200]
    assert len(html) < 300_000


def test_the_merged_log_folds_identical_lines():
    logs = [(0, ["master", "shared", "end"]), (1, ["shared", "own", "end"])]
    merged = merge((rank, list(map(Line, lines))) for rank, lines in logs)
    assert [(entry.line.text, entry.ranks) for entry in merged] == [
        ("master", [0]),
        ("shared", [0, 1]),
        ("own", [1]),
        ("end", [0, 1]),
    ]


@given(st.lists(st.lists(st.sampled_from("abc").map(Line), max_size=8), max_size=4))
def test_each_ranks_log_can_be_read_back_from_the_merged_one(logs):
    merged = merge(enumerate(logs))
    assert [
        [entry.line for entry in merged if rank in entry.ranks] for rank in range(len(logs))
    ] == logs


def log(run, rank, step=0, **series):
    """Call n gives the nth value of each series, at the optimizer's step `step + n`."""
    count = len(next(iter(series.values())))
    calls = {name: list(range(step, step + count)) for name in series}
    run.apply(0, rank, Logged(series, calls, calls))


def test_an_epoch_is_the_axis_and_the_best_one_is_marked():
    run = running(1)
    losses = [1.9, 0.92, 0.55, 0.43, 0.39, 0.372, 0.361, 0.368, 0.381, 0.40]
    log(run, 0, epoch=list(range(10)), val_loss=losses)
    html = dashboard.overview(run)
    assert html.count("<svg") == 1 and "min 0.361 at epoch 6" in html
    assert 'title="0.381 at epoch 8"' in html
    assert run.ranks[0].metrics["epoch"] == list(range(10))


def test_a_validation_curve_is_drawn_on_the_training_chart_too():
    run = running(1)
    log(run, 0, loss=[1.0] * 100)
    log(run, 0, 100, epoch=[0], val_loss=[0.5])
    assert "val_loss: </span>" in dashboard.overview(run)
    assert "0.5 at step 100" in dashboard.overview(run)


@pytest.mark.parametrize("count", [300, 100_000])
def test_figures_are_exact(count):
    run = running(1)
    values = [0.8 + n % 7 / 100 for n in range(count)]
    values[123] = 0.95
    values[200:230] = [math.nan] * 30
    log(run, 0, accuracy=values)
    assert "max 0.95 at step 123 · 30 NaN or infinite" in dashboard.overview(run)


@given(
    st.lists(st.sets(st.integers(0, 600), min_size=1), min_size=1, max_size=20), st.integers(1, 300)
)
def test_a_curve_is_the_mean_of_the_ranks_at_each_step(steps, chunk):
    run = running(len(steps))
    for rank, logged in enumerate(map(sorted, steps)):
        for part in (logged[start : start + chunk] for start in range(0, len(logged), chunk)):
            run.apply(0, rank, Logged({"a": [rank * n for n in part]}, {"a": part}, {"a": part}))
    curve = run.attempts[0].curves["a"]
    every = sorted(set().union(*steps))
    ranks = [[rank for rank, logged in enumerate(steps) if step in logged] for step in every]
    means = [step * sum(some) / len(some) for step, some in zip(every, ranks, strict=True)]
    assert list(curve.means) == means
    assert curve.means[curve.joined(curve.spans(len(every), 2)).highest] == max(means)


def test_the_mean_waits_for_a_slow_rank():
    run = running(20)
    for rank in range(20):
        log(run, rank, loss=[float(rank)] * (5 if rank == 19 else 50))
    assert "min 9.5 at step 0 · max 9.5 at step 0 · single ranks 0 to 19" in dashboard.text(run)


def test_long_and_many_metrics_stay_apart():
    run = running(1)
    long = "validation/a_rather_long_name/class_"
    log(run, 0, **{f"{long}{n}": [n + 0.5] for n in range(6)})
    html = dashboard.overview(run)
    assert len(set(re.findall(r">(…[^<]*class_\d)</span>", html))) == 4 and "2 more" in html


def test_the_merged_log_is_in_the_order_of_time_and_has_every_rank():
    run = running(8)
    for moment, rank in enumerate([7, 0, 3, 0], 10):
        run.apply(moment, rank, Output(b"at %d\n" % moment))
    run.apply(20, 5, Output(b"chatter\n" * 10_000))
    lines = logs.as_text(run.ranks)
    assert [line for line in lines if " at " in line] == [
        "[7] at 10",
        "[0] at 11",
        "[3] at 12",
        "[0] at 13",
    ]
    assert all(f"[{rank}] own {rank}" in lines for rank in (0, 1, 2, 3, 4, 6, 7))


def test_items_show_their_numbers_and_those_that_will_not_run():
    run = Run(Path("run"))
    run.apply(0, None, RunBegan(1, "CPU", 1, ["fold=0", "fold=1", "fold=2"]))
    for item, score in enumerate([0.8, 0.9]):
        run.apply(0, None, AttemptBegan(item, 1, "", [0]))
        log(run, 0, loss=[2, score])
        run.apply(0, None, Returned(item, {"score": score}))
        run.apply(0, None, AttemptEnded(RunState.SUCCEEDED))
    assert "queued" in dashboard.overview(run)
    run.apply(0, None, StopBegan())
    assert "Stopping" in dashboard.overview(run)
    run.apply(1, None, RunEnded(RunState.STOPPED))
    html = dashboard.overview(run)
    assert "queued" not in html and "not run" in html and "0.85 ± 0.071" in html
    assert html.count("<svg") == 1 and "● fold=0" in html and "● fold=1" in html
    assert "%xla_logs run prints each item's log" in dashboard.text(run)
    assert "item's log" not in dashboard.text(running(2))


def test_a_grids_card_scores_each_setting_and_names_a_gathered_mean():
    labels = [f"lr={lr}, fold={fold}" for lr in (1, 2) for fold in (0, 1)]
    about = About(flags={"each": "{'lr': [1, 2], 'fold': [0, 1]}"})
    run = Run(Path("run"))
    run.apply(0, None, RunBegan(1, "CPU", 2, labels, gathers=["score"], about=about))
    for item in (0, 1, 3, 2):
        run.apply(0, None, AttemptBegan(item, 1, "", [0, 1]))
        run.apply(0, None, Returned(item, {"score": item}))
        run.apply(0, None, AttemptEnded(RunState.SUCCEEDED))
    for view in dashboard.saved(run).values():
        assert "lr=2: score 2.5 ± 0.71 (2 items)" in view and "score (mean of ranks)" in view
        assert sorted(labels, key=view.index) == labels


def test_drawing_a_card_parses_no_python(monkeypatch):
    """A thread draws it. Up to Python 3.11.7, two threads that parse at once can fail."""
    about = About(flags={"each": "{'lr': [1], 'fold': 1}"})
    run = Run(Path("run"))
    run.apply(0, None, RunBegan(1, "CPU", 1, ["lr=1, fold='a'"], about=about))
    run.apply(0, None, AttemptBegan(0, 1, "", [0]))
    run.apply(0, None, Returned(0, {"score": 3}))
    run.apply(0, None, AttemptEnded(RunState.SUCCEEDED))
    with monkeypatch.context() as patches:
        patches.delattr("ast.parse")
        views = [dashboard.overview(run), *dashboard.saved(run).values()]
    assert all("lr=1: score 3 (1 item)" in view for view in views)


def test_a_saved_card_survives_an_export_that_sanitizes():
    run = running(3)
    log(run, 0, loss=[3, 1, 2])
    exported = clean_html(dashboard.saved(run)["text/html"])
    assert "&lt;" not in exported and "svg" not in exported
    assert "min 1 at step 1" in exported and "█▁▅" in exported and "Snapshot as of" in exported
