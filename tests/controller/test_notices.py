"""What a run says when its results, files, curves or a debugger's last words meet trouble."""

import threading

from xla_magic.controller import trackers
from xla_magic.controller.hosts import transfers
from xla_magic.controller.prompt_queue import PromptQueue, Question


async def gives_a_result(rank):
    return b"result"


def test_results_over_the_limit_are_delivered_but_not_stored(simulation):
    outcome = simulation.run(gives_a_result, items=("k=0",), env={"XLA_MAGIC_KEEP_GB": "1e-9"})
    assert not outcome.cause and not simulation.record.stored
    assert "from k=0 on will not outlast this kernel" in simulation.notices()
    assert "over XLA_MAGIC_KEEP_GB" in simulation.notices()


def test_a_fetch_that_fails_does_not_fail_the_run(simulation, monkeypatch):
    async def fetch(*_):
        raise OSError("Host a was lost.")

    monkeypatch.setattr(transfers, "fetch", fetch)
    assert not simulation.run(gives_a_result, hosts="a,b", fetch=("x",)).cause
    assert "--fetch failed. Host a was lost." in simulation.notices()


def test_a_trackers_process_that_dies_is_told_of(simulation, monkeypatch):
    monkeypatch.setattr(
        trackers.boot, "command", lambda *_: ["sh", "-c", "echo Broken >&2; exit 1"]
    )
    assert not simulation.run(gives_a_result, trackers=("wandb",)).cause
    assert "--track did not forward every point: Broken." in simulation.notices()


def test_a_debuggers_last_words_come_before_the_next_prompt():
    prompts = PromptQueue(threading.Event())
    for rank in range(2):
        prompts.ask(Question(rank, "", "(Pdb) "))
    assert prompts.take().rank == 0
    prompts.release(0, "--Return--")
    assert [prompts.take().text, prompts.take().rank] == ["--Return--", 1]
