"""Hosts, switches and cables, made of network namespaces. It needs iproute2 and util-linux.

Nothing has a name outside, and each namespace's holder reads our pipe, so all ends with us.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

MEGABYTE = 1_000_000
MTU = 1500
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
RENDEZVOUS_PORT = 29400


@dataclass
class Node:
    """A host, a switch or a router."""

    name: str
    pid: int
    addresses: dict[str, str] = field(default_factory=dict)

    def enter(self, *command: object) -> list[str]:
        flags = ["--user", "--preserve-credentials", "--net", "--uts"]
        return ["nsenter", f"--target={self.pid}", *flags, *map(str, command)]

    def run(self, script: str) -> str:
        return subprocess.check_output(
            self.enter("sh", "-ec", script), env={"PATH": PATH}, text=True
        )

    def add(self, device: str, address: str) -> None:
        self.run(f"ip address add {address}/24 dev {device}")
        self.addresses[device] = address

    def limit(self, device: str, megabytes: float, mtu: int = MTU) -> None:
        # A wire cannot save up idle time, so the bucket holds only what a late timer needs. The
        # queue drops nothing.
        rate = int(megabytes * MEGABYTE)
        bucket = f"rate {8 * rate}bit burst {mtu + 100 + rate // 2000} limit {64 << 20}"
        self.run(f"tc qdisc replace dev {device} root tbf {bucket}")

    def sent(self, device: str) -> int:
        [link] = json.loads(self.run(f"ip -json -statistics link show {device}"))
        return int(link["stats64"]["tx"]["bytes"])


class Lab(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self.nodes: dict[str, Node] = {}
        self.hosts: list[Node] = []
        self.rendezvous = ""
        self.cores = 0
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))

    def home(self, host: Node) -> Path:
        return self.folder / host.name

    def node(self, name: str) -> Node:
        first = next(iter(self.nodes.values()), None)
        outer = first.enter("unshare") if first else ["unshare", "--map-root-user"]
        holder = [*outer, "--net", "--uts", "sh", "-c", "echo; exec cat"]
        process = subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.enter_context(process)
        if not (process.stdout and process.stdout.readline()):
            raise OSError("cannot make a network namespace")
        node = self.nodes[name] = Node(name, process.pid)
        node.run(f"ip link set lo up; hostname {name}")
        self.home(node).mkdir()
        return node

    def add_hosts(self, count: int) -> list[Node]:
        self.hosts = [self.node(f"host{number}") for number in range(count)]
        return self.hosts

    def switch(self, name: str) -> Node:
        switch = self.node(name)
        switch.run("ip link add bridge up type bridge")
        return switch

    def cable(self, ends: Sequence[tuple[Node, str]], megabytes: float | None = None) -> None:
        (near, device), (far, peer) = ends
        near.run(f"ip link add {device} type veth peer name {peer} netns {far.pid}")
        for node, name in ends:
            node.run(f"ip link set {name} addrgenmode none up")
            if megabytes:
                node.limit(name, megabytes)

    def plug(self, node: Node, switch: Node, address: str, megabytes: float | None = None) -> None:
        self.cable([(node, "eth0"), (switch, node.name)], megabytes)
        switch.run(f"ip link set {node.name} master bridge")
        node.add("eth0", address)

    def distance(self, ends: Sequence[Node], seconds: float, mtu: int) -> None:
        """Joins two nodes by devices named `wan`, with that delay each way."""
        tunnel = [sys.executable, Path(__file__).with_name("delay.py"), seconds, ends[1].pid]
        command = ends[0].enter(*tunnel)
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.enter_context(process)
        if not (process.stdout and process.stdout.readline()):
            raise OSError("cannot make a TUN device")
        for node in ends:
            node.run(f"ip link set wan addrgenmode none mtu {mtu} txqueuelen 10000 up")

    def binding(self, host: int) -> list[str]:
        """The start of a command that keeps a host to its own cores, if it has any."""
        if not self.cores:
            return []
        own = sorted(os.sched_getaffinity(0))[host * self.cores :][: self.cores]
        if len(own) < self.cores:
            raise SystemExit(f"there are not {self.cores} cores for each of the hosts")
        return ["taskset", "-c", ",".join(map(str, own))]

    def start(
        self, command: Sequence[object], variables: Mapping[str, str] | None = None, each: int = 1
    ) -> list["subprocess.Popen[str]"]:
        """Starts `each` ranks on every host, with no setting but where to meet."""
        for host in self.hosts:
            # An interface counts only once the kernel has noticed its carrier.
            while any(
                f"{name}@" in host.run("ip -o link | grep -v 'state UP' || :")
                for name in host.addresses
            ):
                time.sleep(0.05)
        address = self.rendezvous or next(iter(self.hosts[0].addresses.values()))
        ranks = []
        for rank in range(each * len(self.hosts)):
            environment = {
                "PATH": PATH,
                "HOME": str(self.home(self.hosts[rank // each])),
                "LD_LIBRARY_PATH": os.getenv("LD_LIBRARY_PATH", ""),
                "RANK": str(rank),
                "LOCAL_RANK": str(rank % each),
                "WORLD_SIZE": str(each * len(self.hosts)),
                "MASTER_ADDR": address,
                "MASTER_PORT": str(RENDEZVOUS_PORT - 1),
                "ANYCCL_JOB": "lab",
                "ANYCCL_SECRET": "no other host reaches these",
                **(variables or {}),
            }
            entered = self.hosts[rank // each].enter(*self.binding(rank // each), *command)
            pipe = subprocess.PIPE
            process = subprocess.Popen(
                entered, env=environment, text=True, stdin=pipe, stdout=pipe, stderr=pipe
            )
            ranks.append(self.enter_context(process))
            self.callback(process.kill)
        return ranks


def finish(ranks: Sequence["subprocess.Popen[str]"], seconds: float) -> list[tuple[str, str]]:
    """Each rank's output and log. All must succeed in time."""
    deadline = time.monotonic() + seconds
    outputs = []
    for rank in ranks:
        if rank.stdin:
            rank.stdin.close()
        rank.stdin = None
    for rank in ranks:
        try:
            outputs.append(rank.communicate(timeout=max(0.1, deadline - time.monotonic())))
        except subprocess.TimeoutExpired:
            rank.kill()
            outputs.append(rank.communicate())
    if any(rank.returncode for rank in ranks):
        logs = (f"rank {number}: {log[-3000:]}" for number, (_, log) in enumerate(outputs))
        raise ChildProcessError(
            f"exit statuses {[r.returncode for r in ranks]}\n" + "\n".join(logs)
        )
    return outputs
