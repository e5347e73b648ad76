import json

import pytest

from xla_magic import origins
from xla_magic.agent import freshness


@pytest.mark.parametrize(
    ("path", "is_users"),
    [
        ("/home/me/my-packages/train.py", True),
        ("/home/me/site-packages-notes/train.py", True),
        ("/home/me/website-packages/train.py", True),
        ("/home/me/xla_magic/train.py", True),
        ("/venv/lib/python3.12/site-packages/timm/models.py", False),
        ("/usr/lib/python3/dist-packages/yaml.py", False),
        (json.__file__, False),
        (origins.__file__, False),
    ],
)
def test_only_folders_of_installed_packages_hold_libraries(path, is_users):
    assert origins.is_users(path) == is_users


def test_an_edit_in_a_folder_named_like_one_of_packages_is_no_install(tmp_path):
    for name in ("my-packages", "site-packages"):
        (tmp_path / name).mkdir()
    assert list(freshness.installs(map(str, tmp_path.iterdir()))) == [f"{tmp_path}/site-packages"]


def test_a_folder_of_installed_distributions_holds_libraries_beside_the_users_files(tmp_path):
    (tmp_path / "zoo-1.0.dist-info").mkdir()
    (tmp_path / "zoo-1.0.dist-info/RECORD").write_text("zoo/__init__.py,,\nsingle.py,,\n")
    names = ("zoo/nets/deep.py", "single.py", "mine.py", "zoo_of_mine/train.py")
    assert [origins.is_users(str(tmp_path / name)) for name in names] == [False, False, True, True]
    assert origins.within_library(str(tmp_path / names[0])) == names[0]
    before = freshness.installs([str(tmp_path)])
    (tmp_path / "mine.py").touch()
    assert freshness.installs([str(tmp_path)]) == before != {}
