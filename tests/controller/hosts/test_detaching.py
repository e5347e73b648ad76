"""Handing a run over, and copying its folder. The other host is a real agent behind a shell."""

import asyncio
import dataclasses
import os
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.kernel import ROOT, eventually
from xla_magic import UsageError
from xla_magic.agent import requests
from xla_magic.client.environment import capture
from xla_magic.client.known_runs import KnownRuns
from xla_magic.controller.event_loop import EventLoop
from xla_magic.controller.hosts import detaching, transports
from xla_magic.controller.hosts.connections import Connections, ReadyHost
from xla_magic.controller.hosts.detaching import Mirror
from xla_magic.controller.hosts.link import Link
from xla_magic.controller.spec import PlacementRequest, RunSpec
from xla_magic.protocol.hosts import DeviceRequest, FolderPiece, Shell
from xla_magic.protocol.ranks import Source
from xla_magic.protocol.wire import CHUNK_BYTES
from xla_magic.store import folders

pytestmark = pytest.mark.slow

GREET = f"printf {transports._GREETING}"
BEGINNING = (ROOT / "tests/store/format-1/events.jsonl").read_bytes().splitlines(True)[:4]


def behind_shell(script, name="far"):
    return transports.Transport(name, ("sh", "-c", script), "sh -c", name)


@pytest.fixture
def far(tmp_path, monkeypatch):
    """A live run's folder on a host, and the empty copy of it in the notebook's directory."""
    monkeypatch.setenv("XLA_MAGIC_PYTHON", sys.executable)
    monkeypatch.setattr(detaching, "_EVERY_SECONDS", 0)
    monkeypatch.setattr(detaching, "_RETRY_SECONDS", 0)
    for name in ("host", "notebook"):
        (tmp_path / name).mkdir()
    original, lock = folders.create(tmp_path / "host/.xla_magic/runs", b"".join(BEGINNING))
    remote = folders.Remote("far", str(original), str(tmp_path / "notebook"), ["*.pt"])
    loop = EventLoop()
    connections = Connections()
    connections.fixed = [behind_shell(transports.start_agent(capture()))]
    request = PlacementRequest(dataclasses.replace(capture(), cwd=str(tmp_path / "host")), "far")
    mirror = Mirror(folders.create_copy(remote), remote, loop, connections, lambda: request)
    with open(lock) as controller:
        yield SimpleNamespace(
            original=original,
            controller=controller,
            mirror=mirror,
            open=lambda: KnownRuns(lambda *_: mirror).open_handle(mirror.directory),
            link=lambda: mirror._reach().link,
        )
    loop.call(connections.close)


def test_a_slow_disk_holds_up_the_copying_and_nothing_else(far, monkeypatch):
    log = os.urandom(CHUNK_BYTES) * 3 * requests._MOST_AHEAD
    (far.original / "rank-0.log").write_bytes(log)
    arrived = []
    disk_is_ready = threading.Event()
    on_frame = Link._on_frame
    write = far.mirror._write

    def count(link, frame):
        if isinstance(frame.message(), FolderPiece):
            arrived.append(frame.topic)
        on_frame(link, frame)

    monkeypatch.setattr(Link, "_on_frame", count)
    monkeypatch.setattr(far.mirror, "_write", lambda piece: disk_is_ready.wait() and write(piece))
    copying = threading.Thread(target=far.mirror.update_if_due, daemon=True)
    copying.start()
    try:
        assert eventually(lambda: len(arrived) >= requests._MOST_AHEAD)
        assert far.mirror.loop.wait(far.link().request(Shell("sleep 0.2", "/"))).ok
        assert len(arrived) == requests._MOST_AHEAD
    finally:
        disk_is_ready.set()
    copying.join()
    assert (far.mirror.directory / "rank-0.log").read_bytes() == log


def test_a_run_is_followed_through_a_lost_host_and_asked_to_stop_and_cut_short(far, capsys):
    handle = far.open()
    (working,) = far.mirror.connections.fixed
    link = far.link()
    far.mirror.connections.fixed = [behind_shell("echo No route to host >&2")]
    far.mirror.loop.call(lambda: link.close("its connection closed"))
    last_seen = "Host far does not answer: No route to host. This is as it was last seen."
    assert eventually(lambda: handle.run.status == last_seen), handle.run.status
    far.mirror.connections.fixed = [working]
    assert eventually(lambda: not far.mirror.problem)
    assert eventually(lambda: not handle.run.status), handle.run.status
    handle.request_stop()
    assert (far.original / folders.STOP).stat().st_size == 1
    far.controller.close()
    assert eventually(lambda: not handle.is_running)
    assert "its controller, or the host of that, was killed" in handle.run.report
    far.mirror.connections.fixed = [behind_shell("false")]
    far.mirror._host = None
    handle.request_stop()
    handle.join()
    assert "Warning: --fetch failed. Host far does not answer" in capsys.readouterr().err


def test_a_mirror_tells_what_either_side_cannot_do_and_still_fetches(far, tmp_path):
    mirror = far.mirror
    (tmp_path / "host/weights.pt").write_text("trained")
    (mirror.directory / folders.EVENTS).mkdir()
    mirror.update_if_due()
    assert "cannot be copied here: Is a directory" in mirror.problem
    (far.original / folders.EVENTS).unlink()
    (far.original / folders.EVENTS).mkdir()  # It can be neither read nor unlinked.
    mirror.update_if_due()
    assert "from host far failed" in mirror.problem and "Is a directory" in mirror.problem
    assert not mirror.finish()
    assert (tmp_path / "notebook/weights.pt").read_text() == "trained"
    (tmp_path / "notebook").rename(tmp_path / "moved")
    (tmp_path / "notebook").touch()
    assert "--fetch failed" in mirror.finish()


@pytest.mark.parametrize("name", ["../outside", "notes.txt", folders.DETACHED])
def test_a_mirror_writes_only_the_files_that_a_run_makes(far, tmp_path, name):
    far.mirror._write(FolderPiece(name, 0, b"planted"))
    files = filter(os.path.isfile, tmp_path.rglob("*"))
    assert not [path for path in files if b"planted" in path.read_bytes()]


def test_a_link_that_drops_at_each_request_is_tried_twice(far, monkeypatch):
    dropped = []
    send = Link.send

    def drop(link, message, *where):
        if isinstance(message, detaching.ReadFolder):
            dropped.append(link)
            link.close("its connection closed")
        send(link, message, *where)

    monkeypatch.setattr(Link, "send", drop)
    with pytest.raises(UsageError, match="The host of the run's controller does not answer"):
        far.mirror.request_stop()
    assert len(set(dropped)) == 2


def refusal(folder, ways, nprocs=2):
    notebook = dataclasses.replace(capture(), cwd=str(folder))
    names = ",".join(way.name for way in ways)
    request = PlacementRequest(notebook, names, DeviceRequest(nprocs, "cpu", "torch"))
    spec = RunSpec(request, Source("a cell", "pass"), "", detach=True)
    facts = SimpleNamespace(environment=notebook)
    hosts = [ReadyHost(mock.Mock(transport=way), facts) for way in ways]
    with pytest.raises(UsageError) as caught:
        asyncio.run(detaching.start(spec, hosts))
    return str(caught.value)


def test_a_first_host_that_cannot_reach_the_others_says_so(tmp_path, monkeypatch):
    (tmp_path / "ssh").write_text("#!/bin/sh\necho 'Permission denied (publickey).' >&2")
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("XLA_MAGIC_PYTHON", sys.executable)
    said = refusal(
        tmp_path, [behind_shell(transports.start_agent(capture())), behind_shell("", "next")]
    )
    assert said.startswith("A detached run is controlled from its first host, far, which must")
    assert "ssh-copy-id next" in said


def test_a_controller_that_dies_at_its_start_is_reported_with_its_last_words(tmp_path):
    script = f"{GREET}; read opening; echo 'No space left' >&2"
    said = refusal(tmp_path, [behind_shell(script)])
    assert said == "The run could not be detached: its connection closed\nNo space left"


def test_a_local_controllers_refusal_is_passed_on(tmp_path):
    assert refusal(tmp_path, [transports.local(capture())], 65).startswith("--nprocs 65 is too")
