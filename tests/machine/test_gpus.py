import os

import pytest

from xla_magic.machine import facts


@pytest.mark.parametrize(
    ("listing", "visible", "count"),
    [
        ("echo GPU 0: A; echo '  MIG 1g'; echo GPU 1: B", {}, 2),
        ("echo GPU 0: A; echo GPU 1: B", {"CUDA_VISIBLE_DEVICES": "1"}, 1),
        ("echo No devices were found; exit 6", {}, 0),
        (None, {}, 0),
    ],
)
def test_under_wsl_the_driver_says_how_many_gpus_there_are(
    tmp_path, monkeypatch, listing, visible, count
):
    monkeypatch.setattr(facts.glob, "glob", lambda pattern: [])
    monkeypatch.setattr(
        os.path, "exists", lambda path, exists=os.path.exists: path == "/dev/dxg" or exists(path)
    )
    if listing:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{listing}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    assert facts.count_gpus({"PATH": str(tmp_path), **visible}) == count
