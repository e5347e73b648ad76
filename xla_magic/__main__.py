"""python -m xla_magic: the line magics, from a terminal in the notebook's directory."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from xla_magic.client import known_runs, session
from xla_magic.errors import SpawnError, UsageError
from xla_magic.ipython import doctor, run_commands
from xla_magic.protocol.events import Cause, RunState
from xla_magic.views.viewers import TextViewer


def main(arguments: Sequence[str] | None = None) -> int:
    given = _parser().parse_args(arguments)
    try:
        if given.command == "runs":
            run_commands.runs()
        elif given.command == "status":
            return _status(given.run, follows=given.follow)
        elif given.command == "logs":
            run_commands.logs(given.run, given.rank, given.item)
        elif given.command == "stop":
            run_commands.stop(given.run)
        else:
            doctor.examine(given.hosts, given.check)
    except UsageError as error:
        print(error, file=sys.stderr)
        return 2
    except SpawnError as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        session.current().close()
    return 0


def _status(name: str, *, follows: bool) -> int:
    run = run_commands.find(name) if follows else None
    run_commands.status(name)
    if not run:
        return 0
    if run.ended is None:
        known_runs.follow(run).show(TextViewer(run))
        if run.report and run.cause != Cause.TIME_LIMIT:
            print(run.report)
    return int(run.state == RunState.FAILED)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m xla_magic", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("runs", help="list this directory's runs")
    status = commands.add_parser("status", help="show a run")
    status.add_argument("--follow", "-f", action="store_true", help="go on until the run ends")
    logs = commands.add_parser("logs", help="print a run's logs")
    logs.add_argument("--rank", help="only these ranks, as in 0-3")
    logs.add_argument("--item", help="only this item of --each: its position from 0, or its label")
    stop = commands.add_parser("stop", help="stop a detached run, or all of them")
    for command in (status, logs, stop):
        command.add_argument(
            "run", nargs="?", default="", help="its name, its id, or the end of that"
        )
    examine = commands.add_parser("doctor", help="report the set-up and its problems")
    examine.add_argument("--check", nargs="?", const="", help="also run all checks, or those named")
    examine.add_argument("--hosts", default="auto")
    return parser


if __name__ == "__main__":
    sys.exit(main())
