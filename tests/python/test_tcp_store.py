"""Other users of MASTER_PORT and of torch's rendezvous, while Unisono replaces it."""

import sys

import pytest
import torch.distributed as dist

from ports import reserve_port
from support import (
    UNISONO,
    WINDOWS,
    get_sorted_lines,
    run_command,
    start_process,
    wait_for_exit,
    write_script,
)
from unisono._c10d import tcp_store

port = pytest.fixture(reserve_port, name="port")

PRELUDE = """
    import subprocess, threading
    from datetime import timedelta
    import torch, torch.distributed as dist
    rank = int(os.environ["RANK"])
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    timeout = timedelta(seconds=100)
"""


def run_with_variables(script, port, size=2):
    """Starts the ranks without a launcher, and returns their sorted output lines."""
    env = {"UNISONO_REPLACE": 1, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1"}
    env["MASTER_PORT"] = port
    ranks = [start_process(sys.executable, script, env=env | {"RANK": n}) for n in range(size)]
    return sorted(line for process in ranks for line in get_sorted_lines(wait_for_exit(process)))


def test_launcher_answers_like_torchs_own_server(tmp_path):
    script = write_script(
        tmp_path,
        PRELUDE
        + """
    def get_error_type(call, *args):
        try:
            call(*args)
        except RuntimeError as error:
            return type(error).__name__
    def exercise_store(store):
        other, large = store.clone(), bytes(range(256)) * 20_000
        store.set("a", "1")
        store.append("a", "0")
        store.multi_set(["b", "large"], ["x", large])
        results = [store.add("a", 5), store.multi_get(["a", "large"]) == [b"15", large]]
        results += [store.compare_set(*args) for args in ["b?n", "bxn", "z?n", ("z", "", "n")]]
        results += [store.check(["a", "b"]), store.check(["a", "missing"])]
        results += [store.delete_key("z"), store.delete_key("z")]
        results += [store.num_keys(), sorted(store.list_keys())]
        results += [get_error_type(store.wait, ["a", "never"], timedelta(seconds=0.05))]
        threading.Timer(0.05, other.multi_set, [["c", "d"], ["1", "2"]]).start()
        store.wait(["d", "a", "c"])
        results += [get_error_type(store.queue_pop, "queue", False)]
        threading.Timer(0.05, other.queue_push, ["queue", "late"]).start()
        results += [store.queue_pop("queue")]
        store.queue_push("queue", "first")
        store.queue_push("queue", "second")
        results += [store.queue_len("queue"), store.check(["queue"]), store.queue_pop("queue")]
        if hasattr(store, "barrier"):
            results += [get_error_type(store.barrier, "alone", 2, timedelta(seconds=0.05))]
            threading.Timer(0.05, other.barrier, ["pair", 2]).start()
            store.barrier("pair", 2)
        return results
    print_line(exercise_store(dist.TCPStore(*address, timeout=timeout)))
    print_line(exercise_store(dist.TCPStore("127.0.0.1", 0, None, True, timeout)))
    """,
    )
    actual, expected = run_command(UNISONO, "run", "-n", 1, script).stdout.splitlines()
    assert actual == expected and "b'late'" in actual


SHARED_VALUES_SCRIPT = (
    PRELUDE
    + """
    if "UNISONO_LAUNCHER" in os.environ:
        dist.TCPStore(*address, timeout=timeout).add("before init", 1)
    dist.init_process_group("gloo")
    store = dist.TCPStore(*address, timeout=timeout)
    store.set(f"rank {rank}", str(rank))
    if rank == 1:
        child = f"import torch.distributed as d; d.TCPStore(*{address}).add('child', 7)"
        plain_env = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
        subprocess.run([sys.executable, "-c", child], env=plain_env, check=True)
    server = dist.TCPStore(*address, 2, rank == 0, timeout, multi_tenant=True)
    print_line(server.get(f"rank {1 - rank}"), store.get("child"), sorted(store.list_keys()))
    dist.barrier()
    """
)


def test_ranks_and_children_share_a_store_without_the_jobs_keys(tmp_path):
    script = write_script(tmp_path, SHARED_VALUES_SCRIPT)
    result = run_command(UNISONO, "run", "-n", 2, script)
    keys = ["before init", "child", "rank 0", "rank 1"]
    assert get_sorted_lines(result) == [f"b'{rank}' b'7' {keys}" for rank in range(2)]
    assert result.stderr == ""


def test_master_port_is_served_without_a_launcher(tmp_path, port):
    lines = run_with_variables(write_script(tmp_path, SHARED_VALUES_SCRIPT), port)
    assert lines == [f"b'{rank}' b'7' ['child', 'rank 0', 'rank 1']" for rank in range(2)]


def test_master_port_is_served_while_a_world_of_one_exists(tmp_path, port):
    script = write_script(
        tmp_path,
        PRELUDE
        + """
    dist.init_process_group("gloo")
    print_line(dist.TCPStore(*address, timeout=timeout).list_keys())
    dist.destroy_process_group()
    print_line(dist.TCPStore(*address, 1, True, timeout).add("key", 1))
    """,
    )
    assert run_with_variables(script, port, size=1) == ["1", "[]"]


def test_group_can_use_the_port_of_an_existing_server(tmp_path, port):
    script = write_script(
        tmp_path,
        PRELUDE
        + """
    server = dist.TCPStore(*address, 2, rank == 0, timeout, multi_tenant=True)
    dist.init_process_group("gloo")
    total = torch.tensor([rank + 1])
    dist.all_reduce(total)
    print_line(total.item(), dist.group.WORLD._get_backend(torch.device("cpu")).transport)
    """,
    )
    assert run_with_variables(script, port) == ["3 shm"] * 2


def test_restart_clears_the_store(tmp_path):
    script = write_script(
        tmp_path,
        PRELUDE
        + """
    print_line(dist.TCPStore(*address, timeout=timeout).add("attempts", 1))
    sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """,
    )
    assert run_command(UNISONO, "run", "-n", 1, "--max-restarts=1", script).stdout == "1\n1\n"


def test_only_the_jobs_hosts_can_connect(network, tmp_path):
    nodes, outsider = network.create_host_pair(), network.add_host("outsider")
    network.connect_hosts(nodes[0], outsider, "10.78.0", ("eth1", "eth0"))
    script = write_script(
        tmp_path,
        PRELUDE
        + """
    store = dist.TCPStore(*address, timeout=timeout)
    store.set(f"rank {rank}", str(rank))
    print_line(store.get(f"rank {1 - rank}").decode())
    sys.stdin.read()
    """,
    )
    command = [UNISONO, "run", "--nnodes=2", "--master=10.77.0.1:29500", script]
    jobs = [node.start(*command, stdin=-1) for node in nodes]
    assert [job.stdout.readline() for job in jobs] == ["1\n", "0\n"]
    ping_script = write_script(
        tmp_path,
        """
        import contextlib, socket, struct
        with socket.create_connection((sys.argv[1], 29500)) as connection:
            connection.sendall(struct.pack("<BIB4s", 0, 0x3C85F7CE, 13, b"ping"))
            with contextlib.suppress(ConnectionError):
                os.write(1, connection.recv(4))
        """,
        "ping.py",
    )
    assert nodes[1].run(sys.executable, ping_script, "10.77.0.1").stdout == "ping"
    assert outsider.run(sys.executable, ping_script, "10.78.0.1").stdout == ""
    wait_for_exit(jobs[1], input="")
    assert "refused a TCPStore client from" in wait_for_exit(jobs[0], input="").stderr


@pytest.mark.skipif(WINDOWS, reason="torch has no RPC on Windows")
@pytest.mark.parametrize("has_launcher", [True, False])
def test_rpc_works_with_and_without_a_world_size(tmp_path, port, has_launcher):
    script = write_script(
        tmp_path,
        PRELUDE
        + """
    from torch.distributed import rpc
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"]
    dist.init_process_group("gloo")
    del os.environ["WORLD_SIZE"]
    for world_size in (2, None):
        if world_size is None and rank == 1:
            dist.barrier()  # Members of a dynamic group join one at a time.
        rpc.init_rpc(f"worker{rank}", rank=rank, world_size=world_size)
        if world_size is None and rank == 0:
            dist.barrier()
        if rank == 1:
            print_line(rpc.rpc_sync("worker0", torch.add, (torch.ones(1), 2)).item())
        dist.barrier()
        rpc.shutdown()
        dist.barrier()
    """,
    )
    if has_launcher:
        lines = get_sorted_lines(run_command(UNISONO, "run", "-n", 2, script))
    else:
        lines = run_with_variables(script, port)
    assert [line for line in lines if not line.startswith("[Gloo]") and line] == ["3.0"] * 2


@pytest.mark.long
@pytest.mark.parametrize("uses_master_port", [0, 1])
def test_checkpoint_processes_form_their_own_group(tmp_path, uses_master_port):
    script = write_script(
        tmp_path,
        PRELUDE
        + """
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType
    if __name__ == "__main__":
        dist.init_process_group("gloo")
        state = {f"rank{rank}": torch.tensor([rank + 5])}
        dcp.async_save(
            state, checkpoint_id=sys.argv[1], async_checkpointer_type=AsyncCheckpointerType.PROCESS
        ).result()
        loaded = {f"rank{1 - rank}": torch.tensor([0])}
        dcp.load(loaded, checkpoint_id=sys.argv[1])
        print_line(*loaded.values())
    """,
    )
    env = {"DCP_USE_PREFIX_STORE": uses_master_port}
    result = run_command(UNISONO, "run", "-n", 2, script, tmp_path / "checkpoint", env=env)
    assert get_sorted_lines(result) == ["tensor([5])", "tensor([6])"]


def test_store_starts_on_a_build_without_libuv():
    calls = []

    def initialize(_store, host_name, port, world_size, is_master, use_libuv=True):
        if use_libuv:
            raise dist.DistStoreError("use_libuv was requested but PyTorch was built without")
        calls.append((host_name, port, world_size, is_master))

    tcp_store.wrap_constructor(initialize)(None, "localhost", 0, 2, is_master=True)
    assert calls == [("localhost", 0, 2, True)]
