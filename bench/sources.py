#!/usr/bin/env python3
"""Races a cold load of race.py's model from S3, from GCS and from the Hub, all served by slow_sources.py.

`snapshot_download` is the Hub's own client, followed by the same load.
"""

import argparse
import statistics
import sys
from collections import Counter

import race
from harness import Server

FLAGS = " {mnt} --foreground --endpoint-url {url} --cache {cache} --no-sign-request"
SOURCES = {"s3": "s3://models", "gcs": "gs://models", "hub": "hf://"}
DOWNLOAD = "import sys, huggingface_hub; huggingface_hub.snapshot_download('models/llama', local_dir=sys.argv[1])"


class Track(race.Track):
    def __init__(self, args: argparse.Namespace, url: str) -> None:
        super().__init__(args, url, [])
        self.env |= {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": url, "HF_HOME": str(self.cache), "HF_HUB_DISABLE_XET": "1"}
        self.env.pop("HF_TOKEN", None)
        self.resolves: Counter[str] = Counter()

    def counters(self) -> dict[str, int]:
        counters = super().counters()
        self.resolves.update({name: count for name, count in counters.items() if name.startswith("resolve")})
        return counters

    def load_from(self, source: str, workload: str) -> race.Run:
        self.resolves.clear()
        if source == "snapshot_download":
            return self.run(workload, self.mnt, "cold", [sys.executable, "-c", DOWNLOAD, str(self.mnt / "llama")])
        with self.mounted(f"weightfs mount {SOURCES[source]}{FLAGS}"):
            return self.run(workload, self.mnt / "models" if source == "hub" else self.mnt, "cold")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workload", default="load_file", help="one of race.py's that reads the safetensors")
    parser.add_argument("--sources", default="s3,gcs,hub,snapshot_download")
    parser.add_argument("--link-mb", type=float, default=1250)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args(namespace=argparse.Namespace(work=race.WORK, limit=120))
    race.make_bucket(args.work)
    runs: dict[str, list[race.Run]] = {source: [] for source in args.sources.split(",")}
    resolves = dict.fromkeys(runs, 0)
    with Server(args.work / "s3", f"--link-mb={args.link_mb}", script="slow_sources.py") as server:
        server.control("/api/models/models/llama/tree/main")  # It takes the digests now, and keeps them.
        track = Track(args, server.url)
        truth = track.local(args.workload, [])["ram"]
        for _ in range(args.rounds):
            for source in runs:
                with track.fresh(args.workload):
                    runs[source].append(track.load_from(source, args.workload))
                resolves[source] = max([resolves[source], *track.resolves.values()])
    seconds = {source: statistics.median(run.seconds for run in series) for source, series in runs.items()}
    print("source             seconds  x first  x bytes  most resolves of a file  each run")
    for source, series in runs.items():
        if any(run.digest != truth.digest for run in series):
            sys.exit(f"{source} failed, or gave wrong bytes")
        over_first, over_needed = (
            seconds[source] / next(iter(seconds.values())),
            max(r.fetched for r in series) / truth.needed,
        )
        each = " ".join(f"{run.seconds:.2f}" for run in series)
        print(f"{source:18} {seconds[source]:7.2f} {over_first:8.2f} {over_needed:8.2f} {resolves[source]:24}  {each}")


if __name__ == "__main__":
    main()
