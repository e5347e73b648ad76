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
