#!/usr/bin/env python3
"""Records the opens and reads that real loaders cause, as tests/traces/*.json for the planner's tests.

It needs the bucket that race.py makes. The cache is warm and passthrough is off, so no push hides a read.
"""

import json
import subprocess
import sys
from pathlib import Path

from harness import HERE, WORK, Mount, Server, weightfs


def record(server: Server, workload: str) -> dict[str, object]:
    index = "llama-bin/pytorch_model.bin" if workload == "torch_bin" else "llama/model.safetensors"
    target = f"s3://models/{index}.index.json"
    with Mount(server, "--no-passthrough", "--log-format=json", log_level="trace") as mount:
        weightfs(server, "warm", target, f"--cache={mount.cache}")
        shards = json.loads(weightfs(server, "inspect", target, "--json", f"--cache={mount.cache}"))["shards"]
        loader = [sys.executable, str(HERE / "workloads.py"), workload, str(mount.path)]
        subprocess.run(loader, input=b"\n", stdout=subprocess.DEVNULL, check=True)
    numbers = {shard["path"]: number for number, shard in enumerate(shards)}
    events: list[list[int]] = []
    for line in map(json.loads, mount.log.read_text().splitlines()):
        if line["message"] not in ("open", "read") or line["path"] not in numbers:
            continue
        shard, start, length = numbers[line["path"]], line.get("start", 0), line.get("end", 0) - line.get("start", 0)
        last = events[-1] if events else [-1, 0, 0, 0]
        if length and [shard, start, length] == [last[0], last[1] + last[2] * last[3], last[2]]:
            last[3] += 1
        else:
            events.append([shard, start, length, int(length > 0)])
    tensors = [[[t["name"], t["offset"], t["offset"] + t["bytes"]] for t in shard["tensors"]] for shard in shards]
    return {"shards": tensors, "events": events}


if __name__ == "__main__":
    with Server(WORK / "s3", "--latency-ms=0") as running:
        for name in ["load_file", "numpy", "transformers", "torch_bin", "ranks", "stage", "headers", "direct"]:
            text = json.dumps(record(running, name), separators=(",", ":"))
            Path(HERE.parent, "tests/traces", f"{name}.json").write_text(text + "\n")
