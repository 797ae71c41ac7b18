"""Irregular networks of namespaces, with no settings. The wires' counters show the paths taken."""

import json
import shutil
import sys
import time
from pathlib import Path

import anyccl
import pytest
from ranks import REPOSITORY, succeed

sys.path.append(str(REPOSITORY / "frontends/cli/benches/networks"))
import layouts
from lab import PATH, Lab, finish

MIB = 1 << 20
PACKAGE = {"PYTHONPATH": str(Path(anyccl.__file__).parents[1])}
COMMAND = Path(anyccl.__file__).parent / "_tree/bin/anyccl"


@pytest.fixture
def lab(missing):
    if not all(shutil.which(tool, path=PATH) for tool in ("ip", "tc", "nft", "nsenter")):
        missing("it needs iproute2, nftables and util-linux")
    with Lab() as made:
        try:
            made.node("first")
        except OSError as error:
            missing(str(error))
        yield made


class Job:
    def __init__(self, lab, each=1, **variables):
        program = [sys.executable, Path(__file__).with_name("networked.py")]
        self.ranks = lab.start(program, PACKAGE | {"ANYCCL_TIMEOUT": "90"} | variables, each)

    def tell(self, line, ranks=None):
        for rank in ranks or self.ranks:
            print(line, file=rank.stdin, flush=True)

    def answers(self, ranks=None):
        lines = [rank.stdout.readline() for rank in ranks or self.ranks]
        assert all(lines), finish(self.ranks, 20)
        return [json.loads(line) for line in lines]

    def check(self, line, ranks=None):
        self.tell(line, ranks)
        assert all(self.answers(ranks)), line

    def moves(self, line, wires):
        """The MiB that each wire carries meanwhile."""
        before = [node.sent(device) for node, device in wires]
        self.check(line)
        time.sleep(0.1)
        return [(node.sent(device) - old) / MIB for (node, device), old in zip(wires, before)]

    def end(self):
        return [log for _, log in finish(self.ranks, 60)]


def eventually(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline


def test_a_ring_of_cables_is_used_both_ways(lab):
    layouts.cabled_ring(lab)
    job = Job(lab)
    job.check("all_reduce(8)")
    cables = [(host, name) for host in lab.hosts for name in host.addresses if name != "eth0"]
    assert job.moves("all_reduce(8)", cables) == pytest.approx([6] * 8, rel=0.25)
    job.check("everything()")
    assert job.end() == [""] * 4


def test_a_slow_host_moves_the_buffer_once(lab):
    layouts.one_slow_host(lab)
    job = Job(lab)
    job.check("all_reduce(8)")
    assert job.moves("all_reduce(4)", [(lab.hosts[3], "eth0")]) == pytest.approx([4.3], rel=0.1)


@pytest.mark.parametrize("is_loopback", [False, True])
def test_a_slow_wire_is_noticed_and_its_data_compressed(lab, is_loopback):
    if is_loopback:
        [host] = lab.add_hosts(1)
        host.limit("lo", 100, 1 << 16)
        lab.rendezvous = "127.0.0.1"
    else:
        layouts.on_a_switch(lab, [50, 50])
    job = Job(lab, each=1 + is_loopback, ANYCCL_TRANSPORTS="tcp")
    job.check("autocast_sum(32)")
    [moved] = job.moves("autocast_sum(8)", [(lab.hosts[0], "lo" if is_loopback else "eth0")])
    assert moved / (1 + is_loopback) < 8 * 0.45


def test_unequal_cables_share_messages_and_collectives(lab):
    layouts.two_cables(lab, 0.5)
    job = Job(lab)
    cables = [(lab.hosts[0], name) for name in ("cable0", "cable1")]
    for call in ("message(8, 0, 1)", "all_reduce(8)"):
        job.check(call)
        slow, fast = job.moves(call, cables)
        assert 0.1 < slow / (slow + fast) < 0.4, call


def test_each_byte_crosses_between_sites_once_each_way(lab):
    layouts.two_sites(lab, 0.75)
    job = Job(lab, each=2)
    job.check("all_reduce(8)")
    uplinks = [(lab.nodes[site], "uplink") for site in ("east", "west")]
    assert job.moves("all_reduce(2)", uplinks) == pytest.approx([2.15] * 2, rel=0.1)


@pytest.mark.parametrize("layout", [layouts.cabled_ring, layouts.one_slow_host])
def test_every_run_gives_the_same_bits_even_with_a_late_rank(lab, layout):
    layout(lab, 2)
    digests = set()
    for delay in 0, 7:
        job = Job(lab)
        job.tell(f"float_sums({delay})")
        digests.update(job.answers())
        job.end()
    assert len(digests) == 1


def test_one_host_that_remembers_doubtful_sites_keeps_the_bits_for_all(lab):
    layouts.two_sites(lab, 0.5)
    # The ports carry 10 MB/s, and this is the middle of the range in which either verdict may stand.
    for site in "east", "west":
        lab.nodes[site].limit("uplink", 3.7)

    def files():
        return [file for host in lab.hosts for file in lab.home(host).glob(".anyccl/sites/*")]

    def run():
        job = Job(lab)
        job.tell("float_sums()")
        [digest] = set(job.answers())
        job.end()
        return digest, [json.loads(file.read_text()) for file in files()]

    def run_with_one_note(note):
        *others, last = files()
        for file in others:
            file.unlink()
        last.write_text(json.dumps(note))
        return run()

    # A host that is very busy can hide the doubt from a first survey.
    first = next(result for result in (run() for _ in range(4)) if result[1])
    noted = first[1][0]
    [other] = [note for note in ([0, 1, 0, 1], [0, 0, 0, 0]) if note != noted]
    digest, notes = run_with_one_note(other)
    assert digest != first[0] and notes == [other] * 4
    assert run_with_one_note(noted) == (first[0], [noted] * 4)


@pytest.mark.parametrize("layout", [layouts.behind_nat, layouts.one_forwarded_port])
def test_hosts_that_can_only_call_out_are_relayed(lab, layout):
    layout(lab, 2)
    job = Job(lab)
    job.check("everything() and all_reduce(8) and everything()")
    job.check("everything(anyccl.init(device='cpu'))")
    job.check("bool(pair := world.split(RANK > 0)) and (RANK == 0 or everything(pair))")
    # The relay's process stays for as long as the others need it.
    first, *others = job.ranks
    job.tell("world.close() or sys.exit()", [first])
    time.sleep(3)
    job.check("everything(pair) and pair.close() is None", others)
    job.end()


def test_the_death_of_a_relayed_rank_is_an_error_that_names_it(lab):
    layouts.behind_nat(lab)
    job = Job(lab, ANYCCL_SILENCE_TIMEOUT="0")
    job.check("everything()")
    job.ranks[2].kill()
    job.tell("everything()", job.ranks[:2])
    for rank in job.ranks[:2]:
        assert "rank 2 on host host2 died" in rank.communicate(timeout=60)[1]


def test_hosts_with_no_path_between_them_are_relayed(lab):
    lab.add_hosts(3)
    for subnet, pair in enumerate([(0, 1), (0, 2)]):
        layouts.join(lab, pair, subnet, None)
    lab.hosts[2].run("ip route add 10.1.0.1 dev cable1")
    job = Job(lab)
    job.check("everything() and all_reduce(8) and everything()")
    job.end()


def test_traffic_leaves_a_dead_cable_and_comes_back_to_it(lab):
    layouts.two_cables(lab)
    job = Job(lab)
    job.check("all_reduce(8)")
    job.tell("all_reduce(16)")
    time.sleep(0.2)
    lab.hosts[1].run("ip link set cable1 down")
    assert all(job.answers())
    lab.hosts[1].run("ip link set cable1 up")
    cables = [(host, "cable1") for host in lab.hosts]
    eventually(lambda: min(job.moves("all_reduce(4)", cables)) > 2)
    job.end()


def test_traffic_takes_a_relay_while_two_hosts_are_cut_apart(lab):
    layouts.on_a_switch(lab, [None] * 3)
    job = Job(lab, ANYCCL_SILENCE_TIMEOUT="8")
    job.check("everything()")
    lab.hosts[0].run("ip neighbor replace 10.0.0.2 dev eth0 lladdr 02:00:00:00:00:01")
    job.check("everything()")
    third = [(lab.hosts[2], "eth0")]
    assert job.moves("message(2, 0, 1)", third)[0] > 2
    job.check("__import__('time').sleep(10) or everything()")
    lab.hosts[0].run("ip neighbor delete 10.0.0.2 dev eth0")
    eventually(lambda: job.moves("message(2, 0, 1)", third)[0] < 0.5)
    job.end()


def test_a_lasting_change_of_a_rate_is_followed(lab):
    layouts.two_cables(lab, 0.5)
    job = Job(lab, ANYCCL_MEASURE_INTERVAL="0.1")
    job.check("all_reduce(8)")
    for host in lab.hosts:
        host.limit("cable0", 30)
    cables = [(lab.hosts[0], name) for name in ("cable0", "cable1")]

    def is_followed():
        # The second call waits for the survey that the first has earned.
        job.check("all_reduce(8) and all_reduce(0.01)")
        first, second = job.moves("all_reduce(1)", cables)
        return 2 * second < first < 1

    eventually(is_followed)
    job.end()


def test_a_job_that_moves_little_or_declines_measures_nothing(lab):
    layouts.on_a_switch(lab, [None] * 2)
    wire = [(lab.hosts[0], "eth0")]
    assert Job(lab).moves("all_reduce(1) and all_reduce(1)", wire)[0] < 2.3
    assert Job(lab, ANYCCL_MEASURE="0").moves("all_reduce(9)", wire)[0] < 10


def test_doctor_prints_and_draws_the_graph_and_plan_reads_it(lab, tmp_path):
    layouts.two_cables(lab)

    def doctor(*flags):
        return finish(lab.start([COMMAND, "doctor", *flags]), 120)[0][0]

    assert doctor().count("A tcp network of 2 hosts:") == 2
    assert doctor("--dot").count("host0 -- host1") == 2
    (report := tmp_path / "report.json").write_text(doctor("--json"))
    networks, paths = map(json.loads(report.read_text()).get, ["networks", "paths"])
    # Its messages are mostly zeros, which must not be compressed.
    assert paths and all(path["speed"] < 50e6 for path in paths), paths
    assert [each["hosts"][0]["port"] for each in networks] == ["cable0", "cable1"]
    together = 1e9 * sum(each["hosts"][0]["speed"] for each in networks)
    plan = json.loads(succeed(COMMAND, "plan", report, "-b", "64M", "-e", "64M", "--json"))
    assert plan["results"][0]["simulated_us"] == pytest.approx(64e6 * MIB / together, rel=0.1)
