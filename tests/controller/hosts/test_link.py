import asyncio
import dataclasses
import io
import os
import shlex
import signal
import socket
import sys
import tarfile
import threading

import pytest

from tests.controller.hosts.test_detaching import GREET, behind_shell
from xla_magic.client.environment import capture
from xla_magic.controller.hosts import transfers, transports
from xla_magic.controller.hosts.connections import Connections
from xla_magic.controller.hosts.link import Link
from xla_magic.controller.spec import PlacementRequest
from xla_magic.machine import archives
from xla_magic.protocol.hosts import Hold, Ping, Shell
from xla_magic.protocol.stream import FrameStream
from xla_magic.protocol.wire import AGENT, Frame, read_frame

NO_MESSAGE = "".join(f"\\{byte:03o}" for byte in Frame(0, AGENT, b"Welcome!", b"").encode())
GARBLE = f"read opening; printf '{NO_MESSAGE}'"


@pytest.mark.parametrize(
    ("flags", "start"),
    [
        ("--ssh-key-file='my key'", ("gcloud", "compute")),
        ("--tunnel-through-iap", ("gcloud", "alpha")),
    ],
)
def test_the_users_flags_for_gcloud_are_passed_on(flags, start, monkeypatch):
    monkeypatch.setenv("XLA_MAGIC_GCLOUD_FLAGS", flags)
    command = transports.gcloud("pod", 0, [], capture()).command
    assert command[:2] == start and flags.replace("'", "") in command


def after_gate(gate, command):
    """A transport whose login takes until a line is written to `gate`."""
    os.mkfifo(gate)
    script = f"read line < {shlex.quote(str(gate))}; {command}"
    return transports.Transport("slow", ("sh", "-c", script), by_hand="ssh slow")


def two_callers(transport, gate):
    async def call(connections):
        link = await connections.connect(transport, capture())
        return link, await link.request(Shell("true", "/"))

    async def main():
        connections = Connections()
        first = asyncio.create_task(call(connections))
        with await asyncio.to_thread(open, gate, "w") as login:
            second = asyncio.create_task(call(connections))
            await asyncio.sleep(0)
            login.write("go\n")
        try:
            return await asyncio.gather(first, second, return_exceptions=True)
        finally:
            connections.close()

    return asyncio.run(main())


def test_a_second_caller_waits_for_a_link_that_is_still_connecting(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_MAGIC_PYTHON", sys.executable)
    transport = after_gate(tmp_path / "gate", transports.start_agent(capture()))
    (first, first_reply), (second, second_reply) = two_callers(transport, tmp_path / "gate")
    assert first is second
    assert (first_reply.ok, second_reply.ok) == (True, True)


def test_both_callers_hear_of_a_link_that_never_comes_up(tmp_path):
    errors = two_callers(after_gate(tmp_path / "gate", "exit 255"), tmp_path / "gate")
    assert [type(error) for error in errors] == [ConnectionError] * 2


@pytest.mark.timeout(30)
def test_heartbeats_go_on_while_the_event_loop_is_stalled():
    ours, theirs = socket.socketpair()
    heard = []
    has_heard = threading.Event()

    def listen():
        heard.extend(read_frame(theirs.recv).message() for _ in range(20))
        has_heard.set()

    async def main():
        descriptor = ours.detach()
        stream = FrameStream(descriptor, descriptor, print, print)
        watching = asyncio.create_task(stream.until_silent(0.05))
        await asyncio.sleep(0)
        threading.Thread(target=listen, daemon=True).start()
        has_heard.wait()
        assert not watching.done(), "our own stall is not the peer's silence"
        await watching
        stream.close()

    with theirs:
        asyncio.run(main())
    assert heard == [Ping(0.05)] * 20


def test_a_cancelled_command_that_cannot_be_killed_does_not_hold_up_the_agent(tmp_path):
    """So it is with sudo."""
    os.mkfifo(tmp_path / "gate")
    agent = (
        "from xla_magic import system; from xla_magic.agent.main import main; "
        "system.kill_tree = lambda pid: None; main()"
    )

    async def main():
        link = Link(transports.Transport("local", (sys.executable, "-c", agent)), capture())
        await link.connected()
        stubborn = asyncio.create_task(link.request(Shell("read line < gate", str(tmp_path))))
        with await asyncio.to_thread(open, tmp_path / "gate", "w"):
            stubborn.cancel()
            await asyncio.wait([stubborn])
            reply = await asyncio.wait_for(link.request(Shell("true", "/")), 10)
        link.close("the test is over")
        return reply

    assert asyncio.run(main()).ok


def survey(ways, between=lambda link: None):
    """Look at the hosts twice, and give the first host of each look."""

    async def main():
        connections = Connections()
        connections.fixed = ways
        try:
            (first,) = await connections.survey(PlacementRequest(capture()))
            between(first.link)
            (second,) = await connections.survey(PlacementRequest(capture()))
            return first, second
        finally:
            connections.close()

    return asyncio.run(main())


@pytest.fixture
def far(monkeypatch):
    monkeypatch.setenv("XLA_MAGIC_PYTHON", sys.executable)
    return behind_shell(transports.start_agent(capture()))


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        (("/no/ssh",), "/no/ssh: No such file or directory"),
        (("sh", "-c", f"{GREET}; {GARBLE}; exec sleep 60"), "its connection was garbled"),
    ],
)
def test_a_host_without_an_agent_has_a_complaint(command, complaint):
    for host in survey([transports.Transport("far", command, "by hand")]):
        assert (host.facts, host.complaint) == (None, complaint)


def test_a_host_is_reached_in_another_way_if_the_first_fails(far):
    host, _ = survey([dataclasses.replace(behind_shell("exit 255"), fallback=far)])
    assert host.facts and host.transport == far


def test_a_link_that_has_stopped_answering_is_replaced(far, monkeypatch):
    monkeypatch.setattr("xla_magic.controller.hosts.connections._REUSED_SECONDS", 0.1)
    first, second = survey([far], lambda link: os.killpg(link._process.pid, signal.SIGSTOP))
    os.killpg(first.link._process.pid, signal.SIGCONT)
    assert first.link.lost == "it stopped answering" and second.facts


@pytest.mark.slow
def test_a_transport_that_ignores_sigterm_is_killed():
    async def main():
        link = Link(behind_shell(f"trap '' TERM; {GREET}; exec sleep 600"), capture())
        await link.connected()
        link.close("the test is over")
        return await asyncio.to_thread(link._process.wait, 60)

    assert asyncio.run(main()) == -signal.SIGKILL


def test_a_file_that_a_host_has_no_room_for_is_an_error_and_so_is_a_lost_host(far, tmp_path):
    (tmp_path / "large").write_bytes(bytes(3_000_001))

    async def main():
        link = Link(behind_shell(f"ulimit -f 2000; {far.command[-1]}"), capture())
        await link.connected()
        with pytest.raises(OSError, match=r"to or from host far failed: .*File too large"):
            await transfers.send_file(link, tmp_path / "large", Hold())
        assert (await link.request(Shell("true", "/"))).ok
        link.close("it was silent")
        with pytest.raises(OSError, match="Host far was lost: it was silent"):
            await transfers.send_file(link, tmp_path / "large", Hold())

    asyncio.run(main())


def test_an_archive_writes_only_plain_files_within_its_folder(tmp_path):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name in ("plain", "../above", f"{tmp_path}/absolute"):
            archive.addfile(tarfile.TarInfo(name))
        link = tarfile.TarInfo("link")
        link.type = tarfile.SYMTYPE
        archive.addfile(link)
    assert archives.extract(packed, tmp_path / "inner") == {"plain": True}
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["inner", "plain"]
