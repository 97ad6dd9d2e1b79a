"""An all_reduce that sends 8 bits per element, for slow links, and a DDP hook that uses it."""

import dataclasses

import torch
import torch.distributed as dist

from unisono.torch import _groups

__all__ = ["HookState", "all_reduce", "hook"]


def all_reduce(
    tensor: torch.Tensor,
    op: dist.ReduceOp | dist.ReduceOp.RedOpType = dist.ReduceOp.SUM,
    group: dist.ProcessGroup | None = None,
    async_op: bool = False,
    *,
    residual: torch.Tensor | None = None,
) -> dist.Work | None:
    """Like ``torch.distributed.all_reduce``: SUM or AVG of float32, bfloat16 or float16.

    ``residual`` is a float32 CPU tensor with as many elements as ``tensor``, initially zero. Each
    call adds it to the input, and then stores this rank's quantization error in it.
    """
    if dist.get_rank(group) < 0:
        return None
    backend = _groups.get_backend(group, tensor.device)
    if tensor.is_sparse:
        raise ValueError("a quantized all_reduce takes dense tensors, and this one is sparse")
    if op != dist.ReduceOp.SUM and op != dist.ReduceOp.AVG:
        raise ValueError("a quantized all_reduce takes ReduceOp.SUM or ReduceOp.AVG")
    if residual is not None and not (
        (residual.device.type, residual.layout, residual.dtype)
        == ("cpu", torch.strided, torch.float32)
        and residual.is_contiguous()
    ):
        raise ValueError("the residual must be a contiguous float32 tensor on the CPU")
    options = dist.AllreduceOptions()
    options.reduceOp, options.asyncOp = op, async_op
    work: dist.Work | None = backend.allreduce_quantized([tensor], residual, options)
    return work


@dataclasses.dataclass
class HookState:
    """Use one per model: ``model.register_comm_hook(HookState(), hook)``."""

    process_group: dist.ProcessGroup | None = None
    _buckets: dict[int, tuple[list[int], torch.Tensor]] = dataclasses.field(
        default_factory=dict, init=False, repr=False
    )

    def residual(self, bucket: dist.GradBucket) -> torch.Tensor:
        """Resets to zero when DDP rebuilds the bucket, as it does after the first step."""
        layout = [id(parameter) for parameter in bucket.parameters()]
        entry = self._buckets.get(bucket.index())
        if entry is None or entry[0] != layout:
            entry = layout, torch.zeros(bucket.buffer().numel(), dtype=torch.float32, device="cpu")
            self._buckets[bucket.index()] = entry
        return entry[1]


def hook(state: HookState, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages gradients in 8 bits. The quantization error is added in the next step."""
    work = all_reduce(
        bucket.buffer(),
        dist.ReduceOp.AVG,
        state.process_group,
        async_op=True,
        residual=state.residual(bucket),
    )
    assert work is not None
    averaged: torch.futures.Future[torch.Tensor] = work.get_future().then(
        lambda future: future.value()[0]
    )
    return averaged
