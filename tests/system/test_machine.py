"""Cache disks of several kinds and states, fstab, and other users."""

import ctypes
import errno
import os
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
from servers import KEY, SECRET, until

MIB = 1 << 20
OPEN_TREE_CLONE, MOUNT_ATTR_IDMAP, AT_EMPTY_PATH = 1, 0x100000, 0x1000


def sh(script, *arguments):
    return subprocess.run(["sh", "-ec", script, "sh", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture
def disk(site):
    """Mounts something on the cache directory, $1."""
    site.cache.mkdir()
    yield lambda script: sh(script, site.cache)
    sh('umount --lazy "$1"', site.cache)


XFS = 'truncate -s 400M "$1.img"; mkfs.xfs -q "$1.img"; mount -o loop "$1.img" "$1"'
TMPFS = 'mount -t tmpfs -o size=20m none "$1"'
OVERLAY = 'mkdir "$1.l" "$1.u" "$1.w"; mount -t overlay -o "lowerdir=$1.l,upperdir=$1.u,workdir=$1.w" none "$1"'


@pytest.mark.parametrize("script", [XFS, TMPFS, OVERLAY], ids=["xfs", "tmpfs", "overlayfs"])
def test_other_filesystems_hold_the_cache(site, disk, script):
    disk(script)
    data = site.put("a", os.urandom(8 * MIB))
    for fetched in (len(data), 0):
        assert (site.mount() / "a").read_bytes() == data
        status = site.status()
        assert (status["fetched_bytes"], status["passthrough"]) == (fetched, True)
        site.weightfs("unmount", site.path)
    assert status["passthrough_opens"] == 1


def test_a_full_disk_falls_back_to_memory_and_refuses_writes(site, disk):
    disk(TMPFS)
    data = site.put("a", os.urandom(60 * MIB))
    root = site.mount("--max-cache-size=1GiB", "--writable")
    assert (root / "a").read_bytes() == data
    with pytest.raises(OSError) as failure:
        (root / "a").write_bytes(bytes(30 * MIB))
    assert errno.ENOSPC in (failure.value.errno, getattr(failure.value.__context__, "errno", 0))
    assert site.get("a") == data


def test_a_read_only_disk_serves_what_it_has(site, disk):
    disk(TMPFS)
    old = site.put("old", os.urandom(8 * MIB))
    site.weightfs("warm", f"s3://models/{site.prefix}")
    disk('mount -o remount,ro "$1"')
    new = site.put("new", os.urandom(8 * MIB))
    assert [(site.mount() / "old").read_bytes(), (site.path / "new").read_bytes()] == [old, new]
    assert site.status()["fetched_bytes"] == len(new)


def test_a_disk_that_fails_under_an_open_file_costs_a_refetch(site, disk):
    disk(XFS)
    data = site.put("a", os.urandom(30 * MIB))
    with open(site.mount() / "a", "rb") as file:
        start = file.read(2 * MIB)
        disk('xfs_io -x -c shutdown "$1"')
        assert start + file.read() == data
    assert (site.path / "a").read_bytes() == data


def preload(site, monkeypatch, source):
    library = site.path.parent / "preload.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))


def test_a_file_whose_sync_fails_is_not_vouched_for(site, monkeypatch):
    site.put("a", os.urandom(8 * MIB))
    preload(site, monkeypatch, "#include <errno.h>\nint fdatasync(int fd) { errno = EIO; return -1; }")
    with pytest.raises(subprocess.CalledProcessError):
        site.weightfs("warm", f"s3://models/{site.prefix}")
    assert all(path.read_bytes()[32:88] == bytes(56) for path in site.cache.rglob("*.map"))


def test_the_limit_holds_where_fallocate_does_nothing_as_on_zfs(site, monkeypatch):
    objects = [site.put(str(number), os.urandom(8 * MIB)) for number in range(8)]
    preload(site, monkeypatch, "int fallocate() { return 0; } int fallocate64() { return 0; }")
    root = site.mount("--max-cache-size=20")
    assert [(root / str(number)).read_bytes() for number in range(8)] == objects
    site.weightfs("unmount", root)
    assert 8 * MIB <= sum(path.stat().st_blocks * 512 for path in site.cache.rglob("*.data")) <= 20 * MIB


def test_the_caches_objects_are_not_looked_at_before_mounting(site, monkeypatch):
    data = site.put("a", b"x")
    site.weightfs("warm", site.url)
    # A look into the folder of objects, in any process, now lasts as long as the file `gate` does.
    (gate := site.path.parent / "gate").touch()
    source = """#define _GNU_SOURCE
        #include <dlfcn.h>
        #include <string.h>
        #include <unistd.h>
        void *opendir(const char *path) {
            while (strstr(path, "/cache/weightfs-v1/objects") && !unlink("GATE.unseen") | !access("GATE", F_OK))
                usleep(10000);
            return ((void *(*)(const char *))dlsym(RTLD_NEXT, "opendir"))(path);
        }"""
    (unseen := gate.with_suffix(".unseen")).touch()
    preload(site, monkeypatch, source.replace("GATE", str(gate)))
    try:
        site.run("mount", site.url, site.path, check=True, timeout=40)
        assert (site.path / "a").read_bytes() == data
        until("the upkeep held at the gate", lambda: not unseen.exists())
    finally:
        gate.unlink()


def test_an_fstab_line_mounts(site, tmp_path):
    site.put("a", b"from fstab")
    options = f"_netdev,nofail,ro,endpoint_url={site.store.url},cache={site.cache}"
    (tmp_path / "fstab").write_text(f"s3://models/{site.prefix} {site.path} weightfs {options} 0 0\n")
    (tmp_path / "sbin").mkdir()
    (tmp_path / "sbin/mount.weightfs").symlink_to(shutil.which("weightfs"))
    script = """
        mount -t overlay -o "lowerdir=$1/sbin:/sbin/" none /sbin/
        mount --fstab "$1/fstab" -a; cat "$1/mnt/a"; umount "$1/mnt"
    """
    assert sh('unshare --mount sh -ec "$1" sh "$2"', script, tmp_path) == "from fstab"


def test_the_mount_helper_finds_the_aws_files_with_no_home_set(site, tmp_path):
    site.put("a", b"a")
    (tmp_path / ".aws").mkdir()
    keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    (tmp_path / ".aws/config").write_text(f"[default]\n{keys}endpoint_url = {site.store.url}\n")
    (tmp_path / "passwd").write_text(f"root:x:0:0::{tmp_path}:/bin/sh\n")
    (tmp_path / "mount.weightfs").symlink_to(shutil.which("weightfs"))
    script = """mount --bind "$1/passwd" /etc/passwd
        # The proxy keeps a mount that missed the files from reaching AWS.
        env -i HTTPS_PROXY=http://127.0.0.1:1 AWS_EC2_METADATA_DISABLED=true \\
            "$1/mount.weightfs" "$2" "$1/mnt" -o "cache=$1/cache"
        cat "$1/mnt/a"; umount "$1/mnt"
    """
    assert sh('unshare --mount sh -ec "$1" sh "$2" "$3"', script, tmp_path, site.url) == "a"


def test_the_mount_can_be_idmapped_as_for_a_pod_with_a_user_namespace(site, tmp_path):
    site.put("a", b"a")
    root, libc = site.mount("--allow-other"), ctypes.CDLL(None, use_errno=True)
    with subprocess.Popen(
        ["unshare", "--user", "sh", "-c", "echo; cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as pod:
        pod.stdout.readline()
        for ids in ("uid_map", "gid_map"):
            Path(f"/proc/{pod.pid}/{ids}").write_text("0 100000 65536")
        namespace = os.open(f"/proc/{pod.pid}/ns/user", os.O_RDONLY)
    clone = libc.open_tree(-1, bytes(root), OPEN_TREE_CLONE)
    attributes = struct.pack("4Q", MOUNT_ATTR_IDMAP, 0, 0, namespace)
    assert libc.mount_setattr(clone, b"", AT_EMPTY_PATH, attributes, len(attributes)) == 0
    mapped = Path(f"/proc/self/fd/{clone}/a")
    assert (mapped.stat().st_uid, mapped.read_bytes()) == (100000, b"a")
    os.close(clone)
    os.close(namespace)
