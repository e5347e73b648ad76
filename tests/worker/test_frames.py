import gc
import sys
import threading
import traceback
import weakref

import pytest

from tests.kernel import ROOT
from xla_magic.worker import frames
from xla_magic.worker.timing.lines import every_stack


@pytest.fixture
def parked():
    """A thread that waits 50 calls deep."""
    arrived, may_leave = threading.Event(), threading.Event()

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
    during, thresholds = [], gc.get_threshold()

    def note(*_):
        during.append(sys._getframe(1).f_code)

    gc.callbacks.append(note)
    gc.set_threshold(1)
    try:
        stack = every_stack()[parked.ident]
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
    assert during and traceback.walk_stack.__code__ not in during
    assert [code.co_name for code, _ in stack].count("descend") == 50 and gc.isenabled()


def test_reading_keeps_no_variable_alive_and_leaves_collecting_off():
    def step():
        tensor = set()
        assert every_stack() and frames.of(threading.get_ident())
        return weakref.ref(tensor)

    gc.disable()
    try:
        assert step()() is None and not gc.isenabled()
    finally:
        gc.enable()


def test_a_thread_that_has_not_begun_has_no_frames():
    assert frames.of(threading.Thread().ident) == []


def test_nothing_else_reads_the_frames_of_threads():
    paths = (ROOT / "xla_magic").rglob("*.py")
    assert [path.name for path in paths if "_current_frames" in path.read_text()] == ["frames.py"]
