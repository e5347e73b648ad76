"""What release 0.1 showed in its docs, tracebacks and pickles."""

import importlib
import pickle
import re

import pytest

import xla_magic
from tests.kernel import ROOT


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("errors", "SpawnError"),
        ("errors", "UsageError"),
        ("api", "spawn"),
        ("api", "last_run"),
        ("on_hosts", "shell"),
        ("runner.run", "Run"),
        ("runner.run", "Rank"),
        ("rank.calls", "log"),
    ],
)
def test_an_earlier_path_leads_to_the_same_object(module, name):
    public = getattr(xla_magic, name)
    assert getattr(importlib.import_module(f"xla_magic.{module}"), name) is public
    assert eval(f"xla_magic.{module}.{name}") is public
    assert pickle.loads(f"cxla_magic.{module}\n{name}\n.".encode()) is public


def test_every_python_name_in_the_reference_exists():
    section = (
        (ROOT / "docs/reference/commands.md")
        .read_text()
        .partition("## Python")[2]
        .partition("## ")[0]
    )
    first_cells = "".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE))
    assert set(re.findall(r"`(\w+)", first_cells)) == {*xla_magic.__all__, "map"} - {"Rank"}


def test_importing_all_names_leaves_pythons_map_alone():
    exec("from xla_magic import *", names := {})
    assert "map" not in names and callable(xla_magic.map)
