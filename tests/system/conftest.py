"""Tests with real stores, loaders and filesystems. They need root, and `weightfs` and the servers on PATH."""

import json
import os
import subprocess
import uuid

import pytest
from servers import CREDENTIALS, Store

os.environ.update(CREDENTIALS)


def pytest_addoption(parser):
    parser.addoption("--store", default="minio", choices=["minio", "seaweedfs", "garage"])


@pytest.fixture(scope="session")
def store(request, tmp_path_factory):
    server = Store(request.config.getoption("--store"), tmp_path_factory.mktemp("store"))
    yield server
    server.stop()


class Site:
    """A prefix of its own in the bucket, with a mount point and a cache."""

    def __init__(self, store, folder):
        self.store, self.prefix, self.path, self.cache = store, f"{uuid.uuid4()}/", folder / "mnt", folder / "cache"
        self.path.mkdir()

    def weightfs(self, *arguments):
        env = {**os.environ, "AWS_ENDPOINT_URL": self.store.url, "WEIGHTFS_CACHE": str(self.cache)}
        return subprocess.run(["weightfs", *arguments], env=env, stdout=subprocess.PIPE, check=True).stdout

    def mount(self, *flags):
        self.weightfs("mount", f"s3://models/{self.prefix}", self.path, "--log-directory", self.path.parent, *flags)
        return self.path

    def unmount(self):
        subprocess.run(["umount", "--lazy", self.path], stderr=subprocess.DEVNULL)

    def status(self):
        return json.loads(self.weightfs("status", self.path, "--json"))

    def put(self, path, data):
        return self.store.put(self.prefix + path, data)

    def get(self, path):
        return self.store.get(self.prefix + path)

    def keys(self):
        return self.store.keys(self.prefix)

    def second_node(self):
        """Another machine: the same prefix, with a mount point and a cache of its own."""
        (folder := self.path.parent / "second").mkdir()
        other = Site(self.store, folder)
        other.prefix = self.prefix
        return other


@pytest.fixture
def site(store, tmp_path):
    site = Site(store, tmp_path)
    yield site
    site.unmount()
    store.remove_all(site.prefix)
