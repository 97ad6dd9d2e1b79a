"""torch.distributed's operations, each against the same computation in one process."""

import functools
import math
import random

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.distributed import ReduceOp
from torch.testing import assert_close

from support import each_transport, run_ranks, wait_until

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
OTHERS = [torch.bool, torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.float8_e5m2]

all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def make_data(seed, *shape, dtype=torch.float32):
    """Returns small integers, whose sums and products are exact in every type but float8."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randint(0, 4, shape, generator=generator)
    if dtype.is_complex:
        return (values + 1j * torch.randint(0, 4, shape, generator=generator)).to(dtype)
    return (values - int(dtype.is_signed)).to(dtype)


def assert_equal(actual, expected):
    assert actual.shape == expected.shape and actual.dtype == expected.dtype
    assert actual.tolist() == expected.tolist()


def get_reference_reductions(dtype):
    if dtype.is_complex:
        return {ReduceOp.SUM: lambda x: x.sum(0)}
    table = {
        ReduceOp.SUM: lambda x: x.sum(0),
        ReduceOp.PRODUCT: lambda x: x.prod(0),
        ReduceOp.MIN: lambda x: x.amin(0),
        ReduceOp.MAX: lambda x: x.amax(0),
    }
    if dtype.is_floating_point:
        return table | {ReduceOp.AVG: lambda x: x.sum(0) / len(x)}
    table[ReduceOp.BAND] = functools.partial(functools.reduce, torch.bitwise_and)
    table[ReduceOp.BOR] = functools.partial(functools.reduce, torch.bitwise_or)
    table[ReduceOp.BXOR] = functools.partial(functools.reduce, torch.bitwise_xor)
    if dtype != torch.bool:
        table[ReduceOp.AVG] = lambda x: x.sum(0).div(len(x), rounding_mode="trunc")
    return table


def _check_reductions(rank, size):
    for dtype in FLOATS + INTEGERS + UNSIGNED + OTHERS:
        inputs = [make_data(r, size, 5, dtype=dtype) for r in range(size)]
        wide_dtype = (
            dtype if dtype.is_complex else torch.double if dtype.is_floating_point else torch.long
        )
        for op, reference in get_reference_reductions(dtype).items():
            expected = reference(torch.stack([x.to(wide_dtype) for x in inputs])).to(dtype)
            tensor = inputs[rank].clone()
            dist.all_reduce(tensor, op)
            assert_equal(tensor, expected)

            tensor = inputs[rank].clone()
            dist.reduce(tensor, size - 1, op)
            assert_equal(tensor, expected if rank == size - 1 else inputs[rank])

            block = torch.empty(5, dtype=dtype)
            dist.reduce_scatter(block, list(inputs[rank]), op)
            assert_equal(block, expected[rank])
            tensor = inputs[rank].clone()
            reduce_scatter_single(tensor[rank], tensor.view(-1), op, async_op=True).wait()
            assert_equal(tensor[rank], expected[rank])

    for factor in (rank + 0.5, torch.tensor([rank + 0.5])):
        tensor = make_data(rank, 9)
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(factor))
        assert_equal(tensor, sum(make_data(r, 9) * (r + 0.5) for r in range(size)))


def _check_data_movement(rank, size):
    root = size // 2
    for dtype in FLOATS + INTEGERS + UNSIGNED + OTHERS:
        inputs = [make_data(r, size, 7, dtype=dtype) for r in range(size)]
        local, make_zeros = inputs[rank], functools.partial(torch.zeros, dtype=dtype)

        tensor = local.clone()
        dist.broadcast(tensor, root)
        assert_equal(tensor, inputs[root])

        output = make_zeros(size, size, 7)
        all_gather_single(output, local)
        assert_equal(output, torch.stack(inputs))
        output = make_zeros(size, size, 7)
        dist.all_gather(list(output), local)
        assert_equal(output, torch.stack(inputs))
        output = make_zeros(size, size, 7)
        dist.gather(local, list(output) if rank == root else None, root)
        assert_equal(output, torch.stack(inputs) if rank == root else make_zeros(size, size, 7))

        block = make_zeros(7)
        dist.scatter(block, list(local) if rank == root else None, root)
        assert_equal(block, inputs[root][rank])

        tensor = make_zeros(size, 7)
        dist.all_to_all_single(tensor, local)
        assert_equal(tensor, torch.stack(inputs)[:, rank])
        tensor = make_zeros(size, 7)
        dist.all_to_all(list(tensor), list(local))
        assert_equal(tensor, torch.stack(inputs)[:, rank])


def _check_uneven_sizes(rank, size):
    def make_block(source, destination):
        return make_data(10 * source + destination, (source + 2 * destination) % 4, 3)

    blocks = [torch.empty_like(make_block(r, 0)) for r in range(size)]
    dist.all_gather(blocks, make_block(rank, 0))
    assert_close(blocks, [make_block(r, 0) for r in range(size)])

    local = torch.empty(rank, 2)
    dist.reduce_scatter(local, [make_data(rank + r, r, 2) for r in range(size)])
    assert_equal(local, sum(make_data(r + rank, rank, 2) for r in range(size)))

    sent, expected = (
        [make_block(rank, r) for r in range(size)],
        [make_block(r, rank) for r in range(size)],
    )
    blocks = [torch.empty_like(block) for block in expected]
    dist.all_to_all(blocks, sent)
    assert_close(blocks, expected)
    output = torch.empty_like(torch.cat(expected))
    dist.all_to_all_single(output, torch.cat(sent), [*map(len, expected)], [*map(len, sent)])
    assert_equal(output, torch.cat(expected))

    objects = [None] * size
    dist.all_gather_object(objects, {"rank": "x" * rank})
    assert objects == [{"rank": "x" * r} for r in range(size)]


def _check_all_operations(rank, size):
    _check_reductions(rank, size)
    _check_data_movement(rank, size)
    _check_uneven_sizes(rank, size)


@each_transport
@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_every_operation_dtype_and_reduction_matches_the_reference(size, transport):
    run_ranks(_check_all_operations, size, transport)


def _check_strided_layouts(rank, size):
    views = [
        lambda base: base[:4, :6],
        lambda base: base[1:7, 2:6].t(),
        lambda base: base[::2, ::2][:4, :6],
        lambda base: base.view(-1)[5:29].view(4, 6),
    ]
    for seed in range(40):
        rank_views = [random.Random(seed * 9 + r).choice(views) for r in range(size)]
        bases = [torch.arange(96.0).view(8, 12) * (r + 1) + seed for r in range(size)]
        inputs = [view(base).clone() for view, base in zip(rank_views, bases, strict=True)]
        base, expected = bases[rank], bases[rank].clone()
        view, expected_view = rank_views[rank](base), rank_views[rank](expected)
        if seed % 4 == 0:
            # The second call must see what the first has written.
            dist.all_reduce(view, async_op=True)
            dist.all_reduce(view, async_op=True).wait()
            expected_view.copy_(size * sum(inputs))
        elif seed % 4 == 1:
            dist.broadcast(view, 1)
            expected_view.copy_(inputs[1])
        elif seed % 4 == 2:
            dist.all_gather(list(view[:size]), view[3])
            expected_view[:size] = torch.stack([tensor[3] for tensor in inputs])
        else:
            send_work = dist.isend(view[:2], (rank + 1) % size)
            dist.recv(view[2:], (rank - 1) % size)
            send_work.wait()
            expected_view[2:] = inputs[(rank - 1) % size][:2]
        assert_equal(base, expected)

    scalar, empty_tensor = torch.tensor(rank + 1.0, requires_grad=True), torch.empty(0, 3)
    dist.all_reduce(scalar)
    dist.all_reduce(empty_tensor)
    assert scalar.item() == size * (size + 1) / 2
    dist.all_gather([scalar.detach()] * size, torch.tensor(10.0 + rank))
    assert scalar.item() == 9 + size


def _check_permuted_layouts(rank, size):
    shapes = st.lists(st.sampled_from([1, 3, 17, 32, 131, 530]), min_size=1, max_size=3)

    @settings(
        max_examples=80, derandomize=True, deadline=None, database=None, phases=[Phase.generate]
    )
    @given(shapes.filter(lambda shape: math.prod(shape) <= 131**3), st.data())
    def check_layout(shape, draws):
        dtype = draws.draw(st.sampled_from([torch.int8, torch.int16, torch.float32, torch.int64]))
        order = [draws.draw(st.permutations(range(len(shape)))) for _ in range(size)][rank]
        padded = torch.full([shape[d] + 2 for d in order], 9, dtype=dtype)
        view = padded[(slice(1, -1),) * len(shape)].permute(
            [order.index(d) for d in range(len(shape))]
        )
        view.copy_(make_data(rank, *shape, dtype=dtype))
        dist.all_reduce(view)
        assert torch.equal(view, sum(make_data(r, *shape, dtype=dtype) for r in range(size)))
        assert (padded == 9).sum() == padded.numel() - view.numel()

    check_layout()


def test_ranks_may_use_different_dimension_orders():
    run_ranks(_check_permuted_layouts, 2)


def _check_staging_buffer_reuse(rank, size):
    for widths in ([400, 300, 500], [500, 500, 300, 400], [300, 600]):
        views = [torch.full([width, 300], 1.0 * i + rank).t() for i, width in enumerate(widths)]
        packed = [torch.full([2000], 1.0 * i + rank) for i in range(40)]
        works = [dist.all_reduce(view, async_op=True) for view in views]
        dist.group.WORLD.allreduce_coalesced(packed).wait()
        for work in works:
            work.wait()
        for tensors in (views, packed):
            assert all((tensor == 2 * i + 1).all() for i, tensor in enumerate(tensors))


def test_calls_that_reuse_staging_buffers_do_not_interfere():
    run_ranks(_check_staging_buffer_reuse, 2)


def test_strided_views_give_correct_values_and_preserve_the_gaps():
    run_ranks(_check_strided_layouts, 3)


def _check_point_to_point(rank, size):
    if rank == 0:
        tensor = torch.empty(100_000)
        senders = set()
        for _ in range(size - 1):
            sender = dist.recv(tensor, tag=5)
            assert_equal(tensor, make_data(sender, 100_000))
            senders.add(sender)
        assert senders == set(range(1, size))
    else:
        dist.isend(make_data(rank, 100_000), 0, tag=5)  # Drops the work and the tensor.

    received = torch.empty(3)
    receive_work = dist.irecv(received, (rank - 1) % size)
    dist.send(make_data(rank, 3), (rank + 1) % size)
    wait_until(receive_work.is_completed)
    assert_equal(receive_work.get_future().wait()[0], make_data((rank - 1) % size, 3))

    works = dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, make_data(77, 3), rank), dist.P2POp(dist.irecv, received, rank)]
    )
    for work in works:
        work.wait()
    assert_equal(received, make_data(77, 3))


@each_transport
def test_send_and_receive_deliver_the_data(transport):
    run_ranks(_check_point_to_point, 3, transport)


def _check_futures(rank, size):
    def reduce_again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    tensor = torch.full((50_000,), float(rank + 1))
    chained = dist.all_reduce(tensor, async_op=True).get_future().then(reduce_again)
    assert chained.wait().unique().item() == 6
    work = dist.barrier(async_op=True)
    future = work.get_future()
    work.wait()
    assert future.done() and future.value() == []

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(tensor)
        dist.broadcast(tensor, 0, async_op=True).wait()
    assert {"unisono:all_reduce", "unisono:broadcast"} <= {event.name for event in profile.events()}


def test_futures_chain_and_operations_appear_in_the_profiler():
    run_ranks(_check_futures, 2)


def _check_subgroups(rank, size):
    for ranks in ([0, 2], [1, 2, 3], [3], [0, 2]):
        group = dist.new_group(ranks)
        if rank in ranks:
            tensor = torch.tensor([10**rank])
            dist.all_reduce(tensor, group=group)
            assert tensor.item() == sum(10**r for r in ranks)
            tensor = torch.tensor([rank])
            dist.broadcast(tensor, ranks[-1], group=group)
            assert tensor.item() == ranks[-1]
            dist.destroy_process_group(group)
    dist.barrier()
    dist.destroy_process_group()


@each_transport
def test_subgroup_collectives_include_only_their_members(transport):
    run_ranks(_check_subgroups, 4, transport)


def _check_invalid_arguments(rank, size):
    tensor = torch.arange(4.0)
    world = dist.group.WORLD
    for message, call in {
        "invalid root rank 5": lambda: world.broadcast(tensor, 5),
        "bit_xor is not defined for float32": lambda: dist.all_reduce(tensor, ReduceOp.BXOR),
        "average is not defined for bool": lambda: dist.all_reduce(tensor > 1, ReduceOp.AVG),
        "input has 3 elements": lambda: all_gather_single(tensor, torch.ones(3)),
        "one dtype": lambda: all_gather_single(tensor, torch.ones(2, dtype=torch.int32)),
        "do not add up": lambda: dist.all_to_all_single(tensor, torch.ones(4), [1, 2], [2, 2]),
        "single memory location": lambda: dist.all_reduce(tensor[:1].expand(4)),
        "expected one tensor": lambda: world.reduce([tensor, tensor]),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()
    dist.all_reduce(tensor)
    assert_equal(tensor, 2 * torch.arange(4.0))


def test_invalid_argument_is_named_and_the_group_stays_usable():
    run_ranks(_check_invalid_arguments, 2)
