import asyncio
import dataclasses
import itertools
import socket

from hypothesis import given
from hypothesis import strategies as st

from xla_magic.protocol.events import Logged, Notice, Output
from xla_magic.protocol.hosts import Chunk
from xla_magic.protocol.messages import Message
from xla_magic.protocol.stream import FrameStream
from xla_magic.protocol.wire import Frame, FrameSplitter

MESSAGES = st.one_of(
    st.builds(Output, st.binary()),
    st.builds(Notice, st.text(st.characters())),
    st.builds(Logged, st.dictionaries(st.text("@a"), st.lists(st.floats(allow_nan=False)))),
)


@given(st.lists(MESSAGES, max_size=5), st.lists(st.integers(0, 400)))
def test_messages_survive_a_stream_that_is_cut_anywhere(messages, cuts):
    stream = b"".join(Frame.of(message, 7, 3).encode() for message in messages)
    splitter = FrameSplitter()
    bounds = itertools.pairwise([0, *sorted(cuts), None])
    frames = [frame for start, end in bounds for frame in splitter.feed(stream[start:end])]
    assert [(frame.topic, frame.slot, frame.message()) for frame in frames] == [
        (7, 3, message) for message in messages
    ]


def test_frames_that_wait_for_the_end_of_the_loops_turn_keep_their_order():
    async def exchange():
        ours, theirs = (end.detach() for end in socket.socketpair())
        heard = asyncio.Queue()
        sender = FrameStream(ours, ours, print, print)
        receiver = FrameStream(theirs, theirs, heard.put_nowait, print)
        sender.send_soon(Frame.of(Notice("first")))
        sender.send(Frame.of(Notice("second")))
        sender.send_soon(Frame.of(Notice("third")))
        texts = [(await heard.get()).message().text for _ in range(3)]
        sender.close()
        receiver.close()
        return texts

    assert asyncio.run(exchange()) == ["first", "second", "third"]


def test_a_frame_is_not_left_waiting_when_a_heartbeat_is_written_beside_it():
    async def exchange():
        ours, theirs = (end.detach() for end in socket.socketpair())
        heard = asyncio.Queue()
        sender = FrameStream(ours, ours, print)
        receiver = FrameStream(theirs, theirs, heard.put_nowait)

        class Overtaken(Frame):
            def encode(self):
                sender._write_what_fits()
                return super().encode()

        sender._enqueue(Frame.of(Notice("beat")).encode())
        sender.send_soon(Overtaken.of(Notice("frame")))
        texts = [(await asyncio.wait_for(heard.get(), 5)).message().text for _ in range(2)]
        sender.close()
        receiver.close()
        return texts

    assert asyncio.run(exchange()) == ["beat", "frame"]


def test_a_message_compares_by_class_and_fields_and_shows_only_public_fields():
    class Login(Message):
        user: str
        password: str = dataclasses.field(default="", repr=False)

    assert repr(Login("ada", "swordfish")) == "Login(user='ada')"
    assert len({Login("ada"), Login("ada"), Login("ada", "swordfish")}) == 2
    assert Output(b"text") != Chunk(b"text")


def test_a_relay_reads_no_more_while_its_outlet_is_backed_up_and_loses_nothing():
    chunks = [Chunk(bytes([number]) * 300_000) for number in range(100)]

    async def relay():
        source, inlet, outlet, sink = (
            end.detach() for _ in range(2) for end in socket.socketpair()
        )
        writer = FrameStream(source, source, print)
        onward = FrameStream(outlet, outlet, print)
        reader = FrameStream(inlet, inlet, onward.send_soon)
        reader.outlet = onward
        for chunk in chunks:
            writer.send(Frame.of(chunk))
        for _ in range(1000):
            await asyncio.sleep(0)
        assert 4 << 20 < onward.backlog < 5 << 20 < writer.backlog
        heard = asyncio.Queue()
        receiver = FrameStream(sink, sink, heard.put_nowait)
        arrived = [(await heard.get()).message() for _ in chunks]
        for stream in (writer, reader, onward, receiver):
            stream.close()
        return arrived

    assert asyncio.run(relay()) == chunks
