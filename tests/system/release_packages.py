"""Each way to install gives a program that loads a real model. It takes the packages in dist/, and the last commit."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from test_loaders import FILES, GPT2

PROJECT = Path(__file__).resolve().parents[2]
# Only the dependencies are reused from there, since each copy of the source has a path of its own.
BUILDING = {**os.environ, "CARGO_TARGET_DIR": str(PROJECT / "target")}
GENERATE = """
import sys, transformers
print(transformers.pipeline("text-generation", sys.argv[1])("A mount is", do_sample=False, max_new_tokens=8))
"""
# The mounts end with the namespace, so that removing the folder cannot reach the machine's own /dev.
LOAD_THROUGH_A_ROOT = """
for folder in dev proc sys; do mount --rbind "/$folder" "$ROOT/$folder"; done
mount --rbind "$ROOT" "$ROOT"
inside() { nsenter --root="$ROOT" --wd="$ROOT" env HOME=/root WEIGHTFS_CACHE=/var/cache/weightfs "$PROGRAM" "$@"; }
inside mount "$URL" /mnt
trap 'inside unmount /mnt >&2' EXIT
"$@" "$ROOT/mnt"
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def built(pattern):
    (package,) = (PROJECT / "dist").glob(pattern)
    return package


@pytest.fixture(scope="module")
def model(store):
    """Its URL, and what it generates from a local folder."""
    folder = Path(snapshot_download(GPT2, allow_patterns=FILES))
    store.upload(folder, "packaged/")
    return "s3://models/packaged", run(sys.executable, "-c", GENERATE, folder)


@pytest.fixture
def clone(tmp_path):
    run("git", "clone", "--quiet", PROJECT, tmp_path / "clone")
    return tmp_path / "clone"


@pytest.fixture(scope="module")
def bare_debian(tmp_path_factory):
    root = tmp_path_factory.mktemp("debian")
    run("unshare", "--mount", "debootstrap", "--variant=minbase", "bookworm", root)
    return root


@pytest.fixture
def root(bare_debian, tmp_path):
    run("cp", "--archive", bare_debian, tmp_path / "root")
    return tmp_path / "root"


def assert_loads(site, model, programs):
    url, expected = model
    site.env["PATH"] = f"{programs}:/usr/bin:/bin"
    assert run(sys.executable, "-c", GENERATE, site.mount(url=url)) == expected
    site.weightfs("unmount", site.path)


def assert_loads_in(root, program, site, model):
    url, expected = model
    environment = {**os.environ, **site.store.env, "ROOT": str(root), "PROGRAM": program, "URL": url}
    loader = [sys.executable, "-c", GENERATE]
    assert run("unshare", "--mount", "sh", "-ec", LOAD_THROUGH_A_ROOT, "sh", *loader, env=environment) == expected


def pip_install(tmp_path, what, **options):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", "--quiet", what, **options)
    return tmp_path / "venv/bin"


def test_the_deb_on_a_bare_system(site, model, root):
    shutil.copy(built("*.deb"), root / "tmp/weightfs.deb")
    run("chroot", root, "apt-get", "install", "-y", "/tmp/weightfs.deb")
    assert_loads_in(root, "/usr/bin/weightfs", site, model)


def test_the_debs_demo_as_an_unprivileged_user(root):
    run("dpkg-deb", "--extract", built("*.deb"), root / "deb")
    # The machine's /dev/fuse may be for root alone, so this gets a node of its own.
    script = """
    mount -t tmpfs none /mnt
    mknod -m 666 /mnt/fuse c 10 229
    mount --bind /mnt/fuse /dev/fuse
    install "$0" /mnt
    cd /mnt
    exec setpriv --reuid=nobody --regid=nogroup --clear-groups --reset-env ./weightfs demo
    """
    assert b"Every byte was right" in run("unshare", "--mount", "sh", "-ec", script, root / "deb/usr/bin/weightfs")


def test_the_wheel(site, model, tmp_path):
    assert_loads(site, model, pip_install(tmp_path, built("*manylinux_2_28*.whl")))


def test_pip_install_of_the_source(site, model, clone, tmp_path):
    assert_loads(site, model, pip_install(tmp_path, ".", cwd=clone, env=BUILDING))


def test_cargo_install_from_git(site, model, tmp_path):
    command = ["cargo", "install", "--locked", "--git", PROJECT.as_uri(), "--root", tmp_path / "cargo", "weightfs"]
    run(*command, cwd=tmp_path, env=BUILDING)
    assert_loads(site, model, tmp_path / "cargo/bin")


def test_the_dockerfiles_steps(site, model, clone, root, tmp_path):
    """With no engine: this machine's Rust stands in for the first image, and a bare Debian for the second."""
    build, image = (clone / "Dockerfile").read_text().split("\n\n")
    (source := tmp_path / "source").mkdir()
    for line in build.splitlines():
        match line.split():
            case ["FROM", _, "AS", "build"] | ["WORKDIR", "/source"]:
                pass
            case ["COPY", *names, place]:
                run("cp", "--recursive", *names, source / place, cwd=clone)
            case ["RUN", *words]:
                run("sh", "-c", " ".join(words), cwd=source, env=BUILDING)
            case _:
                pytest.fail(f"teach this test the step {line!r}")
    for line in image.splitlines():
        match line.split():
            case ["FROM", "debian:bookworm-slim"]:
                pass
            case ["RUN", *words]:
                run("chroot", root, "sh", "-c", " ".join(words))
            case ["COPY", "--from=build", name, place]:
                shutil.copy(PROJECT / Path(name).relative_to("/source"), root / place.lstrip("/"))
            case ["ENTRYPOINT", command]:
                (program,) = json.loads(command)
            case _:
                pytest.fail(f"teach this test the step {line!r}")
    assert_loads_in(root, program, site, model)
