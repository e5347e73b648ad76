"""One attempt, however it ends. The seconds here are those of the simulation's clock."""

from asyncio import sleep

import pytest

from xla_magic.controller import worker_group
from xla_magic.controller.worker_group import KeptGroup, Worker
from xla_magic.protocol.events import Cause, Pulse
from xla_magic.protocol.hosts import Chunk
from xla_magic.protocol.ranks import Compiling, Failed, Idle, PatchFailed, Raised, RescueEnded


async def forever(rank):
    await sleep(1e6)


async def deaf(rank):
    rank.is_deaf = True
    await sleep(1e6)


def test_no_rank_is_released_before_all_have_finished(simulation):
    outcome = simulation.run(lambda rank: sleep(10 * rank.number), nprocs=3)
    assert outcome.cause is None
    assert sorted(simulation.events) == [(20, "release", rank) for rank in range(3)]
    assert [rank.state for rank in simulation.record.ranks] == ["done"] * 3


@pytest.mark.parametrize(("others", "is_killed"), [(forever, False), (deaf, True)])
def test_a_failure_is_reported_within_two_seconds(simulation, others, is_killed):
    async def script(rank):
        await (sleep(5) if rank.number == 2 else others(rank))
        raise ValueError("planted")

    outcome = simulation.run(script, nprocs=4)
    assert (outcome.cause, outcome.rank) == (Cause.EXCEPTION, 2)
    assert outcome.report.startswith("rank 2 raised ValueError at line 2\n")
    assert 5 < simulation.seconds < 7
    assert {rank for _, rank in simulation.signals("SIGINT")} == {0, 1, 3}
    assert {rank for _, rank in simulation.signals("SIGKILL")} == (
        {0, 1, 3} if is_killed else set()
    )


def test_ranks_that_fail_a_moment_apart_share_one_report(simulation):
    async def script(rank):
        await sleep(0.3 * rank.number)
        raise ValueError("same")

    assert simulation.run(script, nprocs=3).report.startswith("ranks 0-2 raised ValueError")


def test_a_death_is_blamed_and_the_lost_peers_are_not(simulation):
    async def script(rank):
        if rank.number == 1:
            await sleep(0.1)
            rank.exit(-11)
        raise RuntimeError("Connection closed by peer")

    outcome = simulation.run(script, nprocs=3)
    assert (outcome.cause, outcome.rank) == (Cause.DEATH, 1)
    assert outcome.report.startswith("rank 1 was killed by SIGSEGV")


def test_a_timeout_shows_where_each_rank_was(simulation):
    async def script(rank):
        rank.line = 7 if rank.number else 3
        await forever(rank)

    outcome = simulation.run(script, nprocs=4, timeout=3600)
    assert outcome.cause is Cause.TIMEOUT
    assert "3 ranks (1-3) at line 7: code_7()\n  rank 0 at line 3" in outcome.report
    assert 3600 <= simulation.seconds < 3602


def test_the_timeout_stands_still_at_a_prompt(simulation):
    async def script(rank):
        await sleep(4)
        assert rank.number or (await rank.ask("(Pdb) ")).data == b"c"

    at = {500: lambda: simulation.prompts.take().answer("c", "")}
    assert simulation.run(script, timeout=5, at=at).cause is None
    assert simulation.seconds >= 500


def test_a_quiet_spell_is_shown_until_there_is_progress_and_kills_nobody(simulation):
    async def script(rank):
        await sleep(100)
        rank.print("awake")
        await sleep(10)

    seen = []
    at = dict.fromkeys((29, 31, 105), lambda: seen.append(simulation.record.status))
    assert simulation.run(script, at=at).cause is None
    assert (seen[0], seen[2]) == ("", "")
    assert "No output or progress for 30 s" in seen[1]
    assert "2 ranks (0-1) at line 2" in seen[1]


def test_a_pulse_with_no_progress_does_not_end_a_quiet_spell(simulation):
    async def script(rank):
        for second in range(40):
            rank.send(Pulse(memory=second))
            await sleep(1)

    seen = []
    simulation.run(script, at={35: lambda: seen.append(simulation.record.status)})
    assert "No output or progress" in seen[0]


def test_a_rank_that_finishes_while_the_others_wait_is_named(simulation):
    async def script(rank):
        if rank.number != 1:
            await rank.wait_in("all_reduce", [0, 1, 2])

    outcome = simulation.run(script, nprocs=3)
    assert (outcome.cause, outcome.rank) == (Cause.HANG, 1)
    assert outcome.report.startswith("rank 1 finished the cell while the others wait in all_reduce")


def test_a_long_wait_for_a_rank_that_is_still_at_work_is_no_hang(simulation):
    async def script(rank):
        await (rank.wait_in("barrier", [0, 1]) if rank.number else forever(rank))

    assert simulation.run(script, at={9000: simulation.stop}).cause is Cause.STOP


@pytest.mark.parametrize(
    ("grace", "stops", "killed_at"), [(None, [10], 13), (60, [10], 70), (60, [10, 12], 12)]
)
def test_a_stop_gives_the_grace_unless_it_is_asked_for_twice(simulation, grace, stops, killed_at):
    outcome = simulation.run(deaf, grace=grace, at=dict.fromkeys(stops, simulation.stop))
    assert (outcome.cause, simulation.record.state) == (Cause.STOP, "stopped")
    assert simulation.signals("SIGINT")[0][0] == 10
    assert simulation.signals("SIGKILL")[0][0] == killed_at


def test_a_rank_that_hangs_on_its_way_out_costs_a_warning_only(simulation):
    async def script(rank):
        rank.is_deaf = rank.number == 1

    assert simulation.run(script).cause is None
    (notice,) = simulation.record.notices
    assert "rank 1 hung and was killed during shutdown" in notice.text


def test_a_required_patch_that_failed_keeps_the_cell_from_running(simulation):
    simulation.opening = lambda rank: rank.send(PatchFailed("It cannot see a step.", True))
    outcome = simulation.run(forever, retries=3)
    assert (outcome.cause, simulation.jobs) == (Cause.PATCH, [])
    assert outcome.report.startswith("It cannot see a step.")
    assert len(simulation.record.attempts) == 1


def test_an_optional_patch_that_failed_gives_one_notice_in_a_session(simulation):
    simulation.opening = lambda rank: rank.send(PatchFailed("It cannot show bars.", False))
    notices = []
    for _ in range(2):
        assert simulation.run(lambda rank: sleep(1), nprocs=4).cause is None
        notices.append([notice.text for notice in simulation.record.notices])
    assert notices == [["It cannot show bars."], []]


@pytest.mark.parametrize("ordinals", [[0, 0], [0, 2]])
def test_a_runtime_that_numbers_its_ranks_wrongly_gets_no_job(simulation, monkeypatch, ordinals):
    def opening(rank):
        rank.number = ordinals[rank.slot]

    def unnumbered(*fields):  # On a TPU, a rank's number is known only once its device is open.
        return Worker(*fields[:-1], rank=None)

    monkeypatch.setattr(worker_group, "Worker", unnumbered)
    simulation.opening = opening
    outcome = simulation.run(forever)
    assert (outcome.cause, simulation.jobs) == (Cause.HOST, [])
    assert f"gave ordinal {ordinals[1]} to a rank of 2" in outcome.report


@pytest.mark.parametrize(("pause", "is_cut"), [(15, False), (60, True)])
def test_a_rescue_goes_on_for_as_long_as_results_keep_coming(simulation, pause, is_cut):
    async def script(rank):
        rank.send(Failed([Raised("ValueError", "planted", rank.stack)], is_rescuing=True))
        for _ in range(5):
            await sleep(pause)
            rank.send(Chunk(b"result"))
        rank.send(RescueEnded())

    assert simulation.run(script, nprocs=1, outs=("x",)).cause is Cause.EXCEPTION
    assert (simulation.seconds < 75) == is_cut
    notices = [notice.text for notice in simulation.record.notices]
    assert any("Not all results could be rescued" in text for text in notices) == is_cut


@pytest.mark.parametrize("is_compiling", [True, False])
def test_compiling_does_not_count_against_a_kept_devices_time_to_finish(simulation, is_compiling):
    async def script(rank):
        rank.is_deaf = True
        rank.report(ValueError("planted"))
        rank.send(RescueEnded())
        rank.send(Compiling(is_compiling))
        await sleep(300)
        rank.send(Compiling(False))
        rank.send(Idle([]))
        await forever(rank)

    assert simulation.run(script, keep=True, kept=KeptGroup()).is_kept == is_compiling


def test_debug_opens_no_prompt_in_a_rank_that_died_after_its_error(simulation):
    async def script(rank):
        rank.report(ValueError("planted"))
        rank.exit(1)

    outcome = simulation.run(script, nprocs=1, debug=True)
    assert outcome.report.startswith("rank 0 raised ValueError")
    assert simulation.prompts.take() is None


def test_kept_ranks_get_no_grace_once_one_has_died(simulation):
    async def script(rank):
        if rank.number:
            rank.exit(1)
        await deaf(rank)

    outcome = simulation.run(script, keep=True, kept=KeptGroup())
    assert (outcome.cause, outcome.is_kept) == (Cause.DEATH, False)
    assert simulation.seconds < 2
