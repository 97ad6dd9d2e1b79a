"""Timeouts, invalid calls and lost ranks."""

import os
import time
from unittest import mock

import torch
import torch.distributed as dist

from device_checks.harness import SHORT_TIMEOUT, assert_equal, expect_error


def check_a_stuck_stream_blocks_no_timeout_and_no_other_group(context):
    groups = [context.create_group(timeout=SHORT_TIMEOUT) for _ in range(3)]
    aborted_group, other_group = context.create_group(), context.create_group()
    small, large = map(context.make_tensor, context.counts)
    other_stream, other = context.module.Stream(), context.make_tensor(context.large_count)
    dist.all_reduce(large.clone(), group=other_group)  # The first call allocates memory.
    dist.barrier()
    with context.stall_stream():
        works = [
            dist.all_reduce(tensor, group=group, async_op=True)
            for tensor, group in zip((small, large), groups, strict=False)
        ]
        aborted_work = dist.all_reduce(large, group=aborted_group, async_op=True)
        with context.module.stream(other_stream):
            dist.all_reduce(other, group=other_group)
        pattern = "all_reduce failed: .* timed out after 0.3 s .* queued on its stream"
        with expect_error(pattern, dist.DistBackendError):
            dist.all_reduce(small, group=groups[2])
        for work in works:
            with expect_error(pattern, dist.DistBackendError):
                work.wait()
        if context.rank == 0:
            aborted_group.abort()
        with expect_error("all_reduce failed: rank 0 .* aborted the group"):
            aborted_work.get_future().wait()
    assert_equal(other, context.make_total(context.large_count))
    assert_equal(large, context.make_values(context.large_count))


def check_errors_name_their_cause(context):
    group, large = context.create_group(), context.make_tensor(context.large_count)
    with expect_error("invalid root rank 99"):
        context.get_backend(group).broadcast(large, 99)
    with expect_error("bit_and is not defined for float32"):
        dist.all_reduce(large, dist.ReduceOp.BAND, group, async_op=True)
    with expect_error("the input has 24 elements"):
        dist.all_gather_into_tensor(large[: 30 * context.size], large[:24], group)
    with expect_error("UNISONO_DEVICE_PATH is 'fast'"):
        context.create_group("fast")
    dist.all_reduce(large, group=group)  # None of those has failed the group.

    for short_count in (context.large_count - 1, 24):
        with expect_error("the ranks made different calls", dist.DistBackendError):
            tensor = large[:short_count] if context.rank == 1 else large
            dist.all_reduce(tensor, group=context.create_group())

    group = context.create_group(timeout=SHORT_TIMEOUT)
    if context.rank != 1:
        call = rf"all_reduce \({large.nbytes} bytes on {context.device}\)"
        with expect_error(
            f"all_reduce failed: .* timed out after 0.3 s in {call}, waiting for rank 1"
        ):
            dist.all_reduce(large, group=group)
    dist.barrier()


def check_graph_capture_is_rejected(context):
    group, tensor = context.create_group(), context.make_tensor(24)
    if context.is_mock:
        capture = mock.patch.object(context.module, "is_capturing", True)
    else:
        capture = torch.cuda.graph(torch.cuda.CUDAGraph())
    with capture:
        tensor.clone()
        with expect_error("all_reduce cannot be captured in a graph"):
            dist.all_reduce(tensor, group=group)
    dist.all_reduce(tensor, group=group)
    assert_equal(tensor, context.make_total(24))


def check_a_killed_rank_fails_the_call(context):
    """The last rank exits after the first round of a call. So this is the last check of a job."""
    from unisono.torch._devices import pipeline

    group, tensor = context.create_group(), context.make_tensor(context.large_count)
    dist.all_reduce(tensor, group=group)
    if context.rank == context.size - 1:
        pipeline.MappedPipeline._download = pipeline.StagedPipeline._download = lambda *_: os._exit(
            0
        )
    with expect_error(f"all_reduce.* failed: rank {context.size - 1} .* exited"):
        dist.all_reduce(tensor, group=group, async_op=True).wait()
    # A copy from the lost rank's ring may have been pending.
    if mapped := context.get_backend(group)._devices._mapped:
        time.sleep(0 if context.is_mock else 1)  # The driver destroys that rank's context.
        mapped.rings[-1].memory.to(context.device, copy=True).cpu()
    assert_equal(context.make_tensor(24) + 1, context.make_values(24) + 1)
