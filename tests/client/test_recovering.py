"""%xla_recover keeps its promise, and loses no newer value."""

import pytest

from tests.in_process import Notebook
from xla_magic import SpawnError, UsageError
from xla_magic.ipython import run_commands
from xla_magic.options import parsing

TRAIN = "%%xla_spawn --out model {}\nmodel['weight'] = {}\n"


def fail(notebook, code):
    with pytest.raises(SpawnError) as caught:
        notebook.run(code)
    return caught.value.run


def recover(notebook, name=""):
    with notebook.entered():
        run_commands.recover(name, notebook.namespace)


@pytest.mark.parametrize(
    "later", [TRAIN.format("", 2), "model['weight'] = 2", "model = {'weight': 2}"]
)
def test_a_newer_value_moves_aside_once(notebook, later, capsys):
    notebook.run("model, model_replaced = {}, 'mine'")
    fail(notebook, TRAIN.format("", 1) + "1 / 0")
    notebook.run(later)
    notebook.run("%%xla_spawn\npass")
    recover(notebook)
    recover(notebook)
    assert capsys.readouterr().err.count("that it had is now in `model_replaced_`") == 1
    assert notebook.value("model, model_replaced_") == ({"weight": 1}, {"weight": 2})
    assert notebook.value("model_replaced, 'model_replaced__' in globals()") == ("mine", False)


def test_the_value_from_before_the_run_is_replaced_in_silence(notebook, capsys):
    notebook.run("model = alias = {}")
    fail(notebook, TRAIN.format("", 1) + "1 / 0")
    recover(notebook)
    assert notebook.value("alias") == {"weight": 1} and not capsys.readouterr().err


def test_recovering_twice_keeps_each_item_in_its_place(notebook):
    fail(notebook, "%%xla_spawn --each k=[1, 0, 2] --keep-going --out y\ny = 2 // k")
    recover(notebook)
    recover(notebook)
    assert notebook.value("y") == [2, None, 1]


def test_a_bare_recover_never_goes_back_past_a_failure_with_nothing(notebook, capsys):
    notebook.run("%%xla_spawn --each k=[1] --out y --name high\ny = 5")
    fail(notebook, "%%xla_spawn --each k=[0] --out y --name low\ny = 1 / k")
    notebook.run("y = 'newer'")
    with pytest.raises(UsageError, match=r"'low', which failed.*'high' has results") as caught:
        recover(notebook)
    assert notebook.value("y") == "newer"
    recover(notebook, str(caught.value).split()[-1])
    assert notebook.value("y") == [5]
    assert "another kernel" not in f"{caught.value}{capsys.readouterr().out}"


def test_the_items_that_are_brought_are_counted(notebook, folder, capsys):
    fail(notebook, "%%xla_spawn --each k=[1, 0, 2, 0, 4] --keep-going --out y\ny = 4 // k")
    for kernel in (notebook, Notebook(folder)):
        recover(kernel)
        assert "with 3 of 5 items" in capsys.readouterr().out


def test_a_short_run_keeps_its_promise_after_a_restart(notebook, folder):
    run = fail(
        notebook,
        "%%xla_spawn --retries 1 --out a,b\nimport xla_magic\n"
        "if xla_magic.attempt() == 1:\n    a = 1\nelse:\n    b = 2\n1 / 0",
    )
    assert "will bring `a` and `b` into the notebook.\n" in run.report
    restarted = Notebook(folder)
    recover(restarted, run.id)
    assert restarted.value("a, b") == (1, 2)


def test_a_promise_that_rests_on_memory_says_so_and_goes_with_the_kernel(notebook, folder):
    run = fail(notebook, "%%xla_spawn --out a --env XLA_MAGIC_STORE_RESULTS=0\na = 1\n1 / 0")
    assert "only until the kernel restarts" in run.report
    report = Notebook(folder).session.last_run().report
    assert "ZeroDivisionError" in report and "will bring" not in report


FRAGILE = """import numpy as np, torch
class Fragile:
    def __init__(self):
        self.data = torch.ones(100_000)
    def __setstate__(self, state):
        assert not __import__('os').path.exists('broken'), 'it is broken'
        vars(self).update(state)
"""


@pytest.mark.parametrize("is_restarted", [False, True])
def test_a_result_that_cannot_be_loaded_costs_no_other(notebook, folder, capsys, is_restarted):
    notebook.run(FRAGILE)
    if not is_restarted:
        (folder / "broken").touch()
    fail(
        notebook,
        "%%xla_spawn --out early,bad,late,sharing\nearly, inner = torch.arange(100_000), []\n"
        "bad = [torch.nn.Linear(2, 2), np.ones(2), Fragile(), inner]\n"
        "late = [early, torch.nn.Linear(1, 3), np.arange(100_000.0)]\nsharing = [inner]\n1 / 0",
    )
    (folder / "broken").touch()
    if is_restarted:
        notebook = Notebook(folder)
    recover(notebook)
    assert notebook.value("late[0] is early, int(early[-1]), late[2][-1]") == (True, 99_999, 99_999)
    assert notebook.value("late[1].bias.shape") == (3,)
    assert not {"bad", "sharing"} & notebook.namespace.keys()
    said = capsys.readouterr().err
    assert "`bad` could not be loaded in the notebook: AssertionError: it is broken" in said
    assert "`sharing` could not be loaded" in said


def test_an_item_whose_file_is_gone_costs_no_other(notebook, folder, capsys):
    notebook.run("%%xla_spawn --each k=[1, 2, 3] --out y\ny = 10 * k")
    (notebook.session.last_run().directory / "item-1/results-0.pickle").unlink()
    restarted = Notebook(folder)
    with restarted.entered(), pytest.raises(UsageError, match="brings the other results"):
        restarted.session.last_run().wait()
    recover(restarted)
    assert restarted.value("y") == [10, None, 30]
    assert "A result is left out. k=2" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["1h30", "1m30", "1h30m15", "'1h 30'", "2min5", "1.5h1e1"])
def test_a_number_without_its_unit_after_another_is_refused(text):
    with pytest.raises(UsageError, match="--time-limit"):
        parsing.from_line(f"--time-limit {text}", {})


@pytest.mark.parametrize(("text", "seconds"), [("90", 90), ("1h30m", 5400), ("1h30s", 3630)])
def test_clear_durations_are_read(text, seconds):
    assert parsing.from_line(f"--time-limit {text}", {}).time_limit == seconds


@pytest.mark.parametrize(
    ("value", "place"),
    [
        ("np.zeros(1)", "{}[0]"),
        ("torch.zeros(1)", "{}.data[0]"),
        ("pd.DataFrame({'a': [0.0]})", "{}.loc[0, 'a']"),
    ],
)
def test_data_that_the_notebook_has_written_since_the_launch_moves_aside(notebook, value, place):
    notebook.run(f"import numpy as np, pandas as pd, torch\nmade = {value}")
    fail(notebook, f"%%xla_spawn -n 1 --out made\n{place.format('made')} = 1\n1 / 0")
    notebook.run(f"{place.format('made')} = 2")
    recover(notebook)
    assert notebook.value(place.format("made")) == 1
    assert notebook.value(place.format("made_replaced")) == 2


def test_data_that_the_notebook_has_only_read_is_replaced_in_silence(notebook, capsys):
    notebook.run("import pandas as pd\nmade = pd.DataFrame({'a': [0.0]})\nmade['b'] = 1.0")
    fail(notebook, "%%xla_spawn -n 1 --out made\nmade.loc[0, 'a'] = 1\n1 / 0")
    notebook.run("repr(made), made.values, made.describe(), made['a'], made.groupby('b').sum()")
    recover(notebook)
    assert "Warning" not in capsys.readouterr().err
    assert notebook.value("made.loc[0, 'a']") == 1
