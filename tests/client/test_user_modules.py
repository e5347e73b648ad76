import importlib.util
import sys

import pytest

from xla_magic.client import environment, user_modules


def test_a_package_may_list_its_folders_as_paths(tmp_path, monkeypatch):
    (tmp_path / "lazy").mkdir()
    (tmp_path / "lazy/__init__.py").write_text("")
    (tmp_path / "lazy/part.py").write_text("SIZE = 3")
    monkeypatch.syspath_prepend(tmp_path)
    package = importlib.util.module_from_spec(importlib.util.find_spec("lazy"))
    package.__spec__.submodule_search_locations = [tmp_path / "lazy"]
    monkeypatch.setitem(sys.modules, "lazy", package)
    assert set(user_modules.files(["lazy"])) == {"lazy/__init__.py", "lazy/part.py"}
    assert list(user_modules.digests_of(["lazy"])) == ["lazy/__init__.py", "lazy/part.py"]
    sources = user_modules.sources(environment.capture(), ["lazy"])
    assert sources[str((tmp_path / "lazy/part.py").resolve())] == b"SIZE = 3"


@pytest.mark.parametrize(
    ("source", "is_imported"),
    [
        ("import os; import helper", True),
        ("try: import helper\nexcept ImportError: pass", True),
        ("import os.path as path, \\\n    helper as other", True),
        ("from \\\r\n helper import rate", True),
        ("def later():\n\tfrom helper.inner import (\n        rate)", True),
        ("\ufeffimport helper", True),
        ("from .helper import rate", False),
        ("from os import helper", False),
        ("# We no longer import helper.", False),
    ],
)
def test_an_import_is_followed_however_it_is_written(tmp_path, monkeypatch, source, is_imported):
    (tmp_path / "top.py").write_text(source)
    (tmp_path / "helper.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    expected = {"top.py", "helper.py"} if is_imported else {"top.py"}
    assert user_modules.digests_of(["top"]).keys() == user_modules.files(["top"]).keys() == expected


def test_data_goes_to_other_hosts_and_is_no_source(tmp_path, monkeypatch):
    for name in ("__init__.py", ".env", ".git/hook.py", "data/small/words.txt", "nets/net.py"):
        (tmp_path / "parcel" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "parcel" / name).touch()
    monkeypatch.syspath_prepend(tmp_path)
    sources = {"parcel/__init__.py", "parcel/nets/net.py"}
    assert user_modules.digests_of(["parcel"]).keys() == sources
    assert user_modules.files(["parcel"]).keys() == {*sources, "parcel/data/small/words.txt"}
