import itertools

from hypothesis import given
from hypothesis import strategies as st

from xla_magic.protocol.events import Logged, Notice, Output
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
