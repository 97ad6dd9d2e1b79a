"""Runs each collective on device tensors and on CPU tensors, and compares the results."""

import random

import torch
import torch.distributed as dist


def _coalesce_calls(group, async_op, start_calls):
    with dist._coalescing_manager(group, async_ops=async_op) as manager:
        start_calls()
    return manager if async_op else None


def _start_collective(name, create, size, rank, count, root, op, **options):
    """Creates the tensors of the named call with `create(count)`, and starts it."""
    group, async_op = options["group"], options["async_op"]
    sizes = [count + 3 * index for index in range(size)]
    row_counts = [count * ((rank + other) % 3) // 2 for other in range(size)]

    def create_list(counts):
        return [create(count) for count in counts]

    def start_each(function, pairs, **arguments):
        def start_calls():
            for pair in pairs:
                function(*pair, group=group, **arguments)

        return _coalesce_calls(group, async_op, start_calls)

    match name:
        case "all_reduce":
            return dist.all_reduce(create(count), op, **options)
        case "reduce":
            return dist.reduce(create(count), root, op, **options)
        case "broadcast":
            return dist.broadcast(create(count), root, **options)
        case "all_gather":
            return dist.all_gather(create_list(sizes), create(sizes[rank]), **options)
        case "all_gather_into_tensor":
            return dist.all_gather_into_tensor(create(size * count), create(count), **options)
        case "all_gather_in_place":
            whole = create(size * count)
            return dist.all_gather_into_tensor(whole, whole.view(size, -1)[rank], **options)
        case "all_gather_with_overlap":
            whole = create(size * count + 1)
            return dist.all_gather_into_tensor(whole[:-1], whole[1 : count + 1], **options)
        case "gather":
            outputs = create_list([count] * size) if rank == root else None
            return dist.gather(create(count), outputs, root, **options)
        case "scatter":
            inputs = create_list([count] * size) if rank == root else None
            return dist.scatter(create(count), inputs, root, **options)
        case "reduce_scatter":
            return dist.reduce_scatter(create(sizes[rank]), create_list(sizes), op, **options)
        case "reduce_scatter_in_place":
            whole = create(size * count)
            return dist.reduce_scatter_tensor(whole.view(size, -1)[rank], whole, op, **options)
        case "all_to_all":
            return dist.all_to_all(
                create_list([count] * size), create_list([count] * size), **options
            )
        case "all_to_all_in_place":
            whole = create(size * count)
            return dist.all_to_all_single(whole, whole, **options)
        case "all_to_all_with_splits":
            tensors = create_list([sum(row_counts)] * 2)
            return dist.all_to_all_single(*tensors, row_counts, row_counts, **options)
        case "all_reduce_coalesced":
            return start_each(dist.all_reduce, [[create(n)] for n in (count, 0, 5, count)], op=op)
        case "all_gather_coalesced":
            pairs = [create_list([size * n, n]) for n in (7, count)]
            return start_each(dist.all_gather_into_tensor, pairs)
        case "reduce_scatter_coalesced":
            pairs = [create_list([n, size * n]) for n in (count, 7)]
            return start_each(dist.reduce_scatter_tensor, pairs, op=op)
    raise ValueError(name)


COLLECTIVE_NAMES = (
    *("all_reduce", "reduce", "broadcast", "gather", "scatter"),
    *("all_gather", "all_gather_into_tensor", "all_gather_in_place", "all_gather_with_overlap"),
    *("reduce_scatter", "reduce_scatter_in_place"),
    *("all_to_all", "all_to_all_in_place", "all_to_all_with_splits"),
    *("all_reduce_coalesced", "all_gather_coalesced", "reduce_scatter_coalesced"),
)
_TYPES_AND_REDUCTIONS = (
    *((dtype, op) for dtype in (torch.float32, torch.bfloat16) for op in ("SUM", "AVG")),
    (torch.float16, "AVG"),
    (torch.int64, "SUM"),
    (torch.float32, "MAX"),
    (torch.complex64, "SUM"),
    (torch.uint8, "BXOR"),
)


def compare_with_cpu(context, group, name, count, seed, device=None):
    """The results must equal those of the same call on CPU tensors, bit for bit."""
    shared_random = random.Random(seed)
    dtype, op = shared_random.choice(_TYPES_AND_REDUCTIONS)
    arguments = (context.size, context.rank, count, shared_random.randrange(context.size))
    results = []
    for target in (torch.device("cpu"), device or context.device):
        local_random, bases = random.Random(f"{seed} {context.rank}"), []

        def create(count, target=target, local_random=local_random, bases=bases):
            stride = local_random.choice((1, 1, 2))
            generator = torch.Generator().manual_seed(local_random.getrandbits(32))
            values = torch.rand(count * stride, generator=generator).mul_(200).to(dtype)
            bases.append((values * (1 + 2j) if dtype.is_complex else values).to(target))
            return bases[-1][::stride]

        async_op = local_random.random() < 0.5
        work = _start_collective(
            name, create, *arguments, getattr(dist.ReduceOp, op), group=group, async_op=async_op
        )
        if async_op:
            work.wait()
        results.append([base.cpu() for base in bases])
    for expected, actual in zip(*results, strict=True):
        assert torch.equal(actual, expected), f"{name} of {count} {dtype} with {op}, seed {seed}"
