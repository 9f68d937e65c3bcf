#!/usr/bin/env python3
"""Times saving a model through the mount, beside a local save and an upload with s5cmd.

MinIO runs on the loopback of a network namespace of its own, whose rate is limited. Needs root, and free disk of three
times the model.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from harness import WORK, Endpoint, Mount, minio
from memory import prime_memory
from race import RELEASE
from transformers import LlamaConfig, LlamaForCausalLM

ROOT = WORK / "saving"
LAYER_GB = 0.1028
Save = Callable[[Path], object]


def make_model(gigabytes: float) -> LlamaForCausalLM:
    layers = max(1, round((gigabytes - 0.26) / LAYER_GB))
    config = LlamaConfig(hidden_size=2048, intermediate_size=5632, num_hidden_layers=layers, num_attention_heads=16)
    with torch.device("meta"):
        model = LlamaForCausalLM(config).half()
    model.to_empty(device="cpu")
    for tensor in model.state_dict().values():
        tensor.view(torch.int16).random_(0, 0x3C00)
    return model


def timed(work: Callable[[], object]) -> float:
    os.sync()
    prime_memory()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def s5cmd(endpoint: Endpoint, *arguments: str) -> str:
    command = ["s5cmd", "--endpoint-url", endpoint.url, *arguments]
    return subprocess.run(command, env=endpoint.env, capture_output=True, text=True, check=True).stdout


def take_sizes(endpoint: Endpoint) -> list[list[str]]:
    """The size and name of each object, which it then removes."""
    sizes = [line.split()[2:] for line in s5cmd(endpoint, "ls", "s3://models/").splitlines()]
    s5cmd(endpoint, "rm", "s3://models/*")
    return sizes


def race_once(save: Save, programs: dict[str, str]) -> dict[str, float]:
    shutil.rmtree(ROOT, ignore_errors=True)
    (local := ROOT / "local").mkdir(parents=True)
    with minio(ROOT) as endpoint:
        seconds = {"local": timed(partial(save, local))}
        seconds["s5cmd"] = timed(partial(s5cmd, endpoint, "cp", f"{local}/*", "s3://models/"))
        expected = take_sizes(endpoint)
    for name, program in programs.items():
        # MinIO empties its bin late, so each contestant gets a new one.
        shutil.rmtree(ROOT)
        with minio(ROOT) as endpoint, Mount(endpoint, "--writable", program=program) as mount:
            seconds[name] = timed(partial(save, mount.path))
            if take_sizes(endpoint) != expected:
                sys.exit(f"{name} left other objects than a local save")
        shutil.rmtree(mount.cache)
    shutil.rmtree(ROOT)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gb", type=float, default=4)
    parser.add_argument("--link-mb", type=float, default=250)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", default="torch.save,save_pretrained")
    parser.add_argument("--contestants", default="weightfs,release")
    parser.add_argument("--in-namespace", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.in_namespace:
        os.execvp("unshare", ["unshare", "--net", sys.executable, *sys.argv, "--in-namespace"])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    shaping = f"tc qdisc add dev lo root tbf rate {args.link_mb * 8}mbit burst 4mb latency 50ms"
    subprocess.run(shaping.split(), check=True)
    model = make_model(args.gb)
    saves: dict[str, Save] = {
        "torch.save": lambda folder: torch.save(model.state_dict(), folder / "model.pt"),
        "save_pretrained": model.save_pretrained,
    }
    programs = {name: RELEASE if name == "release" else name for name in args.contestants.split(",")}
    for workload in args.workloads.split(","):
        rounds = [race_once(saves[workload], programs) for _ in range(args.rounds)]
        seconds = {name: statistics.median(run[name] for run in rounds) for name in rounds[0]}
        local, upload = seconds["local"], seconds["s5cmd"]
        print(f"{workload}: a local save {local:.1f} s, s5cmd {upload:.1f} s")
        for name in programs:
            slower, in_turn = seconds[name] / max(local, upload), seconds[name] / (local + upload)
            print(
                f"  {name} {seconds[name]:.1f} s: {slower:.2f} x the slower, {in_turn:.2f} x both in turn", flush=True
            )


if __name__ == "__main__":
    main()
