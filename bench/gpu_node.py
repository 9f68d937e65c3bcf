#!/usr/bin/env python3
"""Races cold loads into a GPU's memory, on a machine of many cores and a link of up to 100 Gbit/s.

Each argument is one run, CONTESTANT/LOADER. The stand-in runs on the same cores, without TLS. Every tensor
is compared with the bucket's bytes, on the GPU, after the clock has stopped. Needs root and CUDA.
DEVICE=cpu with --model 1b tries the script where there is no GPU; its figures mean nothing.

Contestants: a name from MOUNTS; `download`, which is s5cmd into a tmpfs and then the load; `local`, the load
alone from that tmpfs; `streamer`, the Run:ai streamer straight from the bucket; `link`, which only receives.
"""

import argparse
import json
import mmap
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import traceback
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import race
import safetensors.torch
import torch
from full_size import TILE, Places, write_model
from safetensors import safe_open
from transformers import LlamaConfig, LlamaForCausalLM

DEVICE = os.environ.get("DEVICE", "cuda:0")
SHAPES = {  # vocabulary, hidden size, intermediate size, layers, heads
    "1b": (32000, 2048, 5632, 22, 32),
    "8b": (128256, 4096, 14336, 32, 32),
    "14b": (152064, 5120, 13824, 48, 40),
    "32b": (152064, 5120, 27648, 64, 40),
}
MOUNT = "weightfs mount s3://models {mnt} --foreground --endpoint-url {url} --cache {cache}"
MOUNTS = {
    "weightfs": MOUNT,
    "no-copies": MOUNT + " --loader-copies 0",
    "no-passthrough": MOUNT + " --no-passthrough",
}
Tensors = dict[str, torch.Tensor]


def config_of(shape: str) -> LlamaConfig:
    vocabulary, hidden, intermediate, layers, heads = SHAPES[shape]
    return LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=8,
        tie_word_embeddings=False,
        dtype="float16",
        architectures=["LlamaForCausalLM"],
    )


def shards_of(folder: Path) -> list[str]:
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    return [str(folder / name) for name in sorted(set(index["weight_map"].values()))]


def load_file(folder: Path) -> Tensors:
    return {k: v for shard in shards_of(folder) for k, v in safetensors.torch.load_file(shard, device=DEVICE).items()}


def transformers(folder: Path) -> Tensors:
    return LlamaForCausalLM.from_pretrained(folder, device_map=DEVICE).state_dict()


def engine(folder: Path) -> Tensors:
    """vLLM's default loader, imitated: one shard at a time, each tensor copied from the mapping to the GPU."""
    json.loads((folder / "config.json").read_text())
    tensors: Tensors = {}
    for shard in shards_of(folder):
        with safe_open(shard, "pt") as file:
            tensors |= {name: file.get_tensor(name).to(DEVICE, copy=True) for name in file.keys()}
    return tensors


def fast(folder: Path, gds: bool = False) -> Tensors:
    from fastsafetensors import SafeTensorsFileLoader

    tensors: Tensors = {}
    for shard in shards_of(folder):
        loader = SafeTensorsFileLoader(None, DEVICE, nogds=not gds)
        loader.add_filenames({0: [shard]})
        buffers = loader.copy_files_to_device()
        tensors |= {name: buffers.get_tensor(name).clone() for name in loader.get_keys()}
        buffers.close()
        loader.close()
    return tensors


def gds(folder: Path) -> Tensors:
    return fast(folder, gds=True)


def streamer(_: Path) -> Tensors:
    from runai_model_streamer import SafetensorsStreamer, list_safetensors

    with SafetensorsStreamer() as stream:
        stream.stream_files(sorted(list_safetensors("s3://models/llama/")))
        return {name: tensor.to(DEVICE, copy=True) for name, tensor in stream.get_tensors()}


LOADERS: dict[str, Callable[[Path], Tensors]] = {
    f.__name__: f for f in (load_file, transformers, engine, fast, gds, streamer)
}


def all_right(tensors: Tensors, places: Places, tile: Path) -> bool:
    repeats = 2 + max(size for _, size in places.values()) // TILE
    truth = torch.from_numpy(np.fromfile(tile, np.uint8)).to(DEVICE).repeat(repeats)
    return tensors.keys() == places.keys() and all(
        torch.equal(tensors[name].reshape(-1).view(torch.uint8), truth[at % TILE :][:size])
        for name, (at, size) in places.items()
    )


def thread_ticks(pid: int) -> Counter[str]:
    """Processor ticks of a process's descendants and itself, by thread name. Ended threads are not counted."""
    ticks: Counter[str] = Counter()
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):
            name, _, rest = (task / "stat").read_text().partition("(")[2].rpartition(")")
            ticks[name.rstrip("0123456789-")] += sum(map(int, rest.split()[11:13]))
            for child in (task / "children").read_text().split():
                ticks += thread_ticks(int(child))
    return ticks


def busy_seconds() -> float:
    user, nice, system, _idle, _wait, *interrupts = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + sum(interrupts)) / 100


def prime_memory(gigabytes: float) -> None:
    """A virtual machine's first touch of a page is costly, and would fall on whoever ran first."""

    def touch(size: int) -> mmap.mmap:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        memory.madvise(mmap.MADV_HUGEPAGE)
        np.frombuffer(memory, np.uint8)[::4096] = 1
        return memory

    free = os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE - (4 << 30)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(touch, [max(1 << 20, int(min(gigabytes * 1e9, free)) // 16)] * 16))


class Track:
    def __init__(self, args: argparse.Namespace, url: str, places: Places) -> None:
        self.args, self.url, self.places = args, url, places
        self.mnt, self.cache, self.copy = args.work / "mnt", args.work / "cache", args.work / "copy"
        self.size = sum(size for _, size in places.values())

    def fetched(self) -> int:
        with urllib.request.urlopen(f"{self.url}/_stats?reset=1") as reply:
            return json.load(reply).get("bytes", 0)

    def load(self, loader: str, folder: Path, first: list[str] | None = None) -> dict[str, object]:
        """Times a loader in a process of its own, with the command `first` before it on the same clock."""
        reading, writing = os.pipe()
        if (child := os.fork()) == 0:
            try:
                torch.zeros(1, device=DEVICE)
                prime_memory(self.args.prime_gb)
                self.fetched()
                signal.alarm(self.args.limit)
                start, busy = time.perf_counter(), busy_seconds()
                if first:
                    subprocess.run(first, stdout=subprocess.DEVNULL, check=True)
                tensors = LOADERS[loader](folder / "llama")
                torch.get_device_module(DEVICE).synchronize()
                seconds, busy = time.perf_counter() - start, busy_seconds() - busy
                row: dict[str, object] = {
                    "seconds": round(seconds, 2),
                    "gb_s": round(self.size / seconds / 1e9, 2),
                    "cores": round(busy / seconds, 1),
                }
                row["outcome"] = "ok" if all_right(tensors, self.places, self.args.work / "tile") else "WRONG BYTES"
                os.write(writing, json.dumps(row).encode())
            except BaseException:
                traceback.print_exc(limit=-2)
            os._exit(0)
        os.close(writing)
        with open(reading) as answer:
            row = json.loads(answer.read() or '{"outcome": "failed or timed out"}')
        os.waitpid(child, 0)
        return row | {"over_needed": round(self.fetched() / self.size, 2)}

    @contextmanager
    def mounted(self, template: str) -> Iterator[int]:
        self.mnt.mkdir(exist_ok=True)
        argv = shlex.split(template.format(mnt=self.mnt, cache=self.cache, url=self.url))
        with open(self.args.work / "mount.log", "a") as log:
            daemon = subprocess.Popen(argv, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + 20
            while not os.path.ismount(self.mnt):
                assert daemon.poll() is None and time.monotonic() < deadline, (
                    self.args.work / "mount.log"
                ).read_text()[-1500:]
                time.sleep(0.05)
            yield daemon.pid
        finally:
            subprocess.run(["umount", "--lazy", self.mnt], check=False)
            with suppress(ProcessLookupError):
                os.killpg(daemon.pid, signal.SIGKILL)
            daemon.wait()
            time.sleep(1)
            shutil.rmtree(self.cache, ignore_errors=True)

    def receive_only(self, connections: int = 256, piece: int = 32 << 20) -> dict[str, object]:
        """What the stand-in can give on this machine: ranges are received into buffers that are used again."""
        files = sorted((self.args.work / "s3/models/llama").glob("*.safetensors"))
        ranges = [
            (f.name, at, min(at + piece, f.stat().st_size)) for f in files for at in range(0, f.stat().st_size, piece)
        ]

        def lane(number: int) -> None:
            buffer = memoryview(bytearray(4 << 20))
            with socket.create_connection(("127.0.0.1", int(self.url.rpartition(":")[2]))) as link:
                for name, start, end in ranges[number::connections]:
                    link.sendall(
                        f"GET /models/llama/{name} HTTP/1.1\r\nRange: bytes={start}-{end - 1}\r\n\r\n".encode()
                    )
                    link.recv(link.recv(4096, socket.MSG_PEEK).index(b"\r\n\r\n") + 4)
                    while start < end:
                        start += link.recv_into(buffer, min(len(buffer), end - start), socket.MSG_WAITALL)

        start, busy = time.perf_counter(), busy_seconds()
        with ThreadPoolExecutor(connections) as pool:
            list(pool.map(lane, range(connections)))
        seconds, busy = time.perf_counter() - start, busy_seconds() - busy
        return {
            "seconds": round(seconds, 2),
            "gb_s": round(self.size / seconds / 1e9, 2),
            "cores": round(busy / seconds, 1),
        }

    def run(self, contestant: str, loader: str) -> dict[str, object]:
        if contestant != "local" and os.path.ismount(self.copy):
            subprocess.run(["umount", self.copy], check=True)
        if contestant == "link":
            return self.receive_only()
        if contestant == "streamer":
            os.environ["RUNAI_STREAMER_CONCURRENCY"] = loader
            return self.load("streamer", self.mnt)
        if contestant == "local":
            return self.load(loader, self.copy)
        if contestant == "download":
            self.copy.mkdir(exist_ok=True)
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=90%,huge=always", "tmpfs", self.copy], check=True)
            copy = f"s5cmd --endpoint-url {self.url} cp --concurrency 48 --part-size 32"
            copy += f" s3://models/llama/* {self.copy}/llama/"
            return self.load(loader, self.copy, copy.split())
        with self.mounted(MOUNTS[contestant]) as pid:
            row = self.load(loader, self.mnt)
            row["threads"] = {name: round(ticks / 100, 1) for name, ticks in thread_ticks(pid).most_common(5)}
            if self.args.again:
                row["again"] = self.load(loader, self.mnt)
            return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "runs", nargs="+", metavar="CONTESTANT/LOADER", help="for streamer, its concurrency in place of a loader"
    )
    parser.add_argument("--work", type=Path, default=Path("/var/tmp/yardstick-gpu"))
    parser.add_argument("--mount", action="append", default=[], metavar="NAME=COMMAND", help="add or replace a mount")
    parser.add_argument("--model", choices=SHAPES, default="8b", help="2, 16, 30 or 66 GB")
    parser.add_argument("--shard-gb", type=float, default=5)
    parser.add_argument("--link-mb", type=float, default=12500)
    parser.add_argument("--prime-gb", type=float, default=40, help="memory to touch before each run")
    parser.add_argument("--again", action="store_true", help="load once more on the same mount")
    parser.add_argument("--limit", type=int, default=60, help="seconds before a run is given up")
    args = parser.parse_args()
    MOUNTS.update(pair.split("=", 1) for pair in args.mount)
    shutil.rmtree(args.work / "s3", ignore_errors=True)
    places, tile = (
        write_model(args.work / "s3/models/llama", args.shard_gb * 1e9, config_of(args.model)),
        args.work / "tile",
    )
    np.random.default_rng(0).integers(0, 0x3C00, TILE // 2, np.uint16).tofile(tile)
    command = [
        sys.executable,
        str(race.HERE / "wide_s3.py"),
        str(args.work / "s3"),
        f"--tile={tile}",
        f"--link-mb={args.link_mb}",
    ]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    assert server.stdout
    track = Track(args, server.stdout.readline().strip(), places)
    os.environ.update(race.ENVIRONMENT, AWS_ENDPOINT_URL=track.url)
    os.environ.pop("AWS_CA_BUNDLE", None)
    print(f"{track.size / 1e9:.1f} GB; the link needs {track.size / args.link_mb / 1e6:.2f} s", flush=True)
    try:
        for run in args.runs:
            contestant, _, loader = run.partition("/")
            print(f"{run:28}", json.dumps(track.run(contestant, loader)), flush=True)
    finally:
        subprocess.run(["umount", track.copy], stderr=subprocess.DEVNULL, check=False)
        os.killpg(server.pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
