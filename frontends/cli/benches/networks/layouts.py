"""Irregular networks. Rates are in MB/s, and `scale` multiplies them all."""

from collections.abc import Sequence

from lab import RENDEZVOUS_PORT, Lab, Node

WAN_MTU = 9000


def on_a_switch(lab: Lab, rates: Sequence[float | None]) -> list[Node]:
    switch = lab.switch("switch")
    for number, (host, rate) in enumerate(zip(lab.add_hosts(len(rates)), rates, strict=True)):
        lab.plug(host, switch, f"10.0.0.{number + 1}", rate)
    return lab.hosts


def join(lab: Lab, pair: Sequence[int], subnet: int, rate: float | None) -> None:
    """A cable with a subnet of its own, and no routes."""
    hosts = [lab.hosts[number] for number in pair]
    lab.cable([(host, f"cable{subnet}") for host in hosts], rate)
    for number, host in zip(pair, hosts, strict=True):
        host.add(f"cable{subnet}", f"10.1.{subnet}.{number + 1}")


def cabled_ring(lab: Lab, scale: float = 1) -> None:
    on_a_switch(lab, [4 * scale] * 4)
    for subnet, pair in enumerate([(0, 2), (2, 1), (1, 3), (3, 0)]):
        join(lab, pair, subnet, 20 * scale)


def one_slow_host(lab: Lab, scale: float = 1) -> None:
    on_a_switch(lab, [20 * scale] * 3 + [5 * scale])


def two_cables(lab: Lab, scale: float = 1) -> None:
    lab.add_hosts(2)
    for subnet, rate in enumerate([7, 20]):
        join(lab, (0, 1), subnet, rate * scale)


def two_sites(lab: Lab, scale: float = 1) -> None:
    """The even ranks are in one, and the odd in the other. All share a subnet."""
    switches = [lab.switch(name) for name in ("east", "west")]
    lab.cable([(switch, "uplink") for switch in switches], 4 * scale)
    for switch in switches:
        switch.run("ip link set uplink master bridge")
    for number, host in enumerate(lab.add_hosts(4)):
        lab.plug(host, switches[number % 2], f"10.0.0.{number + 1}", 20 * scale)


def behind_nat(lab: Lab, scale: float = 1, is_first_too: bool = False) -> None:
    """Hosts 1 and 2 have one private address, each behind its own router, and can only call out."""
    internet = lab.switch("internet")
    lab.rendezvous = "198.51.100.1"
    for number, host in enumerate(lab.add_hosts(3)):
        public = f"198.51.100.{number + 1}"
        if number == 0 and not is_first_too:
            lab.plug(host, internet, public, 20 * scale)
            continue
        router = lab.node(f"router{number}")
        lab.plug(router, internet, public, 20 * scale)
        lab.cable([(host, "eth0"), (router, "lan")])
        router.add("lan", "192.168.1.1")
        host.add("eth0", "192.168.1.2")
        host.run("ip route add default via 192.168.1.1")
        forwarded = f"iifname eth0 tcp dport {RENDEZVOUS_PORT} dnat to 192.168.1.2"
        router.run(f"""echo 1 >/proc/sys/net/ipv4/ip_forward; nft -f - <<END
table ip nat {{
  chain before {{ type nat hook prerouting priority -100; {forwarded if number == 0 else "accept"}; }}
  chain after {{ type nat hook postrouting priority 100; oifname eth0 masquerade; }}
  chain closed {{ type filter hook input priority 0; iifname eth0 drop; }}
}}
END""")


def one_forwarded_port(lab: Lab, scale: float = 1) -> None:
    behind_nat(lab, scale, is_first_too=True)


def far_apart(lab: Lab, scale: float = 1) -> None:
    """50 ms there and back."""
    lab.distance(lab.add_hosts(2), 0.025, WAN_MTU)
    for number, host in enumerate(lab.hosts):
        host.add("wan", f"10.0.0.{number + 1}")
        host.limit("wan", 20 * scale, WAN_MTU)
