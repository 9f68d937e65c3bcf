"""Starting and stopping the S3 stand-in, MinIO and mounts, for the benchmarks beside race.py."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from race import ENVIRONMENT, WORK

HERE = Path(__file__).resolve().parent
__all__ = ["HERE", "WORK", "Endpoint", "Mount", "Server", "minio", "weightfs"]


class Endpoint:
    """A store's address, and the environment in which to talk to it."""

    def __init__(self, url: str) -> None:
        self.url, self.env = url, {**os.environ, **ENVIRONMENT, "AWS_ENDPOINT_URL": url}
        self.env.pop("AWS_CA_BUNDLE", None)


class Server(Endpoint):
    """A stand-in over `root`."""

    def __init__(self, root: Path, *flags: str, script: str = "slow_s3.py") -> None:
        command = [sys.executable, str(HERE / script), str(root), *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        assert self.process.stdout
        super().__init__(self.process.stdout.readline().strip())

    def control(self, path: str) -> dict[str, int]:
        with urllib.request.urlopen(self.url + path) as reply:
            counters: dict[str, int] = json.load(reply)
        return counters

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()


@contextmanager
def minio(root: Path, has_tls: bool = False) -> Iterator[Endpoint]:
    """A server with the bucket `models`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    (certificates := root / f"certificates-{has_tls}").mkdir(parents=True)
    (root / "data/models").mkdir(parents=True, exist_ok=True)
    endpoint = Endpoint(f"http{'s' * has_tls}://{address}")
    if has_tls:
        request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout private.key -out public.crt -subj /CN=minio"
        extensions = " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        subprocess.run((request + extensions).split(), cwd=certificates, capture_output=True, check=True)
        endpoint.env["AWS_CA_BUNDLE"] = str(certificates / "public.crt")
    keys = dict.fromkeys(["MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"], ENVIRONMENT["AWS_ACCESS_KEY_ID"])
    command = ["minio", "server", "--quiet", "--address", address, "--certs-dir", str(certificates), str(root / "data")]
    with subprocess.Popen(command, env={**os.environ, **keys, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}) as server:
        try:
            time.sleep(3)
            yield endpoint
        finally:
            server.kill()


def weightfs(server: Endpoint, *arguments: str) -> str:
    return subprocess.run(
        ["weightfs", *arguments], env=server.env, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


class Mount:
    """A foreground mount of the bucket `models` with an empty cache. `wrapper` goes before the command."""

    def __init__(
        self,
        server: Endpoint,
        *flags: str,
        log_level: str = "info",
        wrapper: tuple[str, ...] = (),
        program: str = "weightfs",
    ) -> None:
        self.server, self.path, self.cache, self.log = server, WORK / "mnt", WORK / "cache", WORK / "weightfs.log"
        shutil.rmtree(self.cache, ignore_errors=True)
        self.path.mkdir(parents=True, exist_ok=True)
        command = [*wrapper, program, "mount", "s3://models", str(self.path), "-f", f"--cache={self.cache}", *flags]
        with open(self.log, "w") as log:
            self.process = subprocess.Popen(command, env={**server.env, "WEIGHTFS_LOG": log_level}, stderr=log)
        while not os.path.ismount(self.path):
            if self.process.poll() is not None:
                sys.exit(self.log.read_text())
            time.sleep(0.02)

    def status(self) -> dict[str, Any]:
        status: dict[str, Any] = json.loads(weightfs(self.server, "status", str(self.path), "--json"))
        return status

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        subprocess.run(["umount", "--lazy", self.path], check=False)
        self.process.wait(60)
