"""The line magics about runs, which also serve a terminal. An empty `name` picks the default."""

import functools
import sys
from typing import Any

from xla_magic import api, phrases
from xla_magic.client import description, known_runs, session
from xla_magic.client.handle import Handle
from xla_magic.errors import SpawnError, UsageError
from xla_magic.options import value_types
from xla_magic.protocol.events import Cause, RunState
from xla_magic.store.run import Run
from xla_magic.views import dashboard, profiles, rich, run_lists, viewers
from xla_magic.views.logs import stored_text

_MOST_LISTED = 100
_MOST_COMPARED = 10
_NO_RUN = "No run has been made in this directory."


def status(name: str) -> None:
    """Show the dashboard of the latest run, or of another, and any ranks that are kept.

    Usage: %xla_status [RUN]. RUN is a run's name, its id, or -2 for the last but one.
    """
    if run := find(name):
        known_runs.handle_of(run).drop_outdated_claims()
        viewers.publish(dashboard.saved(run, with_report=True))
    else:
        print(_NO_RUN)
    _list_joinable()
    if kept := session.current().kept:
        print(kept.loss() or f"{kept.describe()}. {kept.stop_command} frees them.")


def logs(name: str, rank: str | None = None, item: str | None = None) -> None:
    """Print the logs of the latest run, or of another.

    Usage: %xla_logs [RUN] [--rank N] [--item N]. RUN is as for %xla_status. --rank may have a
    range, as in 0-3. An item of --each is given by its position from 0, or as in fold=2.
    """
    numbers = None if rank is None else value_types.ranks("--rank", rank)
    sys.stdout.write(stored_text(_required(name), numbers, item))


def wait(name: str, namespace: dict[str, Any]) -> Any:
    """Wait for the background and detached runs, deliver their results, and raise their errors.

    Usage: %xla_wait [RUN]. Interrupting it leaves the runs going.
    """
    handles = _joinable(name)
    if not handles:
        print("No background run is waiting to be joined. %xla_runs lists the earlier runs.")
        return None
    errors = []
    for handle in handles:
        if not session.current().is_own(handle):
            print(f"Joining {session.current().describe(handle)}.")
        if not name and handle.run.cause == Cause.STOP:
            handle.join()
            print(f"Run {handle.run.id} was stopped, and is passed over.")
            continue
        try:
            handle.follow(functools.partial(viewers.choose, handle.run, handle.display), namespace)
        except SpawnError as error:
            errors.append(error)
    for later in errors[1:]:
        print(f"Run {later.run.id if later.run else ''} failed too: {later}", file=sys.stderr)
    if errors:
        raise errors[0]
    return rich.last_value(handles[-1].last_expression)


def stop(name: str) -> None:
    """Stop the background and detached runs, and free the kept ranks.

    Usage: %xla_stop [RUN]. With RUN, stop that run alone, or free the ranks that it left kept.
    """
    if not name:
        ended = api.stop()
        print(f"Stopped {phrases.listed(ended)}." if ended else "Nothing is running or kept here.")
        _list_joinable()
    elif freed := session.current().stop_kept(session.current().runs.find(name).name):
        print(f"Stopped {freed}.")
    else:
        for handle in _joinable(name):
            handle.stop()
            print(f"Run {handle.run.id}: {handle.run.state}.")


def recover(name: str, namespace: dict[str, Any]) -> None:
    """Put the results that a failed, stopped or earlier run has kept into the notebook.

    Usage: %xla_recover [RUN]. Without RUN, the latest run that has any.
    """
    run = _required(name) if name else _latest_to_recover()
    if run.ended is None:
        raise UsageError(_what_to_do_with(run))
    handle = known_runs.handle_of(run)
    if not handle.has_results:
        raise UsageError(
            f"Run {run.id} has no results to recover. What --out or --gather names is stored, "
            "unless a cell in the foreground succeeds within a minute."
        )
    names = [f"`{variable}`" for variable in handle.recover(namespace)]
    what = phrases.listed(names or ["no variable. Its Run.results has what the function returned"])
    state = run.state
    if run.items:
        state += f", with {len(run.finished_items)} of {phrases.count(len(run.items), 'item')}"
    print(f"From {_called(run)} ({state}): {what}.")


def _latest_to_recover() -> Run:
    """Never go back past a run that failed with no results, since the user means that one."""
    failed = None
    for run in session.current().runs.newest_first():
        has_results = known_runs.handle_of(run).has_results
        if has_results and failed:
            raise UsageError(
                f"There is nothing to recover from {_called(failed)}, which {failed.state} before "
                f"it had a result. The earlier {_called(run)} has results. To bring those, use "
                f"%xla_recover {run.id}"
            )
        if has_results:
            return run
        if run.state in (RunState.FAILED, RunState.STOPPED):
            failed = failed or run
    raise UsageError("No run in this directory has results to recover. %xla_runs lists them.")


def _called(run: Run) -> str:
    text = session.current().describe(known_runs.handle_of(run))
    return f"{text} named {run.name!r}" if run.name else text


def runs() -> None:
    """List this directory's runs, the newest first. Usage: %xla_runs"""
    paths = session.current().runs.directories()
    listed = list(filter(None, map(session.current().runs.open, paths[-_MOST_LISTED:])))
    if not listed:
        print(_NO_RUN)
        return
    viewers.publish(run_lists.listing(listed[::-1]))
    if len(paths) > _MOST_LISTED:
        print(f"{len(paths) - _MOST_LISTED:,} earlier ones are in xla_magic.runs().")


def profile(name: str) -> None:
    """List a run's costliest lines, each with its cause and the fix. Usage: %xla_profile [RUN]"""
    viewers.publish(profiles.bundle(_required(name)))


def compare(words: list[str]) -> None:
    """Overlay the curves of runs, and show how their cells and small parameters differ.

    Usage: %xla_compare [RUN RUN ...]. Without any, the last two.
    """
    names = words or ["-2", "-1"]
    if not 2 <= len(names) <= _MOST_COMPARED:
        raise UsageError(f"%xla_compare takes 2 to {_MOST_COMPARED} runs, as in -2 -1.")
    viewers.publish(run_lists.comparison([_required(name) for name in names], description.texts))


def export(words: list[str], namespace: dict[str, Any], with_secrets: bool = False) -> None:
    """Write the latest run's cell, or another's, as a script with all that it needs.

    Usage: %xla_export FILE.py [RUN] [--with-secrets]. Large values go into FILE.inputs.
    Secrets and values of the environment are written only with --with-secrets.
    """
    from xla_magic.export import command  # Few sessions need it, and %load_ext should be quick.

    paths = [word for word in words if word.endswith(".py")] or words[:1]
    if len(paths) != 1:
        raise UsageError("%xla_export takes one file, as in %xla_export train.py [RUN].")
    run = _required(" ".join(word for word in words if word != paths[0]))
    lines = command.export(session.current(), run, paths[0], namespace, with_secrets=with_secrets)
    for line in lines:
        print(line, file=sys.stderr if line.startswith("Warning:") else sys.stdout)


def _list_joinable() -> None:
    for handle in session.current().runs.joinable():
        kind = "Detached" if handle.is_detached else "Background"
        run = handle.run
        print(f"{kind} run {run.id}: {run.state}. %xla_wait {run.id} joins it.")


def _required(name: str) -> Run:
    if run := find(name):
        return run
    raise UsageError(f"Run {name} cannot be read." if name else _NO_RUN)


def find(name: str) -> Run | None:
    known = session.current().runs
    return known.open(known.find(name)) if name else api.last_run()


def _joinable(name: str) -> list[Handle]:
    if not name:
        return session.current().default_runs()
    handles = session.current().runs.joinable()
    directory = session.current().runs.find(name)
    if matching := [handle for handle in handles if handle.run.directory == directory]:
        return matching
    raise UsageError(_what_to_do_with(_required(name)))


def _what_to_do_with(run: Run) -> str:
    """Say which command fits a run, after one that did not."""
    handle = known_runs.handle_of(run)
    if run.ended is None and handle in session.current().runs.joinable():
        return f"Run {run.id} is still going. %xla_wait {run.id} joins it."
    if run.ended is None:
        return f"Run {run.id} is still going in another kernel. Wait for it or stop it there."
    ways = f"%xla_status {run.id} shows it, and %xla_runs lists all runs."
    if handle.has_results:
        ways = f"%xla_recover {run.id} brings its results, {ways}"
    return f"Run {run.id} has ended already ({run.state}). {ways}"
