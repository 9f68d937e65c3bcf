"""Unmodified loaders give through the mount what they give from a local folder."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

GPT2 = "openai-community/gpt2"
FILES = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"]


@pytest.fixture(scope="module")
def gpt2():
    return Path(snapshot_download(GPT2, allow_patterns=FILES))


def logits(folder):
    tokens = AutoTokenizer.from_pretrained(folder)("A mount should never", return_tensors="pt")
    with torch.no_grad():
        return AutoModelForCausalLM.from_pretrained(folder)(**tokens).logits


@pytest.mark.parametrize("form", ["published", "sharded", "torch_zip"])
def test_gpt2_gives_the_same_logits(site, gpt2, tmp_path, form):
    folder = gpt2 if form == "published" else tmp_path / form
    if form != "published":
        model = AutoModelForCausalLM.from_pretrained(gpt2)
        AutoTokenizer.from_pretrained(gpt2).save_pretrained(folder)
        if form == "sharded":
            model.save_pretrained(folder, max_shard_size="160MB")
        else:
            model.config.save_pretrained(folder)
            torch.save(model.state_dict(), folder / "pytorch_model.bin")
    site.store.upload(folder, site.prefix)
    expected = logits(folder)
    assert torch.equal(logits(site.mount()), expected)
    assert torch.equal(logits(site.path), expected)
    shards = json.loads(site.weightfs("inspect", site.path, "--json"))["shards"]
    assert (len(shards) > 2) == (form == "sharded") and sum(len(shard["tensors"]) for shard in shards) >= 148


def test_gpt2_from_the_hub_itself_gives_the_same_logits_and_then_needs_no_network(site, gpt2):
    expected = logits(gpt2)
    site.env |= {name: value for name, value in os.environ.items() if name == "HF_ENDPOINT"}
    for flags, is_cold in [([], True), ([], False), (["--offline"], False)]:
        assert torch.equal(logits(site.mount(*flags, url=f"hf://{GPT2}")), expected)
        status = site.status()
        assert (status["fetched_bytes"] > 500e6) if is_cold else status["fetched_bytes"] == 0
        gc.collect()
        site.weightfs("unmount", site.path)
    assert status["requests"] == 0


def test_a_hub_cache_copied_to_a_bucket_loads_by_name(site, gpt2):
    site.store.upload(gpt2.parent.parent, f"{site.prefix}{gpt2.parent.parent.name}/")
    script = f"import transformers; print(transformers.AutoModel.from_pretrained({GPT2!r}).num_parameters())"
    environment = ["env", f"HF_HUB_CACHE={site.mount()}", "HF_HUB_OFFLINE=1"]
    assert subprocess.check_output([*environment, sys.executable, "-c", script]).strip() == b"124439808"


def test_a_pipeline_variant_loads_without_its_duplicates(site, tmp_path):
    unet = UNet2DModel(block_out_channels=(64, 64, 128, 128))
    for variant in (None, "fp16"):
        DDPMPipeline(unet, DDPMScheduler()).save_pretrained(tmp_path / "pipeline", variant=variant)
    site.store.upload(tmp_path / "pipeline", site.prefix)
    loaded = DDPMPipeline.from_pretrained(site.mount(), variant="fp16").unet.state_dict()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in unet.state_dict().items())
    assert [model["name"] for model in site.status()["models"]] == ["unet/diffusion_pytorch_model.fp16.safetensors"]


def test_gguf_splits_are_understood(site, tmp_path):
    tensors = {f"blk.{n}.weight": np.random.default_rng(n).random((512, 1024), np.float32) for n in range(6)}
    (tmp_path / "splits").mkdir()
    writer = gguf.GGUFWriter(tmp_path / "splits/model.gguf", "llama", split_max_tensors=3)
    writer.add_token_list([f"token {n}" for n in range(20_000)])
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    site.store.upload(tmp_path / "splits", site.prefix)
    read = [tensor for path in sorted(site.mount().iterdir()) for tensor in gguf.GGUFReader(path).tensors]
    assert len(read) == 6 and all(np.array_equal(tensor.data, tensors[tensor.name]) for tensor in read)
    shards = json.loads(site.weightfs("inspect", site.path / "model-00002-of-00002.gguf", "--json"))["shards"]
    found = [(tensor["name"], tensor["offset"], tensor["bytes"]) for shard in shards for tensor in shard["tensors"]]
    assert found == [(tensor.name, tensor.data_offset, tensor.n_bytes) for tensor in read]


def test_a_distributed_checkpoint_is_warmed_and_loads_offline(site, tmp_path):
    saved = {f"layers.{n}": torch.rand(512, 1024) for n in range(4)}
    dcp.save(saved, checkpoint_id=tmp_path / "checkpoint", no_dist=True)
    site.store.upload(tmp_path / "checkpoint", site.prefix)
    site.weightfs("warm", f"s3://models/{site.prefix}")
    loaded = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}
    dcp.load(loaded, checkpoint_id=site.mount("--offline"), no_dist=True)
    assert all(torch.equal(loaded[name], tensor) for name, tensor in saved.items())


def test_a_model_that_is_replaced_after_its_tokenizer_was_read_is_not_mixed(site, gpt2, tmp_path):
    for number in (1, 2):
        config = GPT2Config(n_layer=2, n_embd=64, n_head=2, layer_norm_epsilon=number * 1e-5)
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / str(number), max_shard_size="5MB")
        AutoTokenizer.from_pretrained(gpt2, model_max_length=number * 100).save_pretrained(tmp_path / str(number))
    site.store.upload(tmp_path / "1", site.prefix)
    assert AutoTokenizer.from_pretrained(site.mount("--metadata-ttl", "minimal")).model_max_length == 100
    site.store.upload(tmp_path / "2", site.prefix)
    with pytest.raises(OSError):
        AutoModelForCausalLM.from_pretrained(site.path)
    assert torch.equal(logits(site.path), logits(tmp_path / "2"))
