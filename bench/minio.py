#!/usr/bin/env python3
"""Against MinIO on loopback: saving 4 GB beside s5cmd, and the processor time that a GB costs, with and without TLS."""

import argparse
import os
import shutil
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness import WORK, Endpoint, Mount
from memory import prime_memory
from race import ENVIRONMENT, RELEASE
from safetensors.torch import load_file, save_file

ROOT = WORK / "minio"
SHARDS = sorted((WORK / "s3/models/llama").glob("*.safetensors"))


@contextmanager
def minio(has_tls: bool) -> Iterator[Endpoint]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    (certificates := ROOT / f"certificates-{has_tls}").mkdir(parents=True)
    (ROOT / "data/models").mkdir(parents=True, exist_ok=True)
    endpoint = Endpoint(f"http{'s' * has_tls}://{address}")
    if has_tls:
        request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout private.key -out public.crt -subj /CN=minio"
        extensions = " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
        subprocess.run((request + extensions).split(), cwd=certificates, capture_output=True, check=True)
        endpoint.env["AWS_CA_BUNDLE"] = str(certificates / "public.crt")
    keys = dict.fromkeys(["MINIO_ROOT_USER", "MINIO_ROOT_PASSWORD"], ENVIRONMENT["AWS_ACCESS_KEY_ID"])
    command = ["minio", "server", "--quiet", "--address", address, "--certs-dir", str(certificates), str(ROOT / "data")]
    with subprocess.Popen(command, env={**os.environ, **keys, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}) as server:
        try:
            time.sleep(3)
            yield endpoint
        finally:
            server.kill()


def time_save(endpoint: Endpoint, folder: Path, then_upload: bool) -> float:
    s5cmd = ["s5cmd", "--endpoint-url", endpoint.url]
    subprocess.run([*s5cmd, "rm", "s3://models/*"], env=endpoint.env, capture_output=True, check=False)
    weights = {shard.name: {name: t.clone() for name, t in load_file(shard).items()} for shard in SHARDS}
    os.sync()
    prime_memory()
    start = time.perf_counter()
    for name, tensors in weights.items():
        save_file(tensors, folder / name)
    if then_upload:
        subprocess.run([*s5cmd, "cp", f"{folder}/*", "s3://models/"], env=endpoint.env, capture_output=True, check=True)
    return time.perf_counter() - start


def processor_seconds_per_gb(endpoint: Endpoint, program: str) -> tuple[float, float]:
    """Of the serving process: when the load ends, and when the disk has everything."""
    gigabytes = sum(shard.stat().st_size for shard in SHARDS) / 1e9
    with Mount(endpoint, "--prefetch=model", program=program) as mount:
        counters = Path(f"/proc/{mount.status()['pid']}/stat")

        def spent() -> float:
            return sum(map(int, counters.read_text().split()[13:15])) / os.sysconf("SC_CLK_TCK") / gigabytes

        os.sync()
        prime_memory()
        subprocess.run(["cat", *(mount.path / shard.name for shard in SHARDS)], stdout=subprocess.DEVNULL, check=True)
        loaded = spent()
        while mount.status().get("memory", {}).get("is_draining"):
            time.sleep(0.5)
        return loaded, spent()


def compare_processor_time(endpoint: Endpoint, protocol: str) -> None:
    runs = [[processor_seconds_per_gb(endpoint, program) for program in ("weightfs", RELEASE)] for _ in range(3)]
    loaded, drained, release = (
        statistics.median(run[who][when] for run in runs) for who, when in [(0, 0), (0, 1), (1, 1)]
    )
    print(f"processor seconds per GB, {protocol}: the release {release:.2f}; this build {loaded:.2f}", end="")
    print(f" ({loaded / release:.2f} x), and {drained:.2f} with its drain ({drained / release:.2f} x)", flush=True)


def compare_saves(endpoint: Endpoint) -> None:
    copied, mounted = [], []
    for _ in range(3):
        (local := ROOT / "local").mkdir()
        copied.append(time_save(endpoint, local, then_upload=True))
        shutil.rmtree(local)
        with Mount(endpoint, "--writable") as mount:
            mounted.append(time_save(endpoint, mount.path, then_upload=False))
    print(f"save, then s5cmd {statistics.median(copied):.1f} s; through the mount {statistics.median(mounted):.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-saves", action="store_true", help="measure only the processor time")
    args = parser.parse_args()
    shutil.rmtree(ROOT, ignore_errors=True)
    with minio(has_tls=False) as endpoint:
        if args.no_saves:
            upload = [
                "s5cmd",
                "--endpoint-url",
                endpoint.url,
                "cp",
                f"{SHARDS[0].parent}/*.safetensors",
                "s3://models/",
            ]
            subprocess.run(upload, env=endpoint.env, capture_output=True, check=True)
        else:
            compare_saves(endpoint)
        compare_processor_time(endpoint, "HTTP")
    with minio(has_tls=True) as endpoint:
        compare_processor_time(endpoint, "TLS")
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
