"""Every Linux-only call, each with its portable fallback.

psutil serves the fallbacks only. It is compiled, so it cannot be carried to a pod's hosts.
XLA_MAGIC_PORTABLE=1 takes the fallbacks on Linux, which is how they are tested.
"""

from __future__ import annotations

import contextlib
import ctypes
import glob
import mmap
import os
import signal
import socket
import struct
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from xla_magic.diagnostics import suppress

LINUX = sys.platform == "linux" and os.environ.get("XLA_MAGIC_PORTABLE") != "1"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 << 20
_SIOCGIFADDR = 0x8915
_IS_OWN_PAGE = bytes(bool(flags & 0xC0) and not flags & 0x20 for flags in range(256))
"""By the top byte of a pagemap entry: present or swapped, and not a file's."""
_MARK = "xla-magic: "
_VMSTAT = Path("/proc/vmstat")
_CGROUP = Path("/sys/fs/cgroup")


def signal_on_parent_death(number: int) -> None:
    """Have the system send `number` when the thread that started this process ends.

    Elsewhere, processes notice the end of the stream from their parent.
    """
    if LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number), 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of orphaned descendants, so that they can be found and killed."""
    if LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def children(pid: int) -> list[int]:
    if LINUX and os.path.exists("/proc/thread-self/children"):
        try:
            tasks = os.listdir(f"/proc/{pid}/task")
        except OSError:
            return []
        return [int(n) for task in tasks for n in read(f"/proc/{pid}/task/{task}/children").split()]
    import psutil

    try:
        return [child.pid for child in psutil.Process(pid).children()]
    except psutil.Error:
        return []


def kill_tree(pid: int) -> None:
    """Kill a process, its descendants, and the process group that it leads."""
    descendants = children(pid)
    kill_group(pid)
    send_signal(pid, signal.SIGKILL)
    for child in descendants:
        kill_tree(child)


def kill_group(leader: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def send_signal(pid: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def is_running(pid: int) -> bool:
    """A zombie is not."""
    if LINUX:
        return read(f"/proc/{pid}/stat").rpartition(") ")[2][:1] not in ("", "Z", "X")
    import psutil

    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def is_sleeping(thread: int) -> bool:
    """Whether this thread of this process waits for something. No, where that cannot be seen."""
    return read(f"/proc/self/task/{thread}/stat").rpartition(") ")[2][:1] == "S"


def widen_pipe(descriptor: int) -> None:
    """Let a rank print a megabyte before it has to wait for the reader."""
    if LINUX:
        import fcntl

        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 1 << 20)


class SharedFile:
    """A file that this user's other processes can map by `path`, outside /dev/shm's limit."""

    def __init__(self) -> None:
        self._named = not LINUX
        if self._named:
            descriptor, self.path = tempfile.mkstemp(prefix="xla-magic-")
        else:
            descriptor = os.memfd_create("xla-magic")
            self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        self.file = os.fdopen(descriptor, "w+b")

    def close(self) -> None:
        if self._named and not self.file.closed:
            os.unlink(self.path)
        self.file.close()


def lock(descriptor: int, *, shared: bool = False) -> None:
    """Lock a file until this descriptor and its copies are closed.

    A POSIX lock would end when any code in the process closes the file. These locks do not, and
    they conflict with POSIX locks, which format 1 was first written with.

    Raises:
        BlockingIOError: Someone else has the lock.
    """
    import fcntl

    if LINUX:
        whole = struct.pack("hhqqi4x", fcntl.F_RDLCK if shared else fcntl.F_WRLCK, 0, 0, 0, 0)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, whole)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_NB | (fcntl.LOCK_SH if shared else fcntl.LOCK_EX))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if LINUX else os.cpu_count() or 1


def interface_of(address: str) -> str | None:
    """The name of the network interface that has this IPv4 address."""
    if not LINUX:
        import psutil

        interfaces = psutil.net_if_addrs().items()
        return next((name for name, own in interfaces if address in [a.address for a in own]), None)
    import fcntl

    with socket.socket() as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(handle, _SIOCGIFADDR, name.encode().ljust(256, b"\0"))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def free_ports(count: int) -> list[int]:
    """Ports below the ephemeral range, so that no outgoing connection takes one meanwhile."""
    found: set[int] = set()
    for _ in range(100 * count):
        port = 10_000 + int.from_bytes(os.urandom(2), "big") % 20_000
        with suppress(OSError), socket.socket() as trial:
            trial.bind(("", port))
            found.add(port)
        if len(found) == count:
            break
    return sorted(found)


def own_memory() -> int:
    """Bytes of this process that are resident. On Linux, libraries and mapped files don't count."""
    if LINUX:
        _, resident, mapped, *_ = map(int, read("/proc/self/statm").split())
        return (resident - mapped) * os.sysconf("SC_PAGE_SIZE")
    import psutil

    return int(psutil.Process().memory_info().rss)


def written_pages(start: int, size: int) -> int | None:
    """How many pages in this range of a private mapping are this process's own by now."""
    first, last = -(-start // mmap.PAGESIZE), (start + size) // mmap.PAGESIZE
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as file:
        flags = os.pread(file.fileno(), 8 * (last - first), 8 * first)[7::8]
        return flags.translate(_IS_OWN_PAGE).count(1)
    return None


def discard_pages(start: int, size: int) -> None:
    """Give back the whole pages within this range of ordinary memory. They read as zeros then."""
    first, last = -(-start // mmap.PAGESIZE), (start + size) // mmap.PAGESIZE
    if LINUX and last > first:
        address, length = (ctypes.c_size_t(n * mmap.PAGESIZE) for n in (first, last - first))
        ctypes.CDLL(None).madvise(address, length, mmap.MADV_DONTNEED)


def gather_into_huge_pages() -> Iterator[bool]:
    """Move this process's memory into huge pages, one at each step. Linux does it from 6.1 on.

    A fork copies a table entry for each page, and an exit frees it, so both get twice as fast.
    """
    for line in read("/proc/self/maps").splitlines() if LINUX else ():
        span, access, _, _, inode, *_ = line.split()
        start, end = (int(own, 16) for own in span.split("-"))
        if (access, inode) == ("rw-p", "0"):
            for number in range(-(-start // _HUGE_PAGE), end // _HUGE_PAGE):
                page = map(ctypes.c_size_t, (number * _HUGE_PAGE, _HUGE_PAGE))
                ctypes.CDLL(None).madvise(*page, _MADV_COLLAPSE)
                yield True


def available_memory() -> int:
    """Bytes that can still be allocated, within the container's limit if there is one."""
    if not LINUX:
        import psutil

        return int(psutil.virtual_memory().available)
    available = _field(read("/proc/meminfo"), "MemAvailable:") * 1024
    for limit_file, stat_file, held in (
        ("memory.max", "memory.stat", ("anon", "shmem")),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", ("total_rss", "total_shmem")),
    ):
        limit = read(_CGROUP / limit_file).strip()
        if limit.isdigit():
            stat = read(_CGROUP / stat_file)
            available = min(available, int(limit) - sum(_field(stat, name) for name in held))
    return max(available, 0)


def out_of_memory_kills() -> int:
    """How many processes the system has killed for memory. Always 0 where it does not say."""
    if not LINUX:
        return 0
    files = (_CGROUP / "memory.events", _CGROUP / "memory/memory.oom_control", _VMSTAT)
    text = next((text for text in map(read, files) if "oom_kill " in text), "")
    return _field(text, "oom_kill")


def shared_memory_space() -> tuple[int, int] | None:
    """The free and total bytes of /dev/shm."""
    try:
        space = os.statvfs("/dev/shm")
    except OSError:
        return None
    return space.f_bavail * space.f_frsize, space.f_blocks * space.f_frsize


def holders(paths: Collection[str]) -> list[tuple[str, int, str]]:
    """The (path, pid, command line) of each visible process that has one of `paths` open."""
    found = set()
    for pid in filter(str.isdigit, os.listdir("/proc") if paths and LINUX else ()):
        with contextlib.suppress(OSError):  # It is another user's, or has ended.
            for descriptor in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    link = f"/proc/{pid}/fd/{descriptor}"
                    if (target := os.readlink(link)) in paths and _is_same_node(link, target):
                        found.add((target, int(pid), command_line(int(pid))))
    return sorted(found)


def _is_same_node(first: str, second: str) -> bool:
    """One path may name different devices in different containers."""
    one, other = os.stat(first), os.stat(second)
    return one.st_rdev == other.st_rdev if one.st_rdev else os.path.samestat(one, other)


def command_line(pid: int) -> str:
    if LINUX:
        return " ".join(read(f"/proc/{pid}/cmdline").replace("\0", " ").split())
    import psutil

    try:
        return " ".join(psutil.Process(pid).cmdline())
    except psutil.Error:
        return ""


def environment_at_start() -> dict[str, str]:
    """This process's variables before it changed any. Elsewhere, as they are now."""
    entries = read("/proc/self/environ").split("\0") if LINUX else []
    return dict(entry.split("=", 1) for entry in entries if "=" in entry) or dict(os.environ)


@contextlib.contextmanager
def marked(text: str) -> Iterator[None]:
    """Show something to this user's other processes, in a way that no crash leaves behind."""
    descriptor = os.memfd_create(f"{_MARK}{text}") if LINUX else os.open(os.devnull, os.O_RDONLY)
    try:
        yield
    finally:
        os.close(descriptor)


def marks_above(pid: int) -> list[str]:
    """Those of its parent, and of that one's ancestors."""
    found = []
    while LINUX and (pid := _field(read(f"/proc/{pid}/status"), "PPid:")) > 1:
        for link in glob.glob(f"/proc/{pid}/fd/*"):
            with contextlib.suppress(OSError):
                _, is_mark, text = os.readlink(link).partition(f"/memfd:{_MARK}")
                found += [text.removesuffix(" (deleted)")] * bool(is_mark)
    return found


def has_loaded(library: str) -> bool:
    return LINUX and library in read("/proc/self/maps")


def read(path: str | Path) -> str:
    """The text of a system file, or nothing if it is missing or closed to us."""
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def _field(text: str, name: str) -> int:
    rows = (line.split() for line in text.splitlines())
    return next((int(row[1]) for row in rows if row and row[0] == name), 0)
