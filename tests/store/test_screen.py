import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from xla_magic.store.screen import WIDTH, Screen, plain_lines
from xla_magic.views import markup

PIECES = [
    *(b"\n", b"\r", b"\b", b"\t", b"\0", b"\x1b", b"[", b";", b"\xff", b"\xe2\x96", b"\x07"),
    *(b"\x1b[31m", b"\x1b[0m", b"\x1b[1;38;5;208m", b"\x1b[2A", b"\x1b[B", b"\x1b[K", b"\x1b[5C"),
    *(b"\x1b]8;;http://a\x1b\\", b"\x1b]0;title\x07", "█é字".encode(), b"text", b"x" * 1500),
]


def render(chunks):
    screen = Screen(5)
    for chunk in chunks:
        screen.feed(chunk)
    return [markup.line(line) for line in screen.lines], screen.is_whole


@settings(max_examples=400)
@given(
    st.lists(st.sampled_from(PIECES) | st.binary(max_size=4), max_size=30).map(b"".join), st.data()
)
def test_rendering_does_not_depend_on_where_the_bytes_were_split(data, draw):
    cuts = sorted(draw.draw(st.lists(st.integers(0, len(data)), max_size=12)))
    chunks = [data[start:end] for start, end in itertools.pairwise([0, *cuts, len(data)])]
    assert render(chunks) == render([data]) == render(data[n : n + 1] for n in range(len(data)))


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (b"10%\r100%\ndone", ["100%", "done"]),
        (b"a\r\nb\r\n", ["a", "b"]),
        (b"long line\rshort\x1b[K", ["short"]),
        (b"one\ntwo\n\x1b[2Aup\n\nthree", ["upe", "two", "three"]),
        (b"ab\bc", ["ac"]),
        (b"\x1b[?25lhidden\x1b]0;title\x07", ["hidden"]),
        (b"\xff\0", ["\ufffd\ufffd"]),
        (b"x" * 10**6, ["x" * WIDTH + "…"]),
    ],
    ids=range(8),
)
def test_controls_act_as_in_a_terminal(data, lines):
    assert plain_lines(data) == lines


def test_colours_become_spans_and_markup_stays_text():
    (html,), _ = render([b"\x1b[1;31m<script>\x1b[0m&"])
    assert html == '<span style="font-weight:700;color:#e5534b">&lt;script&gt;</span>&amp;'


@pytest.mark.parametrize(
    ("codes", "style"),
    [
        (b"42", "background:#2da44e55"),
        (b"38;2;1;2;255", "color:#0102ff"),
        (b"38;5;9", "color:#e5534b"),
        (b"48;5;240;1", "font-weight:700;background:#88888855"),
    ],
)
def test_each_way_to_give_a_colour_is_read(codes, style):
    assert render([b"\x1b[%smx" % codes])[0] == [f'<span style="{style}">x</span>']
