"""Every Linux-only call, each with its portable fallback.

psutil serves the fallbacks only. It is compiled, so it cannot be carried to a pod's hosts.
XLA_MAGIC_PORTABLE=1 takes the fallbacks on Linux, which is how they are tested.
"""

import contextlib
import ctypes
import fcntl
import glob
import mmap
import os
import re
import shutil
import signal
import socket
import struct
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from xla_magic.diagnostics import suppress

LINUX = sys.platform == "linux" and os.environ.get("XLA_MAGIC_PORTABLE") != "1"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MADV_COLLAPSE = 25
_MFD_CLOEXEC = 1
_HUGE_PAGE = 2 << 20
_SIOCGIFADDR = 0x8915
_IS_PRIVATE_PAGE = bytes(bool(flags & 0xC0) and not flags & 0x20 for flags in range(256))
"""Maps the top byte of a pagemap entry to 1 if the page is present or swapped, and no file's."""
_MARK = "xla-magic: "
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
        lists = glob.glob(f"/proc/{pid}/task/*/children")
        return [int(child) for path in lists for child in read(path).split()]
    return [child.pid for child in _ask_psutil(pid, lambda process: process.children()) or ()]


def _ask_psutil(pid: int, question: Callable[[Any], Any]) -> Any:
    """Give None if the process is gone, or closed to us."""
    import psutil

    with contextlib.suppress(psutil.Error):
        return question(psutil.Process(pid))


def kill_tree(pid: int) -> None:
    """Kill a process, its descendants, and the process group that it leads."""
    descendants = children(pid)
    kill_group(pid)
    send_signal(pid, signal.SIGKILL)
    for child in descendants:
        kill_tree(child)


def kill_group(leader: int) -> None:
    send_signal(-leader, signal.SIGKILL)


def send_signal(pid: int, number: int) -> None:
    """Signal a process that may be gone. A negative `pid` stands for the group that it leads."""
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def is_running(pid: int) -> bool:
    """Say whether the process exists and is no zombie."""
    if LINUX:
        return _state(f"/proc/{pid}") not in ("", "Z", "X")
    return _ask_psutil(pid, lambda process: process.status()) not in (None, "zombie")


def is_sleeping(thread: int) -> bool:
    """Say whether a thread of this process waits for something. Say no where that is hidden."""
    return _state(f"/proc/self/task/{thread}") == "S"


def _state(folder: str) -> str:
    """Read the letter that follows the command's name, which may itself hold a parenthesis."""
    return read(f"{folder}/stat").rpartition(") ")[2][:1]


def widen_pipe(descriptor: int) -> None:
    """Let a rank print a megabyte before it has to wait for the reader."""
    if LINUX:
        with suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, 1 << 20)


def _memory_file(name: str) -> int:
    """Do what os.memfd_create does. conda's Python is built for an old libc, and lacks that."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class SharedFile:
    """A file that this user's other processes can map by `path`, outside /dev/shm's limit."""

    def __init__(self) -> None:
        if LINUX:
            descriptor = _memory_file("xla-magic")
            self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        else:
            descriptor, self.path = tempfile.mkstemp(prefix="xla-magic-")
        self.file = os.fdopen(descriptor, "w+b")

    def close(self) -> None:
        if not LINUX and not self.file.closed:
            os.unlink(self.path)
        self.file.close()


def lock(descriptor: int, *, shared: bool = False) -> None:
    """Lock a file until this descriptor and its copies are closed.

    A POSIX lock would end when any code in the process closes the file. These locks do not, and
    they conflict with POSIX locks, which format 1 was first written with.

    Raises:
        BlockingIOError: Someone else has the lock.
    """
    if LINUX:
        whole = struct.pack("hhqqi4x", fcntl.F_RDLCK if shared else fcntl.F_WRLCK, 0, 0, 0, 0)
        fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, whole)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_NB | (fcntl.LOCK_SH if shared else fcntl.LOCK_EX))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if LINUX else os.cpu_count() or 1


def interface_of(address: str) -> str | None:
    """Name the network interface that has this IPv4 address."""
    if not LINUX:
        import psutil

        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in entries):
                return name
        return None
    with socket.socket() as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(handle, _SIOCGIFADDR, name.encode().ljust(256, b"\0"))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def free_ports(count: int) -> list[int]:
    """Find ports below the ephemeral range, so that no outgoing connection takes one meanwhile."""
    ports: set[int] = set()
    for _ in range(100 * count):
        port = 10_000 + int.from_bytes(os.urandom(2), "big") % 20_000
        with suppress(OSError), socket.socket() as trial:
            trial.bind(("", port))
            ports.add(port)
        if len(ports) == count:
            break
    return sorted(ports)


def own_memory() -> int:
    """Count this process's resident bytes. On Linux, libraries and mapped files are left out."""
    if LINUX:
        _, resident, mapped, *_ = map(int, read("/proc/self/statm").split())
        return (resident - mapped) * os.sysconf("SC_PAGE_SIZE")
    return int(_ask_psutil(os.getpid(), lambda process: process.memory_info().rss))


def written_pages(start: int, size: int) -> int | None:
    """Count the pages in this range of a private mapping that the process has written to."""
    pages = _whole_pages(start, start + size)
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as file:
        entries = os.pread(file.fileno(), 8 * len(pages), 8 * pages.start)
        return entries[7::8].translate(_IS_PRIVATE_PAGE).count(1)
    return None


def discard_pages(start: int, size: int) -> None:
    """Give back the whole pages within this range of ordinary memory. They read as zeros then."""
    pages = _whole_pages(start, start + size)
    if LINUX and pages:
        _advise(pages.start * mmap.PAGESIZE, len(pages) * mmap.PAGESIZE, mmap.MADV_DONTNEED)


def gather_into_huge_pages() -> Iterator[bool]:
    """Move this process's memory into huge pages, one at each step. Linux does it from 6.1 on.

    A fork copies a table entry for each page, and an exit frees it, so both get twice as fast.
    """
    if not LINUX:
        return
    for line in read("/proc/self/maps").splitlines():
        span, access, _, _, inode, *_ = line.split()
        start, end = (int(address, 16) for address in span.split("-"))
        if access == "rw-p" and inode == "0":
            for page in _whole_pages(start, end, _HUGE_PAGE):
                _advise(page * _HUGE_PAGE, _HUGE_PAGE, _MADV_COLLAPSE)
                yield True


def _whole_pages(start: int, end: int, page_size: int = mmap.PAGESIZE) -> range:
    """Number the pages that lie wholly between two addresses."""
    return range((start + page_size - 1) // page_size, end // page_size)


def _advise(address: int, size: int, advice: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_size_t(address), ctypes.c_size_t(size), advice)


def available_memory() -> int:
    """Count the bytes that can still be allocated, within the container's limit if there is one."""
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
    """Count the processes that the system has killed for memory, or 0 where it does not say."""
    if not LINUX:
        return 0
    files = (_CGROUP / "memory.events", _CGROUP / "memory/memory.oom_control", Path("/proc/vmstat"))
    text = next((text for text in map(read, files) if "oom_kill " in text), "")
    return _field(text, "oom_kill")


def shared_memory_space() -> tuple[int, int]:
    """Return the free and the total bytes of /dev/shm, which are 0 if there is none."""
    try:
        space = shutil.disk_usage("/dev/shm")
    except OSError:
        return 0, 0
    return space.free, space.total


def holders(paths: Collection[str]) -> list[tuple[str, int]]:
    """List the (path, pid) of each visible process that has one of `paths` open."""
    if not (LINUX and paths):
        return []
    holding = set()
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):  # The process is another user's, or has ended.
            target = os.readlink(link)
            if target in paths and _is_same_node(os.stat(link), os.stat(target)):
                holding.add((target, int(link.split("/")[2])))
    return sorted(holding)


def _is_same_node(first: os.stat_result, second: os.stat_result) -> bool:
    """Compare the devices themselves, since one path may name another in another container."""
    return first.st_rdev == second.st_rdev if first.st_rdev else os.path.samestat(first, second)


def command_line(pid: int) -> str:
    if LINUX:
        return " ".join(read(f"/proc/{pid}/cmdline").replace("\0", " ").split())
    return " ".join(_ask_psutil(pid, lambda process: process.cmdline()) or ())


def environment_at_start() -> dict[str, str]:
    """Return the variables that this process began with. Only Linux keeps them from changing."""
    entries = read("/proc/self/environ").split("\0") if LINUX else []
    return dict(entry.split("=", 1) for entry in entries if "=" in entry) or dict(os.environ)


@contextlib.contextmanager
def marked(text: str) -> Iterator[None]:
    """Show something to this user's other processes, in a way that no crash leaves behind."""
    descriptor = _memory_file(f"{_MARK}{text}") if LINUX else os.open(os.devnull, os.O_RDONLY)
    try:
        yield
    finally:
        os.close(descriptor)


def marks_above(pid: int) -> list[str]:
    """List what the ancestors of this process are `marked` with."""
    marks = []
    while LINUX:
        pid = _field(read(f"/proc/{pid}/status"), "PPid:")
        if pid <= 1:
            break
        for link in glob.glob(f"/proc/{pid}/fd/*"):
            with contextlib.suppress(OSError):
                _, is_mark, text = os.readlink(link).partition(f"/memfd:{_MARK}")
                if is_mark:
                    marks.append(text.removesuffix(" (deleted)"))
    return marks


def has_loaded(library: str) -> bool:
    return LINUX and library in read("/proc/self/maps")


def read(path: str | Path) -> str:
    """Return the text of a system file, or "" if it is missing or closed to us."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def _field(text: str, name: str) -> int:
    """Find the number in the line "NAME NUMBER" of a system file, or 0 if there is none."""
    match = re.search(rf"^{name}\s+(\d+)", text, re.MULTILINE)
    return int(match[1]) if match else 0
