#!/usr/bin/env python3
"""Writes the checkpoints of deployed.py beside those of make_bucket.py: `make_deployed.py BUCKET_DIR` (about 13 GB)."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint

WIDTH, INNER, HEADS = 2048, 8192, 32
LAYER = {
    **dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH)),
    **dict.fromkeys(["ffn_gate", "ffn_up"], (INNER, WIDTH)),
    "ffn_down": (WIDTH, INNER),
}
Maker = Callable[[tuple[int, ...]], torch.Tensor]


def training_state(make: Maker) -> dict[str, dict[str, torch.Tensor]]:
    """1.1 GB of weights, and Adam's two moments of each."""
    shapes = {f"layers.{number}.{kind}": shape for number in range(4) for kind, shape in LAYER.items()}
    moments = {f"{name}.{moment}": shape for name, shape in shapes.items() for moment in ("exp_avg", "exp_avg_sq")}
    parts = {"model": shapes, "optimizer": moments}
    return {part: {name: make(shape) for name, shape in tensors.items()} for part, tensors in parts.items()}


def write_gguf(folder: Path, split_bytes: int) -> None:
    """A 4 GB Llama whose tokens are bytes. In half precision, a build for any processor takes seconds for a token."""
    layers, rng = 15, np.random.default_rng(0)
    folder.mkdir()
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama", split_max_size=split_bytes)
    writer.add_context_length(256)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(False)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.UNKNOWN] + [gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.BYTE] * 256)
    noise = rng.normal(0, 0.02, INNER * WIDTH + 4096).astype(np.float32)
    shapes = {"token_embd": (len(tokens), WIDTH), "output": (len(tokens), WIDTH)}
    shapes |= {f"blk.{number}.{kind}": shape for number in range(layers) for kind, shape in LAYER.items()}
    for start, (name, (rows, columns)) in enumerate(shapes.items()):
        writer.add_tensor(f"{name}.weight", noise[start : start + rows * columns].reshape(rows, columns))
    for name in ["output", *(f"blk.{number}.{kind}" for number in range(layers) for kind in ("attn", "ffn"))]:
        writer.add_tensor(f"{name}_norm.weight", np.ones(WIDTH, np.float32))
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


def make(bucket: Path) -> None:
    for name in ("next", "rows", "gguf", "gguf-split", "distributed", "small"):
        shutil.rmtree(bucket / name, ignore_errors=True)
    # Under other keys the same bytes are another checkpoint.
    shutil.copytree(bucket / "llama", bucket / "next/llama", copy_function=os.link)
    (bucket / "rows").mkdir()
    names = [f"model.layers.{number}.mlp.up_proj.weight" for number in range(32)]
    tensors = {name: torch.randint(0, 1 << 62, (8192, 1024)) for name in names}
    safetensors.torch.save_file(tensors, bucket / "rows/model.safetensors")
    write_gguf(bucket / "gguf", 0)
    write_gguf(bucket / "gguf-split", 10**9)
    torch.distributed.checkpoint.save(training_state(torch.rand), checkpoint_id=bucket / "distributed", no_dist=True)
    (bucket / "small").mkdir()
    for number in range(300):
        (bucket / f"small/{number:03}.json").write_bytes(os.urandom(20_000))
    (bucket / "deployed-complete").touch()


if __name__ == "__main__":
    make(Path(sys.argv[1]))
