#!/usr/bin/env python3
"""Races cold loads by the loaders that people deploy, which engines.py runs or imitates.

`paused` workloads read the config, wait as long as the link needs for the model, and are timed from there.
`learnt_paused` and `stage_again` are programs of no known name that have loaded one checkpoint of that shape before.
`small_files` is `cat` of 300 files of 20 kB, and its time is in round trips.

Needs root, 21 GB of disk, the Python of race.py, and llama.cpp on PATH.
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

import race
from harness import HERE, Server

LLAMA = "llama/model*"
# The name that each runs under, and the files that it reads.
WORKLOADS = {
    **dict.fromkeys(["vllm_paused", "vllm", "vllm_ranks"], ("vllm", LLAMA)),
    "sglang": ("sglang", LLAMA),
    **dict.fromkeys(["learnt_paused", "pread", "stage_again"], ("job", LLAMA)),
    **dict.fromkeys(["llama_cpp", "llama_cpp_read"], ("job", "gguf/*")),
    **dict.fromkeys(["llama_cpp_split", "llama_cpp_split_read"], ("job", "gguf-split/*")),
    **dict.fromkeys(["rank_of_2", "rank_of_8"], ("job", "rows/*")),
    **dict.fromkeys(["dcp", "dcp_model"], ("job", "distributed/*")),
    "small_files": ("cat", "small/*"),
}
SECOND_CHECKPOINT = {"learnt_paused", "stage_again"}


class Track(race.Track):
    patience = 2  # The cache is thrown away next.
    pause = 0.0

    def files_of(self, workload: str) -> list[Path]:
        return list(self.bucket.glob(WORKLOADS[workload][1]))

    def loader(self, workload: str, folder: Path) -> list[str]:
        program = self.mnt.parent / WORKLOADS[workload][0]
        program.unlink(missing_ok=True)
        program.symlink_to(HERE / "engines.py")
        return [sys.executable, str(program), "serve", workload, str(folder), str(self.pause)]

    def cold(self, name: str, workload: str) -> race.Run:
        with self.fresh(workload), self.mounted(race.MOUNTS[name]):
            if workload == "small_files":
                return self.cat()
            if workload not in SECOND_CHECKPOINT:
                return self.run(workload, self.mnt, "cold")
            self.run(workload, self.mnt, "cold")
            self.await_drain()
            return self.run(workload, self.mnt / "next", "cold")

    def cat(self) -> race.Run:
        self.counters()
        start = time.perf_counter()
        read = subprocess.check_output("cat *", shell=True, cwd=self.mnt / "small")
        seconds = time.perf_counter() - start
        is_right = read == b"".join(path.read_bytes() for path in sorted(self.files_of("small_files")))
        return race.Run(seconds, outcome="ok" if is_right else "WRONG BYTES", fetched=self.counters()["bytes"])


def compete(track: Track, workload: str, args: argparse.Namespace) -> bool:
    """Prints a line for each contestant, and returns whether all had the right bytes."""
    size, link = sum(path.stat().st_size for path in track.files_of(workload)), args.link_mb * 1e6
    track.pause = 0
    truth = race.Run(0, size) if workload == "small_files" else track.local(workload, [])["ram"]
    if truth.outcome != "ok":
        sys.exit(f"{workload} does not run on local files")
    track.pause = size / link
    floor = args.latency_ms / 1000 if workload == "small_files" else truth.needed / link
    names, is_right = args.contestants.split(","), True
    rounds = [[track.cold(name, workload) for name in names] for _ in range(args.rounds)]
    for name, runs in zip(names, zip(*rounds, strict=True), strict=True):
        faults = {run.outcome if run.outcome != "ok" or run.digest == truth.digest else "WRONG BYTES" for run in runs}
        seconds, over_needed = (
            statistics.median(run.seconds for run in runs),
            max(r.fetched for r in runs) / truth.needed,
        )
        figures = f"{truth.seconds:6.2f} {seconds:8.2f} {seconds / floor:7.2f} {over_needed:8.2f}"
        print(f"{workload:21} {name:12} {figures} {max(r.memory_mib for r in runs):8}", *faults - {"ok"}, flush=True)
        is_right &= faults == {"ok"}
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, default=race.WORK)
    parser.add_argument("--contestants", default="weightfs", help="as race.py's mounts")
    parser.add_argument("--workloads", default=",".join(WORKLOADS), help=f"of {','.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=1, help="median time, most bytes and memory")
    parser.add_argument("--limit", type=float, default=120, help="seconds before a run is given up")
    parser.add_argument("--latency-ms", type=float, default=30)
    parser.add_argument("--link-mb", type=float, default=300)
    args = parser.parse_args()
    race.make_bucket(args.work)
    if not (args.work / "s3/models/deployed-complete").exists():
        subprocess.run([sys.executable, HERE / "make_deployed.py", args.work / "s3/models"], check=True)
    print("workload              contestant    local  seconds  x link  x bytes  own MiB")
    with Server(args.work / "s3", f"--latency-ms={args.latency_ms}", f"--link-mb={args.link_mb}") as server:
        track = Track(args, server.url, [])
        outcomes = [compete(track, workload, args) for workload in args.workloads.split(",")]
    sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
