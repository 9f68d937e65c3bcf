#!/usr/bin/env python3
"""16 readers on 20 models, with a cache a third of their size, faults on, and weightfs in a 512 MiB cgroup.

`soak.py [MINUTES]` fails on a wrong byte, a signal, a hang, a restart, or growing memory or descriptors.
"""

import itertools
import json
import mmap
import multiprocessing
import os
import random
import statistics
import sys
import time
import zlib
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

from harness import WORK, Mount, Server
from memory import anonymous_mib, memory_limit

MIB = 1 << 20
ROOT = WORK / "soak"
MODELS, SHARDS, TENSORS, TENSOR_SIZE, READERS = 20, 2, 12, 4 * MIB, 16
HANG = 150
# A shard's path, where its data starts, and each tensor's checksum.
Shard = tuple[str, int, list[int]]


def make_shard(model: int, shard: int) -> Shard:
    path = f"{model}/model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
    tensors = [random.Random(f"{path} {n}").randbytes(TENSOR_SIZE) for n in range(TENSORS)]
    entry = {"dtype": "U8", "shape": [TENSOR_SIZE]}
    offsets = {f"layers.{shard * TENSORS + n}.w": [n * TENSOR_SIZE, (n + 1) * TENSOR_SIZE] for n in range(TENSORS)}
    header = json.dumps({name: {**entry, "data_offsets": pair} for name, pair in offsets.items()}).encode()
    (ROOT / "models" / path).parent.mkdir(parents=True, exist_ok=True)
    (ROOT / "models" / path).write_bytes(b"".join([len(header).to_bytes(8, "little"), header, *tensors]))
    return path, 8 + len(header), list(map(zlib.crc32, tensors))


def read(root: Path, models: list[list[Shard]], seed: int, until: float, count: "Synchronized[int]") -> None:
    rng = random.Random(seed)
    while time.monotonic() < until:
        for path, start, checksums in rng.choice(models):
            order = rng.choice([list(range(TENSORS)), rng.sample(range(TENSORS), rng.randint(1, TENSORS))])
            with open(root / path, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
                for n in order:
                    at = start + n * TENSOR_SIZE
                    # Slicing a mapping holds the interpreter's lock, which is why readers are processes.
                    data = mapping[at : at + TENSOR_SIZE] if seed % 4 else os.pread(file.fileno(), TENSOR_SIZE, at)
                    assert zlib.crc32(data) == checksums[n], f"WRONG BYTES in {path}"
                    count.value += 1


def watch(server: Server, mount: Mount, models: list[list[Shard]], minutes: float) -> None:
    until, pid = time.monotonic() + minutes * 60, mount.status()["pid"]
    counts = [multiprocessing.Value("q") for _ in range(READERS)]
    jobs = [(mount.path, models, seed, until, count) for seed, count in enumerate(counts)]
    readers = [multiprocessing.Process(target=read, args=job, daemon=True) for job in jobs]
    for reader in readers:
        reader.start()
    samples, progress = [], [(0, time.monotonic())] * READERS
    for kind in itertools.cycle(["500", "reset", "503", "stall", "crawl"]):
        server.control(f"/_fault?kind={kind}&every=20")
        time.sleep(5)
        now = time.monotonic()
        progress = [old if old[0] == c.value else (c.value, now) for old, c in zip(progress, counts, strict=True)]
        assert not any(reader.exitcode for reader in readers), [reader.exitcode for reader in readers]
        assert all(now - at < HANG for _, at in progress), "a reader hangs"
        if not any(reader.is_alive() for reader in readers):
            break
        samples.append((anonymous_mib(mount.process.pid), len(os.listdir(f"/proc/{pid}/fd"))))
    status, third = mount.status(), len(samples) // 3
    print(f"read {sum(c.value for c in counts) * TENSOR_SIZE / 1e9:.0f} GB, every byte right;", end=" ")
    print(", ".join(f"{name} {status[name]}" for name in ("fetched_bytes", "retries", "hedges", "restarts")))
    for name, values in zip(("memory MiB", "descriptors"), zip(*samples, strict=True), strict=True):
        middle, last = statistics.median(values[third:-third]), statistics.median(values[-third:])
        print(f"{name}: median {middle} in the middle third, {last} in the last, most {max(values)}")
        assert last <= middle * 1.2, f"{name} grows"
    assert status["restarts"] == status["read_errors"] == 0


def main() -> None:
    models = [[make_shard(model, shard) for shard in range(SHARDS)] for model in range(MODELS)]
    limit = MODELS * SHARDS * TENSORS * TENSOR_SIZE // 3 // MIB
    with (
        memory_limit(512) as confined,
        Server(ROOT, "--link-mb=300") as server,
        Mount(server, f"--max-cache-size={limit}", wrapper=tuple(confined)) as mount,
    ):
        try:
            watch(server, mount, models, float(sys.argv[1]) if sys.argv[1:] else 15)
        finally:
            for reader in multiprocessing.active_children():
                reader.kill()


if __name__ == "__main__":
    main()
