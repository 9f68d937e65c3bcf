#!/usr/bin/env python3
"""Loads one model on many nodes at once, through real nginx members and mutual TLS, over shaped links.

Each node is a network namespace with a mount, a cache and a member of its own, and loads with
safetensors.numpy.load_file. All share this machine's processors, so the links are slow enough to be the limit.

    together     8 nodes at once; then `later`, one more that is no member
    crowd        32 nodes at once, on a bucket link a sixth as fast
    two_killed, one_frozen, one_slow, all_killed     8 nodes, with that done to members a third of the way in
    lone         one node, whose 8 members are all dead, and all frozen, from the start
    processor    processor seconds a GB on both sides, with no shaping
"""

import argparse
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
import urllib.request
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from namespaces import Machine, isolate
from race import ENVIRONMENT, HERE, WORK
from safetensors.numpy import save_file

ROOT, SHARDS, TENSORS = WORK / "fleet", 4, 12
BUCKET = "http://10.77.0.2:9000"
UNSHAPED = 5000
LOADER = """
import json, sys, time, zlib, safetensors.numpy
print(flush=True)
sys.stdin.readline()
start, crc, index = time.monotonic(), 0, json.load(open(f"{sys.argv[1]}/model.safetensors.index.json"))
for shard in sorted(set(index["weight_map"].values())):
    for _, array in sorted(safetensors.numpy.load_file(f"{sys.argv[1]}/{shard}").items()):
        crc = zlib.crc32(array, crc)
print(time.monotonic() - start, crc)
"""


def make_model(mebibytes: int) -> tuple[int, int]:
    """Gives its size and the CRC that LOADER finds."""
    (folder := ROOT / "s3/models/model").mkdir(parents=True)
    rng, crc, index = np.random.default_rng(0), 0, {}
    for shard in range(SHARDS):
        name, length = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors", (mebibytes << 20) // SHARDS // TENSORS
        layers = range(shard * TENSORS, (shard + 1) * TENSORS)
        tensors = {f"model.layers.{layer:02}.weight": np.frombuffer(rng.bytes(length), np.uint8) for layer in layers}
        save_file(tensors, folder / name)
        for tensor, array in tensors.items():
            index[tensor], crc = name, zlib.crc32(array.data, crc)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return sum(file.stat().st_size for file in folder.iterdir()), crc


def make_certificates() -> None:
    (ROOT / "tls").mkdir()
    new = "openssl req -x509 -newkey rsa:2048 -nodes -subj"
    own = "-CA ca.crt -CAkey ca.key -addext subjectAltName=DNS:weightfs-fleet -addext basicConstraints=CA:FALSE"
    for command in (f"{new} /CN=ca -keyout ca.key -out ca.crt", f"{new} /CN=fleet {own} -keyout tls.key -out tls.crt"):
        subprocess.run(command.split(), cwd=ROOT / "tls", check=True, capture_output=True)


def processor_seconds(group: int) -> float:
    ticks = 0
    for process in Path("/proc").glob("[0-9]*"):
        try:
            fields = (process / "stat").read_text().rpartition(")")[2].split()
        except OSError:
            continue
        ticks += int(fields[11]) + int(fields[12]) if int(fields[2]) == group else 0
    return ticks / os.sysconf("SC_CLK_TCK")


class Node(Machine):
    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.folder = ROOT / self.name
        self.path, self.env = self.folder / "mnt", {**os.environ, **ENVIRONMENT, "AWS_ENDPOINT_URL": BUCKET}
        self.path.mkdir(parents=True)

    def start(self, *command: str | Path) -> subprocess.Popen[bytes]:
        with open(self.folder / "log", "a") as log:
            return subprocess.Popen([*self.enter, *command], env=self.env, stderr=log, start_new_session=True)

    def weightfs(self, *arguments: str | Path) -> bytes:
        return subprocess.check_output([*self.enter, "weightfs", *arguments], env=self.env)

    def start_member(self) -> None:
        shutil.rmtree(chunks := self.folder / "chunks", ignore_errors=True)
        flags = [f"--listen={self.address}:7480", f"--endpoint-url={BUCKET}", f"--tls={ROOT}/tls", f"--cache={chunks}"]
        (self.folder / "nginx.conf").write_bytes(self.weightfs("fleet", "config", *flags))
        self.member = self.start("nginx", "-c", self.folder / "nginx.conf")
        while not (chunks / "pid").exists():
            time.sleep(0.01)

    def signal_member(self, number: signal.Signals) -> None:
        os.killpg(self.member.pid, number)

    def start_mount(self, members: list["Node"]) -> None:
        addresses = ",".join(f"{member.address}:7480" for member in members)
        flags = [f"--fleet={addresses}", f"--fleet-tls={ROOT}/tls"] if members else []
        self.mount = self.start("weightfs", "mount", "s3://models", self.path, "-f", f"--cache={self.folder}/c", *flags)
        while not os.path.ismount(self.path):
            if self.mount.poll() is not None:
                sys.exit((self.folder / "log").read_text())
            time.sleep(0.02)

    def status(self) -> dict[str, Any]:
        status: dict[str, Any] = json.loads(self.weightfs("status", self.path, "--json"))
        return status

    def stop_mount(self) -> None:
        self.weightfs("unmount", self.path)
        self.mount.wait()
        shutil.rmtree(self.folder / "c")


@dataclass
class Outcome:
    seconds: float
    # Over one model.
    bucket_bytes: float
    faults: int
    processor_seconds: float


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        # Real nodes have a disk each. Here they would share one, so they get memory instead.
        ROOT.mkdir(parents=True, exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=90%,huge=within_size,mode=755", "none", ROOT], check=True)
        self.args, (self.size, self.crc) = args, make_model(args.mebibytes)
        make_certificates()
        self.bucket, self.nodes = Node(0), [Node(number + 1) for number in range(33)]
        server = [sys.executable, f"{HERE}/slow_s3.py", f"{ROOT}/s3", f"--host={self.bucket.address}", "--port=9000"]
        with subprocess.Popen([*self.bucket.enter, "setsid", "--fork", *server], stdout=subprocess.PIPE) as process:
            assert process.stdout and process.stdout.readline()
        self.downloads: dict[float, float] = {}

    def bucket_bytes(self) -> int:
        with urllib.request.urlopen(f"{BUCKET}/_stats?reset=1") as reply:
            return int(json.load(reply).get("bytes", 0))

    def load(self, nodes: list[Node], members: list[Node], fault: Callable[[], object] | None = None) -> Outcome:
        loaders = []
        for node in nodes:
            node.start_mount(members)
            command = [sys.executable, "-c", LOADER, str(node.path / "model")]
            loaders.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        pipes = [(loader.stdin, loader.stdout) for loader in loaders if loader.stdin and loader.stdout]
        for _, output in pipes:
            output.readline()
        self.bucket_bytes()
        for go, _ in pipes:
            go.close()
        if fault:
            time.sleep(self.size / self.bucket_mb / 3e6)
            fault()
        results = [output.read().split() for _, output in pipes]
        if any(loader.wait() for loader in loaders) or any(int(crc) != self.crc for _, crc in results):
            sys.exit("a load failed, or gave wrong bytes")
        used = sum(processor_seconds(node.mount.pid) for node in nodes)
        faults = sum(node.status()["fleet_faults"] for node in nodes)
        for node in nodes:
            node.stop_mount()
        return Outcome(max(float(seconds) for seconds, _ in results), self.bucket_bytes() / self.size, faults, used)

    @contextmanager
    def fleet(self, count: int, bucket_mb: float, node_mb: float) -> Iterator[list[Node]]:
        self.bucket_mb, members = bucket_mb, self.nodes[:count]
        self.bucket.shape(bucket_mb)
        for node in self.nodes:
            node.shape(node_mb)
        if bucket_mb not in self.downloads:
            self.downloads[bucket_mb] = self.load(self.nodes[:1], []).seconds
        for member in members:
            member.start_member()
        yield members
        for member in members:
            member.signal_member(signal.SIGKILL)
            member.member.wait()

    def report(self, case: str, outcome: Outcome, base: tuple[str, float] | None = None) -> None:
        name, seconds = base or ("one download", self.downloads[self.bucket_mb])
        time_taken = f"{outcome.seconds:7.1f} s {outcome.seconds / seconds:5.2f} x {name} ({seconds:.1f} s)"
        print(f"{case:12} {outcome.bucket_bytes:7.3f} x bytes {time_taken}, {outcome.faults} faults", flush=True)

    def run(self, case: str) -> None:
        bucket_mb, node_mb = self.args.bucket_mb, self.args.node_mb
        if case == "processor":
            return self.processor()
        with self.fleet(*((32, bucket_mb / 6) if case == "crowd" else (8, bucket_mb)), node_mb) as members:

            def signal_members(count: int, number: signal.Signals) -> None:
                for member in members[:count]:
                    member.signal_member(number)

            faults: dict[str, Callable[[], object]] = {
                "two_killed": lambda: signal_members(2, signal.SIGKILL),
                "one_frozen": lambda: signal_members(1, signal.SIGSTOP),
                "one_slow": lambda: self.nodes[0].shape(node_mb / 200),
                "all_killed": lambda: signal_members(8, signal.SIGKILL),
            }
            if case == "lone":
                for name, number in (("lone, frozen", signal.SIGSTOP), ("lone, dead", signal.SIGKILL)):
                    signal_members(8, number)
                    self.report(name, self.load(self.nodes[-1:], members))
            elif case == "all_killed":
                self.report("no fleet", without := self.load(members, []))
                self.report(case, self.load(members, members, faults[case]), ("no fleet", without.seconds))
            else:
                # A loader behind the slow link would be slow with any design.
                loading = self.nodes[1:9] if case == "one_slow" else members
                self.report(case, self.load(loading, members, faults.get(case)))
            if case == "together":
                self.report("later", self.load(self.nodes[-1:], members), ("its own link", self.size / node_mb / 1e6))

    def processor(self) -> None:
        samples: dict[str, list[float]] = {}
        for _ in range(5):
            with self.fleet(1, UNSHAPED, UNSHAPED) as members:
                costs = {"node, from the bucket by HTTP": self.load(self.nodes[-1:], []).processor_seconds}
                for state in ("a miss", "a hit"):
                    before = processor_seconds(members[0].member.pid)
                    costs["node, from the fleet by TLS"] = self.load(self.nodes[-1:], members).processor_seconds
                    costs[f"member, {state}"] = processor_seconds(members[0].member.pid) - before
            for name, seconds in costs.items():
                samples.setdefault(name, []).append(seconds / self.size * 1e9)
        for name, series in samples.items():
            print(f"{name:32} {statistics.median(series):.2f} processor seconds a GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--cases", default="together,crowd,two_killed,one_frozen,one_slow,all_killed,lone,processor")
    parser.add_argument("--mebibytes", type=int, default=384, help="the model's size")
    parser.add_argument("--bucket-mb", type=float, default=24, help="MB/s of the bucket's link")
    parser.add_argument("--node-mb", type=float, default=100, help="MB/s of each node's link")
    args = parser.parse_args()
    isolate()
    bench = Bench(args)
    for case in args.cases.split(","):
        bench.run(case)


if __name__ == "__main__":
    main()
