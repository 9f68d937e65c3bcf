"""What other users, containers and slow disks make of a mount."""

import json
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from servers import until

MIB, NOBODY, ANOTHER = 1 << 20, 65534, 65533
# Takes the names that the next mounts would have, and one that sorts after any of theirs. It accepts nobody.
SQUATTER = """
import contextlib, socket, sys
held = []
for name in (f"\\0weightfs/0:{minor}{end}" for minor in range(300) for end in ("", "/9")):
    with contextlib.suppress(OSError):
        held.append(socket.socket(socket.AF_UNIX))
        held[-1].bind(name)
        held[-1].listen(0)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def public(site):
    """Moves the mount point to where others can reach it. Gives a way to run commands as them."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        program, site.path = shutil.copy(shutil.which("weightfs"), folder), Path(folder, "mnt")
        site.path.mkdir()

        def run(*command, user=NOBODY, groups=()):
            command = [program if word == "weightfs" else word for word in command]
            ids = {"user": user, "group": user, "extra_groups": groups}
            return subprocess.run(command, **ids, cwd="/", env={}, capture_output=True, text=True)

        yield run
        site.unmount()


def put_model(site, tensors=300):
    header = {f"layer.{n}": {"dtype": "U8", "shape": [8], "data_offsets": [8 * n, 8 * n + 8]} for n in range(tensors)}
    text = json.dumps(header).encode()
    return site.put("m/model.safetensors", struct.pack("<Q", len(text)) + text + bytes(8 * tensors))


def test_users_of_an_open_mount_get_its_status_and_its_models_and_nothing_else(site, public):
    put_model(site)
    root = site.mount("--allow-other")
    for arguments in (["status", root / "m"], ["status"]):
        assert f"{site.url} on {root}" in public("weightfs", *arguments).stdout
    assert json.loads(public("weightfs", "status", root, "--json").stdout)["pid"] == site.status()["pid"]
    for target in (root / "m", root / "m/model.safetensors"):
        theirs, ours = public("weightfs", "inspect", target, "--json"), site.weightfs("inspect", target, "--json")
        uncached = [json.loads(text)["shards"][0] | {"cached_bytes": 0} for text in (theirs.stdout, ours)]
        assert uncached[0] == uncached[1] and len(uncached[0]["tensors"]) == 300
    assert "no such file" in public("weightfs", "inspect", root / "absent").stderr
    assert "owner and root" in public("weightfs", "restart", root).stderr
    assert (site.cache / "weightfs-v1").stat().st_mode & 0o077 == 0


def test_those_who_may_not_read_a_mount_learn_nothing_of_it(site, public):
    put_model(site)
    root = site.mount()
    for command in ("status", "inspect"):
        assert "--allow-other" in public("weightfs", command, root).stderr
    site.weightfs("unmount", root)
    site.mount("--allow-other", "--file-mode=0640", "--gid=4242")
    assert "--file-mode" in public("weightfs", "inspect", root).stderr
    assert "300 tensors" in public("weightfs", "inspect", root, groups=[4242]).stdout


def test_allow_root_admits_the_owner_and_root_alone(site, public):
    site.put("a", b"a")
    root = site.mount("--allow-root")
    assert (root / "a").read_bytes() == b"a"
    assert "Permission denied" in public("/bin/cat", root / "a").stderr
    assert public("weightfs", "status", root).returncode == 1


def test_nobody_else_can_take_the_control_sockets_name(site):
    command = [sys.executable, "-c", f"import os, socket, contextlib; os.setuid({ANOTHER})\n{SQUATTER}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as squatter:
        squatter.stdout.readline()
        assert os.minor(site.mount().stat().st_dev) < 300
        site.weightfs("restart", site.path)
        assert [site.status()["restarts"] for _ in range(3)] == [1] * 3


@pytest.mark.parametrize(
    ("confine", "remedy"),
    [
        ("mount -t tmpfs none /dev; mknod -m 666 /dev/null c 1 3; exec", "--device /dev/fuse"),
        ("exec setpriv --bounding-set=-sys_admin", "--cap-add SYS_ADMIN"),
    ],
)
def test_a_container_is_told_what_it_lacks(site, confine, remedy):
    script = f'{confine} weightfs mount "$0" "$1"'
    command = ["unshare", "--mount", "sh", "-ec", script, site.url, site.path]
    done = subprocess.run(command, env=os.environ | site.env, capture_output=True, text=True)
    assert done.returncode == 1 and remedy in done.stderr, done.stderr


def test_a_wrong_bucket_name_and_an_endpoint_that_ends_in_it_are_called_that(site):
    assert "My_Models is not a valid bucket name" in site.refusal("mount", "s3://My_Models", site.path)
    for url in (site.url, "s3://models"):
        refusal = site.refusal("mount", url, site.path, f"--endpoint-url={site.store.url}/models")
        assert f"has the bucket's name in it; use --endpoint-url {site.store.url}:" in refusal


@pytest.fixture
def slow_disk(site):
    """Puts the cache on a disk that the cgroup in the result reads and writes at 20 MB/s."""
    image, is_unified = site.cache.with_suffix(".img"), Path("/sys/fs/cgroup/cgroup.controllers").exists()
    group = Path("/sys/fs/cgroup", "" if is_unified else "blkio", f"weightfs-test-disk-{os.getpid()}")
    script = 'mkdir "$0"; truncate -s 400M "$1"; mkfs.xfs -q "$1"; mount -o loop "$1" "$0"'
    with ExitStack() as stack:
        subprocess.run(["sh", "-ec", script, site.cache, image], check=True)
        stack.callback(subprocess.run, ["umount", "--lazy", site.cache])
        group.mkdir()
        stack.callback(until, "the cgroup removed", lambda: group.rmdir() is None)
        device = f"{os.major(site.cache.stat().st_dev)}:{os.minor(site.cache.stat().st_dev)}"
        if is_unified:
            (group.parent / "cgroup.subtree_control").write_text("+io")
            (group / "io.max").write_text(f"{device} rbps=20000000 wbps=20000000")
        else:
            for direction in ("read", "write"):
                (group / f"blkio.throttle.{direction}_bps_device").write_text(f"{device} 20000000")
        yield ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', group]


def test_a_slow_disk_is_named_for_a_warm_and_for_the_load_after_it(site, slow_disk):
    site.put("a.bin", os.urandom(MIB) * 96)
    warm = [*slow_disk, "weightfs", "warm", site.url, "--json"]
    assert json.loads(subprocess.check_output(warm, env=os.environ | site.env))[0]["limit"] == "disk"
    for data in site.cache.rglob("*.data"):
        with open(data) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    subprocess.run([*slow_disk, "cat", site.mount() / "a.bin"], stdout=subprocess.DEVNULL, check=True)
    until("the load logged", lambda: "model loaded" in site.log())
    (load,) = [model for model in site.status()["models"] if not model["is_warming"]]
    assert (load["limit"], load["fetched_bytes"]) == ("disk", 0) and 'limit="disk"' in site.log(), load
