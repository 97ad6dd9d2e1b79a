"""Recovery through the PyTorch API after a rank is lost."""

import os
import signal
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import support
import unisono.torch
from support import ROOT, UNISONO, each_transport, posix_only, run_ranks


def _reduce_value(value, group=None):
    tensor = torch.full((1000,), value)
    dist.all_reduce(tensor, group=group)
    return tensor[-1].item()


def _check_ddp(group=None):
    model = torch.nn.Linear(3, 1, bias=False)
    ddp_model = DistributedDataParallel(model, process_group=group)
    ddp_model(torch.full((1, 3), float(dist.get_rank(group)))).sum().backward()
    assert model.weight.grad.tolist() == [[(dist.get_world_size(group) - 1) / 2] * 3]
    # DDP's logger casts a backend registered as Gloo to Gloo's class, which crashes intermittently.
    assert (group or dist.group.WORLD)._get_backend_name() == "custom"


def _shrink_world(rank, size):
    if rank == 0:
        os._exit(1)
    with pytest.raises(dist.DistBackendError, match=r"rank 0 .* exited"):
        dist.barrier()
    world = dist.shrink_group([0], shrink_flags=dist.distributed_c10d.SHRINK_ABORT)
    assert (dist.get_rank(), dist.get_world_size()) == (rank - 1, 3)
    assert dist.get_process_group_ranks(world) == [0, 1, 2]
    _check_ddp()
    pair = dist.new_group([0, 2])
    return _reduce_value(rank, pair) if rank != 2 else None


@each_transport
def test_shrink_group_excludes_a_dead_rank_and_ddp_works_on_the_survivors(transport):
    assert run_ranks(_shrink_world, 4, transport, crashed_ranks=[0]) == [4, None, 4]


def _shrink_subgroup(rank, size):
    group = dist.new_group([1, 2, 3])
    if rank in (1, 3):
        group = dist.shrink_group([1], group)
        assert dist.get_process_group_ranks(group) == [1, 3]
        assert _reduce_value(rank, group) == 4
        _check_ddp(group)
    return _reduce_value(rank)


def test_shrink_group_excludes_a_live_member_of_a_subgroup():
    assert run_ranks(_shrink_subgroup, 4) == [6] * 4


def _run_attempts(rank, size):
    with pytest.raises(RuntimeError, match="user error"), unisono.torch.Attempt():
        raise RuntimeError("user error")
    assert unisono.torch.agree(True) and not unisono.torch.agree(rank != 1)
    totals = []
    while len(totals) < 4:
        with unisono.torch.Attempt() as attempt:
            if len(totals) == rank + 1 < 3:
                os._exit(1)
            total = _reduce_value(2**rank)
        if attempt.completed:
            totals.append(total)
    _check_ddp()
    return totals


@each_transport
def test_attempt_completes_on_all_survivors_or_on_none(transport):
    assert run_ranks(_run_attempts, 4, transport, crashed_ranks=[0, 1]) == [[15, 14, 12, 12]] * 2


def _stop_rank_two(rank, size):
    pids = [None] * size
    dist.all_gather_object(pids, os.getpid())
    group = dist.new_group(timeout=timedelta(seconds=3))
    dist.barrier()
    if rank == 2:
        os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(dist.DistBackendError, match="have continued without rank 2"):
            unisono.torch.shrink()
        return None
    # Unread data sent to the stopped rank must not exhaust the memory that the others need.
    for root in range(2):
        dist.broadcast(torch.ones(2**22), root, dist.new_group([0, 1, 2]), async_op=True)
    with pytest.raises(
        dist.DistBackendError, match=r"rank 2 \(.*\) does not answer, so it is stop"
    ):
        dist.barrier(group)
    dist.group.WORLD.abort()
    assert unisono.torch.shrink(timeout=timedelta(seconds=3)) == [0, 1]
    tensor = torch.ones(2**22)
    dist.all_reduce(tensor)
    os.kill(pids[2], signal.SIGCONT)
    return tensor.sum().item()


@posix_only
@each_transport
def test_stopped_rank_is_named_at_the_timeout_and_can_be_excluded(transport):
    assert run_ranks(_stop_rank_two, 3, transport) == [2**23, 2**23, None]


def _reconfigure_groups(rank, size, directory):
    dist.destroy_process_group()
    handle_store = dist.FileStore(str(directory / "handles"), -1)
    handle_store.set_timeout(support.TIMEOUT)
    # Rank 0 serves the TCPStore and exits below, so the handles go through a FileStore.
    port = None if rank == 0 else int(handle_store.get("port"))
    store = dist.TCPStore("127.0.0.1", port or 0, is_master=rank == 0, wait_for_workers=False)
    handle_store.set("port", str(store.port))
    dist.init_process_group(
        "unisono", store=store, rank=rank, world_size=size, enable_reconfigure=True
    )
    assert dist._supports_reconfigure()
    with pytest.raises(RuntimeError, match="until it is reconfigured"):
        dist.barrier()

    def reconfigure_group(uuid, members, container=list):
        handle_store.set(f"{uuid}/{rank}", dist._get_reconfigure_handle())
        handles = container(handle_store.get(f"{uuid}/{member}").decode() for member in members)
        dist._reconfigure(uuid, handles, timeout=support.TIMEOUT).wait()
        assert dist.get_world_size() == len(members)
        assert container is set or dist.get_rank() == members.index(rank)
        return _reduce_value(2**rank)

    assert reconfigure_group(1 + rank // 2, [[1, 0], [2, 3]][rank // 2]) == [3, 12][rank // 2]
    assert reconfigure_group(3, [0, 1, 2, 3], set) == 15
    with pytest.raises(RuntimeError, match="already used"):
        dist._reconfigure(3, [dist._get_reconfigure_handle()])
    unisono.torch.agree(True)
    if rank == 0:
        os._exit(1)
    with pytest.raises(dist.DistBackendError, match="exited"):
        dist.barrier()
    assert reconfigure_group(4, [3, 2, 1]) == 14
    _check_ddp()


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="needs torch 2.14")
@each_transport
def test_reconfigure_merges_groups_and_survives_loss_of_the_store_host(transport, tmp_path):
    run_ranks(_reconfigure_groups, 4, transport, tmp_path, crashed_ranks=[0])


def test_example_ends_with_correct_weights_on_the_survivors():
    example = [ROOT / "examples/train_resilient.py", "--steps", 30, "--kill", 0, 2]
    result = support.run_command(UNISONO, "run", "-n", 4, "--min-ranks", 2, *example)
    assert support.get_sorted_lines(result) == [
        "Rank 1, now 0 of 2: weights match",
        "Rank 3, now 1 of 2: weights match",
    ]
    assert "continuing with 3 of 4 ranks, since rank 0 (pid" in result.stderr


PARTITION_SCRIPT = """
import torch, torch.distributed as dist, unisono.torch
rank = unisono.torch.init().rank
tensor = torch.ones(int(sys.argv[1]))
dist.barrier()
print_line("ready")
try:
    while True:
        dist.all_reduce(tensor)
        if len(tensor) == 1 and rank == 1:
            dist.recv(tensor, 0)
except dist.DistBackendError as error:
    print_line(error)
try:
    print_line("left", unisono.torch.shrink())
except dist.DistBackendError as error:
    print_line(error)
"""


# Keep-alives detect a dead link only while nothing is in flight on it.
@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.long), 2**20])
def test_network_partition_is_an_error_and_only_one_side_continues(network, tmp_path, count):
    hosts = network.create_host_pair()
    script = support.write_script(tmp_path, PARTITION_SCRIPT)
    common = {"WORLD_SIZE": 2, "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": 29500}
    ranks = [
        host.start(sys.executable, script, count, env={**common, "RANK": rank})
        for rank, host in enumerate(hosts)
    ]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 2
    hosts[1].run_shell("ip link set eth0 down")
    first, second = (support.wait_for_exit(rank).stdout for rank in ranks)
    assert "on node-b) is no longer reachable" in first and first.endswith("left [0]\n")
    assert "on node-a) is no longer reachable" in second and "is in a minority" in second


@pytest.mark.long
@posix_only
def test_launcher_names_a_stopped_rank_that_outlives_the_others(tmp_path):
    source = (
        "if os.environ['RANK'] == '1': print_line(os.getpid()); "
        "os.kill(os.getpid(), int(sys.argv[1]))"
    )
    script = support.write_script(tmp_path, source)
    job = support.start_process(
        UNISONO, "run", "-n", 2, "--min-ranks", 1, script, signal.SIGSTOP.value
    )
    pid = int(job.stdout.readline())
    assert f"rank 1 (pid {pid} on " in (line := job.stderr.readline()) and "still running" in line
    os.kill(pid, signal.SIGKILL)
    support.wait_for_exit(job)
