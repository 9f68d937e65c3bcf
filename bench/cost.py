#!/usr/bin/env python3
"""Processor seconds for each GB that reaches a reader. On any machine, this says how fast a link a node can fill.

The baseline, `curl`, receives the same 4 GB into a tmpfs of huge pages, which a reader then maps: one pass over the
bytes, with no cache and no checks. For a mount the figure is its own processes plus the reader, so work that is moved
into page faults still counts. The stand-in's time is left out.

    cold      the first read, until the reader ends
    settled   the same, plus all that the mount does afterwards until it is idle: writing back and checking
    warm      a second read, once it is idle

Readers: `mapped` touches a byte of each page, `pread` and `direct` (O_DIRECT) fill one buffer of 16 MiB repeatedly.
Needs root, curl and openssl.
"""

import argparse
import json
import mmap
import os
import shlex
import shutil
import ssl
import statistics
import struct
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import race
import slow_s3
from memory import priming_memory

SHARDS, TENSORS, TENSOR = 4, 30, 32 << 20
TILE = (64 << 20) + 4098
MOUNT = "weightfs mount s3://models {mnt} --foreground --endpoint-url {url} --cache {cache} --ca-bundle {work}/cert.pem"
MOUNTS = {"weightfs": MOUNT, "no-passthrough": MOUNT + " --no-passthrough"}
MOUNTS["release"] = MOUNT.replace("weightfs", race.RELEASE, 1)
Cost = dict[str, float]


def prime_memory() -> None:
    with priming_memory(10 << 30):
        pass


def write_model(folder: Path) -> list[str]:
    names = [f"model-{n:05}-of-{SHARDS:05}.safetensors" for n in range(1, SHARDS + 1)]
    weight_map: dict[str, str] = {}
    folder.mkdir(parents=True)
    for number, name in enumerate(names):
        spans = {f"model.layers.{number * TENSORS + n}.weight": [n * TENSOR, (n + 1) * TENSOR] for n in range(TENSORS)}
        text = json.dumps(
            {key: {"dtype": "U8", "shape": [TENSOR], "data_offsets": span} for key, span in spans.items()}
        ).encode()
        (folder / name).write_bytes(struct.pack("<Q", 4088) + text.ljust(4088))
        os.truncate(folder / name, 4096 + TENSORS * TENSOR)
        weight_map |= dict.fromkeys(spans, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text('{"model_type": "llama"}')
    return names


def serve(work: Path, tls: bool, link_mb: float) -> None:
    class Handler(slow_s3.Handler):
        def setup(self) -> None:
            self.request = context.wrap_socket(self.request, server_side=True)
            super().setup()

        def send_piece(self, fd: int, start: int, end: int, hole: int) -> int:
            piece = os.pread(fd, min(end, hole) - start, start) if start < hole else tile[start % TILE :][: end - start]
            self.connection.sendall(piece)
            return len(piece)

    settings = {"latency_ms": 30, "connection_mb": 90, "link_mb": link_mb}
    arguments = argparse.Namespace(root=work / "s3", host="127.0.0.1", port=0, tile=work / "tile", **settings)
    server = slow_s3.Server(arguments, Handler if tls else slow_s3.Handler)
    if tls:
        context, tile = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), memoryview((work / "tile").read_bytes())
        context.load_cert_chain(work / "cert.pem", work / "key.pem")
    print(f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()


def read(how: str, folder: Path, tile_path: Path) -> None:
    """Compares a byte of every page, or a page of every buffer, with the tile. Prints its own processor time."""
    tile, buffer = tile_path.read_bytes() * 2, mmap.mmap(-1, 16 << 20)
    buffer.write(bytes(len(buffer)))
    expected = {at: tile[at % TILE :][: len(buffer) : 4096] for at in range(4096, 4096 + TENSORS * TENSOR, len(buffer))}
    prime_memory()
    start = time.process_time()
    json.loads((folder / "config.json").read_text())
    for name in sorted(set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].values())):
        descriptor = os.open(folder / name, os.O_RDONLY | (os.O_DIRECT if how == "direct" else 0))
        mapping = mmap.mmap(descriptor, 0, mmap.MAP_PRIVATE, mmap.PROT_READ) if how == "mapped" else None
        os.preadv(descriptor, [memoryview(buffer)[:4096]], 0)
        for at, truth in expected.items():
            if not mapping:
                os.preadv(descriptor, [buffer], at)
            assert (mapping[at : at + len(buffer) : 4096] if mapping else buffer[::4096]) == truth, "WRONG BYTES"
        del mapping  # A loader for a GPU lets go of each shard.
        os.close(descriptor)
    print(time.process_time() - start)


def reader_seconds(how: str, folder: Path, work: Path) -> float:
    return float(subprocess.check_output([sys.executable, __file__, f"--work={work}", "--read", how, folder]))


def tree_seconds(pid: int) -> float:
    seconds = sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15])) / 100
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):
            seconds += sum(tree_seconds(int(child)) for child in (task / "children").read_text().split())
    return seconds


@contextmanager
def mounted(argv: list[str], point: Path) -> Iterator[int]:
    point.mkdir(exist_ok=True)
    daemon = subprocess.Popen(argv, stderr=subprocess.DEVNULL)
    try:
        while not os.path.ismount(point):
            assert daemon.poll() in (None, 0), f"{argv} did not mount"
            time.sleep(0.05)
        yield daemon.pid
    finally:
        subprocess.run(["umount", "--lazy", point], check=False)
        daemon.wait(120)


def curl(how: str, url: str, names: list[str], work: Path) -> Cost:
    with mounted(["mount", "-t", "tmpfs", "-o", "size=5g,huge=always", "tmpfs", str(work / "mnt")], work / "mnt"):
        argv = ["curl", "-sSfZ", "--no-progress-meter", "--parallel-immediate", "--remote-name-all"]
        argv += ["--cacert", str(work / "cert.pem"), "--output-dir", str(work / "mnt")]
        prime_memory()
        child = subprocess.Popen(
            [*argv, *(f"{url}/models/llama/{name}" for name in [*names, "config.json", "model.safetensors.index.json"])]
        )
        usage = os.wait4(child.pid, 0)[2]
        reading = reader_seconds("pread" if how == "direct" else how, work / "mnt", work)
    cold = usage.ru_utime + usage.ru_stime + reading
    return {"cold": cold, "settled": cold, "warm": reading}


def mount(template: str, how: str, url: str, work: Path) -> Cost:
    shutil.rmtree(work / "cache", ignore_errors=True)
    with mounted(
        shlex.split(template.format(mnt=work / "mnt", cache=work / "cache", url=url, work=work)), work / "mnt"
    ) as pid:
        reading = reader_seconds(how, work / "mnt/llama", work)
        cold = tree_seconds(pid)
        subprocess.run([shlex.split(template)[0], "warm", work / "mnt/llama"], check=True, capture_output=True)
        settled, earlier = tree_seconds(pid), -1.0
        while settled - earlier > 0.06:
            time.sleep(3)
            settled, earlier = tree_seconds(pid), settled
        warm = reader_seconds(how, work / "mnt/llama", work) + tree_seconds(pid) - settled
    return {"cold": cold + reading, "settled": settled + reading, "warm": warm}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, default=Path("/var/tmp/yardstick-cost"), help="needs 5 GB")
    parser.add_argument("--contestants", default="weightfs,no-passthrough")
    parser.add_argument("--mount", action="append", default=[], metavar="NAME=COMMAND", help="add or replace a mount")
    parser.add_argument("--readers", default="mapped,pread,direct")
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--link-mb", type=float, default=600, help="low enough to leave the processors some room")
    parser.add_argument("--rounds", type=int, default=1, help="the median is given")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    parser.add_argument("--read", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    work = args.work
    if args.read:
        return read(args.read[0], Path(args.read[1]), work / "tile")
    if args.serve:
        return serve(work, args.tls, args.link_mb)
    MOUNTS.update(pair.split("=", 1) for pair in args.mount)
    os.environ.update(race.ENVIRONMENT)
    shutil.rmtree(work, ignore_errors=True)
    names, gigabytes, rows = write_model(work / "s3/models/llama"), SHARDS * TENSORS * TENSOR / 1e9, []
    (work / "tile").write_bytes(os.urandom(TILE))
    certificate = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=store -keyout key.pem -out cert.pem"
    certificate += " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(certificate.split(), cwd=work, check=True, capture_output=True)
    server = subprocess.Popen([sys.executable, *sys.argv, "--serve"], stdout=subprocess.PIPE, text=True)
    assert server.stdout
    url = server.stdout.readline().strip()
    print("reader  contestant        s/GB: cold settled    warm   x curl: cold settled    warm")
    try:
        for how in args.readers.split(","):
            runs: dict[str, list[Cost]] = {name: [] for name in ["curl", *args.contestants.split(",")]}
            for _ in range(args.rounds):
                for name, costs in runs.items():
                    costs.append(curl(how, url, names, work) if name == "curl" else mount(MOUNTS[name], how, url, work))
            medians = {
                name: {state: statistics.median(c[state] for c in costs) / gigabytes for state in costs[0]}
                for name, costs in runs.items()
            }
            for name, cost in medians.items():
                ratios = {state: cost[state] / medians["curl"][state] for state in cost}
                rows.append({"reader": how, "contestant": name, "seconds_per_gb": cost, "over_curl": ratios})
                print(
                    f"{how:7} {name:20}",
                    *(f"{v:7.2f}" for v in cost.values()),
                    " " * 6,
                    *(f"{v:7.2f}" for v in ratios.values()),
                    flush=True,
                )
    finally:
        server.terminate()
        shutil.rmtree(work / "cache", ignore_errors=True)
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
