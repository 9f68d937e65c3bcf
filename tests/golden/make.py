#!/usr/bin/env python3
"""Freezes what a release stores and prints: `make.py PROGRAM FOLDER`, as root, with nginx on PATH.

tests/mount/released.rs opens it.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

MIB = 1 << 20
WORK = Path("/tmp/weightfs-golden")
# The endpoint is part of each cached object's name.
ENDPOINT = "http://127.0.0.1:19000"
METRICS = "127.0.0.1:19464"
MEMBER = "127.0.0.1:19080"
# A program that takes a whole model after a pause. Its name and its arguments identify it in the cache.
JOB = """read -r config < "$2/config.json"; sleep 0.5
exec 3< "$2/model.safetensors"; cat <&3 > /dev/null"""
ENVIRONMENT = {
    "PATH": os.environ["PATH"],
    "AWS_ACCESS_KEY_ID": "golden",
    "AWS_SECRET_ACCESS_KEY": "golden",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": ENDPOINT,
    "HF_ENDPOINT": ENDPOINT,
    "WEIGHTFS_CACHE": str(WORK / "cache"),
}


def pattern(size):
    """Compresses well, and has a period that no block is a multiple of."""
    return (bytes(range(251)) * (size // 251 + 1))[:size]


def safetensors(size):
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    return len(header).to_bytes(8, "little") + header + pattern(size)


def fill_bucket(bucket):
    sizes = {"whole": 2 * MIB + 17, "partial": 8 * MIB, "pinned": 1000, "from-fleet": 5 * MIB}
    files = {name: pattern(size) for name, size in sizes.items()}
    files |= {"m/model.safetensors": safetensors(64), "model-00001-of-00001.bin": pattern(100)}
    for folder in ("warmed", "loaded", "repository"):
        files |= {f"{folder}/config.json": b"{}\n", f"{folder}/model.safetensors": safetensors(6 * MIB)}
    for name, content in files.items():
        (bucket / name).parent.mkdir(parents=True, exist_ok=True)
        (bucket / name).write_bytes(content)


def leave_records(run, mount):
    """Makes the program write each kind of record that lies beside the cached objects."""
    run("warm", "s3://models/warmed")
    run("warm", "hf://models/repository")
    (WORK / "job").write_text(JOB)
    subprocess.run(["sh", WORK / "job", "serve", mount / "loaded"], check=True)
    member = ["fleet", "config", "--listen", MEMBER, "--cache", WORK / "member", "--endpoint-url", ENDPOINT]
    (WORK / "nginx.conf").write_text(run(*member))
    with subprocess.Popen(["nginx", "-c", WORK / "nginx.conf"]) as nginx:
        time.sleep(2)
        try:
            run("warm", "s3://models/from-fleet", "--fleet", MEMBER)
        finally:
            nginx.terminate()
    # A later upload, of which the cache has only the config.
    (WORK / "s3/models/warmed/config.json").write_bytes(b'{"later": true}')
    run("warm", "s3://models/warmed/config.json")


def freeze(run, mount, folder):
    outputs = {"warm": run("warm", "s3://models/pinned", "--pin", "--json")}
    (mount / "whole").read_bytes()
    (mount / "model-00001-of-00001.bin").read_bytes()
    # The stand-in refuses uploads.
    with contextlib.suppress(OSError):
        (mount / "failed").write_bytes(b"the only copy")
    (mount / "folder").mkdir()
    with open(mount / "partial", "rb", buffering=0) as partial, open(mount / "whole", "rb"):
        partial.read(10)
        with contextlib.suppress(OSError), open(mount / "folder/draft", "wb", buffering=0) as draft:
            draft.write(b"half")
            time.sleep(1)
            outputs["status"] = run("status", mount, "--json")
            descriptors = Path(f"/proc/{json.loads(outputs['status'])['supervisor_pid']}/fd").iterdir()
            journal = next(link for link in descriptors if "weightfs-state" in str(link.readlink()))
            (folder / "journal").write_bytes(journal.read_bytes())
            os.unlink(mount / "folder/draft")
    outputs["inspect"] = run("inspect", "s3://models/m", "--json")
    outputs["cache-list"] = run("cache", "list", "--json")
    outputs["cache-verify"] = run("cache", "verify", "--json")
    outputs["doctor"] = run("doctor", "s3://models", "--json")
    for name, text in outputs.items():
        (folder / f"{name}.json").write_text(text)
    with urllib.request.urlopen(f"http://{METRICS}/metrics") as page:
        types = [line for line in page.read().decode().splitlines() if line.startswith("# TYPE")]
    (folder / "metrics.txt").write_text("\n".join(types) + "\n")
    device = os.stat(mount).st_dev
    with socket.socket(socket.AF_UNIX) as control:
        control.connect(f"\0weightfs/{os.major(device)}:{os.minor(device)}")
        control.sendall(b"config\n")
        (folder / "config.json").write_text(json.dumps(json.load(control.makefile())["Ok"], indent=2) + "\n")


def main(program, folder):
    def run(*arguments):
        return subprocess.run(
            [program, *arguments], env=ENVIRONMENT, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    folder.mkdir()
    (mount := WORK / "mnt").mkdir(parents=True)
    fill_bucket(WORK / "s3/models")
    stand_in = [sys.executable, Path(__file__).parents[2] / "bench/slow_sources.py", WORK / "s3", "--port=19000"]
    with subprocess.Popen(stand_in, stdout=subprocess.PIPE) as server:
        server.stdout.readline()
        try:
            run(
                "mount",
                "s3://models",
                mount,
                "--writable",
                "--no-log",
                "--max-cache-size=1GiB",
                f"--metrics-address={METRICS}",
            )
            leave_records(run, mount)
            freeze(run, mount, folder)
        finally:
            server.kill()
            run("unmount", mount)
    parts = sorted(part.name for part in (WORK / "cache").glob("*-v1"))
    subprocess.run(["tar", "--sparse", "-czf", folder / "cache.tar.gz", "-C", WORK / "cache", *parts], check=True)
    subprocess.run(["rm", "-r", WORK], check=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
