import ctypes
import mmap
import os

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
