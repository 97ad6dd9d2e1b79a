"""Start-up with other jobs, duplicate ranks, wrong secrets, proxies and incomplete variables."""

import contextlib
import select
import socket
import socketserver
import subprocess
import sys
import threading

import pytest

from ports import reserve_port
from support import UNISONO, linux_only, start_process, wait_for_exit, wait_until, write_script

port = pytest.fixture(reserve_port, name="port")

# Arguments: URL, timeout, and optionally rank and size. Stays alive until stdin closes.
RANK_SCRIPT = """
    import unisono
    url, timeout, *rank_and_size = sys.argv[1:]
    keywords = dict(zip(["rank", "size"], map(int, rank_and_size)))
    group = unisono.Group(url, timeout=float(timeout), **keywords)
    group.barrier()
    print_line(group.rank, "of", group.size)
    sys.stdin.read()
"""


@pytest.fixture
def start_rank(tmp_path, port):
    script, processes = write_script(tmp_path, RANK_SCRIPT), []

    def start_rank_process(*rank_and_size, url=f"tcp://127.0.0.1:{port}", timeout=30, env=None):
        command = [sys.executable, script, url, timeout, *rank_and_size]
        processes.append(start_process(*command, env=env, stdin=subprocess.PIPE))
        return processes[-1]

    yield start_rank_process
    for process in processes:
        process.kill()
        process.wait()


def assert_group_initialized(*processes):
    for rank, process in enumerate(processes):
        assert process.stdout.readline() == f"{rank} of {len(processes)}\n", process.stderr.read()


def read_error(process):
    """Returns the stderr of a process that fails before its timeout."""
    error = wait_for_exit(process, 1).stderr
    assert "timed out" not in error
    return error


class ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        proxy = self.server
        with socket.socket() as upstream, contextlib.suppress(OSError):
            if upstream.connect_ex(("127.0.0.1", proxy.upstream_port)) == 0:
                self.forward_data(upstream)
                return
            proxy.has_failed_connection.set()
            if proxy.failure_mode == "stall":
                proxy.is_stopped.wait()
            elif proxy.failure_mode == "http_503":
                self.request.recv(4096)
                self.request.sendall(b"HTTP/1.1 503 Service Unavailable\r\n\r\n")

    def forward_data(self, upstream):
        destinations = {self.request: upstream, upstream: self.request}
        while True:
            for source in select.select(list(destinations), [], [])[0]:
                if not (data := source.recv(65536)):
                    return
                self.server.forwarded_data += data
                destinations[source].sendall(data)


@pytest.fixture
def proxy(port):
    """Forwards to `port`, and follows `failure_mode` while nothing listens there."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), ProxyHandler) as server:
        server.daemon_threads = True
        server.upstream_port, server.failure_mode, server.forwarded_data = port, "close", b""
        server.has_failed_connection, server.is_stopped = threading.Event(), threading.Event()
        server.url = "tcp://{}:{}".format(*server.server_address)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.is_stopped.set()
        server.shutdown()


@pytest.mark.parametrize("failure_mode", ["stall", "close", "http_503"])
def test_proxy_without_upstream_is_retried(start_rank, proxy, failure_mode):
    proxy.failure_mode = failure_mode
    client = start_rank(1, 2, url=proxy.url)
    assert "is retrying the store" in client.stderr.readline()
    assert_group_initialized(start_rank(0, 2), client)


def test_rank_fails_when_its_own_rank_zero_is_killed(start_rank, proxy):
    host, client = start_rank(0, 3), start_rank(1, 3, url=proxy.url)
    wait_until(lambda: proxy.forwarded_data.count(b"unisono/1/table") > 1)
    host.kill()
    assert "lost the store" in read_error(client)


@pytest.mark.parametrize("first_rank", [0, 1])
def test_port_conflict_fails_both_ranks_of_the_second_job(start_rank, proxy, first_rank):
    old_host, old_client = start_rank(0, 2), start_rank(1, 2)
    assert_group_initialized(old_host, old_client)
    wait_for_exit(old_client)  # A new rank 1 could now belong to the next run.
    if first_rank == 1:
        client = start_rank(1, 2, url=proxy.url)
        wait_until(lambda: b"unisono/2/host" in proxy.forwarded_data)
    assert "address already in use" in read_error(start_rank(0, 2))
    if first_rank == 0:
        client = start_rank(1, 2)
    assert "two processes claim rank 0" in read_error(client)

    proxy.forwarded_data = b""
    next_client = start_rank(1, 2, url=proxy.url)
    wait_until(lambda: b"unisono/2/host" in proxy.forwarded_data)
    assert "two processes claim rank 0" in wait_for_exit(old_host).stderr
    assert_group_initialized(start_rank(0, 2), next_client)


@pytest.mark.parametrize("port_source", ["fixed_port", "derived_port"])
def test_duplicate_rank_zero_fails_both_processes(start_rank, port, port_source):
    env = {"PMI_RANK": 0, "PMI_SIZE": 2, "PMI_JOBID": port, "MASTER_ADDR": "127.0.0.1"}
    if port_source == "fixed_port":
        env["MASTER_PORT"] = port
    for process in [start_rank(url="env://", env=env) for _ in range(2)]:
        assert "two processes claim rank 0" in read_error(process)


@pytest.mark.parametrize(
    ("rank_and_size", "expected"),
    [((1, 2), "two processes claim rank 1"), ((2, 3), "expects 2 ranks, but rank 2")],
)
def test_late_conflict_is_reported_on_both_sides(start_rank, rank_and_size, expected):
    host, client = start_rank(0, 2), start_rank(1, 2)
    assert_group_initialized(host, client)
    assert expected in read_error(start_rank(*rank_and_size))
    wait_for_exit(client)
    assert expected in wait_for_exit(host).stderr


def test_processes_may_initialize_again_with_other_ranks(tmp_path, port):
    script = write_script(
        tmp_path,
        """
        import unisono
        for rank in map(int, sys.argv[2:]):
            time.sleep(0.3 if rank == 0 else 0)
            group = unisono.Group(sys.argv[1], rank=rank, size=3, timeout=60)
            group.barrier()
            group.close()
        """,
    )
    command = [sys.executable, script, f"tcp://127.0.0.1:{port}"]
    for process in [start_process(*command, *ranks) for ranks in [(0, 0), (1, 2), (2, 1)]]:
        assert wait_for_exit(process).stderr == ""


def test_job_identity_separates_jobs_on_a_fixed_port(start_rank, port):
    def start_task(job_id, rank):
        return start_rank(env={"PMI_RANK": rank, "PMI_SIZE": 2, "PMI_JOBID": job_id})

    host = start_task("first", 0)
    assert "another job uses that port" in read_error(start_task("second", 1))
    assert "address already in use" in read_error(start_task("second", 0))
    assert_group_initialized(host, start_task("first", 1))
    assert "another job uses that port" in wait_for_exit(host).stderr


def test_wrong_secret_is_logged_once_and_does_not_end_the_job(start_rank):
    host = start_rank(0, 2)
    for process in [start_rank(1, 2, env={"UNISONO_TOKEN": "wrong"}) for _ in range(3)]:
        assert "another job's secret" in read_error(process)
    assert_group_initialized(host, start_rank(1, 2))
    assert wait_for_exit(host).stderr.count("refused a connection from 127.0.0.1") == 1


def test_timeout_error_names_the_refused_connection(start_rank, proxy):
    client = start_rank(1, 2, url=proxy.url, env={"UNISONO_TOKEN": "wrong"})
    wait_until(proxy.has_failed_connection.is_set)
    error = wait_for_exit(start_rank(0, 2, timeout=3), 1).stderr.splitlines()[-1]
    assert "timed out" in error and "another job's secret" in error
    read_error(client)


def test_different_node_counts_are_reported_on_both_sides(network):
    host = network.add_host("node")

    def start_node(node_rank, node_count):
        flags = [f"--nnodes={node_count}", f"--node-rank={node_rank}", "--join-timeout=30"]
        command = ["--master=127.0.0.1:29500", "sh", "-c", "echo started; cat"]
        return host.start(UNISONO, "run", *flags, *command, stdin=subprocess.PIPE)

    for process in [start_node(1, 2), start_node(0, 3)]:
        assert "--nnodes is 3 on node 0, but 2" in read_error(process)

    nodes = [start_node(node_rank, 2) for node_rank in range(2)]
    assert [node.stdout.readline() for node in nodes] == ["started\n"] * 2
    assert "--nnodes is 2 on node 0, but 3" in read_error(start_node(2, 3))
    nodes[1].stdin.close()
    assert "--nnodes is 2 on node 0, but 3" in wait_for_exit(nodes[0]).stderr


def test_rank_variable_without_size_is_rejected_or_completed(start_rank):
    assert "RANK is 1" in read_error(start_rank(url="env://", env={"RANK": 1}))
    result = wait_for_exit(start_rank(url="env://", env={"PMIX_RANK": 0}))
    assert result.stdout == "0 of 1\n" and "PMIX_RANK is 0" in result.stderr
    assert_group_initialized(
        *(start_rank(env={"PALS_RANKID": n, "WORLD_SIZE": 2}) for n in range(2))
    )


@linux_only
@pytest.mark.parametrize("is_interactive", [True, False])
def test_only_an_interactive_srun_shell_is_a_world_of_one(tmp_path, is_interactive):
    env = {"SLURM_JOB_ID": tmp_path, "SLURM_STEP_ID": 0, "SLURM_STEP_NODELIST": "localhost"}
    env |= {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 4, "SLURM_PTY_PORT": 1}
    script = write_script(tmp_path, RANK_SCRIPT)
    command = f"SLURM_TASK_PID=$$ '{sys.executable}' '{script}' env:// 0.5 </dev/null; exit $?\n"
    if is_interactive:
        result = wait_for_exit(start_process("sh", env=env, stdin=subprocess.PIPE), input=command)
        assert result.stdout == "0 of 1\n" and "srun --pty" in result.stderr
    else:
        assert (
            "ranks 1, 2, 3 of 4"
            in wait_for_exit(start_process("sh", "-c", command, env=env), 1).stderr
        )
