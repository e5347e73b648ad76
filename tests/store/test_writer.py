"""A disk that is slow or closed to us costs text, and never the run."""

import threading

from xla_magic.protocol.events import (
    FORMAT_VERSION,
    AttemptBegan,
    Output,
    RunBegan,
    RunEnded,
    RunState,
)
from xla_magic.protocol.hosts import Environment
from xla_magic.store import folders, writer
from xla_magic.store.recorder import Recorder


def record(folder, lines):
    recorder = Recorder(Environment({}, str(folder), []), RunBegan(FORMAT_VERSION, "CPU", 1))
    recorder.emit(AttemptBegan(-1, 1, "", [0]))
    for line in lines:
        recorder.emit(Output(line), 0)
    return recorder


def test_a_disk_that_falls_far_behind_leaves_one_marked_gap(tmp_path, monkeypatch):
    disk = threading.Event()
    write = writer.FolderWriter._write
    monkeypatch.setattr(writer.FolderWriter, "_write", lambda *args: (disk.wait(), write(*args)))
    monkeypatch.setattr(writer, "_GATHER_SECONDS", 60)
    monkeypatch.setattr(writer, "MOST_BACKLOG", 5000)
    recorder = record(tmp_path, [b"x" * 999 + b"\n"] * 100)
    disk.set()
    recorder.close(RunEnded(RunState.SUCCEEDED)).result()
    log = recorder.run.ranks[0].log.read_text()
    assert log.count("text is missing here") == 1
    assert len(log) < 7000
    (notice,) = recorder.run.notices
    assert "the disk did not keep up" in notice.text


def test_a_run_goes_on_where_no_folder_can_be_made(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(folders, "roots", lambda cwd: [tmp_path / "file/runs"])
    recorder = record(tmp_path, [b"hello\n"])
    recorder.close(RunEnded(RunState.SUCCEEDED)).result()
    (notice,) = recorder.run.notices
    assert "The run goes on without logs" in notice.text
    assert recorder.run.ranks[0].output.strip() == "hello"
