"""Stores that fail for a while, and directories that another run is using."""

import os
import shutil
import subprocess
import sys
import threading
from unittest import mock

import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

from xla_magic import Checkpoint, UsageError
from xla_magic.checkpoint.storage import claims, store
from xla_magic.checkpoint.storage.directory import Directory


class HttpError(Exception):
    """Like gcsfs's, it is no OSError."""


def save_twice(directory):
    weight = torch.zeros(1)
    for _ in Checkpoint(directory, every=1, weight=weight).loop(range(2)):
        weight += 1


def load(directory):
    weight = torch.zeros(1)
    Checkpoint(directory, weight=weight)
    return weight.item()


def fail(monkeypatch, method, path_end, error, times):
    original = getattr(LocalFileSystem, method)
    failures = iter(range(times))

    def failing(self, path, *args, **kwargs):
        if str(path).endswith(path_end) and next(failures, None) is not None:
            raise error
        return original(self, path, *args, **kwargs)

    monkeypatch.setattr(LocalFileSystem, method, failing)
    monkeypatch.setattr(store, "RETRY_SECONDS", (0, 0, 0))


@pytest.mark.parametrize("error", [TimeoutError("timed out"), HttpError("503")])
@pytest.mark.parametrize(
    ("method", "path_end"),
    [
        ("ls", "/"),
        ("ls", "000002"),
        ("_open", ".json"),
        ("_open", ".metadata"),
        ("_open", ".distcp"),
    ],
)
def test_a_failed_read_is_retried_and_condemns_nothing(tmp_path, capsys, error, method, path_end):
    save_twice(tmp_path)
    with pytest.MonkeyPatch.context() as patch:
        fail(patch, method, path_end, error, times=2)
        assert load(tmp_path) == 2
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UsageError, match=str(error)):
        fail(patch, method, path_end, error, times=99)
        load(tmp_path)
    assert load(tmp_path) == 2 and "Warning" not in capsys.readouterr().err
    assert sorted(os.listdir(tmp_path)) == ["save-000001", "save-000002"]


def test_a_lack_of_memory_condemns_no_save(tmp_path, monkeypatch):
    save_twice(tmp_path)
    monkeypatch.setattr(store, "RETRY_SECONDS", ())
    monkeypatch.setattr(torch, "load", mock.Mock(side_effect=MemoryError))
    with pytest.raises(UsageError, match="cannot be read: MemoryError"):
        load(tmp_path)


def test_a_save_that_only_another_host_has_is_passed_over(tmp_path, monkeypatch, capsys):
    save_twice(tmp_path)
    everywhere = {"save-000001", "save-000002", "save-000003"}
    monkeypatch.setattr(Directory, "_saves_of_all_sites", lambda *_: everywhere)
    assert load(tmp_path) == 2
    assert "save-000003 is missing on a host" in capsys.readouterr().err


def test_a_store_that_fails_while_pruning_loses_no_save(tmp_path, monkeypatch):
    save_twice(tmp_path)
    checkpoint = Checkpoint(tmp_path, keep=3, weight=torch.zeros(1))
    fail(monkeypatch, "ls", "000001", HttpError("503"), times=99)
    for _ in checkpoint.loop(range(3)):
        pass
    assert len(os.listdir(tmp_path)) == 3


def test_a_new_save_is_kept_under_the_name_of_one_that_was_passed_over(tmp_path):
    save_twice(tmp_path)
    checkpoint = Checkpoint(tmp_path, resume=False, weight=torch.ones(1))
    shutil.rmtree(tmp_path)
    checkpoint.save()
    assert load(tmp_path) == 1


def claim_of(directory, pid, machine=None, run="20260314-093000-123456"):
    machine = machine or claims._machine(store.Store(str(directory)))
    path = directory / f".writer@{run}@{machine}@{pid}@0"
    path.write_text("0")
    return path


def test_a_live_writer_blocks_and_a_dead_one_does_not(tmp_path):
    save_twice(tmp_path)
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as writer:
        claim = claim_of(tmp_path, writer.pid)
        with pytest.raises(UsageError, match="%xla_wait 20260314-093000-123456"):
            load(tmp_path)
        writer.kill()
    assert load(tmp_path) == 2 and not claim.exists()


def test_a_writer_on_another_machine_lives_while_its_claim_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(claims, "_MISSED_BEATS", 10)
    inside = threading.Event()
    leave = threading.Event()

    def train():
        for _ in Checkpoint(tmp_path, weight=torch.ones(1)).loop(range(1)):
            inside.set()
            leave.wait()

    thread = threading.Thread(target=train)
    thread.start()
    inside.wait()
    monkeypatch.setattr(claims, "_machine", lambda _: "another")
    try:
        with pytest.raises(UsageError, match="is still saving"):
            load(tmp_path)
    finally:
        leave.set()
        thread.join()
    claim_of(tmp_path, 1, "preempted")
    assert load(tmp_path) == 1
