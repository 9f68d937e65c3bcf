"""The latest release hands a mount over to this build. WEIGHTFS_RELEASE names the release's program."""

import mmap
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

MIB = 1 << 20


def mapped(path):
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


def test_reads_and_a_save_go_on_through_an_upgrade(site, tmp_path, monkeypatch):
    current, installed = shutil.which("weightfs"), tmp_path / "bin/weightfs"
    installed.parent.mkdir()
    installed.symlink_to(os.environ["WEIGHTFS_RELEASE"])
    monkeypatch.setenv("PATH", f"{installed.parent}:{os.environ['PATH']}")
    cold, cached = site.put("cold", os.urandom(256 * MIB)), site.put("cached", os.urandom(8 * MIB))
    site.weightfs("warm", f"s3://models/{site.prefix}cached")
    root = site.mount("--writable")
    old = site.status()
    with mapped(root / "cached") as mapping, open(root / "saved", "wb", buffering=0) as saved:
        saved.write(b"before ")
        # The pipe holds the reader still, in the middle of the file.
        with subprocess.Popen(["cat", root / "cold"], stdout=subprocess.PIPE) as reader, ThreadPoolExecutor() as pool:
            start = reader.stdout.read(4 * MIB)
            installed.unlink()
            installed.symlink_to(current)
            assert site.status()["fetched_bytes"] < len(cold)
            handing_over = pool.submit(site.weightfs, "restart", root)
            middle = reader.stdout.read(64 * MIB)
            handing_over.result()
            assert start + middle + reader.stdout.read() == cold
        assert reader.returncode == 0 and mapping[:] == cached == (root / "cached").read_bytes()
        saved.write(b"after")
    new = site.status()
    assert os.path.samefile(f"/proc/{new['pid']}/exe", current)
    assert (new["supervisor_pid"], new["restarts"], new["read_errors"]) == (old["supervisor_pid"], 1, 0)
    assert site.get("saved") == b"before after"
