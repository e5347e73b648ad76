import sys

import pytest

from tests.serialization.round_trip import Notebook
from xla_magic import origins


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where the user's modules are. Those of the tests do not count as such."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    every = origins.users_modules
    monkeypatch.setattr(
        origins,
        "users_modules",
        lambda: {n: m for n, m in every().items() if m.__file__.startswith(str(tmp_path))},
    )
    return tmp_path


@pytest.fixture
def notebook(folder):
    return Notebook(folder)
