#!/usr/bin/env python3
"""Times a cold mapped load of 256 MiB under each fault and through an outage, and the pause that a kill causes."""

import mmap
import os
import random
import signal
import statistics
import subprocess
import time
from pathlib import Path

from harness import WORK, Mount, Server

MIB = 1 << 20
ROOT = WORK / "resilience"


def load(path: Path, expected: bytes) -> float:
    start = time.perf_counter()
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        assert mapping[:] == expected, "WRONG BYTES"
    return time.perf_counter() - start


def pause(mount: Mount) -> float:
    """From SIGKILL to the next answer. statfs is never served from the kernel's caches."""
    time.sleep(random.uniform(0, 0.05))
    pid, start = mount.status()["pid"], time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    os.statvfs(mount.path)
    return time.perf_counter() - start


def main() -> None:
    (ROOT / "models").mkdir(parents=True, exist_ok=True)
    (ROOT / "models/weights").write_bytes(data := random.Random(0).randbytes(256 * MIB - 1) + b"\0")
    with Server(ROOT) as server:
        for kind in ("none", "500", "503", "reset", "stall", "crawl"):
            with Mount(server) as mount:
                server.control(f"/_fault?kind={kind}&every=4")
                print(f"every fourth request {kind:6} {load(mount.path / 'weights', data):6.2f} s", flush=True)
            server.control("/_fault?kind=none")
        with Mount(server) as mount:
            # A stopped server neither answers nor hangs up, as when the network goes.
            # A process does it, because a page fault holds the interpreter's lock.
            outage = "sleep 0.2; kill -STOP $0; sleep 30; kill -CONT $0"
            with subprocess.Popen(["sh", "-c", outage, str(server.process.pid)]):
                print(f"a 30 s outage               {load(mount.path / 'weights', data):6.2f} s", flush=True)
        with Mount(server) as mount, open(mount.path / "weights", "rb"):
            pauses = [pause(mount) for _ in range(100)]
            print(f"pause after SIGKILL: median {statistics.median(pauses):.3f} s, longest {max(pauses):.3f} s")


if __name__ == "__main__":
    main()
