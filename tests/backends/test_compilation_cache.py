import os

import pytest

from xla_magic.backends import compilation_cache
from xla_magic.backends.torch_xla.backend import loads_its_cache


@pytest.fixture(autouse=True)
def own_environment(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path)})


@pytest.mark.parametrize(
    ("env", "chosen"),
    [({}, "compiled/a/b"), ({"XLA_MAGIC_CACHE_GB": "0"}, "unset"), ({"CACHE": "/mine"}, "/mine")],
)
def test_the_users_folder_or_switch_wins(env, chosen):
    os.environ.update(env)
    compilation_cache.use("CACHE", "a/b")
    assert os.environ.get("CACHE", "unset").endswith(chosen)


def test_the_least_recently_used_programs_go_first():
    os.environ["XLA_MAGIC_CACHE_GB"] = "1"
    old, new = (compilation_cache.root() / name for name in ("2.9/rank-0/old", "torch_tpu/x/new"))
    for path, age in ((old, 1), (new, 2**31)):
        path.parent.mkdir(parents=True)
        with open(path, "wb") as file:
            file.truncate(700 << 20)
        os.utime(path, (age, age))
    compilation_cache.prune()
    assert (old.exists(), new.exists()) == (False, True)


def test_torch_xla_gets_the_cache_only_where_it_can_load_it():
    assert list(map(loads_its_cache, ["2.6.1", "2.7.0", "2.9.0+git1", "2.10.0"])) == [
        True,
        False,
        False,
        False,
    ]
