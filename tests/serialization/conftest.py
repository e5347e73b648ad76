import pytest

from tests.serialization.round_trip import Notebook


@pytest.fixture
def notebook(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Notebook()
