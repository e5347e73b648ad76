import asyncio
import os
import shlex
import socket
import sys
import threading
import types

import pytest

from xla_magic.client.environment import capture
from xla_magic.controller.event_loop import EventLoop
from xla_magic.controller.hosts import transports
from xla_magic.controller.hosts.connections import Connections, ReadyHost
from xla_magic.controller.hosts.detaching import Mirror
from xla_magic.controller.hosts.link import Link
from xla_magic.protocol.hosts import Environment, Ping, Shell
from xla_magic.protocol.stream import FrameStream
from xla_magic.protocol.wire import read_frame
from xla_magic.store.folders import Remote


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


def test_a_mirror_tells_what_its_host_cannot_do_and_still_fetches(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_MAGIC_PYTHON", sys.executable)
    for folder in ("run/events.jsonl", "host", "notebook", "copy"):
        (tmp_path / folder).mkdir(parents=True)  # The record can be neither read nor unlinked.
    (tmp_path / "host/weights.pt").write_text("trained")
    loop = EventLoop()
    connections = Connections()
    way = transports.Transport("far", ("sh", "-c", transports.start_agent(capture())), "sh -c")
    link = loop.wait(connections.connect(way, capture()))
    remote = Remote("far", str(tmp_path / "run"), str(tmp_path / "notebook"), ["*.pt"])
    mirror = Mirror(tmp_path / "copy", remote, loop, connections, None)
    environment = Environment({}, str(tmp_path / "host"), [])
    mirror._host = ReadyHost(link, types.SimpleNamespace(environment=environment))
    try:
        mirror.update_if_due()
        assert "Is a directory" in mirror.problem
        assert not mirror.finish()
        assert (tmp_path / "notebook/weights.pt").read_text() == "trained"
        (tmp_path / "notebook/weights.pt").unlink()
        (tmp_path / "notebook").rmdir()
        (tmp_path / "notebook").touch()
        assert "--fetch failed" in mirror.finish()
    finally:
        loop.call(connections.close)
