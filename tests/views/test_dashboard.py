from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from xla_magic.protocol.events import (
    AttemptBegan,
    Bar,
    Health,
    Output,
    Pulse,
    RankChanged,
    RankState,
    RunBegan,
)
from xla_magic.store.run import Run
from xla_magic.store.screen import Line
from xla_magic.views import dashboard, readings
from xla_magic.views.merging import merge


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
    assert html.count("</em> running") == 3
    assert "1.0 GiB" in html
    assert "own 1" in html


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
    assert html.count("--done:") == 256
    assert [rank.number for rank in readings.notable(run.ranks, 8)] == [0, 77, 200]
    assert len(html) < 400_000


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
