"""Shared buffers, and coalesced collectives."""

import gc
import math
import os
import random
import re
import resource
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import unisono.torch
from support import each_transport, linux_only, run_ranks
from unisono.torch import _training_memory


def _make_values(rank, *shape, dtype=torch.float32):
    return torch.randint(9, shape, generator=torch.Generator().manual_seed(rank)).to(dtype)


def _is_shared(tensor):
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if "/unisono-" in line]
    return any(int(low, 16) <= tensor.data_ptr() < int(high, 16) for low, high in ranges)


def _reduce_shared_tensors(rank, size):
    for sharing_ranks in (range(size), [0], []):
        allocate = unisono.torch.empty if rank in sharing_ranks else torch.empty
        tensor = allocate(300, 301, dtype=torch.bfloat16).copy_(_make_values(rank, 300, 301))
        dist.all_reduce(tensor)
        assert tensor.equal(sum(_make_values(r, 300, 301) for r in range(size)).bfloat16())
    assert unisono.torch.empty((2, 0)).shape == (2, 0)
    retained = unisono.torch.empty(100_000).fill_(1)
    dist.destroy_process_group()
    return retained.sum().item(), _is_shared(retained)


@linux_only
@each_transport
def test_shared_tensors_mix_with_private_ones_and_outlive_the_group(transport):
    assert run_ranks(_reduce_shared_tensors, 3, transport) == [(100_000, transport == "shm")] * 3


def _train_with_shared_buffers(rank, size):
    os.environ["DDP_DISABLE_COMM_MEM"] = "0"
    inputs = [_make_values(r, 4, 200) for r in range(size)]
    layers = [torch.nn.Linear(200, 200, bias=False) for _ in range(2)]
    mesh = dist.init_device_mesh("cpu", (size,))
    fully_shard(layers[0], mesh=mesh).set_allocate_memory_from_process_group_for_comm(True)
    ddp_model = DistributedDataParallel(layers[1], gradient_as_bucket_view=True)
    for _ in range(2):
        for model in (layers[0], ddp_model):
            model(inputs[rank]).sum().backward()
    expected = (2 * torch.cat(inputs).sum(0) / size).expand(200, 200)
    torch.testing.assert_close(layers[0].weight.grad.full_tensor(), expected)
    torch.testing.assert_close(layers[1].weight.grad, expected)
    return _is_shared(layers[1].weight.grad)


@linux_only
def test_fsdp2_and_ddp_allocate_buffers_from_the_backend():
    assert run_ranks(_train_with_shared_buffers, 2) == [True] * 2


def _record_ddp_buckets(rank, size, **options):
    """Returns whether the bucket of each of three steps was shared."""
    inputs = [_make_values(r, 4, 200) for r in range(size)]
    layer = torch.nn.Linear(200, 200, bias=False)
    model, results = DistributedDataParallel(layer, **options), []

    def record_bucket(_state, bucket):
        results.append(_is_shared(bucket.buffer()))
        return default_hooks.allreduce_hook(None, bucket)

    model.register_comm_hook(None, record_bucket)
    for _ in range(3):
        model(inputs[rank]).sum().backward()
    expected = (3 * torch.cat(inputs).sum(0) / size).expand(200, 200)
    torch.testing.assert_close(layer.weight.grad, expected)
    assert not _is_shared(layer.weight.grad)
    return results


def _record_fsdp2_buffers(rank, size):
    """Returns whether the input of each collective of the second step was shared."""
    inputs = [_make_values(r, 4, 200) for r in range(size)]
    layer, results = torch.nn.Linear(200, 1400, bias=False), []
    fully_shard(layer, mesh=dist.init_device_mesh("cpu", (size,)))
    layer(inputs[rank]).sum().backward()
    start_call = unisono.torch.Backend._start_call

    def record_call(self, title, function, args, input_index):
        results.append(_is_shared(args[input_index]))
        return start_call(self, title, function, args, input_index)

    with mock.patch.object(unisono.torch.Backend, "_start_call", record_call):
        layer.zero_grad()
        layer(inputs[rank]).sum().backward()
    expected = (torch.cat(inputs).sum(0) / size).expand(1400, 200)
    torch.testing.assert_close(layer.weight.grad.full_tensor(), expected)
    assert not _is_shared(layer.weight.grad.to_local())
    return results


def _check_default_sharing(rank, size):
    assert _record_ddp_buckets(rank, size) == [True] * 3
    assert _record_ddp_buckets(rank, size, find_unused_parameters=True) == [True] * 3
    assert _record_ddp_buckets(rank, size, gradient_as_bucket_view=True) == [False] * 3
    assert set(_record_fsdp2_buffers(rank, size)) == {True}
    # One rank has too little shared memory.
    with mock.patch.object(_training_memory, "_get_budget_bytes", lambda _count: rank << 30):
        assert _record_ddp_buckets(rank, size) == [rank != 0] * 3
    os.environ["DDP_DISABLE_COMM_MEM"] = "1"
    assert _record_ddp_buckets(rank, size) == [False] * 3
    gc.collect()
    assert not _training_memory._shared_sizes


@linux_only
def test_only_temporary_training_buffers_are_shared_by_default():
    run_ranks(_check_default_sharing, 2)


def _run_coalesced_collectives(rank, size):
    counts = [3, 0, 5, 1, 70_000, 2, 2, *range(4000, 4040)]
    dtypes = [torch.int64 if i == 3 else torch.float32 for i in range(len(counts))]

    def make_tensors(seed, block_count):
        tensors = [
            _make_values(seed + n, block_count * n, dtype=t)
            for n, t in zip(counts, dtypes, strict=True)
        ]
        # Each rank makes different tensors non-contiguous.
        return [t.repeat_interleave(2)[::2] if rank == len(t) % size else t for t in tensors]

    sums = [sum(terms) for terms in zip(*(make_tensors(r, size) for r in range(size)), strict=True)]
    shards, gathered, reduced = make_tensors(9, 1), make_tensors(9, size), make_tensors(rank, size)
    with dist._coalescing_manager():
        for shard, buffer in zip(shards, reduced, strict=True):
            dist.reduce_scatter_tensor(shard, buffer)
    with dist._coalescing_manager(async_ops=True) as manager:
        for shard, buffer in zip(shards, gathered, strict=True):
            dist.all_gather_into_tensor(buffer, shard)
    manager.wait()
    with dist._coalescing_manager():
        for tensor in reduced[4:]:
            dist.all_reduce(tensor)
    assert all(map(torch.equal, gathered, sums)) and all(map(torch.equal, reduced[4:], sums[4:]))

    # Two small tensors are fused into one call, but each size must still match across ranks.
    with pytest.raises(dist.DistBackendError, match="different calls"), dist._coalescing_manager():
        for count in [2, 3] if rank == 0 else [3, 2]:
            dist.all_reduce(torch.ones(count))


@each_transport
def test_coalesced_tensors_are_fused_into_one_call(transport):
    run_ranks(_run_coalesced_collectives, 3, transport)


def _get_madv_hugepage_kib():
    mappings = re.findall(
        r"^Size: +(\d+).*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    return sum(int(size) for size, flags in mappings if "hg" in flags.split())


def _reduce_large_view(rank, size):
    buffer, output = torch.full((10 << 20, 2), rank + 1.0), torch.empty(10 << 20)
    before = _get_madv_hugepage_kib()
    dist.all_to_all_single(output, buffer[:, 0])
    growth_kib = _get_madv_hugepage_kib() - before
    assert output.view(2, -1).equal(torch.tensor([[1.0], [2.0]]).expand(2, 5 << 20))
    return growth_kib


@pytest.mark.skipif(not os.path.isdir("/sys/kernel/mm/transparent_hugepage"), reason="needs THP")
def test_staging_buffer_of_a_large_view_requests_huge_pages():
    assert min(run_ranks(_reduce_large_view, 2)) > 39 << 10


def _reduce_view_with_random_layout(rank, seed):
    generator = random.Random(seed)
    dtype = generator.choice([torch.uint8, torch.int16, torch.float64])
    shape = [generator.choice([1, 3, 17, 41]) for _ in range(3)]
    shape.insert(generator.randrange(4), 14_000_000 // dtype.itemsize // math.prod(shape))
    values = _make_values(0, *shape, dtype=dtype)
    axes = random.Random(2 * seed + rank).sample(range(4), 4)
    view = torch.empty_permuted(shape, axes, dtype=dtype).copy_(values).add_(rank)
    dist.all_reduce(view)
    assert view.equal(2 * values + 1), seed


def _use_views_of_several_segments(rank, size):
    # Segments begin and end within rows. Rank 1 has a contiguous tensor, in a shared buffer.
    shape = (3, 2_001, 4_603)
    rows = torch.arange(shape[0] * shape[1], dtype=torch.float32).view(*shape[:2], 1)
    columns = torch.arange(shape[2], dtype=torch.float32) * 64
    tensor = unisono.torch.empty(shape) if rank == 1 else torch.empty(3, 4_603, 2_002)[..., 1:].mT
    torch.add(rows * (rank + 1), columns, out=tensor)
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def assert_multiples(row_factor, column_factor):
        for part, part_rows in zip(tensor.split(50, 1), rows.split(50, 1), strict=True):
            assert part.equal(part_rows * row_factor + columns * column_factor)

    dist.reduce(tensor, 0)
    assert_multiples(*((3, 2) if rank == 0 else (2, 1)))
    dist.all_reduce(tensor, async_op=True).wait()
    assert_multiples(5, 3)
    for root in range(size):
        if rank != root:
            tensor.zero_()
        dist.broadcast(tensor, root)
        assert_multiples(5, 3)
    growth_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak_kib
    for seed in range(8):
        _reduce_view_with_random_layout(rank, seed)
    with pytest.raises(RuntimeError, match=str(3 * 2_000 * 4_603)):
        dist.all_reduce(tensor[:, 1 - rank :])
    return growth_kib


@linux_only
@each_transport
def test_a_large_view_is_copied_in_segments(transport):
    # The view has 105 MiB.
    assert max(run_ranks(_use_views_of_several_segments, 2, transport)) < 70 << 10
