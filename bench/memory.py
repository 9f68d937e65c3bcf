"""Giving every run the same memory, limiting it, and measuring it."""

import ctypes
import mmap
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

MADV_POPULATE_WRITE = 23


@contextmanager
def kept_in_memory(paths: list[Path]) -> Iterator[None]:
    """Maps files, because some virtual machines drop unmapped pages within seconds and a run would wait for the disk.

    Locking them would also lower the kernel's limit on dirty pages, and so slow whoever writes.
    """
    flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
    with ExitStack() as mappings:
        for path in (path for path in paths if path.stat().st_size):
            with open(path, "rb") as file:
                mappings.enter_context(mmap.mmap(file.fileno(), 0, flags, mmap.PROT_READ))
        yield


@contextmanager
def priming_memory(most: int) -> Iterator[None]:
    """Touches free memory in the background, and lets it go again at the end.

    In a virtual machine, memory left free for some seconds can cost a second per GB to touch again,
    which would double a cold load for whichever contestant happened to get it.
    """
    free = os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE
    size = max(1 << 20, min(most, free - (2 << 30)))
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        start, half = ctypes.addressof(ctypes.c_char.from_buffer(memory)), size // 2 & -mmap.PAGESIZE
        with ThreadPoolExecutor(2) as pool:  # Unlike mmap's own madvise, ctypes lets other threads run.
            for at in (start, start + half):
                pool.submit(ctypes.CDLL(None).madvise, ctypes.c_void_p(at), ctypes.c_size_t(half), MADV_POPULATE_WRITE)
            yield


def prime_memory() -> None:
    with priming_memory(9 << 30):
        pass


def anonymous_mib(pid: int) -> int:
    """The private memory of a process and its descendants. Buffers are shared memory, and do not count."""
    try:
        status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        children = [c for task in Path(f"/proc/{pid}/task").iterdir() for c in (task / "children").read_text().split()]
        own = int(status["RssAnon"].split()[0]) // 1024
    except (OSError, KeyError):
        return 0
    return own + sum(anonymous_mib(int(child)) for child in children)


@contextmanager
def memory_limit(mib: int | None) -> Iterator[list[str]]:
    """Yields the words that, put before commands, have them share a cgroup of that size."""
    if mib is None:
        yield []
        return
    is_unified = Path("/sys/fs/cgroup/cgroup.controllers").exists()
    (group := Path("/sys/fs/cgroup", "" if is_unified else "memory", f"weightfs-bench-{os.getpid()}")).mkdir()
    try:
        (group / ("memory.max" if is_unified else "memory.limit_in_bytes")).write_text(str(mib << 20))
        yield ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(group)]
    finally:
        time.sleep(1)  # A cgroup cannot be removed until its last process has finished ending.
        group.rmdir()
