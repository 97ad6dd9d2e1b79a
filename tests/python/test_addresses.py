"""Names, interfaces, firewalls and secrets between hosts. Most ranks are `unisono doctor`."""

import json
import sys
import time

import pytest

from jobs import collect_reports, write_report_script
from network import MASTER, SYN, start_ranks
from support import UNISONO, wait_for_exit, write_script

BENCH = [UNISONO, "bench", "--ops", "all_reduce", "--sizes", "3M", "--seconds", 0, "--csv"]


def run_bench(hosts, **options):
    """Runs BENCH on `hosts`, asserts that stderr is empty, and returns the transport."""
    outputs = [wait_for_exit(process) for process in start_ranks(hosts, *BENCH, **options)]
    assert [output.stderr for output in outputs] == [""] * len(hosts)
    return outputs[0].stdout.splitlines()[1].split(",")[4]


def run_doctor(hosts, status=0, **options):
    first, *others = start_ranks(hosts, UNISONO, "doctor", "--json", **options)
    report = json.loads(wait_for_exit(first, status).stdout)
    for process in others:
        wait_for_exit(process)
    return report


def get_routes(report):
    return [pair.get("route") for pair in report["pairs"]]


def test_host_name_that_resolves_to_loopback_locally_is_usable(network, tmp_path):
    a, b = network.create_host_pair()
    a.override_file("/etc/hosts", "127.0.1.1 node-a\n", tmp_path)
    b.override_file("/etc/hosts", f"127.0.1.1 node-b\n{MASTER} node-a\n", tmp_path)
    assert run_bench([a, b]) == run_bench([a, b, a], master="node-a")[-3:] == "tcp"


def test_single_host_job_needs_no_network_interface(network):
    host, _ = network.create_host_pair()
    host.add_firewall_rule(f"ip daddr {MASTER} drop")  # As a VPN does with its own address.
    assert run_bench([host]) == "none"
    assert run_bench([host, host]) == "shm"


UNRESPONSIVE_RESOLVER = """
    import socket
    server = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    server.bind(("127.0.0.1", 53))
    print_line("listening")
    while True:
        print_line("query", server.recv(512).hex())
"""


def test_only_user_supplied_names_are_resolved_and_with_a_timeout(network, tmp_path):
    hosts, resolvers = network.create_host_pair(), []
    for host in hosts:
        host.override_file("/etc/hosts", "", tmp_path)
        host.override_file(
            "/etc/resolv.conf", "nameserver 127.0.0.1\noptions timeout:30\n", tmp_path
        )
        resolvers.append(host.start(sys.executable, write_script(tmp_path, UNRESPONSIVE_RESOLVER)))
        assert resolvers[-1].stdout.readline() == "listening\n"
    script, flags = write_report_script(tmp_path), ["--nnodes", 2, "--master", f"{MASTER}:29500"]
    collect_reports(
        2, *(host.start(UNISONO, "run", *flags, script) for host in hosts), transport="tcp"
    )
    resolvers[0].kill()
    assert wait_for_exit(resolvers[0], None).stdout == ""

    flags = ["--nnodes=2", "--node-rank=1", "--master=nowhere.test:1", "--join-timeout=1"]
    error = hosts[1].run(UNISONO, "run", *flags, "true", status=1).stderr
    assert "waiting for the name 'nowhere.test' to resolve" in error
    resolvers[1].kill()
    queries = wait_for_exit(resolvers[1], None).stdout.splitlines()
    assert queries and all(b"nowhere".hex() in query for query in queries)


def test_interfaces_are_selected_by_name_exclusion_or_subnet(network):
    a, b = network.add_host("a"), network.add_host("b")
    network.connect_hosts(a, b, "10.77.0", ("slow0", "slow1"))
    network.connect_hosts(a, b, "10.88.0", ("ib0", "ens5"))
    for setting in ("ib0,ens5", "^slow,lo", "10.88.0.0/16"):
        report = run_doctor([a, b], env={"UNISONO_INTERFACE": setting})
        assert get_routes(report) == ["tcp to 10.88.0.2, the only route"]
    assert run_bench([a, b], env={"GLOO_SOCKET_IFNAME": "eth0"}) == "tcp"
    error = a.run(*BENCH, "-n", 2, env={"UNISONO_INTERFACE": "eth0"}, status=2).stderr
    assert "UNISONO_INTERFACE is 'eth0'" in error and "ib0 (10.88.0.1)" in error


@pytest.mark.parametrize(("slow_index", "fast_address"), [(0, "10.88.0.2"), (1, "10.77.0.2")])
def test_faster_of_two_links_is_selected(network, slow_index, fast_address):
    hosts = network.create_host_pair()
    network.connect_hosts(*hosts, "10.88.0", ("eth1", "eth1"))
    for host in hosts:
        host.run_shell(
            f"tc qdisc add dev eth{slow_index} root tbf rate 10mbit burst 64k latency 100ms"
        )
    assert get_routes(run_doctor(hosts)) == [f"tcp to {fast_address}, the fastest of several links"]


def test_each_host_pair_selects_its_common_subnet(network):
    a, b, c = (network.add_host(name) for name in "abc")
    network.connect_hosts(a, b, "10.77.0", ("to-b", "to-a"))
    network.connect_hosts(a, c, "10.77.1", ("to-c", "to-a"))
    network.connect_hosts(b, c, "10.77.2", ("to-c", "to-b"))
    c.run_shell(f"ip route add {MASTER} via 10.77.1.1")
    routes = [route.split(",")[0] for route in get_routes(run_doctor([a, b, c]))]
    assert routes == ["tcp to 10.77.0.2", "tcp to 10.77.1.2", "tcp to 10.77.2.2"]


def test_ipv6_only_hosts_connect(network):
    a, b = network.create_host_pair()
    for number, host in enumerate((a, b), 1):
        host.run_shell(f"ip -4 addr flush dev eth0; ip addr add fd00::{number}/64 dev eth0 nodad")
    report = run_doctor([a, b], env={"UNISONO_STORE": "tcp://[fd00::1]:4000"})
    assert get_routes(report) == ["tcp to fd00::2, the only route"]


def test_job_needs_only_the_configured_port_range(network):
    a, b = network.create_host_pair()
    for host in (a, b):
        host.add_firewall_rule(f"{SYN} tcp dport != {{ 29500, 40000-40001 }} drop")
    assert run_bench([a, a, b, b], env={"UNISONO_PORTS": "40000-40001"}) == "shm+tcp"


@pytest.mark.parametrize("verdict", ["drop", "reject with tcp reset"])
@pytest.mark.parametrize("filtered_index", [0, 1])
def test_ranks_connect_if_only_one_direction_is_open(network, filtered_index, verdict):
    hosts = network.create_host_pair()
    hosts[filtered_index].add_firewall_rule(f"{SYN} tcp dport != 29500 {verdict}")
    assert run_bench(hosts) == "tcp"


def test_host_behind_nat_advertises_its_external_address(network):
    a, b = network.create_host_pair()
    b.add_firewall_rule(f"{SYN} drop")
    a.add_firewall_rule(f"{SYN} ct original ip daddr {MASTER} tcp dport != 29500 drop")
    a.add_firewall_rule(f"ip daddr 10.77.0.9 dnat ip to {MASTER}", "nat hook prerouting")
    b.run_shell(f"ip route add 10.77.0.9 via {MASTER}")
    assert run_bench([a, b], rank_envs=[{"UNISONO_ADDRESS": "10.77.0.9"}, {}]) == "tcp"


def test_error_names_the_pair_that_cannot_connect(network):
    hosts = a, b = network.create_host_pair()
    for host in hosts:
        host.add_firewall_rule(f"{SYN} tcp dport != 29500 reject with tcp reset")
    ranks = start_ranks(hosts, *BENCH, env={"MASTER_PORT": 29500})
    error = wait_for_exit(ranks[0], 1).stderr
    assert "on rank 0" in error and "rank 1 (pid" in error and "refuses 10.77.0.2:" in error
    wait_for_exit(ranks[1], 1)
    report = run_doctor([a, a, b], status=1)
    assert get_routes(report) == ["shm", None, None]
    assert "ranks 0 and 2 cannot connect" in report["problems"][0]["problem"]
    assert "UNISONO_PORTS" in report["problems"][0]["fix"]


def test_rank_retries_a_port_that_drops_packets_until_rank_zero_starts(network):
    host = network.add_host("wsl")
    host.add_firewall_rule("tcp dport 29500 drop")
    variables = {"WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": 29500}
    early_rank = host.start(*BENCH, env={**variables, "RANK": 1})
    time.sleep(4)
    host.run_shell("nft flush ruleset")
    host.run(*BENCH, env={**variables, "RANK": 0})
    wait_for_exit(early_rank)


def test_hosts_with_the_same_name_are_distinguished(network):
    a, b = network.add_host("twin"), network.add_host("twin")
    network.connect_hosts(a, b)
    assert run_bench([a, b]) == "tcp"


INVALID_CLIENT = """
    import socket
    connections = []
    for port in map(int, sys.argv[2:]):
        for data in (b"GET / HTTP/1.1\\r\\n\\r\\n", b"\\xff" * 9999, b"UNISONO" + bytes(99), b""):
            connections.append(socket.create_connection((sys.argv[1], port)))
            connections[-1].sendall(data)
    print_line("done")
    time.sleep(600)
"""


def test_job_ignores_invalid_clients_and_does_not_expose_its_token(network, tmp_path):
    a, b = network.create_host_pair()
    script = write_script(
        tmp_path,
        """
        import torch, torch.distributed as dist
        dist.init_process_group("unisono")
        print_line("ready")
        stop = torch.zeros(1)
        while not stop:
            stop += os.path.exists(sys.argv[1])
            dist.all_reduce(stop)
        """,
    )
    flags = ["--nnodes", 2, "--master", f"{MASTER}:29500", script, tmp_path / "stop"]
    jobs = [host.start(UNISONO, "run", *flags, env={"UNISONO_TOKEN": "hush"}) for host in (a, b)]
    assert jobs[0].stdout.readline() == "ready\n"
    ports = [line.split()[3].rpartition(":")[2] for line in a.run_shell("ss -Hltn").splitlines()]
    invalid_client = b.start(
        sys.executable, write_script(tmp_path, INVALID_CLIENT, "s.py"), MASTER, *ports
    )
    assert len(ports) == 2 and invalid_client.stdout.readline() == "done\n"
    assert "hush" not in a.run_shell("ps -eo args")
    (tmp_path / "stop").touch()
    assert [wait_for_exit(job).stderr for job in jobs] == ["", ""]
