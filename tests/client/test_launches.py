import os

import numpy as np
import pytest

from xla_magic.client.launches import Launch, Launches
from xla_magic.state.pickle.buffers import PickleBuffers

MIB = 1 << 20


@pytest.fixture
def launches():
    return Launches()


def launch(launches, run, *arrays, share=0.1):
    buffers = PickleBuffers([memoryview(data) for data in (b"stream", *arrays)])
    inputs = launches.store(buffers, share, free=250 * MIB - launches._size)
    launches.add(run, Launch("", 0, {}, inputs))
    return inputs


def test_only_a_buffer_that_has_changed_is_copied_again(launches):
    small, large = np.zeros(MIB, np.uint8), np.zeros(8 * MIB, np.uint8)
    first = launch(launches, "1", small, large)
    small[-1] = 1
    second = launch(launches, "2", small, large)
    assert len({path for inputs in (first, second) for path, _ in inputs.links}) == 3
    assert [[part[-1] for part in inputs.buffers().segments[1:]] for inputs in (first, second)] == [
        [0, 0],
        [1, 0],
    ]
    large[5] = 1
    assert launch(launches, "3", small, large).buffers().segments[2][5] == 1


def test_the_oldest_go_and_free_their_memory(launches):
    (path, _), *_ = launch(launches, "0", np.zeros(10 * MIB, np.uint8)).links
    inode = os.stat(path).st_ino
    for number in (1, 2):
        launch(launches, str(number), np.full(10 * MIB, number, np.uint8))
    assert [bool(launches.get(run)) for run in "012"] == [False, True, True]
    assert not os.path.exists(path) or os.stat(path).st_ino != inode


def test_what_is_too_large_is_not_kept(launches):
    assert launch(launches, "1", np.zeros(26 * MIB, np.uint8)) is None
    assert launch(launches, "2", share=0) is None
