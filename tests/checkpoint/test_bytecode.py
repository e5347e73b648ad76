"""What is read from the user's frames, which differs with each version of Python."""

import sys

import pytest

from xla_magic.checkpoint import frames

PROGRAM = """
steps, unset = 0, None
for fold, name in [(2, 'a')]:
    while steps < 1:
        epoch = 7
        total = 0
        for index, x in loop():
            loss = x
            total += loss
            steps += 1
            if index:
                break
        result.append(total)
"""


@pytest.mark.stacks
@pytest.mark.parametrize("is_function", [False, True])
def test_the_loops_around_a_frame(is_function):
    result = []

    def loop():
        frame = sys._getframe(1)
        result.append({name: frames.counters({})[name] for name in ("fold", "name")})
        result.append("index" in frames.counters({}))
        result.append(frames.set_by_loop(frame))
        result.append(frames.integers_set_around(frame, {}))
        result.append(frames.temporaries(frame))
        frames.assign(frame, {"total": 10})
        try:
            yield from [(0, 1), (1, 1), (2, 1)]
        except GeneratorExit:
            result.append(frames.is_breaking(sys._getframe(1)))

    source = "def f():" + PROGRAM.replace("\n", "\n ") + "\nf()" if is_function else PROGRAM
    exec(source, {"loop": loop, "result": result})
    assert result == [
        {"fold": 2, "name": "a"},
        False,
        {"index", "x", "loss", "total", "steps"},
        {"fold", "epoch", "total"},
        {"fold", "name", "epoch", "total", "index", "x", "loss"},
        True,
        12,
    ]


@pytest.mark.stacks
def test_a_helper_updates_what_it_reads_before_it_sets():
    steps = rate = 0

    def helper():
        nonlocal steps, rate
        steps += 1
        rate = 1 / steps
        return rate

    assert frames.updated_by(helper.__code__) == {"steps"}
