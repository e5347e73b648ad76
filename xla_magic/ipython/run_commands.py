"""What the line magics about runs do. A terminal has the same commands. `name` may be empty."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from xla_magic import api, phrases
from xla_magic.client import session
from xla_magic.client.handle import Handle
from xla_magic.errors import UsageError
from xla_magic.options.value_types import parse_ranks
from xla_magic.store import history
from xla_magic.store.run import Run
from xla_magic.views import rich, stored_logs, viewers


def status(name: str) -> Run | None:
    run = _find(name)
    if run:
        viewers.show_once(run)
    print(f"Run {run.id}" if run else "No run has been made in this directory.")
    for handle in session.current().joinable():
        kind, own = "Detached" if handle.is_detached else "Background", handle.run
        print(f"{kind} run {own.id}: {own.state}. %xla_wait joins it.")
    if kept := session.current().kept:
        print(kept.loss() or f"{kept.describe()}. %xla_stop frees them.")
    return run


def logs(name: str, ranks: str | None) -> None:
    run = _find(name)
    if run is None:
        raise UsageError("No run has been made in this directory.")
    sys.stdout.write(stored_logs.text(run, None if ranks is None else parse_ranks(ranks)))


def wait(name: str, namespace: dict[str, Any]) -> Any:
    handles = _joinable(name)
    if not handles:
        print("No background run is waiting to be joined.")
        return None
    for handle in handles:
        handle.follow(functools.partial(viewers.choose, handle.run, handle.display), namespace)
    return rich.last_value(handles[-1].last_expression)


def stop(name: str) -> None:
    if name:
        for handle in _joinable(name):
            handle.stop()
            print(f"Run {handle.run.id}: {handle.run.state}.")
    else:
        ended = api.stop()
        print(f"Stopped {phrases.listed(ended)}." if ended else "Nothing is running or kept.")


def recover(name: str, namespace: dict[str, Any]) -> None:
    own = session.current()
    runs = [_find(name)] if name else own.newest_runs()
    run = next((run for run in runs if run and (name or own.handle_of(run).has_results)), None)
    if run is None:
        raise UsageError("No run in this directory has results to recover.")
    if run.ended is None:
        raise UsageError(f"Run {run.id} is still going. %xla_wait {run.id} joins it.")
    handle = own.handle_of(run)
    if not handle.has_results:
        raise UsageError(
            f"Run {run.id} has no results to recover. They are stored for --each, for --detach and "
            "for runs of over a minute, as far as --out or --gather names them."
        )
    names = [f"`{own}`" for own in handle.recover(namespace)]
    items = f", with {run.finished_items} of {phrases.count(len(run.items), 'item')}" * bool(
        run.items
    )
    what = (
        phrases.listed(names)
        if names
        else "no variable. Its Run.results has what the function returned"
    )
    print(f"From run {run.id} ({run.state}{items}): {what}.")


def _find(name: str) -> Run | None:
    return session.current().open_run(history.find(os.getcwd(), name)) if name else api.last_run()


def _joinable(name: str) -> list[Handle]:
    handles = session.current().joinable()
    if not name:
        return handles
    directory = history.find(os.getcwd(), name)
    if found := [handle for handle in handles if handle.run.directory == directory]:
        return found
    raise UsageError(
        f"Run {directory.name} is not one of this kernel's background runs, nor a detached run "
        f"that has yet to be joined. %xla_recover {directory.name} brings its stored results."
    )
