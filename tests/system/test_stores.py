"""What every store must do. `--store` chooses which one runs."""

import errno
import os
import subprocess

import pytest

MIB = 1 << 20


def test_objects_of_many_sizes_read_back(site):
    objects = {f"d/{size}": site.put(f"d/{size}", os.urandom(size)) for size in (0, 1, MIB, 20 * MIB + 1)}
    root = site.mount()
    assert all((root / name).read_bytes() == data for name, data in objects.items())
    assert not (root / "d/absent").exists()


def test_odd_names_and_several_pages_are_listed(site):
    odd = ["a b", "a+b", "100%", "#?&=", "模型"]
    names = [*odd, *(f"n{number}" for number in range(1100))]
    for name in names:
        site.put(name, name.encode())
    root = site.mount()
    assert sorted(os.listdir(root)) == sorted(names)
    assert [(root / name).read_text() for name in odd] == odd


def test_an_overwritten_object_is_never_mixed(site):
    site.put("a", os.urandom(8 * MIB))
    root = site.mount("--prefetch=off")
    with open(root / "a", "rb") as file:
        new = site.put("a", os.urandom(8 * MIB))
        with pytest.raises(OSError) as failure:
            file.read()
    assert failure.value.errno == errno.ESTALE
    assert (root / "a").read_bytes() == new


def test_saves_renames_and_deletions_reach_the_bucket(site):
    root = site.mount("--writable", "--part-size=5MiB")
    (root / "d").mkdir()
    for size in (0, 10, 12 * MIB):
        data = os.urandom(size)
        (root / "d/a+ b").write_bytes(data)
        assert site.get("d/a+ b") == data
    (root / "d/a+ b").rename(root / "d/c")
    (root / "d").rename(root / "e")
    assert [key for key in site.keys() if not key.endswith("/")] == ["e/c"] and os.listdir(root) == ["e"]
    site.unmount()
    assert (site.mount("--writable") / "e/c").read_bytes() == data == site.get("e/c")
    assert site.status()["fetched_bytes"] == 0
    (root / "e/c").unlink()
    assert os.listdir(root / "e") == []
    (root / "e").rmdir()
    assert site.keys() == [] == os.listdir(root)


def test_a_rename_and_an_append_keep_headers_and_metadata(site):
    wanted = {"ContentType": "application/json", "CacheControl": "no-cache", "Metadata": {"run": "7"}}
    data = os.urandom(11 * MIB)
    site.store.s3.put_object(Bucket="models", Key=f"{site.prefix}d/a", Body=data, **wanted)
    root = site.mount("--writable", "--part-size=5MiB")
    (root / "d").rename(root / "e")
    with open(root / "e/a", "ab") as file:
        file.write(b"more")
    head = site.store.s3.head_object(Bucket="models", Key=f"{site.prefix}e/a")
    assert head["Metadata"].pop("weightfs-write") and {name: head[name] for name in wanted} == wanted
    assert site.get("e/a") == data + b"more"


def test_wrong_keys_fail_the_mount(site, monkeypatch, capfd):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(subprocess.CalledProcessError):
        site.mount()
    assert "credentials" in capfd.readouterr().err
