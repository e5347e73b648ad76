"""What the line magics say of a run is true at the moment when they say it."""

import pytest

from tests.client.test_recovering import fail
from tests.in_process import Notebook
from xla_magic import UsageError
from xla_magic.ipython import run_commands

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
