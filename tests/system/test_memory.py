"""Borrowed memory beside loaders in a cgroup, and a cache disk that is slow, fills or fails during the drain."""

import hashlib
import json
import mmap
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import Site
from servers import until

MIB = 1 << 20
IS_UNIFIED = Path("/sys/fs/cgroup/cgroup.controllers").exists()
# Maps every file and reads it, waits for a line, and then keeps private copies.
LOADER = """
import hashlib, mmap, sys
mappings = [mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) for file in map(open, sys.argv[2:])]
print(*(hashlib.md5(mapping).hexdigest() for mapping in mappings), flush=True)
input()
copies = [mapping[:] for _ in range(int(sys.argv[1])) for mapping in mappings]
print(*(hashlib.md5(copy).hexdigest() for copy in copies[: len(mappings)]))
"""


def sh(script, *arguments):
    return subprocess.run(["sh", "-ec", script, "sh", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def md5(path):
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        return hashlib.md5(mapping).hexdigest()


def put_shards(site, count, mib):
    """Returns each shard's name and digest."""
    names = [f"model-{n:05}-of-{count:05}.bin" for n in range(1, count + 1)]
    return {name: hashlib.md5(site.put(name, os.urandom(MIB) * mib)).hexdigest() for name in names}


def shared_mib():
    return int(Path("/proc/meminfo").read_text().split("Shmem:")[1].split()[0]) // 1024


class Cgroup:
    def __init__(self, name):
        self.path = Path("/sys/fs/cgroup", "" if IS_UNIFIED else "memory", f"weightfs-test-{name}")
        self.path.mkdir()

    def limit(self, mib):
        (self.path / ("memory.max" if IS_UNIFIED else "memory.limit_in_bytes")).write_text(str(mib * MIB))

    def take(self, site):
        (self.path / "cgroup.procs").write_text(str(site.status()["pid"]))

    def start(self, *command):
        enter = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', self.path]
        return subprocess.Popen([*enter, *command], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def remove(self):
        for pid in (self.path / "cgroup.procs").read_text().split():
            (self.path.parent / "cgroup.procs").write_text(pid)
        until("the cgroup removed", lambda: self.path.rmdir() is None)


@pytest.fixture
def cgroup():
    group = Cgroup(os.getpid())
    yield group
    group.remove()


@pytest.fixture
def disk(site):
    """An XFS under the cache. Frozen, it is as slow as a disk can be."""
    site.cache.mkdir()
    sh('truncate -s 2G "$1.img"; mkfs.xfs -q "$1.img"; mount -o loop "$1.img" "$1"', site.cache)
    yield lambda script: sh(script, site.cache)
    subprocess.run(["fsfreeze", "-u", site.cache], stderr=subprocess.DEVNULL)
    sh('umount --lazy "$1"', site.cache)


def cached_mib(site):
    return sum(row["cached_bytes"] for row in json.loads(site.weightfs("cache", "list", "--json"))["objects"]) // MIB


def is_drained(site):
    status = site.status()
    return status["is_idle"] and not status["memory"]["is_draining"]


@pytest.mark.parametrize(
    ("limit", "copies", "is_mapped_from_the_tier"), [(2600, 2, True), (1400, 2, False), (900, 1, False)]
)
def test_a_loader_that_fits_beside_local_files_is_not_killed(site, cgroup, limit, copies, is_mapped_from_the_tier):
    shards = put_shards(site, 4, 128)
    root = site.mount("--prefetch=model", "--max-cache-size=0", "--memory-target=64")
    cgroup.limit(limit)
    cgroup.take(site)
    loader = cgroup.start(sys.executable, "-c", LOADER, str(copies), *(root / name for name in shards))
    assert loader.communicate("\n")[0].split() == [*shards.values()] * 2 and loader.returncode == 0
    status = site.status()
    assert (status["passthrough_opens"] > 0, status["restarts"]) == (is_mapped_from_the_tier, 0)


def test_two_mounts_count_each_other_s_loaders(site, store, cgroup, tmp_path):
    (tmp_path / "other").mkdir()
    other, loaders = Site(store, tmp_path / "other"), []
    cgroup.limit(2600)
    try:
        for each in (site, other):
            shards = put_shards(each, 4, 128)
            root = each.mount("--prefetch=model", "--max-cache-size=0", "--memory-target=64")
            cgroup.take(each)
            loaders.append(cgroup.start(sys.executable, "-c", LOADER, "2", *(root / name for name in shards)))
            assert loaders[-1].stdout.readline().split() == [*shards.values()]
        assert [each.status()["passthrough_opens"] for each in (site, other)] == [4, 0]
    finally:
        for loader in loaders:
            loader.kill()
            loader.wait()
        other.unmount()


def test_unmapped_files_are_given_back_to_a_program_that_wants_the_memory(site, cgroup):
    shards = put_shards(site, 4, 128)
    root = site.mount("--prefetch=model", "--max-cache-size=0", "--memory-target=64")
    cgroup.limit(2600)
    cgroup.take(site)
    assert [md5(root / name) for name in shards] == [*shards.values()]
    assert site.status()["memory"]["borrowed_bytes"] >= 512 * MIB
    program = cgroup.start(sys.executable, "-c", "taken = [b'x' * (1 << 20) for _ in range(2400)]")
    assert program.wait() == 0 and site.status()["restarts"] == 0
    assert [md5(root / name) for name in shards] == [*shards.values()]


@pytest.mark.parametrize("ending", ["unmount", "crash"])
def test_no_memory_is_left_behind(site, ending):
    shards, before = put_shards(site, 2, 128), shared_mib()
    root = site.mount("--prefetch=model", "--max-cache-size=0")
    assert [md5(root / name) for name in shards] == [*shards.values()] and shared_mib() > before + 200
    if ending == "crash":
        for pid in [site.status()[process] for process in ("supervisor_pid", "pid")]:
            os.kill(pid, signal.SIGKILL)
    else:
        site.weightfs("unmount", root)
    until("the memory freed", lambda: shared_mib() < before + 32)


def test_threads_that_read_the_mount_do_not_keep_its_connection_open(site):
    """If they did, one that was waiting for an answer when both processes were killed would wait for ever."""
    site.mount()
    threads = Path(f"/proc/{site.status()['pid']}/task").iterdir()
    readers = [thread for thread in threads if (thread / "comm").read_text() == "read-back\n"]
    assert readers and {str(link.readlink()) for thread in readers for link in (thread / "fd").iterdir()} == {
        "/dev/null"
    }


def test_the_bound_holds(site):
    shards = put_shards(site, 2, 128)
    root = site.mount("--prefetch=model", "--max-cache-size=0", "--max-borrowed-memory=64")
    for name, digest in shards.items():
        assert md5(root / name) == digest
        assert site.status()["memory"]["borrowed_bytes"] <= 64 * MIB


def load_past_a_frozen_disk(site, disk, *flags):
    shards = put_shards(site, 2, 96)
    root = site.mount("--prefetch=model", *flags)
    pid = site.status()["pid"]
    disk('fsfreeze -f "$1"')
    assert [md5(root / name) for name in shards] == [*shards.values()]
    return shards, pid


@pytest.mark.parametrize("flags", [(), ("--no-passthrough",)], ids=["tier", "page cache"])
def test_a_load_needs_no_disk_and_drains_after_a_plain_umount(site, disk, flags):
    shards, _ = load_past_a_frozen_disk(site, disk, *flags)
    sh('umount "$1"', site.path)
    disk('fsfreeze -u "$1"')
    until("drained", lambda: cached_mib(site) == 192)
    root = site.mount("--offline")
    assert [md5(root / name) for name in shards] == [*shards.values()]


def test_a_killed_serving_process_leaves_its_drain_to_the_next(site, disk):
    shards, pid = load_past_a_frozen_disk(site, disk)
    os.kill(pid, signal.SIGKILL)
    disk('fsfreeze -u "$1"')
    until("drained", lambda: cached_mib(site) == 192)
    assert [md5(site.path / name) for name in shards] == [*shards.values()]


@pytest.mark.parametrize("flags", [(), ("--no-passthrough",)], ids=["tier", "page cache"])
@pytest.mark.parametrize(
    "harm", ['xfs_io -x -c shutdown "$1"', 'fallocate -l 1800M "$1/filler"'], ids=["fails", "fills"]
)
def test_a_disk_that_fails_or_fills_during_the_drain_costs_no_wrong_byte(site, disk, harm, flags):
    shards = put_shards(site, 4, 96)
    root = site.mount("--prefetch=model", "--max-cache-size=2GiB", *flags)
    loader = [sys.executable, "-c", LOADER, "1", *(root / name for name in shards)]
    with subprocess.Popen(loader, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as loader:
        until("something to drain", lambda: site.status()["memory"]["undrained_bytes"] > 0)
        disk(harm)
        assert loader.stdout.readline().split() == [*shards.values()]
        until("the drain over", lambda: is_drained(site))
        assert loader.communicate("\n")[0].split() == [*shards.values()] and loader.returncode == 0
    assert "stay uncached" in (site.path.parent / "weightfs.log").read_text()
    assert [md5(root / name) for name in shards] == [*shards.values()]
    assert site.status()["restarts"] == 0
