"""`unisono run --nnodes MIN:MAX`, and torchrun's other options for several nodes."""

import signal
import subprocess

import pytest

from support import UNISONO, wait_for_exit, write_script

C10D = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "10.77.0.1"]
RANK_SCRIPT = """
    import unisono
    group = unisono.Group()
    group.barrier()
    print_line(group.rank, group.size, os.environ["TORCHELASTIC_RESTART_COUNT"])
    input()
"""


@pytest.fixture
def start_node(network, tmp_path):
    hosts = network.create_host_pair()
    script = write_script(tmp_path, RANK_SCRIPT)

    def start_on_host(host_index, *flags):
        command = [UNISONO, "run", *C10D, *flags, script]
        return hosts[host_index].start(*command, stdin=subprocess.PIPE)

    return start_on_host


def read_lines(*jobs):
    return [job.stdout.readline().strip() for job in jobs]


def finish_jobs(*jobs):
    for job in jobs:
        print(file=job.stdin, flush=True)
    return [wait_for_exit(job) for job in jobs]


def test_job_starts_at_once_with_max_nodes_and_a_surplus_node_is_a_spare(start_node):
    flags = ["--nnodes=1:2", "--rdzv-conf", "last_call_timeout=600", "--max-restarts", 1]
    first, second = start_node(0, *flags), start_node(1, *flags)
    assert read_lines(first, second) == ["0 2 0", "1 2 0"]
    spare = start_node(1, *flags)
    second.terminate()
    wait_for_exit(second, 128 + signal.SIGTERM)
    while (line := read_lines(first)) == ["0 1 1"]:  # The spare node may not have arrived yet.
        pass
    assert line + read_lines(spare) == ["0 2 1", "1 2 1"]
    finish_jobs(first, spare)


def test_job_grows_without_using_a_restart_and_shrinks_after_a_loss(start_node):
    configuration = "last_call_timeout=0,keep_alive_interval=1,keep_alive_max_attempt=3"
    flags = ["--nnodes=1:3", "--rdzv-conf", configuration, "--max-restarts", 1]
    first = start_node(0, *flags)
    assert read_lines(first) == ["0 1 0"]
    second = start_node(1, *flags)
    assert read_lines(first, second) == ["0 2 0", "1 2 0"]
    second.kill()
    assert read_lines(first) == ["0 1 1"]
    error = finish_jobs(first)[0].stderr
    assert "restarting with 2 nodes" in error and "heartbeats from node-b" in error


def test_job_fails_with_fewer_than_min_nodes_or_no_restart(start_node):
    job = start_node(0, "--nnodes=2:3", "--rdzv-conf=join_timeout=1")
    assert "waiting for at least 2 nodes" in wait_for_exit(job, 1).stderr
    jobs = [
        start_node(index, "--nnodes=2:3", "--rdzv-conf=last_call_timeout=0") for index in (0, 1)
    ]
    assert read_lines(*jobs) == ["0 2 0", "1 2 0"]
    jobs[1].terminate()
    assert jobs[0].wait() == 128 + signal.SIGTERM


def test_node_of_another_job_is_rejected_alone(start_node):
    first = start_node(0, "--nnodes=2", "--rdzv-id=a", "--node-rank=0")
    error = wait_for_exit(start_node(1, "--nnodes=2", "--rdzv-id=b"), 1).stderr
    assert "--rdzv-id is 'b', but the job at that endpoint has 'a'" in error
    second = start_node(1, "--nnodes=2", "--rdzv-id=a", "--node-rank=0")  # c10d ignores the rank.
    assert read_lines(first, second) == ["0 2 0", "1 2 0"]
    finish_jobs(first, second)


def test_roles_local_address_and_exit_barrier_timeout(network):
    a, b = network.create_host_pair()
    script = "echo $RANK $ROLE_NAME $ROLE_RANK $ROLE_WORLD_SIZE $MASTER_ADDR; read go || true"
    command = [UNISONO, "run", *C10D, "--nnodes=2", "--exit-barrier-timeout=0.1"]
    first = a.start(*command, "--role=ps", "--local-addr=head", "sh", "-c", script)
    second = b.start(*command, "-n", 2, "sh", "-c", script, stdin=subprocess.PIPE)
    assert wait_for_exit(first).stdout == "0 ps 0 1 head\n"
    lines = sorted(wait_for_exit(second, input="\n").stdout.splitlines())
    assert lines == ["1 default 0 2 head", "2 default 1 2 head"]
