#!/usr/bin/env python3
"""Against MinIO on loopback: the processor time that a GB costs, with and without TLS."""

import argparse
import os
import shutil
import statistics
import subprocess
import time
from pathlib import Path

from harness import WORK, Endpoint, Mount, minio
from memory import prime_memory
from race import RELEASE

ROOT = WORK / "minio"
SHARDS = sorted((WORK / "s3/models/llama").glob("*.safetensors"))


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


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    shutil.rmtree(ROOT, ignore_errors=True)
    with minio(ROOT) as endpoint:
        upload = ["s5cmd", "--endpoint-url", endpoint.url, "cp", f"{SHARDS[0].parent}/*.safetensors", "s3://models/"]
        subprocess.run(upload, env=endpoint.env, capture_output=True, check=True)
        compare_processor_time(endpoint, "HTTP")
    with minio(ROOT, has_tls=True) as endpoint:
        compare_processor_time(endpoint, "TLS")
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
