#!/usr/bin/env python3
"""Records what real loaders cause, as tests/traces/*.json, which the tests of src/prefetch replay.

It needs the bucket that race.py makes. Each loader is recorded twice. In `warm` the model is cached and passthrough
is off, so every read is seen. `cold` is a mount with default flags, and holds the time and outcome of each step.
"""

import json
import subprocess
import sys
from datetime import datetime
from pathlib import Path
from typing import Any

from harness import HERE, WORK, Mount, Server, weightfs

LINK_MB = 1250
Line = dict[str, Any]


def logged_load(mount: Mount, workload: str) -> list[Line]:
    loader = [sys.executable, str(HERE / "workloads.py"), workload, str(mount.path)]
    subprocess.run(loader, input=b"\n", stdout=subprocess.DEVNULL, check=True)
    return [json.loads(line) for line in mount.log.read_text().splitlines()]


def runs_of_reads(lines: list[Line], numbers: dict[str, int]) -> list[list[int]]:
    """Shard, start, length of each read, and the number of reads in a row. No reads is an open."""
    events: list[list[int]] = []
    for line in lines:
        if line["message"] not in ("open", "read") or line["path"] not in numbers:
            continue
        shard, start, length = numbers[line["path"]], line.get("start", 0), line.get("end", 0) - line.get("start", 0)
        last = events[-1] if events else [-1, 0, 0, 0]
        if length and [shard, start, length] == [last[0], last[1] + last[2] * last[3], last[2]]:
            last[3] += 1
        else:
            events.append([shard, start, length, int(length > 0)])
    return events


def timed_steps(lines: list[Line], paths: list[str]) -> list[list[object]]:
    """Milliseconds, kind, file and two numbers: a read's range, or else the process. Adds new files to `paths`."""
    lines = [line for line in lines if line["message"] in ("open", "close", "missing", "read")]
    began = datetime.fromisoformat(lines[0]["timestamp"])
    steps: list[list[object]] = []
    for line in lines:
        if line["path"] not in paths:
            paths.append(line["path"])
        milliseconds = round((datetime.fromisoformat(line["timestamp"]) - began).total_seconds() * 1000)
        kind = "miss" if line.get("missed") else line["message"]
        numbers = [line["start"], line["end"]] if "start" in line else [line.get("pid", 0), 0]
        steps.append([milliseconds, kind, paths.index(line["path"]), *numbers])
    return steps


def record(server: Server, workload: str) -> dict[str, object]:
    index = "llama-bin/pytorch_model.bin" if workload == "torch_bin" else "llama/model.safetensors"
    target = f"s3://models/{index}.index.json"
    with Mount(server, "--no-passthrough", "--log-format=json", log_level="trace") as mount:
        weightfs(server, "warm", target, f"--cache={mount.cache}")
        shards = json.loads(weightfs(server, "inspect", target, "--json", f"--cache={mount.cache}"))["shards"]
        paths = [shard["path"] for shard in shards]
        warm = runs_of_reads(logged_load(mount, workload), {path: number for number, path in enumerate(paths)})
    with Mount(server, "--log-format=json", log_level="trace") as mount:
        cold = timed_steps(logged_load(mount, workload), paths)
        fetched = mount.status()["fetched_bytes"]
    tensors = [[[t["name"], t["offset"], t["offset"] + t["bytes"]] for t in shard["tensors"]] for shard in shards]
    return {"shards": tensors, "paths": paths, "warm": warm, "cold": cold, "fetched": fetched, "rate": LINK_MB * 1e6}


if __name__ == "__main__":
    with Server(WORK / "s3", f"--link-mb={LINK_MB}") as running:
        for name in ["load_file", "numpy", "transformers", "torch_bin", "ranks", "stage", "headers", "direct"]:
            text = json.dumps(record(running, name), separators=(",", ":"))
            Path(HERE.parent, "tests/traces", f"{name}.json").write_text(text + "\n")
