"""Items, retries and transfers. The seconds here are those of the simulation's clock."""

import dataclasses
import threading
from asyncio import sleep

import pytest

from xla_magic import UsageError
from xla_magic.controller.spec import EarlierEvent
from xla_magic.controller.worker_group import KeptGroup
from xla_magic.protocol import hosts, messages
from xla_magic.protocol.events import Cause, Returned
from xla_magic.protocol.ranks import CanSave, Compiled, Reached, Stage
from xla_magic.store import writer


async def succeed(rank):
    return b"result"


def attempts(simulation):
    return [(attempt.item, attempt.number, attempt.state) for attempt in simulation.record.attempts]


def test_a_spec_is_frozen_and_survives_json(simulation):
    spec = simulation.spec(items=("a", "b"), ranks=(0,), timeout=2.5, hints={"x": "y"})
    spec = dataclasses.replace(spec, earlier_events=(EarlierEvent(Returned(0, {"y": 0.5})),))
    assert messages.from_json(messages.to_json(spec)) == spec
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.retries = 1


def test_each_item_has_its_own_retries_and_the_first_lasting_failure_ends_the_run(simulation):
    async def script(rank):
        assert (rank.job.item, rank.job.attempt) in ((0, 2), (2, 1))

    outcome = simulation.run(script, items=("k=a", "k=b", "k=c"), retries=1)
    assert attempts(simulation) == [
        (0, 1, "failed"),
        (0, 2, "succeeded"),
        (1, 1, "failed"),
        (1, 2, "failed"),
    ]
    assert outcome.report.startswith("k=b: ranks 0-1 raised AssertionError")
    assert len(simulation.ranks) == 8
    assert not any(rank.is_alive for rank in simulation.ranks[:6])


def test_a_stopped_run_is_not_retried(simulation):
    simulation.run(lambda rank: sleep(60), retries=5, at={1: simulation.stop})
    assert attempts(simulation) == [(-1, 1, "stopped")]


@pytest.mark.parametrize("where", ["local", "a,b"])
def test_a_retry_after_a_lost_agent_has_the_launchs_directory_and_environment(
    simulation, monkeypatch, where
):
    def move_on_and_lose_the_agent():
        monkeypatch.chdir("/")
        monkeypatch.setenv("STAGE", "later")
        simulation.links[-1].close("the agent was killed")

    env = {"STAGE": "launch"}
    at = {5: move_on_and_lose_the_agent}
    outcome = simulation.run(lambda rank: sleep(10), hosts=where, env=env, retries=1, at=at)
    assert (outcome.cause, [job.attempt for job in simulation.jobs]) == (None, [1, 1, 2, 2])
    assert {job.environment.cwd for job in simulation.jobs} == {str(simulation.folder)}
    probes = [message for message in simulation.heard if isinstance(message, hosts.Probe)]
    assert all(probe == probes[0] for probe in probes[::2])
    assert where != "local" or {job.environment.env["STAGE"] for job in simulation.jobs} == {
        "launch"
    }


def test_the_ranks_of_a_lost_host_are_not_said_to_have_died_with_a_fork_server(simulation):
    at = {5: lambda: simulation.links[-1].close("its connection closed")}
    outcome = simulation.run(lambda rank: sleep(10), hosts="a,b", at=at)
    assert outcome.cause is Cause.HOST
    shown = [(rank.state, rank.error) for rank in simulation.record.ranks]
    assert shown == [("stopped", ""), ("failed", "")]


@pytest.mark.parametrize(("free_after", "cause"), [(10, None), (1000, Cause.CHIPS_BUSY)])
def test_busy_chips_are_tried_again_for_a_while(simulation, free_after, cause):
    def opening(rank):
        if simulation.loop.time() - simulation.began < free_after:
            raise RuntimeError("open(/dev/vfio/0): Device or resource busy")

    simulation.opening = opening
    assert simulation.run(succeed).cause is cause
    assert min(free_after, 45) <= simulation.seconds < min(free_after, 45) + 4
    assert len(attempts(simulation)) == 1


@pytest.mark.parametrize("request_type", [hosts.Hold, hosts.Extract])
def test_sending_variables_or_files_can_be_stopped(simulation, request_type):
    simulation.unanswered = (request_type,)
    outcome = simulation.run(succeed, hosts="a,b", put=("payload",), at={30: simulation.stop})
    assert (outcome.cause, simulation.seconds, simulation.jobs) == (Cause.STOP, 30, [])


def test_a_fetch_can_be_stopped_and_the_results_stay(simulation):
    simulation.unanswered = (hosts.Archive,)
    outcome = simulation.run(succeed, hosts="a,b", fetch=("big",), at={30: simulation.stop})
    assert (outcome.cause, simulation.seconds) == (None, 31)
    assert "--fetch was interrupted" in simulation.record.notices[0].text


def test_the_stop_that_ends_the_ranks_still_fetches_their_files(simulation):
    simulation.run(lambda rank: sleep(60), hosts="a,b", fetch=("x",), at={1: simulation.stop})
    assert sum(isinstance(message, hosts.Archive) for message in simulation.heard) == 2
    assert "no host has x" in simulation.record.notices[0].text


def test_loading_a_slow_result_can_be_stopped(simulation):
    simulation.receive = lambda outcome, item: simulation.stall()
    outcome = simulation.run(succeed, at={30: simulation.stop})
    assert (outcome.cause, simulation.seconds) == (Cause.STOP, 31)
    assert "while its results were loading" in outcome.report


def test_a_fault_of_our_own_ends_the_run_and_its_ranks(simulation):
    simulation.receive = lambda outcome, item: 1 / 0
    outcome = simulation.run(succeed)
    assert (outcome.cause, simulation.record.state) == (Cause.INTERNAL, "failed")
    assert "ZeroDivisionError" in (simulation.record.directory / "debug.log").read_text()


def test_a_stalled_disk_holds_up_no_rank(simulation, monkeypatch):
    disk, write = threading.Event(), writer._append_to_file
    monkeypatch.setattr(writer, "_append_to_file", lambda *args: (disk.wait(), write(*args)))

    async def script(rank):
        for step in range(100):
            rank.print(step)
            await sleep(1)
        disk.set()

    assert simulation.run(script).cause is None
    assert simulation.record.ranks[1].log.read_text().split() == [str(n) for n in range(100)]


def test_kept_ranks_serve_the_next_run_until_one_dies(simulation):
    async def fail(rank):
        raise ValueError

    async def die(rank):
        rank.exit(1)

    kept = KeptGroup()
    assert simulation.run(succeed, keep=True, kept=kept).is_kept
    assert "still have their variables" in simulation.run(fail, keep=True, kept=kept).report
    assert "state is gone" in simulation.run(die, keep=True, kept=kept).report
    assert (kept.is_gone, len(simulation.ranks)) == (True, 2)
    assert [job.generation for job in simulation.jobs[::2]] == [0, 0, 1]


def test_no_rank_is_started_ahead_whatever_the_former_setting_says(simulation):
    assert not simulation.run(succeed, env={"XLA_MAGIC_SPARE_RANKS": "1"}).cause
    simulation.loop.run_until_complete(sleep(1))
    assert len(simulation.ranks) == 2


@pytest.mark.parametrize(
    ("second", "flags", "is_told"),
    [
        ({"a": 6, "b": 6}, {}, True),
        ({"a": 6, "other": 60}, {}, False),
        ({"a": 6, "b": 6}, {"items": ("k=1",)}, False),
    ],
)
def test_keep_is_suggested_after_ten_seconds_of_the_same_compilations(
    simulation, second, flags, is_told
):
    for graphs, more in (({"a": 20, "b": 20}, {}), (second, flags)):

        async def script(rank, graphs=graphs):
            rank.send(Compiled(graphs))

        simulation.run(script, **more)
    notes = ["spent 12.0 s" in notice.text for notice in simulation.record.notices]
    assert notes == ([True] if is_told else [])


@pytest.mark.parametrize(("env", "seconds"), [({}, 18), ({"XLA_MAGIC_REACH_SECONDS": "40"}, 40)])
def test_a_silent_host_is_given_up_on_after_its_time(simulation, env, seconds):
    simulation.unanswered = (hosts.Probe,)
    with pytest.raises(UsageError, match=f"no answer in {seconds} s"):
        simulation.run(succeed, hosts="a,b", env=env)
    assert simulation.loop.time() == pytest.approx(seconds, abs=1)


@pytest.mark.parametrize(("env", "seconds"), [({}, 60), ({"XLA_MAGIC_SAVE_SECONDS": "7"}, 7)])
def test_a_stop_waits_so_long_for_a_loop_to_reach_its_save(simulation, env, seconds):
    async def script(rank):
        rank.send(CanSave(True))
        await sleep(600)

    simulation.run(script, env=env, at={1: simulation.stop})
    assert simulation.signals("SIGINT")[0][0] == pytest.approx(1 + seconds, abs=0.5)


def test_a_file_that_cannot_be_sent_fails_the_run_before_any_rank_starts(simulation):
    outcome = simulation.run(succeed, hosts="a,b", carried_modules="missing")
    assert (outcome.cause, simulation.ranks) == (Cause.TRANSFER, [])
    assert "missing" in outcome.report


def test_no_item_begins_after_the_time_limit(simulation):
    async def script(rank):
        rank.send(Reached(Stage.RETURNING))
        await sleep(200)

    outcome = simulation.run(script, items=("k=a", "k=b"), time_limit=100)
    assert outcome.cause is Cause.TIME_LIMIT
    assert attempts(simulation) == [(0, 1, "succeeded")]


def test_a_host_that_stays_lost_ends_the_retries(simulation):
    def lose_the_host():
        simulation.unanswered = (hosts.Probe,)
        simulation.links[-1].close("its connection closed")

    outcome = simulation.run(lambda rank: sleep(10), hosts="a,b", retries=3, at={5: lose_the_host})
    assert (outcome.cause, len(attempts(simulation))) == (Cause.HOST, 1)
    assert "No retry is possible" in simulation.notices()


def test_a_host_that_cannot_start_its_ranks_is_named(simulation):
    def opening(rank):
        if rank.number == 1:
            rank.agent.send(hosts.Reply("There is no memory to fork.", ok=False), rank.topic)

    simulation.opening = opening
    outcome = simulation.run(succeed, hosts="a,b")
    assert outcome.report.startswith("Host b: There is no memory to fork.")


def test_kept_ranks_that_the_time_limit_cost_are_said_to_be_gone(simulation):
    async def script(rank):
        rank.is_deaf = True
        await sleep(600)

    outcome = simulation.run(script, keep=True, kept=KeptGroup(), time_limit=100)
    assert outcome.cause is Cause.TIME_LIMIT
    assert "state is gone" in simulation.notices()


def test_what_kept_ranks_print_between_cells_shows_in_the_next(simulation):
    kept = KeptGroup()
    simulation.run(succeed, keep=True, kept=kept)
    simulation.loop.call_soon(simulation.ranks[1].print, "from a thread")
    simulation.loop.run_until_complete(sleep(1))
    simulation.run(succeed, keep=True, kept=kept)
    assert [rank.output.strip() for rank in simulation.record.ranks] == ["", "from a thread"]


@pytest.mark.parametrize(
    ("flags", "cause"), [({}, Cause.STOP), ({"time_limit": 20}, Cause.TIME_LIMIT)]
)
def test_waiting_for_another_runs_devices_can_end(simulation, monkeypatch, flags, cause):
    monkeypatch.setattr(simulation.resources.devices, "users", lambda devices: ["other"])
    at = {30: simulation.stop}
    outcome = simulation.run(succeed, parallel=True, items=("k=a",), at=at, **flags)
    assert (outcome.cause, simulation.ranks) == (cause, [])
