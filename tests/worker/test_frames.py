import gc
import sys
import threading
import weakref

import pytest

from tests.cells import IMPORTS
from xla_magic.worker.inspection import frames


@pytest.fixture
def parked():
    """A thread that waits 50 calls deep."""
    arrived = threading.Event()
    may_leave = threading.Event()

    def descend(depth):
        return descend(depth - 1) if depth else (arrived.set(), may_leave.wait())

    thread = threading.Thread(target=descend, args=(49,))
    thread.start()
    arrived.wait()
    yield thread
    may_leave.set()
    thread.join()


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="other versions need no pause")
def test_no_garbage_is_collected_while_frames_are_read(parked):
    """Each frame that is read is one allocation, and here any allocation may collect."""
    collections = []
    thresholds = gc.get_threshold()

    def note(phase, _):
        collections.append(phase)

    gc.callbacks.append(note)
    gc.set_threshold(1)
    try:
        stack = frames.of(parked.ident)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
    assert 0 < collections.count("start") < 15
    assert [code.co_name for code, _ in stack].count("descend") == 50 and gc.isenabled()


def test_reading_keeps_no_variable_alive_and_leaves_collecting_off():
    def step():
        tensor = set()
        assert frames.of_all_threads() and frames.of(threading.get_ident())
        return weakref.ref(tensor)

    gc.disable()
    try:
        assert step()() is None and not gc.isenabled()
    finally:
        gc.enable()


def test_reading_from_another_thread_never_keeps_a_variable_alive():
    """A tensor that outlived its function would become an output of the next graph."""
    outlived = []

    def layer():
        tensor = set()
        sum(range(200))
        return weakref.ref(tensor)

    def train():
        outlived.extend(layer()() is not None for _ in range(50_000))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    rank = threading.Thread(target=train)
    try:
        rank.start()
        while rank.is_alive():
            frames.of(rank.ident)
    finally:
        sys.setswitchinterval(interval)
    assert outlived and not any(outlived)


def test_a_thread_that_has_not_begun_has_no_frames():
    assert frames.of(threading.Thread().ident) == []


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="other versions need no pause")
def test_a_rank_never_reads_the_frames_of_threads_while_it_may_collect(kernel):
    """The profiler, a report of a long wait and a checkpoint under MpDeviceLoader all read them."""
    kernel.run(f"""%%xla_spawn -n 2 --gather collecting{IMPORTS}
import gc
collecting = []
sys.addaudithook(lambda event, _: event == 'sys._current_frames' and collecting.append(gc.isenabled()))
loader = MpDeviceLoader(DataLoader(range(4), collate_fn=lambda _: torch.rand(1)), device)
for x in xla_magic.Checkpoint('saves', every=1).loop(loader):
    time.sleep(0.2 * rank)
    xm.rendezvous('step')
""")
    assert kernel.value("[set(seen) for seen in collecting]") == [{False}] * 2
