"""Machines on one switch, each a network namespace with a shaped link."""

import os
import subprocess
import sys
from pathlib import Path


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def isolate() -> None:
    """Runs this script again in namespaces of its own. Its processes, mounts and links all end with it."""
    if os.getpid() != 1:
        flags = ["--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        os.execvp("unshare", ["unshare", *flags, sys.executable, *sys.argv])
    Path("/run/netns").mkdir(exist_ok=True)
    for command in (
        "mount -t tmpfs none /run/netns",
        "ip link add switch type bridge",
        "ip address add 10.77.0.1/24 dev switch",
        "ip link set switch up",
    ):
        run(command)


class Machine:
    def __init__(self, number: int) -> None:
        self.name, self.address = f"machine{number}", f"10.77.0.{number + 2}"
        self.enter = ["nsenter", f"--net=/run/netns/{self.name}"]
        for command in (
            f"ip netns add {self.name}",
            f"ip link add {self.name} type veth peer name wire netns {self.name}",
            f"ip link set {self.name} master switch up",
            f"ip -n {self.name} address add {self.address}/24 dev wire",
            f"ip -n {self.name} link set wire up",
            f"ip -n {self.name} link set lo up",
        ):
            run(command)

    def shape(self, megabytes_a_second: float) -> None:
        """Limits both directions, with a queue of 50 ms."""
        rate = megabytes_a_second * 1e6
        bucket = f"root tbf rate {rate * 8:.0f}bit burst {max(rate / 100, 128 << 10):.0f} latency 50ms"
        run(f"tc qdisc replace dev {self.name} {bucket}")
        run(f"tc -n {self.name} qdisc replace dev wire {bucket}")
