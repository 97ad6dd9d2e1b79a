"""torch.distributed's coalesced, functional and sparse collectives, and group split and merge."""

import functools
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.testing import assert_close

from support import run_ranks


def make_ramp(rank, count=6, dtype=torch.float32):
    return (torch.arange(count) * (rank + 1) + rank).to(dtype)


def _check_collective_variants(rank, size):
    world, ramps = dist.group.WORLD, [make_ramp(r) for r in range(size)]
    total = sum(ramps)

    tensors = [make_ramp(rank), make_ramp(rank)[::2]]
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    assert_close(tensors, [total, total[::2]])

    blocks = [[torch.empty(6), torch.empty(2)] for _ in range(size)]
    world.allgather_coalesced(blocks, [make_ramp(rank), make_ramp(rank, 2)]).wait()
    assert_close(blocks, [[make_ramp(r), make_ramp(r, 2)] for r in range(size)])

    if hasattr(dist, "gather_single"):
        output = torch.zeros(6 * size)
        dist.gather_single(make_ramp(rank), output if rank == 1 else None, dst=1)
        assert_close(output, torch.cat(ramps) * (rank == 1))

    shard = slice(2 * rank, 2 * rank + 2)
    assert_close(functional.all_reduce(make_ramp(rank), "avg", world).wait(), total / size)
    assert_close(functional.all_gather_tensor(make_ramp(rank), 0, world).wait(), torch.cat(ramps))
    assert_close(
        functional.reduce_scatter_tensor(make_ramp(rank), "sum", 0, world).wait(), total[shard]
    )
    exchanged = functional.all_to_all_single(make_ramp(rank), None, None, world).wait()
    assert_close(exchanged, torch.cat([ramp[shard] for ramp in ramps]))

    objects = [{"from": rank}, "x" * 100_000]
    dist.broadcast_object_list(objects, 2)
    assert objects == [{"from": 2}, "x" * 100_000]
    gathered, scattered = [None] * size, [None]
    dist.gather_object([rank] * rank, gathered if rank == 0 else None)
    dist.scatter_object_list(scattered, gathered)
    assert scattered == [[rank] * rank]
    if rank == 0:
        dist.send_object_list([{1, 2}], 1)
    elif rank == 1:
        dist.recv_object_list(scattered, 0)
        assert scattered == [{1, 2}]

    image = (torch.arange(24.0) + rank).view(1, 2, 3, 4)
    image = image.contiguous(memory_format=torch.channels_last) if rank == 1 else image
    dist.all_reduce(image)
    assert_close(image, (3 * torch.arange(24.0) + 3).view(1, 2, 3, 4))


def test_coalesced_functional_and_object_collectives_give_correct_results():
    run_ranks(_check_collective_variants, 3)


def _check_sparse_all_reduce(rank, size):
    def make_dense(r):  # Rank 0 has no entries at all.
        generator = torch.Generator().manual_seed(r)
        return torch.rand(9, 4, generator=generator).round() * (torch.arange(9) % 3 < r)[:, None]

    for sparse_dims in (1, 2):
        tensor = make_dense(rank).to_sparse(sparse_dims)
        (result,) = dist.all_reduce(tensor, async_op=True).get_future().wait()
        for reduced in (tensor, result):
            assert_close(reduced.to_dense(), sum(map(make_dense, range(size))))
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.complex64, torch.bool):
        generator = torch.Generator().manual_seed(0)
        for shape, sparse_dims in (((400, 8), 1), ((30, 20, 2), 2), ((900,), 1)):
            parts = torch.rand(size, *shape, generator=generator).sub(0.2).relu().to(dtype)
            entries = parts[rank].to_sparse(sparse_dims)
            dist.all_reduce(entries)
            assert_close(entries.to_dense(), functools.reduce(torch.add, parts), rtol=0, atol=0)
            indices, values = entries.indices(), entries.values()
            torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=True, check_invariants=True
            )
    with pytest.raises(RuntimeError, match="another shape"):
        dist.all_reduce(torch.ones(2 + rank).to_sparse())


def test_sparse_all_reduce_equals_the_dense_sum_in_rank_order():
    run_ranks(_check_sparse_all_reduce, 3)


def _check_monitored_barrier(rank, size):
    def run_barrier(seconds):
        dist.monitored_barrier(timeout=timedelta(seconds=seconds), wait_all_ranks=True)

    run_barrier(60)
    if rank in (0, 2):
        message = "Rank 2 successfully reached" if rank else "Ranks 1, 3 failed to pass"
        with pytest.raises(RuntimeError, match=message):
            run_barrier(2)
    dist.barrier()


def test_monitored_barrier_names_missing_ranks_and_the_group_stays_usable():
    run_ranks(_check_monitored_barrier, 4)


def _split_and_merge_groups(rank, size):
    half = dist.group.WORLD.split_group([rank % 2, rank % 2 + 2], group_name=f"half{rank % 2}")
    tensor = torch.tensor([10**rank])
    half.allreduce([tensor]).wait()
    assert tensor.item() == (1010 if rank % 2 else 101)

    store = dist.PrefixStore("merge", dist.distributed_c10d._get_default_store())
    merged = half.merge_remote_group(store, size, timedelta(seconds=60), "whole")
    merged.allreduce([tensor]).wait()
    assert (merged.size(), tensor.item()) == (4, 2222)
    dist.barrier()

    if rank == 0:
        options = dist.AllreduceOptions()
        options.timeout = timedelta(milliseconds=100)
        with pytest.raises(dist.DistBackendError, match=r"timed out after 0\.1 s"):
            merged.allreduce([tensor], options).wait()
    dist.barrier()


def test_groups_split_and_merge_and_per_call_timeouts_apply():
    run_ranks(_split_and_merge_groups, 4)


def _check_callback_order(rank, size):
    def reduce_again(previous):
        time.sleep(0.003 * rank)
        return dist.all_reduce(previous.value()[0] + 1, async_op=True).get_future().wait()[0]

    futures = []
    for index in range(20):  # Equal shapes, so only the values would reveal a reordering.
        time.sleep(0.002 * ((index + rank) % 3))
        work = dist.all_reduce(torch.tensor([100.0 * index]), async_op=True)
        futures.append(work.get_future().then(reduce_again))
    assert [future.wait().item() for future in futures] == [400 * n + 2 for n in range(20)]


def test_collectives_from_callbacks_have_the_same_order_on_all_ranks():
    run_ranks(_check_callback_order, 2)


def _wait_for_another_group(rank, size):
    other_group = dist.new_group()
    time.sleep(0.1 * rank)  # Rank 1 finds the other group's future done, and rank 0 does not.

    def reduce_again(previous):
        other_future.wait()
        return dist.all_reduce(previous.value()[0] + 1, async_op=True).get_future().wait()[0]

    if rank == 0:
        other_future = dist.barrier(other_group, async_op=True).get_future()
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(reduce_again)
    else:
        work = dist.all_reduce(torch.ones(1), async_op=True)
        time.sleep(0.2)
        other_future = dist.barrier(other_group, async_op=True).get_future()
        other_future.wait()
        future = work.get_future().then(reduce_again)
    later = torch.full((1,), 100.0)
    dist.all_reduce(later)
    assert (future.wait().item(), later.item()) == (6, 200)


def test_a_callback_keeps_its_position_while_it_waits_for_another_group():
    run_ranks(_wait_for_another_group, 2)


def _reduce_from_threads(rank, size):
    def reduce_tensors(ranks, group):
        for count in range(1, 100_000, 3001):
            tensor = make_ramp(rank, count)
            dist.all_reduce(tensor, group=group)
            results.append(torch.equal(tensor, sum(make_ramp(r, count) for r in ranks)))

    results, groups = [], [(entry, dist.new_group(entry)) for entry in ([0, 1], [1, 2], [0, 1, 2])]
    threads = [
        threading.Thread(target=reduce_tensors, args=entry) for entry in groups if rank in entry[0]
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 34 * len(threads)


def test_threads_use_overlapping_groups():
    run_ranks(_reduce_from_threads, 3)


def _use_huge_timeouts(rank, size):
    for timeout in (timedelta(days=365 * 400), timedelta.max):
        group = dist.new_group(timeout=timeout)
        backend = group._get_backend(torch.device("cpu"))
        time.sleep(0.2 * rank)  # An overflowed deadline would expire on rank 0.
        group.monitored_barrier(timeout, wait_all_ranks=True)
        time.sleep(0.2 * rank)
        assert dist.barrier(group, async_op=True).wait(timeout)
        assert backend.agree(True, timeout, False)


def test_huge_timeouts_do_not_overflow():
    run_ranks(_use_huge_timeouts, 2)
