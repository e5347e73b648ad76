"""Launches that are refused before any rank starts, and what reaches ranks that are kept."""

import errno

import pytest

from xla_magic import SpawnError, UsageError, system


def test_ranks_is_refused_when_none_are_kept(notebook):
    with pytest.raises(UsageError, match=r"none are kept\. Run a --keep cell first"):
        notebook.run("%%xla_spawn --keep --ranks 0\n1")


def test_a_deleted_directory_is_named_and_the_advice_works(notebook, folder, monkeypatch):
    (folder / "work").mkdir()
    monkeypatch.chdir(folder / "work")
    (folder / "work").rmdir()
    with pytest.raises(UsageError, match=r"directory was deleted\. Move to another with %cd"):
        notebook.run("%%xla_spawn\n1")
    monkeypatch.chdir(folder)
    assert notebook.run("%%xla_spawn\n1") == []


def test_variables_that_cannot_be_stored_refuse_the_launch(notebook, monkeypatch):
    def fail():
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(system, "SharedFile", fail)
    with pytest.raises(UsageError, match=r"could not be stored: .*Too many open files"):
        notebook.run("%%xla_spawn\n1")


def test_a_rank_cannot_spawn(notebook):
    with pytest.raises(SpawnError, match="This is a rank already"):
        notebook.run("%%xla_spawn\nimport xla_magic\nxla_magic.spawn(print)")


def test_kept_ranks_get_the_notebooks_new_import_path_and_keep_their_own(notebook):
    notebook.run("import sys")
    notebook.run("%%xla_spawn --keep\nsys.path.append('/of-the-rank')")
    notebook.run("sys.path.insert(0, '/of-the-notebook')")
    notebook.run("%%xla_spawn --keep --out ends\nends = sys.path[0], sys.path[-1]")
    assert notebook.value("ends") == ("/of-the-notebook", "/of-the-rank")


def test_each_sets_a_field_of_a_frozen_dataclass(notebook):
    notebook.run("""
import dataclasses
@dataclasses.dataclass(frozen=True)
class Config: lr: float = 1
config = Config()
""")
    notebook.run("%%xla_spawn --each config.lr=[2,3] --out lr\nlr = config.lr")
    assert notebook.value("lr, config.lr") == ([2, 3], 1)


def test_resume_takes_the_items_of_the_run_that_it_names(notebook):
    cell = "%%xla_spawn --each k=[1,2] --out score {}\nscore = int(open('scores').read().split()[k - 1])"
    for name, scores in (("first", "10"), ("second", "100")):
        (notebook.folder / "scores").write_text(scores)
        with pytest.raises(SpawnError, match="IndexError"):
            notebook.run(cell.format(f"--name {name}"))
    (notebook.folder / "scores").write_text("1 2")
    notebook.run(cell.format("--resume first"))
    assert notebook.value("score") == [10, 2]
