"""The results of collectives and of training."""

import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from device_checks.comparison import COLLECTIVE_NAMES, compare_with_cpu
from device_checks.harness import assert_equal


def check_collectives_equal_those_on_the_cpu(context):
    seeds = iter(range(10**6))
    for path in context.paths:
        group = context.create_group(path)
        for name in COLLECTIVE_NAMES:
            counts = (0, 24) if path == "auto" else ()
            for count in (*counts, context.large_count // context.size + 1):
                compare_with_cpu(context, group, name, count, next(seeds))
        for _ in range(8):
            compare_with_cpu(context, group, "all_reduce", context.large_count + 1, next(seeds))


def check_special_tensors(context):
    from unisono import quantized

    group = context.create_group()
    for count in context.counts:
        total = context.make_total(count)
        with torch.inference_mode():
            tensor = context.make_tensor(count)
        dist.all_reduce(tensor, group=group)
        assert_equal(tensor, total)

        tensor = context.make_tensor(count).requires_grad_()
        dist.all_reduce(tensor, group=group, async_op=True).wait()
        assert_equal(tensor.detach(), total)

        # Only rank 0's view is negated.
        tensor = context.make_tensor(count)
        view = torch._neg_view(tensor) if context.rank == 0 else tensor
        context.get_backend(group).allreduce([view]).wait()
        expected = total - 2 * context.make_values(count, 0)
        assert_equal(tensor, -expected if context.rank == 0 else expected)

        tensor = context.make_tensor(count)
        quantized.all_reduce(tensor, group=group)
        assert_close(tensor.cpu(), total, rtol=0, atol=total.max() / 30)

    tensors = [context.make_tensor(24) for _ in range(2)]
    context.get_backend(group).allreduce(tensors).wait()
    assert_equal(tensors[1], 2 * context.make_total(24))


def check_sparse_tensors_equal_those_on_the_cpu(context):
    """The mock device has no sparse tensors."""
    from unisono.torch import _sparse

    group = context.create_group()
    generator = torch.Generator().manual_seed(context.rank)
    cases = ((torch.float32, 20_000, "AVG"), (torch.bfloat16, 300, "SUM"), (torch.int64, 0, "SUM"))
    for dtype, count, op in cases:
        indices = torch.randperm(30_000 if count > 300 else 400, generator=generator)
        indices = indices[: count + context.rank]
        values = torch.rand(len(indices), 64, generator=generator).mul_(200).to(dtype)
        expected = torch.sparse_coo_tensor(
            indices[None], values, (30_000, 64), check_invariants=True
        )
        tensor = expected.to(context.device, copy=True)
        for each in (expected, tensor):
            dist.all_reduce(each, getattr(dist.ReduceOp, op), group)
        assert tensor.is_coalesced() and _sparse.can_add_entries(context.device, dtype)
        assert_equal(tensor.to_dense(), expected.to_dense())


def check_ranks_may_have_cpu_tensors(context):
    device = torch.device("cpu") if context.rank == 1 else context.device
    names = ("all_reduce", "broadcast", "gather", "scatter", "all_to_all_with_splits")
    for seed, name in enumerate(names * 2):
        group = context.create_group()
        for count in (context.large_count // context.size, 24):
            compare_with_cpu(context, group, name, count, seed, device)
    # The ranks still agree after they have swapped roles.
    device = torch.device("cpu") if context.rank == 0 else context.device
    for target in (device, context.device):
        compare_with_cpu(context, group, "all_reduce", context.large_count, 0, target)


def check_groups_may_run_in_opposite_orders(context):
    groups = [context.create_group() for _ in range(2)]
    for is_blocking in (False, True):
        tensors = [context.make_tensor(context.large_count) for _ in groups]
        calls = list(zip(tensors, groups, strict=True))
        works = [
            dist.all_reduce(tensor, group=group, async_op=context.rank == 0 or not is_blocking)
            for tensor, group in (calls if context.rank == 0 else calls[::-1])
        ]
        for work in filter(None, works):
            work.wait()
        for tensor in tensors:
            assert_equal(tensor, context.make_total(context.large_count))


def _compare_training(context, wrap_model):
    """Returns the wrapped model and the reference, which one process has trained on all batches."""
    torch.manual_seed(0)
    width = int(context.large_count**0.5) // 2
    layers = (
        nn.Linear(8, width),
        nn.Tanh(),
        nn.Linear(width, width),
        nn.Tanh(),
        nn.Linear(width, 2),
    )
    reference = nn.Sequential(*layers)
    model = wrap_model(copy.deepcopy(reference).to(context.device))
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in (model, reference)]
    for _ in range(3):
        batches = torch.randn(context.size, 4, 8)
        model(batches[context.rank].to(context.device)).square().mean().backward()
        reference(batches).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for parameter, expected in zip(model.parameters(), reference.parameters(), strict=True):
        whole = parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter
        assert_close(whole.detach().cpu(), expected.detach(), rtol=1e-5, atol=1e-6)


def check_ddp_equals_one_process(context):
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    def wrap_model(model, hook=None):
        model = nn.parallel.DistributedDataParallel(model, process_group=context.create_group())
        if hook:
            model.register_comm_hook(model.process_group, hook)
        return model

    _compare_training(context, wrap_model)
    _compare_training(context, functools.partial(wrap_model, hook=allreduce_hook))


def check_fsdp2_equals_one_process(context):
    from torch.distributed.fsdp import fully_shard

    def wrap_model(model):
        mesh = dist.DeviceMesh.from_group(context.create_group(), context.device.type)
        for module in (*model[::2], model):
            fully_shard(module, mesh=mesh)
        return model

    _compare_training(context, wrap_model)
