import shutil
import subprocess

import pytest

from tests.kernel import ROOT, eventually
from xla_magic.protocol.events import FORMAT_VERSION, AttemptBegan, Output, RunBegan, RunEnded
from xla_magic.store import history
from xla_magic.store.recorder import Recorder


def record(folder, text=b"", *, ends=True):
    recorder = Recorder(str(folder))
    recorder.emit(RunBegan(FORMAT_VERSION, "CPU", 1))
    recorder.emit(AttemptBegan(-1, 1, "", [0]))
    recorder.emit(Output(text), 0)
    if ends:
        recorder.emit(RunEnded("succeeded"))
        recorder.close()
    return recorder


def test_the_folder_is_private_ignored_by_git_and_free_of_environment_values(kernel):
    subprocess.run(["git", "init", "-q"], cwd=kernel.folder, check=True)
    kernel.fail("%%xla_spawn -n 2 --env TOKEN=hunter2\nxla_magic.log(x=1)\n1 / rank")
    paths = [kernel.folder / ".xla_magic", *kernel.folder.glob(".xla_magic/runs/**/*")]
    assert {path.name for path in paths} >= {"cell.py", "events.jsonl", "rank-1.log", "report.txt"}
    assert all(path.stat().st_mode & 0o077 == 0 for path in paths)
    assert not any(b"hunter2" in path.read_bytes() for path in paths if path.is_file())
    assert subprocess.check_output(["git", "status", "--short"], cwd=kernel.folder) == b""


def test_a_stored_folder_of_format_one_opens_whole(tmp_path):
    shutil.copytree(
        ROOT / "tests/store/format-1", tmp_path / ".xla_magic/runs/20260101-000000-000000"
    )
    run = history.load(history.find(str(tmp_path), "-1"))
    assert (run.state, run.hardware, run.items) == ("failed", "CPU (torch_xla)", ["k=1", "k=0"])
    assert [(one.item, one.number, one.state) for one in run.attempts] == [
        (0, 1, "succeeded"),
        (1, 1, "failed"),
        (1, 2, "failed"),
    ]
    assert run.attempts[0].ranks[1].metrics == {"loss": [0.5, float("inf")]}
    assert run.attempts[0].ranks[1].pulse.bars[0].total == 2
    assert run.ranks[1].output.startswith("item 0 on rank 1")
    assert "ZeroDivisionError" in run.report
    assert run.shown[0][1]["text/html"] == "<b>rich</b>"


def test_a_record_cut_in_the_middle_of_a_line_reads_as_cut_short(tmp_path):
    directory = record(tmp_path, b"kept\n").run.directory
    events = directory / "events.jsonl"
    events.write_bytes(events.read_bytes()[:-20])
    run = history.load(directory)
    assert (run.state, run.ranks[0].output) == ("stopped", "kept\n")
    assert "cut short" in run.report


def test_a_log_keeps_its_start_and_its_end_within_the_bound(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_MAGIC_LOG_MB", "0.01")
    recorder = record(tmp_path, ends=False)
    for number in range(5000):
        recorder.emit(Output(b"line %d\n" % number), 0)
    recorder.close()
    output = recorder.run.ranks[0].output
    assert len(output) <= 0.01 * 2**20
    assert output.startswith("line 0\n")
    assert output.endswith("line 4998\nline 4999\n")
    assert output.count("cut here") == 1


@pytest.mark.parametrize(("name", "value"), [("KEEP_RUNS", "2"), ("KEEP_GB", "0.00025")])
def test_pruning_spares_live_runs_and_the_users_files(tmp_path, monkeypatch, name, value):
    monkeypatch.setenv(f"XLA_MAGIC_{name}", value)
    live = record(tmp_path, b"live", ends=False)
    annotated, old, *newest = (record(tmp_path, bytes(100_000)).run.directory for _ in range(4))
    (annotated / "notes.txt").write_text("mine")
    history.prune(str(tmp_path))
    live.close()
    assert live.run.ranks[0].log.exists()
    assert [path.name for path in annotated.iterdir()] == ["notes.txt"]
    assert not old.exists()
    assert all((path / "rank-0.log").exists() for path in newest)


def test_another_kernels_live_run_is_seen_and_not_pruned(kernel, monkeypatch):
    kernel.run("%%xla_spawn -n 1 --background\nimport time\nprint('up')\ntime.sleep(600)")
    (theirs,) = history.directories(str(kernel.folder))
    assert eventually(
        lambda: (run := history.load(theirs)).state == "running" and run.ranks[0].output, 120
    )
    monkeypatch.setenv("XLA_MAGIC_KEEP_RUNS", "1")
    ours = record(kernel.folder).run.directory
    history.prune(str(kernel.folder))
    assert history.directories(str(kernel.folder)) == [theirs, ours]


def test_a_read_only_directory_or_a_full_disk_gives_one_warning(kaggle):
    for name, options, said in (
        ("ro", "ro", "not writable"),
        ("full", "size=32k", "No space left"),
    ):
        kaggle.run(f"!mkdir {name} && mount -t tmpfs -o {options} disk {name}\n%cd -q {name}")
        cell = kaggle.run("%%xla_spawn -n 1 --out x\nfor x in range(50_000): print(x)")
        kaggle.run(f"%cd -q ..\n!umount {name}")
        assert kaggle.value("x") == 49_999
        (warning,) = [line for line in cell.text.splitlines() if line.startswith("Warning")]
        assert said in warning
        assert "[0] 49999" in cell.text
