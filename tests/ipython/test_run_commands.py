"""What the line magics say of a run is true at the moment when they say it."""

import os
from types import SimpleNamespace

import pytest

from tests.client.test_recovering import fail
from tests.in_process import Notebook
from tests.kernel import ROOT
from xla_magic import SpawnError, UsageError, __main__, api
from xla_magic.client import known_runs
from xla_magic.ipython import run_commands
from xla_magic.store import folders

COMMANDS = [lambda name: run_commands.wait(name, {}), run_commands.stop]


def status(notebook, capsys, name=""):
    capsys.readouterr()
    with notebook.entered():
        run_commands.status(name)
    return capsys.readouterr().out


def test_freed_ranks_are_no_longer_said_to_be_kept(notebook, folder, capsys):
    notebook.run("%%xla_spawn --keep --name first\nx = 1")
    fail(notebook, "%%xla_spawn --keep\n1 / 0")
    assert "still have their variables" in status(notebook, capsys)
    assert "kept" not in status(Notebook(folder), capsys)
    notebook.session.stop()
    assert "kept" not in status(notebook, capsys) + status(notebook, capsys, "first")


def test_only_the_cell_that_replaces_freed_ranks_says_that_they_are_fresh(notebook):
    def is_said():
        notebook.run("%%xla_spawn --keep\nx = 1")
        return any("fresh ranks" in notice.text for notice in notebook.session.last_run().notices)

    assert [is_said(), is_said()] == [False, False]
    notebook.session.stop()
    assert [is_said(), is_said()] == [True, False]


@pytest.mark.parametrize("command", COMMANDS, ids=["wait", "stop"])
@pytest.mark.parametrize("flags", ["", "--out x"])
def test_recovering_is_advised_only_where_there_are_results(notebook, command, flags):
    run = fail(notebook, f"%%xla_spawn {flags}\nx = 1\n1 / 0")
    assert "%xla_runs" in run.report
    with notebook.entered(), pytest.raises(UsageError, match="%xla_runs") as caught:
        command(run.id)
    assert ("%xla_recover" in str(caught.value)) == bool(flags)


def test_a_failure_names_the_log_of_its_item(notebook, capsys):
    run = fail(notebook, "%%xla_spawn --each k=[1, 0, 2] --keep-going\nprint('k is', k)\n1 / k")
    assert f"%xla_logs {run.id} --item 1 --rank 0" in run.report


@pytest.mark.parametrize("command", ["status", "runs"])
def test_an_empty_directory_has_no_run_to_show(notebook, capsys, command):
    with notebook.entered():
        assert __main__.main([command]) == 0
    assert capsys.readouterr().out == "No run has been made in this directory.\n"


def test_a_deleted_directory_has_no_runs(notebook, folder):
    (folder / "gone").mkdir()
    with notebook.entered():
        os.chdir("gone")
        (folder / "gone").rmdir()
        assert api.runs() == []


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (lambda: run_commands.logs(""), "No run has been made"),
        (lambda: run_commands.compare(["-1"]), "takes 2 to 10 runs"),
        (lambda: api.shell(" "), "Give a command to run"),
        (lambda: api.put("a*", "b"), r"Nothing on this machine matches a\* or b"),
    ],
)
def test_a_command_with_nothing_to_work_on_says_so(notebook, command, said):
    with notebook.entered(), pytest.raises(UsageError, match=said):
        command()


def test_a_file_that_cannot_be_copied_fails_the_command(notebook, folder, monkeypatch):
    def write(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("xla_magic.machine.archives.write", write)
    (folder / "data").touch()
    with notebook.entered(), pytest.raises(SpawnError, match="No space left"):
        api.put("data", hosts="far")


def test_a_long_list_is_cut_and_a_run_without_results_or_a_record_is_refused(
    notebook, monkeypatch, capsys
):
    monkeypatch.setattr(run_commands, "_MOST_LISTED", 1)
    for name in ("damaged", "plain"):
        notebook.run(f"%%xla_spawn --name {name}\npass")
    with notebook.entered():
        damaged = api.runs()[0]
        run_commands.runs()
        assert "1 earlier" in capsys.readouterr().out
        with pytest.raises(UsageError, match="has no results to recover"):
            run_commands.recover("plain", {})
        (damaged.directory / "rank-0.log").unlink()
        (damaged.directory / folders.EVENTS).write_text("garbage")
        with pytest.raises(UsageError, match="cannot be read"):
            run_commands.logs(damaged.id)


def test_after_a_restart_the_latest_run_is_that_of_the_same_notebook(notebook, folder):
    for name in ("mine", "theirs"):
        notebook.run(f"__session__ = '{name}.ipynb'")
        notebook.run(f"%%xla_spawn --name {name}\npass")
    restarted = Notebook(folder)
    restarted.run("__session__ = 'mine.ipynb'")
    assert restarted.session.last_run().name == "mine"


@pytest.fixture
def live(folder):
    """A run that another process is writing. Calling `live.end` gives it its failure."""
    first, *rest = (ROOT / "tests/store/format-1/events.jsonl").read_bytes().splitlines(True)
    directory, descriptor = folders.create(folder / ".xla_magic/runs", first + rest[0])

    def end():
        with record:
            record.writelines(rest[1:])

    with open(descriptor, "wb") as record:
        yield SimpleNamespace(directory=directory, end=end)


def test_another_kernels_run_is_neither_recovered_nor_stopped(notebook, live):
    with notebook.entered():
        with pytest.raises(UsageError, match="still going in another kernel"):
            run_commands.recover(live.directory.name, {})
        with pytest.raises(UsageError, match="belongs to another kernel"):
            api.last_run().stop()


def test_a_detached_run_is_joined_and_not_recovered_and_only_by_its_owner(
    notebook, live, folder, monkeypatch
):
    (live.directory / folders.DETACHED).write_text("{}")
    with notebook.entered(), pytest.raises(UsageError, match=r"still going\. %xla_wait \S+ joins"):
        run_commands.recover(live.directory.name, {})
    with Notebook(folder).entered(), monkeypatch.context() as patch:
        patch.setattr(known_runs.os, "getuid", lambda: 12345)
        with pytest.raises(UsageError, match="belongs to another user"):
            api.last_run().stop()


def test_a_terminal_follows_a_run_to_its_failure(notebook, live, monkeypatch, capsys):
    follow = known_runs.follow
    monkeypatch.setattr(known_runs, "follow", lambda run: live.end() or follow(run))
    with notebook.entered():
        assert __main__.main(["status", "--follow"]) == 1
    assert "ZeroDivisionError: division by zero" in capsys.readouterr().out
