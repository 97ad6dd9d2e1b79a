"""Groups at a tcp:// address of their own, with ranks outside the job or without Unisono."""

import sys

import pytest
import torch

from ports import reserve_port
from support import UNISONO, get_sorted_lines, start_process, wait_for_exit, write_script

port = pytest.fixture(reserve_port, name="port")

ENVIRONMENTS = {
    "replacing": {"UNISONO_REPLACE": 1},
    "plain": {"TORCH_DEVICE_BACKEND_AUTOLOAD": 0},
}

# Arguments: the function that creates the group, its URL, the rank and the size. Under the launcher
# only rank 0 joins the group. Gloo groups are destroyed, since a Gloo thread that frees a tensor
# while the interpreter finalizes aborts the process.
SCRIPT = """
    from datetime import timedelta
    import torch, torch.distributed as dist
    from torch.distributed import distributed_c10d as c10d
    method, url, rank, size = *sys.argv[1:3], *map(int, sys.argv[3:])
    timeout = timedelta(seconds=100)
    def use_group(group):
        total = torch.tensor([rank + 1])
        group.allreduce([total]).wait()
        backend_name = type(group._get_backend(torch.device("cpu"))).__name__
        print_line("total", total.item(), "Gloo" if "Gloo" in backend_name else "Unisono")
        group.barrier().wait()
        return "Gloo" in backend_name
    def join_group():
        if method == "init_process_group":
            dist.init_process_group("gloo", url, timeout, size, rank)
            use_group(dist.group.WORLD)
            if use_group(dist.new_group()):
                dist.destroy_process_group()
            return
        store, _, _ = next(dist.rendezvous(url, rank, size, timeout=timeout))
        group, _ = c10d._new_process_group_helper(size, rank, [], "gloo", store, "side",
                                                  timeout=timeout)
        if use_group(group):
            c10d._world.pg_group_ranks[group] = {}
            dist.destroy_process_group(group)
    has_world = "RANK" in os.environ and method == "rendezvous"
    if has_world:
        dist.init_process_group("gloo")
    if os.environ.get("RANK", "0") == "0":
        join_group()
    if has_world:
        dist.barrier()
"""


@pytest.fixture
def start_member(tmp_path, port):
    script, processes = write_script(tmp_path, SCRIPT), []

    def start_member_process(kind, method, rank, size=2, env=None):
        launchers = {
            "job": [UNISONO, "run", "-n", 2],
            "job without replacement": [UNISONO, "run", "--no-replace", "-n", 2],
        }
        command = [*launchers.get(kind, [sys.executable]), script, method]
        env = ENVIRONMENTS.get(kind, {}) | (env or {})
        processes.append(start_process(*command, f"tcp://127.0.0.1:{port}", rank, size, env=env))
        return processes[-1]

    yield start_member_process
    for process in processes:
        process.kill()


def read_totals(process):
    return {line for line in get_sorted_lines(wait_for_exit(process)) if line.startswith("total")}


@pytest.mark.parametrize("method", ["rendezvous", "init_process_group"])
@pytest.mark.parametrize(
    ("kinds", "expected_backend"),
    [
        (["job", "replacing"], "Unisono"),
        (["job", "plain", "replacing"], "Gloo"),
        (["plain", "job"], "Gloo"),
        (["replacing", "job without replacement"], "Gloo"),
        pytest.param(["job without replacement", "plain"], "Gloo", marks=pytest.mark.long),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_group_is_independent_of_the_job(start_member, method, kinds, expected_backend):
    size = len(kinds)
    for process in [start_member(kind, method, rank, size) for rank, kind in enumerate(kinds)]:
        assert read_totals(process) == {f"total {size * (size + 1) // 2} {expected_backend}"}


def test_token_excludes_ranks_that_cannot_authenticate(tmp_path, port):
    script = write_script(
        tmp_path,
        """
        from datetime import timedelta
        import torch.distributed as dist
        def initialize(seconds):
            try:
                dist.init_process_group("gloo", sys.argv[1], timedelta(seconds=seconds), 2, 0)
            except dist.DistStoreError as error:
                print_line(error)
        initialize(0.1)  # Starts the store.
        client = dist.TCPStore("127.0.0.1", int(sys.argv[1].rpartition(":")[2]), 2)
        initialize(0.5)
        print_line(client.list_keys())
        """,
    )
    env = {"UNISONO_REPLACE": 1, "UNISONO_TOKEN": "secret"}
    process = start_process(sys.executable, script, f"tcp://127.0.0.1:{port}", env=env)
    first_error, second_error, keys = wait_for_exit(process).stdout.splitlines()
    assert "TCPStore client" not in first_error and "has a TCPStore client" in second_error
    assert keys == "[]"


def test_encryption_forbids_the_fallback_to_gloo(start_member):
    start_member("plain", "rendezvous", 0)
    process = start_member("replacing", "rendezvous", 1, env={"UNISONO_ENCRYPT": 1})
    assert "UNISONO_ENCRYPT is 1, but a rank" in wait_for_exit(process, 1).stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would be part of the default backend")
def test_default_backend_needs_no_vote_from_a_plain_rank(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch, torch.distributed as dist
        rank = int(sys.argv[2])
        dist.init_process_group(store=dist.FileStore(sys.argv[1], 2), rank=rank, world_size=2)
        total = torch.tensor([rank + 1])
        dist.all_reduce(total)
        print_line("total", total.item())
        dist.destroy_process_group()
        """,
    )
    command = [sys.executable, script, tmp_path / "store"]
    ranks = [start_process(*command, n, env=env) for n, env in enumerate(ENVIRONMENTS.values())]
    assert [read_totals(process) for process in ranks] == [{"total 3"}] * 2


def test_torch_rendezvous_can_follow_an_array_group_at_the_same_url(tmp_path, port):
    script = write_script(
        tmp_path,
        """
        import torch, torch.distributed as dist, unisono, unisono.torch
        url, rank = sys.argv[1], int(sys.argv[2])
        group = unisono.Group(url, rank=rank, size=2)
        for initialize in (
            lambda: unisono.torch.init(url, rank=rank, world_size=2),
            lambda: dist.init_process_group("gloo", url, rank=rank, world_size=2),
            lambda: dist.init_process_group(
                "gloo", store=next(dist.rendezvous(url, rank, 2))[0], rank=rank, world_size=2
            ),
        ):
            initialize()
            total = torch.tensor([rank + 1])
            dist.all_reduce(total)
            print_line(total.item())
            dist.destroy_process_group()
            group.barrier()
        """,
    )
    command = [sys.executable, script, f"tcp://127.0.0.1:{port}"]
    for process in [start_process(*command, n, env={"UNISONO_REPLACE": 1}) for n in range(2)]:
        assert wait_for_exit(process).stdout == "3\n3\n3\n"
