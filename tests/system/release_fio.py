"""fio writes through one mount and verifies there, and then through another that has only the bucket to go by."""

import subprocess

import pytest

JOBS = {
    "sequential": "--rw=write --bs=1m --size=150m",
    "random": "--rw=randwrite --bsrange=512-256k --size=40m --numjobs=4",
    "direct": "--rw=randwrite --bs=64k --size=40m --direct=1 --ioengine=libaio --iodepth=16",
    "mapped": "--rw=randwrite --bs=16k --size=24m --ioengine=mmap",
    "synced": "--rw=randwrite --bs=256k --size=40m --fsync=40",
    "many_files": "--rw=write --bs=4k --size=4m --nrfiles=64 --openfiles=8",
}


@pytest.mark.parametrize("job", JOBS)
def test_fio_verifies_what_it_wrote(site, tmp_path, job):
    def fio(folder, *flags):
        common = [f"--name={job}", f"--directory={folder}", "--verify=crc32c", "--verify_fatal=1", "--randseed=1"]
        subprocess.run(["fio", *common, *JOBS[job].split(), *flags], cwd=tmp_path, check=True)

    fio(site.mount("--writable"))
    assert site.status()["failed_saves"] == []
    site.weightfs("unmount", site.path)
    other = site.second_node()
    try:
        fio(other.mount("--writable"), "--verify_only")
    finally:
        other.unmount()
