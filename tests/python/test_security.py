"""Encryption, authentication and listeners between hosts, which are network namespaces."""

import json
import os
import sys
import time

import pytest

from network import MASTER, PROXY_ADDRESS, route_link_through_proxy, start_proxy, start_ranks
from support import UNISONO, start_process, wait_for_exit, wait_until, write_script

BENCH = [UNISONO, "bench", "--ops", "all_reduce", "--sizes", "1K", "--seconds", 0]


def make_homes(directory, count=2):
    """Returns the variables that give each host its own home directory."""
    paths = [directory / f"home-{index}" for index in range(count)]
    for path in paths:
        path.mkdir()
    return [{"HOME": path} for path in paths]


SNIFFER = """
    import socket
    raw_socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
    raw_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 26)
    raw_socket.bind(("eth0", 0))
    print_line("listening")
    while b"the-end" not in (packet := raw_socket.recv(70000)):
        for data in sys.argv[1:]:
            if data.encode() in packet:
                print_line(data)
"""

# Rank 0 also queries rank 1's status.
CAPTURED_RANK = """
    import subprocess, numpy, unisono
    from unisono import _core
    store = _core.Rendezvous.join("env://", None, None, 100, "", False).store
    group = unisono.Group()
    store._set("key", b"store-text" * 10)
    group.broadcast(numpy.frombuffer(bytearray(b"tensor-text" * 10), numpy.uint8), 0)
    if os.environ["RANK"] == "0":
        print_line(subprocess.check_output([sys.argv[1], "status", "--json"], text=True))
    group.barrier()
    store._set("large", b"x" * 9_000_000)
    assert len(store._get("large", 100)) == 9_000_000
    group.barrier()
"""


@pytest.mark.parametrize("encrypt", ["", "0"], ids=["default", "opt-out"])
def test_capture_has_no_payload_unless_encryption_is_off(network, tmp_path, encrypt):
    a, b = hosts = network.create_host_pair()
    markers = {"tensor-text", "store-text", "unisono/admission", '"pending"'}
    sniffer = a.start(sys.executable, write_script(tmp_path, SNIFFER, "sniffer.py"), *markers)
    assert sniffer.stdout.readline() == "listening\n"
    command = [UNISONO, "run", "--nnodes=2", f"--master={MASTER}:29500"]
    command += [write_script(tmp_path, CAPTURED_RANK), UNISONO]
    jobs = [
        host.start(*command, env={"UNISONO_ENCRYPT": encrypt, "TMPDIR": env["HOME"]})
        for host, env in zip(hosts, make_homes(tmp_path), strict=True)
    ]
    status = "".join(wait_for_exit(job).stdout for job in jobs)
    assert status.count('"pending"') == 2
    send_end = f"bash -c 'echo the-end >/dev/udp/{MASTER}/9'"
    wait_until(lambda: b.run_shell(send_end) == "" and sniffer.poll() == 0)
    assert set(wait_for_exit(sniffer).stdout.split()) == (markers if encrypt == "0" else set())


def test_all_operations_work_over_several_encrypted_connections(network, cpp_test_binary):
    a, b = network.create_host_pair()
    command = [cpp_test_binary, "--scenario", "everything"]
    env = {"UNISONO_ENCRYPT": 1, "UNISONO_TRANSPORT": "tcp", "UNISONO_STREAMS": 3}
    for process in start_ranks([a, b, b], *command, env=env):
        wait_for_exit(process)


def test_ranks_that_disagree_on_encryption_fail(network, tmp_path):
    hosts = network.create_host_pair()
    rank_envs = [{}, {"UNISONO_ENCRYPT": 0}]
    server, client = start_ranks(hosts, *BENCH, rank_envs=rank_envs)
    assert "UNISONO_ENCRYPT is 0 on only one" in wait_for_exit(client, 1).stderr
    assert "UNISONO_ENCRYPT is 0 on only one" in server.stderr.readline()
    env = {"UNISONO_STORE": (tmp_path / "store").as_uri()}
    for process in start_ranks(hosts, *BENCH, env=env, rank_envs=rank_envs):
        assert "is unset on rank 0, but 0 on rank 1" in wait_for_exit(process, 1).stderr


CHECKING_RANK = """
    import numpy, unisono
    group = unisono.Group()
    try:
        for _ in range(4):
            data = numpy.arange(1 << 18, dtype=numpy.int32)
            group.all_reduce(data)
            print_line("right" if (data == 2 * numpy.arange(1 << 18)).all() else "wrong")
    except unisono.Error as error:
        print_line(error)
"""


@pytest.mark.parametrize(("encrypt", "stream_count"), [("", 1), ("", 2), ("0", 1)])
def test_flipped_bit_is_an_error_and_no_wrong_result(network, tmp_path, encrypt, stream_count):
    hosts = network.create_host_pair()
    rank_envs = route_link_through_proxy(hosts[0], "--flip-offset", 1_200_000)
    script = CHECKING_RANK
    if stream_count > 1:  # A large frame requests the streams, which connect in the background.
        script = script.replace(
            "    try:", "    group.all_reduce(numpy.zeros(1 << 14)); time.sleep(1)\n    try:"
        )
    env = {"UNISONO_ENCRYPT": encrypt, "UNISONO_STREAMS": stream_count}
    command = [sys.executable, write_script(tmp_path, script)]
    ranks = start_ranks(hosts, *command, env=env, rank_envs=rank_envs)
    first, second = (wait_for_exit(process).stdout for process in ranks)
    if encrypt == "0":
        assert "wrong" in first
    else:
        assert "wrong" not in first + second and "rank 0" in second
        assert first.startswith("right\n") and "failed TLS authentication" in first


def test_replayed_handshake_is_rejected_and_reported(network):
    hosts = network.create_host_pair()
    start_proxy(hosts[0], 29500, "--replay")
    rank_envs = [{"UNISONO_INTERFACE": MASTER}, {"MASTER_ADDR": PROXY_ADDRESS}]
    server, client = start_ranks(hosts, *BENCH, rank_envs=rank_envs)
    wait_for_exit(client)
    assert "the TLS handshake was altered or replayed" in wait_for_exit(server).stderr


# Rank 1 reads a table in which rank 0's public key, which follows its name in CBOR, is replaced.
SUBSTITUTING_RANK = """
    import re, torch.distributed as dist, unisono.torch
    class Store(dist.Store):
        base = dist.FileStore(sys.argv[1], 2)
        def set(self, key, value): self.base.set(key, value)
        def add(self, key, amount): return self.base.add(key, amount)
        def check(self, keys): return self.base.check(keys)
        def get(self, key):
            value = self.base.get(key)
            if os.environ["RANK"] == "0": return value
            return re.sub(b"(?s)(?<=public_key..).{32}", b"k" * 32, value, count=1)
    store = Store()
    dist.init_process_group("unisono", store=store, rank=int(os.environ["RANK"]), world_size=2)
"""


def test_rank_with_a_key_other_than_the_pinned_one_is_rejected(network, tmp_path):
    script = write_script(tmp_path, SUBSTITUTING_RANK)
    for rank in start_ranks(network.create_host_pair(), sys.executable, script, tmp_path / "store"):
        assert "does not have the key that it published" in wait_for_exit(rank, 1).stderr


def test_store_has_no_private_key_and_no_token(tmp_path):
    script = write_script(
        tmp_path,
        """
        import pathlib, unisono
        directory = pathlib.Path(sys.argv[1])
        store = unisono.Store.in_file(directory / "store")
        group = unisono.Group.from_store(store, rank=int(sys.argv[2]), size=2)
        group.barrier()
        contents = (directory / "store").read_bytes()
        entries = [path.read_bytes() for path in directory.rglob("*.ranks")]
        for entry in entries:  # See JobRegistry::publish().
            private_key, salt = entry[18:50], entry[54:86]
            assert entry[14] == entry[50] == 32
            assert private_key not in contents and salt not in contents
        print_line(len(entries), b"public_key" in contents, b"hush" in contents)
        group.barrier()
        """,
    )
    env = {"TMPDIR": tmp_path, "TEMP": tmp_path, "TMP": tmp_path}
    env |= {"UNISONO_TOKEN": "hush", "UNISONO_ENCRYPT": 1}
    for rank in [start_process(sys.executable, script, tmp_path, n, env=env) for n in range(2)]:
        assert wait_for_exit(rank).stdout == "2 True False\n"


def test_torchrun_needs_no_shared_secret(network, tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch, torch.distributed as dist, unisono.torch
        for initialize in (lambda: dist.init_process_group("gloo"), unisono.torch.init):
            initialize()
            total = torch.tensor([dist.get_rank() + 1])
            dist.all_reduce(total)
            print_line(total.item(), dist.group.WORLD._get_backend(torch.device("cpu")).transport)
            dist.destroy_process_group()
        """,
    )
    jobs, homes = [], make_homes(tmp_path)
    for node, host in enumerate(network.create_host_pair()):
        host.override_file("/etc/hosts", f"127.0.0.1 localhost {host.name}\n", tmp_path)
        command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
        command += [f"--node-rank={node}", f"--master-addr={MASTER}", script]
        jobs.append(host.start(*command, env={"UNISONO_REPLACE": 1, **homes[node]}))
    assert [wait_for_exit(job).stdout for job in jobs] == ["3 tcp\n3 tcp\n"] * 2
    assert not list(tmp_path.glob("home-*/.unisono/secret"))


def test_every_node_without_a_shared_secret_says_what_to_set(network, tmp_path):
    hosts, homes = network.create_host_pair(), make_homes(tmp_path)
    launchers = [
        lambda rank: {"PET_NODE_RANK": rank, "PET_NNODES": 2, "PET_MASTER_ADDR": MASTER},
        lambda rank: {
            "SM_HOSTS": json.dumps([MASTER, "10.77.0.2"]),
            "SM_CURRENT_HOST": f"10.77.0.{rank + 1}",
            "TRAINING_JOB_NAME": "job",
        },
        lambda rank: {"PMI_RANK": rank, "PMI_SIZE": 2, "PMI_JOBID": 7},
    ]
    processes = [
        host.start(*BENCH, env=get_variables(rank) | homes[rank])
        for get_variables in launchers
        for rank, host in enumerate(hosts)
    ]
    deadline = time.monotonic() + 20
    for process in processes:
        assert "UNISONO_TOKEN to the same long random text" in process.stderr.readline()
    assert time.monotonic() < deadline


@pytest.mark.parametrize(("interface", "subnet"), [("eth0", "10.77.0"), ("ib0", "10.88.0")])
def test_interface_limits_every_listener(network, tmp_path, interface, subnet):
    hosts = network.create_host_pair()
    network.connect_hosts(*hosts, "10.88.0", ("ib0", "ib0"))
    network.connect_hosts(*hosts, "10.99.0", ("public0", "public0"))
    script = write_script(
        tmp_path,
        """
        import subprocess, unisono
        group = unisono.Group()
        print_line(subprocess.check_output(["ss", "-Hltn"], text=True))
        group.barrier()
        """,
    )
    command = [UNISONO, "run", "--nnodes=2", f"--master={MASTER}:29500", script]
    jobs = [host.start(*command, env={"UNISONO_INTERFACE": interface}) for host in hosts]
    for number, job in enumerate(jobs, 1):
        listeners = {line.split()[3] for line in wait_for_exit(job).stdout.split("\n") if line}
        assert (f"{MASTER}:29500" in listeners) == (number == 1)
        addresses = {listener.rpartition(":")[0] for listener in listeners - {f"{MASTER}:29500"}}
        assert addresses == {"127.0.0.1", f"{subnet}.{number}"}


# Arguments: the rank, and optionally "own-store" if rank 0 starts a TCPStore at the address first.
TORCH_RANK = f"""
    from datetime import timedelta
    import torch, torch.distributed as dist
    rank = int(sys.argv[1])
    if sys.argv[2:] and rank == 0:
        server = dist.TCPStore("{MASTER}", 29500, None, True, multi_tenant=True)
    dist.init_process_group("gloo", "tcp://{MASTER}:29500", timedelta(seconds=100), 2, rank)
    total = torch.tensor([rank + 1])
    dist.all_reduce(total)
    backend_name = type(dist.group.WORLD._get_backend(torch.device("cpu"))).__name__
    print_line(total.item(), "Gloo" if "Gloo" in backend_name else "Unisono")
    dist.barrier()
    if "Gloo" in backend_name:
        dist.destroy_process_group()  # Or its threads may abort the interpreter's finalization.
"""
REPLACING = {"UNISONO_REPLACE": 1, "GLOO_SOCKET_IFNAME": "eth0"}
PLAIN = {"TORCH_DEVICE_BACKEND_AUTOLOAD": 0, "GLOO_SOCKET_IFNAME": "eth0"}

# What a TCPStore sends to join as a rank. The optional argument is the user ID to send it as.
TCP_STORE_RANK = f"""
    import socket, struct
    socket.getaddrinfo("{MASTER}", 29500)  # Imports a codec, which another user may not read.
    if sys.argv[1:]:
        os.setuid(int(sys.argv[1]))
    while (client := socket.socket()).connect_ex(("{MASTER}", 29500)) != 0:
        time.sleep(0.05)
    time.sleep(0.5)
    client.sendall(struct.pack("<BIBQ5sq", 0, 0x3C85F7CE, 4, 5, b"init/", 1))
    print_line(len(client.recv(8)))
    time.sleep(600)
"""


def test_stranger_cannot_make_a_job_fall_back_to_gloo(network, tmp_path):
    a, b = network.create_host_pair()
    script = write_script(tmp_path, TORCH_RANK)
    ranks = [a.start(sys.executable, script, 0, env=REPLACING)]
    client = [sys.executable, write_script(tmp_path, TCP_STORE_RANK, "client.py")]
    strangers = [b.start(*client), *([a.start(*client, 65534)] if os.geteuid() == 0 else [])]
    assert {stranger.stdout.readline() for stranger in strangers} == {"8\n"}
    ranks.append(b.start(sys.executable, script, 1, env=REPLACING))
    assert [wait_for_exit(rank).stdout for rank in ranks] == ["3 Unisono\n"] * 2


def test_plain_rank_zero_on_another_host_is_an_error(network, tmp_path):
    a, b = network.create_host_pair()
    script = write_script(tmp_path, TORCH_RANK)
    a.start(sys.executable, script, 0, env=PLAIN)
    error = b.run(sys.executable, script, 1, env=REPLACING, status=1).stderr
    assert "or UNISONO_ENCRYPT=0 to accept that" in error


@pytest.mark.parametrize("plain_rank", [pytest.param(0, marks=pytest.mark.long), 1])
def test_plain_rank_on_another_host_joins_after_the_opt_out(network, tmp_path, plain_rank):
    script = write_script(tmp_path, TORCH_RANK)
    envs = [REPLACING | {"UNISONO_ENCRYPT": 0}] * 2
    envs[plain_rank] = PLAIN
    hosts = enumerate(network.create_host_pair())
    ranks = [host.start(sys.executable, script, rank, env=envs[rank]) for rank, host in hosts]
    assert [wait_for_exit(rank).stdout for rank in ranks] == ["3 Gloo\n"] * 2


@pytest.mark.long
@pytest.mark.parametrize("has_shared_home", [True, False])
def test_tcp_store_on_another_host_does_not_replace_the_secret(network, tmp_path, has_shared_home):
    script = write_script(tmp_path, TORCH_RANK)
    homes = [{}, {}] if has_shared_home else make_homes(tmp_path)
    ranks = [
        host.start(sys.executable, script, rank, "own-store", env=REPLACING | homes[rank])
        for rank, host in enumerate(network.create_host_pair())
    ]
    for rank in ranks:
        if has_shared_home:
            assert wait_for_exit(rank).stdout == "3 Unisono\n"
        else:
            assert "has another UNISONO_TOKEN" in wait_for_exit(rank, 1).stderr
