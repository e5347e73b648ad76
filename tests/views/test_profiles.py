"""What %xla_profile says of given times."""

from types import SimpleNamespace

import pytest

from xla_magic.protocol import events
from xla_magic.protocol.profiles import Cost, Kind, Profiled
from xla_magic.store.run import Run
from xla_magic.views import profiles
from xla_magic.worker.timing import account

PARTS = {"python": "python", "host": "python", "peers": "peers", "input": "input"}


def rank_with(prompt_seconds=0, step_seconds=0, **seconds):
    costs = [Cost(f"line {n}", "f()", *cost) for n, cost in enumerate(seconds.items(), 2)]
    times = {PARTS[kind]: spent for kind, spent in seconds.items()}
    pulse = events.Pulse(times=times, step_seconds=step_seconds)
    return pulse, Profiled(sum(seconds.values()), 0, costs, prompt_seconds)


def run_of(folder, *attempts, **flags):
    run = Run(folder)
    items = [f"k={n}" for n in range(len(attempts))]
    about = events.About(flags=flags)
    run.apply(0, None, events.RunBegan(1, "CPU", len(attempts[0]), items, about=about))
    for item, ranks in enumerate(attempts):
        run.apply(0, None, events.AttemptBegan(item, 1, "", list(range(len(ranks)))))
        for number, reports in enumerate(ranks):
            for report in reports:
                run.apply(0, number, report)
    return run


def text_of(run):
    return profiles.bundle(run)["text/plain"]


def test_waiting_for_a_rank_at_a_prompt_is_no_cost(tmp_path):
    run = run_of(
        tmp_path, [rank_with(60, 0.02, python=0.6), rank_with(0, 9, python=0.6, peers=60.2)]
    )
    assert sum(finding.seconds for finding in run.profile) == pytest.approx(0.7)
    text = text_of(run)
    assert "waiting for other ranks 14%, Python 86%, 20 ms a step" in text
    assert "Time at a prompt is left out" in text and "Nothing avoidable" in text


def test_shares_never_pass_the_whole_when_reports_are_of_different_ages(tmp_path):
    run = run_of(tmp_path, [rank_with(python=12), rank_with(peers=10), rank_with(peers=10)])
    assert run.profile[0].kind == "slow rank"
    assert sum(finding.share for finding in run.profile) == pytest.approx(1)


def test_items_are_said_to_be_added_up_and_keep_their_own_paces(tmp_path):
    attempts = [[rank_with(step_seconds=pace, input=3)] for pace in (0.02, 0.09)]
    text = text_of(run_of(tmp_path, *attempts, parallel="True"))
    assert "added up over 2 items. These ran side by side" in text
    assert "20 ms to 90 ms a step" in text
    assert "added up" not in text_of(run_of(tmp_path, attempts[0]))


def test_a_python_line_that_takes_most_of_the_time_is_pointed_out(tmp_path):
    run = run_of(tmp_path, [rank_with(python=9.6, input=0.4)])
    assert "96% of the time is Python, at line 2." in text_of(run)
    assert "Nothing avoidable" not in text_of(run)
    assert not run.profile[0].fix, "it may be needed, so the run does not warn"


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ([(0, 0.03)] * 9, 0.03),
        ([(0, 0.03), (0, 0.03), (0, 0.03), (3.72, 0.03)], 0.96),
        ([(0, 0.03)] * 31 + [(3.2, 0.03)], 0.13),
        ([(0, 0.03), (0, 0.03), (0, 0.03), (0, 0.43)] * 3, 0.13),
        ([(0, 0.03)] * 20 + [(0, 60)], 0.03),
    ],
    ids=["even", "batches in fours", "many workers", "work in every fourth", "an evaluation"],
)
def test_a_steps_time_includes_what_recurs(monkeypatch, pattern, expected):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(account, "time", clock)
    times = account.StepTimes()
    times.end_step(compilations=2)
    for waited, other in pattern:
        times.note_section(("evaluation", 9), Kind.INPUT, other / 2)
        times.note_section(("training", 3), Kind.INPUT, waited)
        clock.now += waited + other
        times.end_step(compilations=2)
    assert times.seconds() == pytest.approx(expected)


def test_a_line_is_listed_once_and_the_shares_say_what_they_are_of(tmp_path):
    costs = [Cost("line 2", "f()", "compile", 30), Cost("line 2", "f()", "device", 10, 5)]
    run = run_of(tmp_path, [(events.Pulse(), Profiled(40, 5, costs))])
    run.apply(98, None, events.RunEnded(events.RunState.STOPPED))
    assert [line.strip() for line in text_of(run).splitlines()[1:5]] == [
        "The shares are of the 40.0 s that the ranks spent in the cell.",
        "40.0 s (100%)  line 2: f()",
        "30.0 s (75%) compiling, once",
        "10.0 s (25%) waiting for the device",
    ]
