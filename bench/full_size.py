#!/usr/bin/env python3
"""Races cold loads of a model of real size: 16 GB, shaped like Llama 3 8B, in 5 GB shards or one file.

A 4 GB model fits in the kernel's allowance of dirty pages, so race.py never meets the cache disk.
This one does. The bucket's files are sparse and the stand-in fills them from a tile, so they cost
neither disk nor memory. Every byte is checked against the tile.

The contestant `ceiling` warms a cache on a tmpfs of huge pages and then loads by passthrough, on one clock.
Neither a disk nor a guess is in its way, so it shows what this machine's processors allow. It is the last
release, so that it stays put while the program changes.

Needs root, 17 GB of disk, 22 GB of memory, and the Python and peers of race.py.
"""

import argparse
import json
import os
import shutil
import statistics
import struct
import subprocess
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import race
import torch
import workloads
from harness import Server
from memory import memory_limit
from transformers import LlamaConfig, LlamaForCausalLM

TILE = (64 << 20) + 4098  # No power of two divides it but 2, so a misplaced block shows.
PAGE = 4096
CONFIG = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=False,
    dtype="float16",
    architectures=["LlamaForCausalLM"],
)
Places = dict[str, tuple[int, int]]  # each tensor's offset in its file, and its size


def write_model(folder: Path, shard_bytes: float, config: LlamaConfig = CONFIG) -> Places:
    with torch.device("meta"):
        tensors = LlamaForCausalLM(config).state_dict()
    shards: list[list[str]] = [[]]
    for name, tensor in tensors.items():
        if 2 * (sum(tensors[other].numel() for other in shards[-1]) + tensor.numel()) > shard_bytes:
            shards.append([])
        shards[-1].append(name)
    config.save_pretrained(folder)
    places: Places = {}
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        spans, at = {}, 0
        for name in sorted(names):
            spans[name] = (at, at := at + 2 * tensors[name].numel())
            header[name] = {"dtype": "F16", "shape": list(tensors[name].shape), "data_offsets": spans[name]}
        text = json.dumps(header).encode()
        text += b" " * (-(8 + len(text)) % PAGE)  # The hole, and so the tile, starts with the first tensor.
        (folder / file).write_bytes(struct.pack("<Q", len(text)) + text)
        os.truncate(folder / file, 8 + len(text) + at)
        places |= {name: (8 + len(text) + start, end - start) for name, (start, end) in spans.items()}
        weight_map |= dict.fromkeys(names, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    return places


def expected_digest(workload: str, places: Places, tile: Path) -> int:
    repeated = np.tile(np.fromfile(tile, np.uint8), 2 + max(size for _, size in places.values()) // TILE)
    stage = tuple(f"model.layers.{layer}." for layer in workloads.STAGE_LAYERS)
    wanted = {name: place for name, place in places.items() if workload != "stage" or name.startswith(stage)}
    receipts = [workloads.consume(name, repeated[at % TILE :][:size]) for name, (at, size) in wanted.items()]
    return zlib.crc32(repr(sorted(receipts)).encode())


@contextmanager
def disk(folder: Path, megabytes_per_second: float | None) -> Iterator[None]:
    """Puts `folder` on a loop device that writes no faster than a cloud volume. Needs cgroup v1's blkio."""
    if megabytes_per_second is None:
        yield
        return
    image = folder.with_suffix(".img")
    with open(image, "wb") as file:
        file.truncate(40 << 30)
    device = subprocess.check_output(["losetup", "--direct-io=on", "--find", "--show", image], text=True).strip()
    image.unlink()
    number = Path("/sys/block", Path(device).name, "dev").read_text().strip()
    throttle = Path("/sys/fs/cgroup/blkio/blkio.throttle.write_bps_device")
    try:
        subprocess.run(["mkfs.ext4", "-q", "-O", "^has_journal", "-E", "lazy_itable_init=0", device], check=True)
        subprocess.run(["mount", device, folder], check=True)
        throttle.write_text(f"{number} {int(megabytes_per_second * 1e6)}")
        yield
    finally:
        throttle.write_text(f"{number} 0")
        subprocess.run(["umount", "--lazy", folder], check=False)
        subprocess.run(["losetup", "--detach", device], check=False)


@contextmanager
def memory(folder: Path) -> Iterator[None]:
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=19g,huge=always,mode=700", "tmpfs", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=False)


def meminfo_gb(field: str) -> float:
    lines = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    return int(lines[field].split()[0]) * 1024 / 1e9


@contextmanager
def watching_shared_memory(peaks: list[float]) -> Iterator[None]:
    """Appends how many GB the machine's shared memory has grown by, twice a second."""
    time.sleep(2)  # The last contestant's is still being freed.
    before, done = meminfo_gb("Shmem"), threading.Event()

    def watch() -> None:
        while not done.wait(0.5):
            peaks.append(meminfo_gb("Shmem") - before)

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def load_through_mount(track: race.Track, name: str, workload: str, args: argparse.Namespace) -> dict[str, race.Run]:
    with track.mounted(race.MOUNTS[name]):
        if name == "ceiling":
            return {"cold": track.run(workload, track.mnt, "cold", [race.RELEASE, "warm", str(track.mnt / "llama")])}
        runs = {"cold": track.run(workload, track.mnt, "cold")}
        if args.then_again:
            time.sleep(args.then_again)
            runs["again"] = track.run(workload, track.mnt, "cold")
        if not args.then_remount:
            return runs
        track.await_drain()
    with track.mounted(race.MOUNTS[name]):
        return {**runs, "remounted": track.run(workload, track.mnt, "cold")}


def download_and_load(track: race.Track, workload: str, args: argparse.Namespace) -> dict[str, race.Run]:
    """Its `remounted` run reads the local files once the disk has them, to compare with a mount's after write-back."""
    runs = {"cold": track.run(workload, track.mnt, "cold", track.command(race.DOWNLOAD, model="llama", skip=""))}
    if args.then_remount:
        os.sync()
        runs["remounted"] = track.run(workload, track.mnt, "cold")
    return runs


def contest(track: race.Track, name: str, workload: str, args: argparse.Namespace) -> dict[str, race.Run]:
    """The cold run, and the later ones that were asked for."""
    written = track.mnt if name == "download" else track.cache
    for folder in (track.cache, track.mnt):
        folder.mkdir(exist_ok=True)
    os.sync()
    with (
        memory(written) if name == "ceiling" else disk(written, args.disk_mb),
        memory_limit(None if name == "ceiling" else args.memory_mib) as track.confined,
    ):
        try:
            if name == "download":
                return download_and_load(track, workload, args)
            if name == "streamer":
                return {"cold": track.run("streamer", track.mnt, "cold")}
            return load_through_mount(track, name, workload, args)
        finally:
            for child in written.iterdir():
                shutil.rmtree(child) if child.is_dir() else child.unlink()


def summary(series: list[dict[str, race.Run]], digest: int, link_mb: float) -> dict[str, Any]:
    """The median time of each kind of run, and the most bytes and memory of any."""
    every_run = [run for runs in series for run in runs.values()]
    outcomes = ["WRONG BYTES" if run.outcome == "ok" and run.digest != digest else run.outcome for run in every_run]
    needed = max(1, *(run.needed for run in every_run))
    row: dict[str, Any] = {"outcome": next((outcome for outcome in outcomes if outcome != "ok"), "ok")}
    for kind in ("cold", "again", "remounted"):
        runs = [runs[kind] for runs in series if kind in runs] or [race.Run(0)]
        row[f"{kind}_seconds"] = statistics.median(run.seconds for run in runs)
        row[f"{kind}_gb"] = max(run.fetched for run in runs) / 1e9
    row["over_floor"] = row["cold_seconds"] / (needed / (link_mb * 1e6))
    row["over_needed"] = row["cold_gb"] * 1e9 / needed
    row["memory_mib"] = max(run.memory_mib for run in every_run)
    return row


HEADING = "workload      contestant       seconds  x floor  x ceiling  x bytes  own MiB  shared GB"
HEADING += "  again: s    GB  remounted: s    GB"
LINE = "{workload:13} {contestant:16} {cold_seconds:7.1f} {over_floor:8.2f} {over_ceiling:10.2f} {over_needed:8.2f}"
LINE += " {memory_mib:8} {shared_gb:10.1f} {again_seconds:9.1f} {again_gb:5.2f}"
LINE += " {remounted_seconds:13.1f} {remounted_gb:5.2f} {outcome}"


def run_race(track: race.Track, workload: str, digest: int, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    names = args.contestants.split(",")
    rounds: dict[str, list[dict[str, race.Run]]] = {name: [] for name in names}
    shared = {name: [0.0] for name in names}
    for _ in range(args.rounds):
        for name in names:
            with watching_shared_memory(shared[name]):
                rounds[name].append(contest(track, name, workload, args))
            for kind, run in rounds[name][-1].items():
                print(
                    f"  {name}, {kind}: {run.seconds:.1f} s, {run.fetched / 1e9:.2f} GB, {run.memory_mib} MiB",
                    flush=True,
                )
    rows = {name: summary(series, digest, args.link_mb) for name, series in rounds.items()}
    ceiling = rows["ceiling"]["cold_seconds"] if "ceiling" in rows else float("nan")
    for name, row in rows.items():
        place = {"workload": workload, "contestant": name}
        yield {**place, **row, "over_ceiling": row["cold_seconds"] / ceiling, "shared_gb": max(shared[name])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path("/var/tmp/yardstick-full-size"))
    parser.add_argument("--contestants", default="weightfs,ceiling", help="as race.py's, and ceiling")
    parser.add_argument("--mount", action="append", default=[], metavar="NAME=COMMAND", help="add or replace a mount")
    parser.add_argument("--workloads", default="load_file", help="of load_file,transformers,stage")
    parser.add_argument("--shard-gb", type=float, default=5, help="50, as transformers 5 saves, gives one file")
    parser.add_argument("--disk-mb", type=float, help="MB/s that the cache disk writes; by default, the machine's own")
    parser.add_argument("--link-mb", type=float, default=1250)
    parser.add_argument("--memory-mib", type=int, help="for the mount and the loader together; never for ceiling")
    parser.add_argument("--then-again", type=float, metavar="SECONDS", help="load once more after this pause")
    parser.add_argument("--then-remount", action="store_true", help="load once more after the drain and a remount")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--limit", type=float, default=240, help="seconds before a run is given up")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    args = parser.parse_args()
    race.MOUNTS["ceiling"] = race.MOUNTS["release"] + " --max-cache-size 18GiB"
    race.MOUNTS.update(pair.split("=", 1) for pair in args.mount)
    shutil.rmtree(args.work, ignore_errors=True)
    places, tile = write_model(args.work / "s3/models/llama", args.shard_gb * 1e9), args.work / "tile"
    # Bit patterns below 0x3c00 are finite float16 values.
    np.random.default_rng(0).integers(0, 0x3C00, TILE // 2, np.uint16).tofile(tile)
    rows = []
    with Server(args.work / "s3", f"--tile={tile}", f"--link-mb={args.link_mb}") as server:
        track = race.Track(args, server.url, [])
        track.patience = 2  # The cache is thrown away next.
        print(HEADING)
        for workload in args.workloads.split(","):
            for row in run_race(track, workload, expected_digest(workload, places, tile), args):
                rows.append(row)
                print(LINE.format(**row), flush=True)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))
    sys.exit(any(row["outcome"] != "ok" for row in rows))


if __name__ == "__main__":
    main()
