import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.kernel import ROOT, eventually
from xla_magic import UsageError
from xla_magic.protocol import events as events_module
from xla_magic.protocol.events import (
    FORMAT_VERSION,
    AttemptBegan,
    Logged,
    Output,
    RunBegan,
    RunEnded,
    RunState,
    Shown,
)
from xla_magic.protocol.hosts import Environment
from xla_magic.state.code import cell_module
from xla_magic.store import folders, history
from xla_magic.store.recorder import Recorder
from xla_magic.views import dashboard, logs, scores


def environment(folder):
    return Environment(dict(os.environ), str(folder), [])


def record(folder, text=b"", *, ends=True):
    recorder = Recorder(environment(folder), RunBegan(FORMAT_VERSION, "CPU", 1))
    recorder.emit(AttemptBegan(-1, 1, "", [0]))
    recorder.emit(Output(text), 0)
    if ends:
        recorder.close(RunEnded(RunState.SUCCEEDED)).result()
    else:
        recorder.run.catch_up()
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
    run = history.load(history.find(folders.directories(str(tmp_path)), "-1"))
    assert (run.state, run.hardware, run.items) == ("failed", "CPU (torch_xla)", ["k=1", "k=0"])
    assert [(attempt.item, attempt.number, attempt.state) for attempt in run.attempts] == [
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


def test_a_damaged_line_costs_no_later_item_its_numbers(tmp_path):
    recorder = Recorder(environment(tmp_path), RunBegan(FORMAT_VERSION, "CPU", 1, ["k=0", "k=1"]))
    for item in range(2):
        recorder.emit(AttemptBegan(item, 1, f"item-{item}", [0]))
        recorder.emit(Logged({"score": [item]}), 0, item)
    recorder.close(RunEnded(RunState.SUCCEEDED)).result()
    events = recorder.run.directory / "events.jsonl"
    events.write_text(events.read_text().replace('"AttemptBegan"', "damage", 1))
    assert history.load(recorder.run.directory).attempts[1].ranks[0].metrics == {"score": [1]}


def test_a_log_keeps_its_start_and_its_end_within_the_bound(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_MAGIC_LOG_MB", "0.01")
    recorder = record(tmp_path, ends=False)
    for number in range(5000):
        recorder.emit(Output(b"line %d\n" % number), 0)
    recorder.close().result()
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
    (old / folders.PULSES).with_suffix(".partial").touch()  # As a kill during a write leaves it.
    (annotated / "notes.txt").write_text("mine")
    history.prune(environment(tmp_path))
    live.close()
    assert live.run.ranks[0].log.exists()
    assert [path.name for path in annotated.iterdir()] == ["notes.txt"]
    assert not old.exists()
    assert all((path / "rank-0.log").exists() for path in newest)


def test_the_cells_of_auto_mode_push_out_no_other_run(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_MAGIC_KEEP_RUNS", "1")
    trained, first, second = (record(tmp_path).run.directory for _ in range(3))
    for directory in (trained, first, second):
        source = cell_module.generate("x = 1", has_magic_line=directory is trained).source
        (directory / folders.MODULE).write_text(source)
    history.prune(environment(tmp_path))
    assert folders.directories(str(tmp_path)) == [trained, second]


def test_another_kernels_live_run_is_seen_and_not_pruned(kernel, monkeypatch):
    kernel.run("%%xla_spawn -n 1 --background\nimport time\nprint('up')\ntime.sleep(600)")
    (theirs,) = folders.directories(str(kernel.folder))
    assert eventually(
        lambda: (run := history.load(theirs)).state == "running" and run.ranks[0].output, 120
    )
    monkeypatch.setenv("XLA_MAGIC_KEEP_RUNS", "1")
    ours = record(kernel.folder).run.directory
    history.prune(environment(kernel.folder))
    assert folders.directories(str(kernel.folder)) == [theirs, ours]


@pytest.mark.parametrize("step", ["open", "write"])
def test_a_folder_is_listed_only_once_it_tells_of_a_live_run(tmp_path, monkeypatch, step):
    """Another kernel lists and prunes between the steps of making the folder."""
    monkeypatch.setenv("XLA_MAGIC_KEEP_RUNS", "1")
    original = getattr(os, step)
    seen = []

    def look_first(*args):
        patch.undo()
        record(tmp_path)
        history.prune(environment(tmp_path))
        seen.extend(history.load(path).state for path in folders.directories(str(tmp_path)))
        return original(*args)

    with monkeypatch.context() as patch:
        patch.setattr(os, step, look_first)
        recorder = Recorder(environment(tmp_path), RunBegan(FORMAT_VERSION, "CPU", 1))
    states = [history.load(path).state for path in folders.directories(str(tmp_path))]
    recorder.close()
    assert (seen, states) == (["succeeded"], ["starting", "succeeded"])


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


def is_live_elsewhere(directory):
    look = "import pathlib, sys; from xla_magic.store import folders; print(folders.is_live(pathlib.Path(sys.argv[1])))"
    return subprocess.check_output([sys.executable, "-c", look, directory]) == b"True\n"


def test_reading_a_live_runs_events_leaves_it_locked(tmp_path):
    live = record(tmp_path, ends=False)
    directory = live.run.directory
    (directory / "events.jsonl").read_text()
    assert history.load(directory).ended is None
    assert is_live_elsewhere(directory)
    live.close().result()
    assert not is_live_elsewhere(directory)


def test_the_events_stay_within_the_bound_and_keep_how_the_run_ended(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_MAGIC_LOG_MB", "1")
    recorder = record(tmp_path, ends=False)
    for step in range(300):
        recorder.emit(Shown({"image/png": "x" * 200_000}), 0)
        recorder.emit(Logged({"loss": [step]}), 0)
    for _ in range(300):
        recorder.emit(Logged({"noise": [0.123456789] * 1000}), 0)
    recorder.close(RunEnded(RunState.FAILED, "the report")).result()
    run = history.load(recorder.run.directory)
    assert (run.directory / "events.jsonl").stat().st_size <= 2**20
    assert (run.state, run.report, len(run.shown)) == ("failed", "the report", 2)
    assert run.ranks[0].metrics["loss"] == list(range(300))
    assert ["not stored" in notice.text for notice in run.notices] == [True, True]
    assert len(recorder.run.ranks[0].metrics["noise"]) == 300_000


def test_the_bound_never_costs_a_score(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_MAGIC_LOG_MB", "0.01")
    recorder = record(tmp_path, ends=False)
    for step in range(300):
        recorder.emit(Logged({"loss": [step]}, {"loss": [step]}, {"loss": [step]}), 0)
    recorder.emit(events_module.AttemptEnded(RunState.SUCCEEDED))
    recorder.close(RunEnded(RunState.SUCCEEDED)).result()
    run = history.load(recorder.run.directory)
    assert len(run.ranks[0].metrics["loss"]) < 300 and scores.of(run)["loss"].text == "299"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: b"",
        lambda text: b"\0" * 40 + text[40:],
        lambda text: text.replace(b"AttemptBegan", b'"'),
        lambda text: text.replace(b'"world_size":1', b'"world_size":1e30'),
        lambda text: text.replace(b'"world_size":1', b'"world_size":1000000000'),
        lambda text: b"[]\n5\n\xff\n" + b"[" * 100_000 + b"\n",
        None,
    ],
    ids=["empty", "first line", "second line", "absurd", "huge", "foreign", "deleted"],
)
def test_the_logs_open_whatever_became_of_the_events(tmp_path, damage):
    events = record(tmp_path, b"whole\n").run.directory / "events.jsonl"
    if damage:
        events.write_bytes(damage(events.read_bytes()))
    else:
        events.unlink()
    run = history.load(history.find(folders.directories(str(tmp_path)), events.parent.name))
    assert "--- rank 0\nwhole\n" in logs.stored_text(run, None)
    assert history.about(events.parent).name == ""


def test_unknown_fields_and_events_are_skipped(tmp_path):
    events = record(tmp_path).run.directory / "events.jsonl"
    first, *rest = (
        events.read_text().replace('"event":{', '"new":1,"event":{"new":[1],').splitlines()
    )
    unknown = '{"time":1,"rank":null,"event":{"@":"Later","anything":{"@":"Else"}}}'
    events.write_text("\n".join([first, unknown, *rest, ""]))
    run = history.load(events.parent)
    assert (run.state, run.hardware, len(run.ranks)) == ("succeeded", "CPU", 1)


def test_a_newer_format_asks_for_an_upgrade_and_is_never_pruned(tmp_path, monkeypatch):
    events = record(tmp_path).run.directory / "events.jsonl"
    events.write_text(events.read_text().replace(f'"format":{FORMAT_VERSION}', '"format":99'))
    with pytest.raises(UsageError, match=r"format 99.*Upgrade xla_magic"):
        logs.stored_text(history.load(events.parent), None)
    assert events.parent.name in dashboard.text(history.load(events.parent))
    monkeypatch.setenv("XLA_MAGIC_KEEP_RUNS", "1")
    record(tmp_path)
    history.prune(environment(tmp_path))
    assert events.exists()


def test_the_stored_tags_never_change():
    stored = {
        kind.tag for kind in vars(events_module).values() if "tag" in getattr(kind, "__dict__", ())
    }
    documented = re.findall(
        r"^\| `(\w+)` \| (?:`|None)",
        (ROOT / "docs/reference/run-folders.md").read_text(),
        re.MULTILINE,
    )
    assert (stored | {"Profiled"}) - {"Output", "Bar", "Health", "About"} == set(documented)


def test_the_debug_log_says_what_was_passed_over_and_quotes_no_value(kernel):
    kernel.run(
        "%%xla_spawn -n 1 --env TOKEN=hunter2\nimport os\nclass Odd:\n"
        "    def _repr_html_(self): raise KeyError(os.environ['TOKEN'])\nOdd()"
    )
    (log,) = kernel.folder.glob(".xla_magic/runs/*/debug.log")
    assert re.search(
        r"rank 0: frontend/rich_output.py:\d+ _ask went on after KeyError", log.read_text()
    )
    assert "hunter2" not in log.read_text()


def test_a_follower_reads_only_the_end_of_a_long_log_and_no_log_that_has_long_ended(tmp_path):
    recorder = record(tmp_path, b"early\n" * 20_000 + b"last\n", ends=False)
    recorder.emit(events_module.AttemptEnded(RunState.FAILED), moment=1)
    recorder.run.catch_up()
    reader = history.Reader(recorder.run.directory)
    (rank,) = reader.run.ranks
    rank.log.write_text("not read")
    reader.read_on()
    recorder.close().result()
    assert rank.screen.lines[-1].text == "last"
    assert rank.screen.is_partial and rank.screen.size < 100_000
    assert repr(rank) == "<Rank 0: stopped>"
    assert repr(reader.run) == f"<Run {reader.run.id}: starting, 1 rank on CPU>"


def test_a_temporary_folder_that_is_another_users_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(folders.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    usual, spare = folders.roots(str(tmp_path))
    spare.parent.mkdir()
    assert folders.roots(str(tmp_path)) == [usual]


def test_a_file_with_a_runs_name_is_no_run(tmp_path):
    directory = record(tmp_path).run.directory
    directory.with_name("20260101-000000-000000").touch()
    runs = [history.load(path) for path in folders.directories(str(tmp_path))]
    assert [run.id for run in runs if run] == [directory.name]


def test_a_detached_run_with_no_room_for_a_copy_says_where_its_folder_is(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(folders.tempfile, "tempdir", str(tmp_path / "file"))
    with pytest.raises(UsageError, match="at /there/run on its first host"):
        folders.create_copy(folders.Remote("a,b", "/there/run", str(tmp_path / "file"), []))
