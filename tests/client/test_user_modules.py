import importlib.util
import sys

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
    sources = user_modules.sources(environment.capture(), ["lazy"])
    assert sources[str((tmp_path / "lazy/part.py").resolve())] == b"SIZE = 3"
