#!/usr/bin/env python3
"""More access patterns, timed: `patterns.py NAME BUCKET_DIR`, spoken to as workloads.py is.

`patterns.py make BUCKET_DIR` writes their checkpoints (about 13 GB).
"""

import json
import pickle
import random
import re
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from safetensors import safe_open
from workloads import Receipt, consume, shards, time_workload

MIB = 1 << 20
EXPERTS = 16
RNG = np.random.default_rng(0)


def noise(size: int) -> np.ndarray:
    return RNG.bit_generator.random_raw(size // 8).view(np.uint8)


def make(bucket: Path) -> None:
    from transformers import CLIPTextConfig, CLIPTextModel

    def save(path: str, tensors: dict[str, np.ndarray]) -> None:
        (bucket / path).parent.mkdir(exist_ok=True)
        safetensors.numpy.save_file(tensors, bucket / path)

    kinds = {"mlp.down": 16, "mlp.up": 16, "attn.q": 4, "attn.k": 1, "attn.v": 1, "attn.o": 4}
    save("one/dense.safetensors", {f"layers.{n}.{k}": noise(s * MIB) for n in range(32) for k, s in kinds.items()})
    experts = (f"layers.{n}.experts.{e}.w{w}" for n in range(12) for e in range(EXPERTS) for w in (1, 2, 3))
    save("one/experts.safetensors", {name: noise(4 * MIB) for name in experts})
    save("one/huge.safetensors", huge := {"tensor": noise(2048 * MIB)})
    with open(bucket / "one/huge.pdparams", "wb") as file:
        pickle.dump(huge, file, protocol=5)
    config = CLIPTextConfig(hidden_size=1024, intermediate_size=4096, num_hidden_layers=23, num_attention_heads=16)
    config.save_pretrained(folder := bucket / "pipeline/text_encoder")
    torch.save(CLIPTextModel(config).state_dict(), folder / "pytorch_model.bin")
    for count in (25_000, 250_000):
        save(f"one/{count}.safetensors", {f"t{n}": row for n, row in enumerate(noise(count * 4096).reshape(count, -1))})
    for count in (20, 200):
        names = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)]
        for n, name in enumerate(names):
            save(f"{count}-shards/{name}", {f"layers.{n}.{kind}": noise(4 * MIB) for kind in ("down", "up")})
    (bucket / "adapters").mkdir(exist_ok=True)
    for n in range(200):
        (bucket / f"adapters/{n:03}.safetensors").hardlink_to(bucket / "one/dense.safetensors")
    (bucket / "patterns-complete").touch()


def take(path: Path, choose: Callable[[list[str]], list[str]], threads: int = 1) -> Iterator[Receipt]:
    with safe_open(path, "pt") as file, ThreadPoolExecutor(threads) as pool:
        yield from pool.map(lambda name: consume(name, file.get_tensor(name)), choose(file.keys()))


def shuffle(names: list[str]) -> list[str]:
    return random.Random(0).sample(names, len(names))


def quarter(names: list[str], is_same_in_every_layer: bool) -> list[str]:
    def is_chosen(name: str) -> bool:
        layer, expert = map(int, re.findall(r"\.(\d+)", name))
        return expert in (range(4, 8) if is_same_in_every_layer else random.Random(layer).sample(range(EXPERTS), 4))

    return list(filter(is_chosen, names))


def arrays(*paths: Path) -> Iterator[Receipt]:
    for path in paths:
        yield from (consume(*item) for item in safetensors.numpy.load_file(path).items())


def huge_pickle(bucket: Path) -> Iterator[Receipt]:
    with open(bucket / "one/huge.pdparams", "rb") as file:
        yield consume("tensor", pickle.load(file)["tensor"])


def clip(bucket: Path) -> Iterator[Receipt]:
    from transformers import CLIPTextModel

    model = CLIPTextModel.from_pretrained(bucket / "pipeline", subfolder="text_encoder")
    return (consume(*item) for item in model.state_dict().items())


def fastsafetensors(bucket: Path) -> Iterator[Receipt]:
    from fastsafetensors import fastsafe_open

    with fastsafe_open(filenames=list(map(str, shards(bucket))), nogds=True, device="cpu") as file:
        yield from (consume(name, file.get_tensor(name)) for name in file.keys())


def runai(bucket: Path) -> Iterator[Receipt]:
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as stream:
        stream.stream_files(list(map(str, shards(bucket))))
        yield from (consume(*item) for item in stream.get_tensors())


def many_headers(bucket: Path) -> Iterator[Receipt]:
    for path in sorted(bucket.glob("adapters/*")):
        with safe_open(path, "pt") as file:
            yield consume(path.name, np.frombuffer(json.dumps(file.keys()).encode(), np.uint8))


PATTERNS: dict[str, Callable[[Path], Iterator[Receipt]]] = {
    "reversed": lambda bucket: take(bucket / "one/dense.safetensors", lambda names: names[::-1]),
    "shuffled": lambda bucket: take(bucket / "one/dense.safetensors", shuffle),
    "threads": lambda bucket: take(bucket / "one/dense.safetensors", shuffle, 64),
    "experts": lambda bucket: take(bucket / "one/experts.safetensors", lambda names: quarter(names, True)),
    "experts_mixed": lambda bucket: take(bucket / "one/experts.safetensors", lambda names: quarter(names, False)),
    "huge_tensor": lambda bucket: arrays(bucket / "one/huge.safetensors"),
    "tensors_25k": lambda bucket: arrays(bucket / "one/25000.safetensors"),
    "tensors_250k": lambda bucket: arrays(bucket / "one/250000.safetensors"),
    "shards_20": lambda bucket: arrays(*sorted(bucket.glob("20-shards/*"))),
    "shards_200": lambda bucket: arrays(*sorted(bucket.glob("200-shards/*"))),
    **{pattern.__name__: pattern for pattern in (huge_pickle, clip, fastsafetensors, runai, many_headers)},
}

if __name__ == "__main__":
    if sys.argv[1] == "make":
        make(Path(sys.argv[2]))
    else:
        slow_imports = {
            "clip": "transformers.models.clip.modeling_clip",
            "fastsafetensors": "fastsafetensors",
            "runai": "runai_model_streamer",
        }
        __import__(slow_imports.get(sys.argv[1], "sys"))
        time_workload(PATTERNS[sys.argv[1]], Path(sys.argv[2]))
