"""Modules of the user's that cannot go by value, or whose top-level code does more than define."""

import types

import pytest

from xla_magic import SpawnError, UsageError
from xla_magic.state.edits import walk
from xla_magic.state.modules import baseline
from xla_magic.state.modules.top_level import TopLevel

LOCK = "import threading\nLOCK = threading.Lock()\n"


def same_answer(notebook, expression, flags=""):
    assert notebook.run(f"%%xla_spawn --out seen {flags}\nseen = repr(({expression}))") == []
    assert notebook.value("seen") == notebook.value(f"repr(({expression}))")


def test_a_module_with_an_object_that_cleans_up_is_imported_afresh(notebook, folder):
    (folder / "mine.py").write_text("""
class Scratch:
    def __del__(self): pass
SCRATCH, LR = Scratch(), 1
with open("imports", "a") as file: file.write("+")
del file
""")
    notebook.run("import mine\nmine.LR = 5")
    same_answer(notebook, "mine.LR, type(mine.SCRATCH).__name__")
    assert (folder / "imports").read_text() == "++"


def test_a_registry_whose_insertion_needs_its_attributes_arrives(notebook, folder):
    (folder / "mine.py").write_text("""
class Registry(dict):
    def __init__(self): self.order = []
    def __setitem__(self, key, value): self.order.append(key); super().__setitem__(key, value)
MODELS = Registry()
MODELS["small"] = 1
""")
    notebook.run("import mine\nmine.MODELS['large'] = 2")
    same_answer(notebook, "mine.MODELS, mine.MODELS.order")


@pytest.mark.parametrize("change", ["pass", "mine.WORDS[1500] = 'new'", "mine.WORDS.append('new')"])
@pytest.mark.parametrize("look", ["mine", "__import__('mi' + 'ne')"])
def test_a_long_table_has_the_notebooks_changes(notebook, folder, change, look):
    (folder / "mine.py").write_text(f"{LOCK}WORDS = [str(n) for n in range(2000)]")
    notebook.run(f"import mine\n{change}")
    same_answer(notebook, f"{look}.WORDS")


def test_a_variable_that_holds_a_modules_lock_gets_the_ranks(notebook, folder):
    (folder / "mine.py").write_text(f"{LOCK}LR = 1")
    notebook.run("import mine\ntools = {'lock': mine.LOCK}\ndel mine")
    notebook.run("%%xla_spawn --out seen\nseen = tools['lock'] is __import__('mi' + 'ne').LOCK")
    assert notebook.value("seen") is True


def test_a_module_imported_before_the_extension_has_the_notebooks_assignments(notebook, folder):
    (folder / "mine.py").write_text(f"{LOCK}LR = 1")
    with notebook.entered():
        notebook.session.imports.log.close()
        exec("import mine\nmine.LR = 5", notebook.namespace)
    notebook.namespace["_ih"].append("import mine\nmine.LR = 5")
    same_answer(notebook, "__import__('mi' + 'ne').LR")


def test_a_reload_in_the_cell_has_its_effects(notebook, folder):
    (folder / "mine.py").write_text(f"{LOCK}import os\nos.environ['STAGE'] = 'import'")
    notebook.run("import importlib, mine, os\nos.environ['STAGE'] = 'later'")
    look = "os.environ['STAGE'], importlib.reload(mine) and os.environ.pop('STAGE')"
    same_answer(notebook, look)


def test_a_module_whose_file_is_gone_still_arrives(notebook, folder):
    (folder / "mine.py").write_text("LR = 1")
    notebook.run("import mine\nmine.LR = 5")
    with notebook.entered():
        (folder / "mine.py").rename(folder / "mine")
    same_answer(notebook, "mine.LR")


def test_a_module_too_large_to_record_is_named(notebook, folder, monkeypatch):
    monkeypatch.setattr(baseline, "OBJECT_LIMIT", 50)
    (folder / "mine.py").write_text(f"{LOCK}ROWS = [[n] for n in range(100)]")
    notebook.run("import mine")
    (warning,) = notebook.run("%%xla_spawn\nmine.ROWS;")
    assert "`mine` holds over 50 objects" in warning
    assert notebook.run("%%xla_spawn\n1;") == []


def test_a_result_too_large_to_change_in_place_is_said_to_be(notebook, monkeypatch):
    monkeypatch.setattr(walk, "LIMIT", 50)
    notebook.run("rows = [[n] for n in range(100)]")
    (warning,) = notebook.run("%%xla_spawn --out rows\nrows[-1].append(0)")
    assert "--out changes only the nearest 50 objects" in warning
    assert notebook.value("rows[-1]") == [99, 0]


def test_kept_ranks_stay_as_they_were_if_something_cannot_be_loaded(notebook, folder):
    (folder / "mine.py").write_text("LR = 1")
    notebook.run("size = 1")
    notebook.run("%%xla_spawn --keep\nsize;")
    notebook.run("""
import mine
class Broken:
    def __reduce__(self): return int, ("text",)
class Net: pass
size, net, unloadable = 2, Net(), Broken()
""")
    with pytest.raises(SpawnError, match="`unloadable` could not be loaded"):
        notebook.run("%%xla_spawn --keep\nmine, net, size, unloadable;")
    notebook.run("del unloadable")
    same_answer(notebook, "size, type(net).__name__, mine.LR", "--keep")


def test_an_item_that_cannot_be_sent_is_refused(notebook):
    notebook.run(f"{LOCK}locks = [LOCK]")
    with pytest.raises(UsageError, match="lock"):
        notebook.run("%%xla_spawn --each lock=locks\nlock;")


@pytest.mark.parametrize(
    ("source", "configures"),
    [
        ("import sqlite3\nsqlite3.enable_callback_tracebacks(False)", {"sqlite3"}),
        ("from socket import getdefaulttimeout\ngetdefaulttimeout()", {"_socket"}),
        ("import sqlite3\nif __name__ == '__main__': sqlite3.connect('x')", set()),
        ("import copy\ndef mine(): pass\ncopy.copy(mine)", set()),
    ],
)
def test_a_call_for_its_effect_on_a_library_is_found(source, configures):
    module = types.ModuleType("mine")
    module.__name__ = "__main__" if "def mine" in source else "mine"
    exec(source, vars(module))
    assert TopLevel(source.encode(), module).configures == configures
