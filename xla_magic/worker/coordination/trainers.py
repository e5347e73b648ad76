"""What the trainers of transformers and Lightning get from a rank."""

import contextlib
from typing import NoReturn

from xla_magic.integrations import registry
from xla_magic.patches.patcher import Patcher
from xla_magic.worker import calls, context
from xla_magic.worker.coordination.orderly_stop import OrderlyStop, StopVotes
from xla_magic.worker.coordination.peers import Peers


def install(patcher: Patcher) -> None:
    for integration in registry.ALL:
        integration.follow_trainer(patcher, _Training, calls.log)
        integration.join_ranks(patcher, context.current, _exchange)


def _exchange(value: object) -> dict[int, object]:
    return Peers("an exchange of metrics").exchange(value)


class _Training:
    """The protocol TrainerServices."""

    def __init__(self, world_size: int) -> None:
        rank = context.current()
        # A trainer of one rank's own must not wait for the others.
        is_shared = world_size == len(rank.active) or rank.plan.spmd
        self._peers = Peers("the trainer's step") if is_shared else Peers()
        self._votes = StopVotes(self._peers)
        self._stop = rank.hooks.find(OrderlyStop)
        self._saving = contextlib.ExitStack()
        self._saving.enter_context(self._stop.saver())

    def must_stop(self) -> bool:
        if not self._votes.stepped():
            return False
        (reason,) = self._votes.hold()
        if reason:
            self._stop.begin_stop(reason)
        return bool(reason)

    def stop(self, text: str) -> NoReturn:
        self._peers.exchange(None)  # One of them may still be writing.
        self._stop.stop(text)

    def close(self) -> None:
        self._saving.close()
