#!/usr/bin/env python3
"""The loaders that people deploy, timed: `engines.py serve NAME BUCKET_DIR PAUSE`, spoken to as workloads.py is.

llama.cpp and torch.distributed.checkpoint are the real ones. vLLM and SGLang need a GPU, so their reads are imitated
with the safetensors calls that they make. deployed.py runs this file under their names.
"""

import json
import multiprocessing
import random
import subprocess
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint
from make_deployed import training_state
from safetensors import safe_open
from workloads import RANKS, Receipt, consume, shards, stage, time_workload

Workload = Callable[[Path], Iterator[Receipt]]


def read_config(bucket: Path) -> None:
    json.loads((bucket / "llama/config.json").read_text())


def take_shard(shard: Path, backend: str = "mmap") -> list[Receipt]:
    with safe_open(shard, "pt", backend=backend) as file:
        return [consume(name, file.get_tensor(name)) for name in file.keys()]


def one_at_a_time(bucket: Path, backend: str = "mmap") -> Iterator[Receipt]:
    """vLLM: the shards that the folder and the index both name, in order."""
    read_config(bucket)
    for shard in sorted(set(bucket.glob("llama/*.safetensors")) & set(shards(bucket))):
        yield from take_shard(shard, backend)


def one_shuffled_rank(bucket: Path, rank: int) -> list[Receipt]:
    receipts, paths = [], shards(bucket)
    for shard in random.Random(rank).sample(paths, len(paths)):
        with safe_open(shard, "pt") as file:
            for name in file.keys():
                dimension = 1 if "o_proj" in name or "down_proj" in name else 0
                receipts.append(consume(f"{name}/{rank}", file.get_tensor(name).chunk(RANKS, dimension)[rank]))
    return receipts


def shuffled_ranks(bucket: Path) -> Iterator[Receipt]:
    """vLLM's tensor-parallel workers, each with its own order of shards."""
    read_config(bucket)
    with multiprocessing.get_context("fork").Pool(RANKS) as pool:
        for receipts in pool.starmap(one_shuffled_rank, [(bucket, rank) for rank in range(RANKS)], chunksize=1):
            yield from receipts


def eight_at_once(bucket: Path) -> Iterator[Receipt]:
    """SGLang: threads map the shards and touch each tensor, and the main thread reads them."""

    def map_shard(shard: Path) -> dict[str, torch.Tensor]:
        with safe_open(shard, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}

    read_config(bucket)
    with ThreadPoolExecutor(8) as pool:
        for tensors in pool.map(map_shard, shards(bucket)):
            yield from (consume(*item) for item in tensors.items())


def rows(bucket: Path, rank: int, ranks: int) -> Iterator[Receipt]:
    with safe_open(bucket / "rows/model.safetensors", "pt") as file:
        yield from (consume(name, file.get_tensor(name).chunk(ranks)[rank]) for name in file.keys())


def llama_cpp(bucket: Path, folder: str, flags: list[str]) -> Iterator[Receipt]:
    """Loads the model and computes one token, whose text stands for the bytes."""
    parts = sorted((bucket / folder).glob("*.gguf"))
    command = ["llama-completion", "-m", str(parts[0]), *"-p a -n 1 -c 256 --temp 0 --no-warmup".split(), *flags]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    yield folder, sum(part.stat().st_size for part in parts), zlib.crc32(done.stdout)


def distributed_checkpoint(parts: list[str]) -> Workload:
    """A job has made its tensors before it loads into them."""
    state = {part: tensors for part, tensors in training_state(torch.zeros).items() if part in parts}

    def load(bucket: Path) -> Iterator[Receipt]:
        torch.distributed.checkpoint.load(state, checkpoint_id=bucket / "distributed", no_dist=True)
        for part, tensors in state.items():
            yield from (consume(f"{part}.{name}", tensor) for name, tensor in tensors.items())

    return load


def workload_named(name: str) -> Workload:
    if name.startswith("dcp"):
        return distributed_checkpoint(["model"] if name == "dcp_model" else ["model", "optimizer"])
    if name.startswith("llama_cpp"):
        folder = "gguf-split" if "split" in name else "gguf"
        return partial(llama_cpp, folder=folder, flags=["--no-mmap"] if "read" in name else [])
    others: dict[str, Workload] = {
        "vllm_ranks": shuffled_ranks,
        "sglang": eight_at_once,
        "pread": partial(one_at_a_time, backend="pread"),
        "stage_again": stage,
        "rank_of_2": partial(rows, rank=1, ranks=2),
        "rank_of_8": partial(rows, rank=5, ranks=8),
    }
    return others.get(name, one_at_a_time)


def start_up(bucket: Path, pause: float) -> None:
    read_config(bucket)
    time.sleep(pause)


if __name__ == "__main__":
    _, _, chosen, root, seconds = sys.argv
    before = partial(start_up, Path(root), float(seconds)) if chosen.endswith("paused") else lambda: None
    time_workload(workload_named(chosen), Path(root), before)
