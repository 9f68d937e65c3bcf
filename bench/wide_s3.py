#!/usr/bin/env python3
"""The stand-in of slow_s3.py for links that one Python process cannot fill: several processes, one link.

It takes the same flags, counts requests and bytes, and injects no faults.
"""

import argparse
import json
import multiprocessing
import os
import time

import slow_s3

COUNTED = ("bytes", "get", "head", "list")


class SharedPacer(slow_s3.Pacer):
    def __init__(self, bytes_per_second: float) -> None:
        self.rate = bytes_per_second
        self.shared = multiprocessing.Value("d", 0.0)

    def book(self, size: int) -> float:
        with self.shared.get_lock():
            self.shared.value = max(self.shared.value, time.monotonic() - 0.01) + size / self.rate
            return self.shared.value


class Server(slow_s3.Server):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(args, Handler)
        self.link = SharedPacer(args.link_mb * 1e6)
        self.counters = multiprocessing.Array("q", len(COUNTED))

    def count(self, name: str, amount: int = 1) -> int:
        if name in COUNTED:
            with self.counters.get_lock():
                self.counters[COUNTED.index(name)] += amount
        return 0


class Handler(slow_s3.Handler):
    server: Server

    def control(self, path: str, query: dict[str, str]) -> None:
        counters = self.server.counters
        with counters.get_lock():
            body = json.dumps({name: value for name, value in zip(COUNTED, counters[:], strict=True) if value})
            if "reset" in query:
                counters[:] = [0] * len(COUNTED)
        self.answer(200, body)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--latency-ms", type=float, default=30)
    parser.add_argument("--connection-mb", type=float, default=90)
    parser.add_argument("--link-mb", type=float, default=12500)
    parser.add_argument("--tile")
    parser.add_argument("--processes", type=int, default=6)
    args = parser.parse_args(namespace=argparse.Namespace(host="127.0.0.1"))
    slow_s3.PIECE = 1 << 20
    server = Server(args)
    server.socket.setblocking(False)  # Every process wakes for a connection, and one gets it.
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    for _ in range(args.processes - 1):
        if os.fork() == 0:
            break
    server.serve_forever()
