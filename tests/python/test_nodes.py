"""`unisono run` on several hosts."""

import select
import signal
import subprocess

import pytest

from jobs import collect_reports, write_report_script
from support import TIMEOUT_SECONDS, UNISONO, wait_for_exit, wait_until

FLAGS = ["--nnodes", 2, "--master", "10.77.0.1:29500"]


def test_nodes_may_differ_in_size_and_accept_torchrun_options(network, tmp_path):
    a, b = network.create_host_pair()
    script = write_report_script(tmp_path)
    flags = ["--nnodes=2:2", "--node_rank=1", "--master_addr=10.77.0.1", "--master-port", 29500]
    jobs = [
        b.start(UNISONO, "run", "--nproc-per-node", 1, *flags, script),
        a.start(UNISONO, "run", "-n", 2, *FLAGS, "--node-rank", 0, script),
    ]
    reports = collect_reports(3, *jobs, transport="shm+tcp")
    assert [(report["local_rank"], report["local_world_size"]) for report in reports] == [
        (0, 2),
        (1, 2),
        (0, 1),
    ]


def test_host_that_owns_the_master_address_is_node_zero(network, tmp_path):
    a, b = network.create_host_pair()
    b.run_shell("ip addr add 10.77.0.22/24 dev eth0")
    for host in (a, b):
        host.override_file("/etc/hosts", "10.77.0.22 head-alias\n", tmp_path)
    flags = ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-id=1", "--rdzv-endpoint=head-alias:29400"]
    for _ in range(3):  # Each run starts immediately after the previous one.
        jobs = [host.start(UNISONO, "run", *flags, "sh", "-c", "echo $RANK") for host in (a, b)]
        assert [wait_for_exit(job).stdout for job in jobs] == ["1\n", "0\n"]


@pytest.mark.parametrize("failed_rank", [0, 1])
def test_failure_on_one_host_terminates_the_job_on_all_hosts(network, failed_rank):
    command = ["sh", "-c", f"[ $RANK = {failed_rank} ] && exit 6; exec sleep 600"]
    for job in [
        host.start(UNISONO, "run", *FLAGS, *command) for host in network.create_host_pair()
    ]:
        error = wait_for_exit(job, 6).stderr
        assert (
            f"rank {failed_rank} (pid" in error
            and f"on node-{'ab'[failed_rank]}) failed first" in error
        )


@pytest.mark.parametrize(
    ("node", "name", "status", "message"),
    [(1, "SIGINT", 130, "received a stop signal"), (0, "SIGKILL", 1, "node 0 is unreachable")],
)
def test_launcher_termination_propagates_to_the_other_node(network, node, name, status, message):
    command = ["sh", "-c", "echo up; exec sleep 600"]
    jobs = [host.start(UNISONO, "run", *FLAGS, *command) for host in network.create_host_pair()]
    assert [job.stdout.readline() for job in jobs] == ["up\n"] * 2
    jobs[node].send_signal(signal.Signals[name])
    assert message in wait_for_exit(jobs[1 - node], status).stderr


def test_join_timeout_names_the_missing_node(network):
    a, _ = network.create_host_pair()
    result = a.run(UNISONO, "run", *FLAGS, "--join-timeout", 1, "true", status=1)
    assert "waiting for node 1 of 2 to arrive" in result.stderr


@pytest.mark.parametrize("failed_rank", [0, 1])
def test_restart_includes_nodes_whose_ranks_have_finished(network, failed_rank):
    script = (
        f"echo $TORCHELASTIC_RESTART_COUNT; [ $RANK$TORCHELASTIC_RESTART_COUNT != {failed_rank}0 ]"
    )
    script = f"[ $RANK = {failed_rank} ] && read go; {script}"
    flags = [*FLAGS, "--max-restarts", 1, "sh", "-c", script]
    jobs = [
        host.start(UNISONO, "run", *flags, stdin=subprocess.PIPE)
        for host in network.create_host_pair()
    ]
    assert jobs[1 - failed_rank].stdout.readline() == "0\n"
    assert wait_for_exit(jobs[failed_rank], input="\n\n").stdout == "0\n1\n"
    assert wait_for_exit(jobs[1 - failed_rank]).stdout == "1\n"


def test_interrupt_on_one_node_prevents_a_restart_on_the_other(network):
    flags = [*FLAGS, "--max-restarts", 5, "sh", "-c", "echo up; exec sleep 600"]
    jobs = [host.start(UNISONO, "run", *flags) for host in network.create_host_pair()]
    assert [job.stdout.readline() for job in jobs] == ["up\n"] * 2
    jobs[1].send_signal(signal.SIGINT)
    assert [wait_for_exit(job, 130).stdout for job in jobs] == ["", ""]


@pytest.mark.parametrize(("min_ranks", "status"), [(2, 0), (3, 6)])
def test_min_ranks_counts_the_ranks_of_all_nodes(network, min_ranks, status):
    flags = [*FLAGS, "-n", 2, "--min-ranks", min_ranks, "sh", "-c", "exit $((LOCAL_RANK * 6))"]
    for job in [host.start(UNISONO, "run", *flags) for host in network.create_host_pair()]:
        wait_for_exit(job, status)


@pytest.mark.parametrize(
    ("node", "message"),
    [(0, "node 0 is unreachable"), (1, "node 1 has stopped sending heartbeats")],
)
def test_job_survives_a_node_failure_with_min_ranks(network, node, message):
    flags = [*FLAGS, "--min-ranks", 1, "--node-timeout", 1 if node else 600]
    jobs = [
        host.start(UNISONO, "run", *flags, "sh", "-c", "echo up; read go", stdin=subprocess.PIPE)
        for host in network.create_host_pair()
    ]
    assert [job.stdout.readline() for job in jobs] == ["up\n"] * 2
    jobs[node].kill()
    line = jobs[1 - node].stderr.readline()
    assert message in line and "continues with 1 of 2 ranks" in line
    wait_for_exit(jobs[1 - node], input="\n")


@pytest.mark.parametrize("option", ["--master", "--master-addr", "--rdzv-endpoint"])
def test_remote_master_address_requires_nnodes(network, option):
    _, b = network.create_host_pair()
    error = b.run(UNISONO, "run", option, "10.77.0.1", "true", status=2).stderr
    assert f"{option} is '10.77.0.1', but --nnodes is not set" in error


def test_local_address_without_nnodes_is_accepted_only_as_master_addr(network):
    a, _ = network.create_host_pair()
    a.run(UNISONO, "run", "--master-addr", "10.77.0.1", "true")
    a.run(UNISONO, "run", "--master", "10.77.0.1", "true", status=2)


@pytest.mark.parametrize(
    ("launchers", "message"),
    [
        ([(0, 2, None), (1, 3, None)], "--nnodes is 2 on node 0, but 3 on another node"),
        ([(0, 3, 0), (1, 2, 1)], "--nnodes is 3 on node 0, but 2 on another node"),
        ([(0, 3, 0), (1, 3, 1), (1, 3, 1)], "two launchers claim node 1"),
        ([(0, 2, 0), (1, 2, 0)], "two launchers claim node 0"),
        ([(0, 2, 0), (0, 2, 0)], "two launchers claim node 0"),
    ],
)
def test_every_node_reports_conflicting_options(network, launchers, message):
    hosts = network.create_host_pair()
    jobs = []
    for host_index, node_count, node_rank in launchers:
        flags = ["--nnodes", node_count, "--master", "10.77.0.1", "--join-timeout", TIMEOUT_SECONDS]
        flags += [] if node_rank is None else ["--node-rank", node_rank]
        jobs.append(hosts[host_index].start(UNISONO, "run", *flags, "true"))
    for job in jobs:
        assert message in wait_for_exit(job, 1).stderr


def start_waiting_nodes(hosts, *flags, script="echo up; read go"):
    command = [UNISONO, "run", *FLAGS, *flags, "sh", "-c", script]
    jobs = [host.start(*command, stdin=subprocess.PIPE) for host in hosts]
    assert [job.stdout.readline() for job in jobs] == ["up\n"] * 2
    return jobs


@pytest.mark.parametrize(
    ("flags", "message"), [([], "a surplus node"), (["--node-rank", 1], "claim node 1")]
)
def test_running_job_rejects_another_node_and_continues(network, flags, message):
    hosts = network.create_host_pair()
    jobs = start_waiting_nodes(hosts)
    command = [UNISONO, "run", *FLAGS, *flags, "--join-timeout", TIMEOUT_SECONDS, "true"]
    assert message in hosts[1].run(*command, status=1).stderr
    assert all(message in job.stderr.readline() for job in jobs)
    for job in reversed(jobs):
        wait_for_exit(job, input="\n")


def test_node_of_the_next_job_waits_for_node_zero_to_finish(network):
    a, b = network.create_host_pair()
    jobs = start_waiting_nodes([a, b])
    wait_for_exit(jobs[1], input="\n")
    early_node = b.start(UNISONO, "run", *FLAGS, "true")
    wait_until(lambda: "10.77.0.1:29500" in b.run_shell("ss -Htn state established"))
    wait_for_exit(jobs[0], input="\n")
    a.run(UNISONO, "run", *FLAGS, "true")
    wait_for_exit(early_node)


@pytest.mark.parametrize(
    ("node", "message"), [(0, "node 0 is unreachable"), (1, "1 has stopped sending heartbeats")]
)
def test_unreachable_host_terminates_the_job(network, node, message):
    hosts = network.create_host_pair()
    jobs = start_waiting_nodes(hosts, "--node-timeout", 3)
    hosts[node].add_firewall_rule("drop")
    assert jobs[1 - node].wait(TIMEOUT_SECONDS) == 1 and message in jobs[1 - node].stderr.read()


def test_output_and_signals_work_while_the_store_is_unresponsive(network, tmp_path):
    hosts = network.create_host_pair()
    script = "echo up; read go; sleep 0.5; seq 100000; read go"
    _, job = start_waiting_nodes(hosts, "--log-dir", tmp_path, "--node-timeout", 600, script=script)
    hosts[0].add_firewall_rule("drop")
    print(file=job.stdin, flush=True)
    assert select.select([job.stdout], [], [], TIMEOUT_SECONDS)[0]
    assert all(job.stdout.readline() == f"{n}\n" for n in range(1, 100_001))
    job.terminate()
    assert job.wait(TIMEOUT_SECONDS) == 128 + signal.SIGTERM


def test_node_whose_stdout_is_blocked_keeps_its_heartbeat(network, tmp_path):
    script = "echo up; [ $RANK = 0 ] || yes $(seq 100) | head -c 8000000; read go"
    # Without --log-dir, a node's only rank would bypass the launcher.
    flags = ["--log-dir", tmp_path, "--min-ranks", 1, "--node-timeout", 2]
    jobs = start_waiting_nodes(network.create_host_pair(), *flags, script=script)
    assert not select.select([jobs[0].stderr], [], [], 5)[0]
    print(file=jobs[0].stdin, flush=True)
    wait_for_exit(jobs[1], input="\n")
    wait_for_exit(jobs[0])
