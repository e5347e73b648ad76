"""What a checkpoint says goes to the run's report in a rank, and is printed elsewhere."""

import sys

from xla_magic.protocol.events import Notice
from xla_magic.worker import context

AFRESH = "To start again, give Checkpoint resume=False, or another directory."


def tell(text: str) -> None:
    rank = context.find()
    if rank is None:
        print(text)
    elif rank.number == min(rank.active):
        rank.channel.send(Notice(text, "note"))


def warn(text: str) -> None:
    if rank := context.find():
        rank.warn(text)
    else:
        print(f"Warning: {text}", file=sys.stderr)
