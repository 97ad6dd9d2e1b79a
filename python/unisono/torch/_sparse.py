"""all_reduce of a sparse COO tensor. It blocks, since each exchange depends on the last."""

import array
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import AllgatherOptions

from unisono import _core
from unisono.torch._work import CompletedWork


def _create_tensor(
    like: torch.Tensor, indices: torch.Tensor, values: torch.Tensor, is_coalesced: bool = False
) -> torch.Tensor:
    """torch.sparse_coo_tensor() would warn about the default of its invariant checks."""
    result: torch.Tensor = torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors(
        *(indices.shape[1], values.dim() - 1, like.shape, indices.t(), values),
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=is_coalesced or None,
    )
    return result


def _add_on_cpu(
    like: torch.Tensor, indices: torch.Tensor, values: torch.Tensor, counts: list[int]
) -> torch.Tensor:
    """Adds in rank order. coalesce() uses an unstable sort, whose order depends on the CPU."""
    if len(counts) <= 2:  # Addition is commutative.
        return _create_tensor(like, indices, values).coalesce()
    keys = indices.new_zeros(len(indices))
    for column, extent in zip(indices.t(), like.shape, strict=False):
        keys.mul_(extent).add_(column)
    unique_keys, rows = keys.unique(return_inverse=True)
    sums = values.new_zeros(len(unique_keys), *values.shape[1:])
    for part in zip(rows.split_with_sizes(counts), values.split_with_sizes(counts), strict=True):
        sums.index_add_(0, *part)
    unique_indices = indices.new_empty(len(sums), indices.shape[1]).index_copy_(0, rows, indices)
    return _create_tensor(like, unique_indices, sums, is_coalesced=True)


def _add_in_pairs(
    like: torch.Tensor, indices: torch.Tensor, values: torch.Tensor, counts: list[int]
) -> torch.Tensor:
    """A device may add three or more entries in another order and precision than the CPU."""
    parts = zip(indices.split_with_sizes(counts), values.split_with_sizes(counts), strict=True)
    tensors = (_create_tensor(like, *part) for part in parts)
    return functools.reduce(lambda left, right: (left + right).coalesce(), tensors).coalesce()


@functools.cache
def can_add_entries(device: torch.device, dtype: torch.dtype) -> bool:
    """Checks that `device` computes the same sum as the CPU."""
    like = torch.empty(7, 5, device="cpu")
    indices = torch.tensor([0, 3, 6, 2, 3, 3, 6], device="cpu")[:, None]
    values = torch.arange(1, 36, device="cpu").view(7, 5).div(0.7).to(dtype)
    counts = [3, 0, 2, 2]
    try:
        expected = _add_on_cpu(like, indices, values, counts)
        total = _add_in_pairs(like, indices.to(device), values.to(device), counts).cpu()
    except RuntimeError:
        return False
    return torch.equal(total._indices(), expected._indices()) and torch.equal(
        total._values(), expected._values()
    )


@torch.no_grad()
def all_reduce(
    group: _core.Group,
    tensor: torch.Tensor,
    options: Any,
    run_on_device: Callable[..., object] | None = None,
) -> CompletedWork:
    """Every rank gathers all entries, and adds them in rank order. They stay on their device if
    there is a `run_on_device`, which takes a function of the core and its other arguments."""
    op = options.reduceOp.op
    if op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
        raise RuntimeError(
            "unisono: sparse all_reduce only works with ReduceOp.SUM and ReduceOp.AVG"
        )
    gather_options = AllgatherOptions()
    gather_options.asyncOp, gather_options.timeout = False, options.timeout

    def gather_rows(rows: torch.Tensor, counts: list[int]) -> torch.Tensor:
        output = rows.new_empty(sum(counts), *rows.shape[1:])
        arguments = [output.split_with_sizes(counts)], [rows], gather_options
        if run_on_device:
            run_on_device(_core.all_gather, *arguments)
        else:
            _core.all_gather(group, *arguments)
        return output

    if run_on_device and not can_add_entries(tensor.device, tensor.dtype):
        run_on_device = None
    local = tensor.coalesce() if run_on_device else tensor.coalesce().cpu()
    shape = [*local.shape, local.sparse_dim()]
    header = torch.frombuffer(array.array("q", [*shape, local._nnz()]), dtype=torch.int64)
    shapes = header.new_empty(group.size, len(header))
    _core.all_gather_single(group, shapes, header, gather_options)
    counts = []
    for rank, (*other_shape, count) in enumerate(shapes.tolist()):
        if other_shape != shape:
            raise RuntimeError(
                f"unisono: sparse all_reduce: rank {rank} has another shape than rank "
                f"{group.rank}'s {shape[:-1]}, or another number of sparse dimensions"
            )
        counts.append(count)
    indices = gather_rows(local._indices().t(), counts)
    values = gather_rows(local._values(), counts)
    total = (_add_on_cpu if local.is_cpu else _add_in_pairs)(local, indices, values, counts)
    if op == dist.ReduceOp.AVG:
        # A device would multiply by the reciprocal of a Python number.
        total._values().div_(group.size if local.is_cpu else values.new_full((), group.size))
    tensor.copy_(total if tensor.is_cpu else total.to(tensor.device))
    # dist.all_reduce() passes view_as_real() of a complex tensor. copy_() has replaced the view's
    # storage, so its base has not changed.
    if (base := tensor._base) is not None and base.is_complex():
        sums = torch.view_as_complex(tensor._values())
        base.copy_(_create_tensor(base, tensor._indices().t(), sums, is_coalesced=True))
    return CompletedWork([tensor])
