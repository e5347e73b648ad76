import contextlib
import ctypes
import mmap
import os

import pytest

from xla_magic import system

MIB = 1 << 20


def test_huge_pages_keep_the_memory_and_fill_none_that_was_unused(monkeypatch):
    used, unused = (mmap.mmap(-1, 8 * MIB, mmap.MAP_PRIVATE) for _ in range(2))
    used.write(contents := os.urandom(8 * MIB))
    starts = [ctypes.addressof(ctypes.c_char.from_buffer(area)) for area in (used, unused)]
    maps = "".join(f"{start:x}-{start + 8 * MIB:x} rw-p 0 00:00 0\n" for start in starts)
    with monkeypatch.context() as patch:
        patch.setattr(system, "read", lambda _: maps)  # Leave pytest's own memory alone.
        steps = list(system.gather_into_huge_pages())
    assert 6 <= len(steps) <= 8 if system.LINUX else not steps
    assert used[:] == contents
    assert not system.written_pages(starts[1], 8 * MIB)


def test_a_shared_file_needs_no_memfd_create_which_condas_python_lacks(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with contextlib.closing(system.SharedFile()) as shared, system.marked("a mark"):
        shared.file.write(b"variables")
        shared.file.flush()
        assert system.read(shared.path) == "variables"
        assert not os.get_inheritable(shared.file.fileno())


@pytest.mark.skipif(not system.LINUX, reason="only Linux has files in memory")
def test_a_file_in_memory_that_cannot_be_made_raises_the_systems_error():
    with pytest.raises(OSError, match="Invalid argument"), system.marked("too long " * 100):
        pass
