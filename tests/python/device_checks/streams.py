"""The order of calls and streams, and the threads that use a device."""

import concurrent.futures
import contextlib
import functools
import gc
import itertools
import threading
import time
from unittest import mock

import torch
import torch.distributed as dist

from device_checks.comparison import COLLECTIVE_NAMES, compare_with_cpu
from device_checks.harness import STALL_CYCLES, assert_equal, expect_error
from device_checks.messages import exchange_messages


def check_calls_follow_stream_order(context):
    group, size = context.create_group(), context.size
    tensors = [torch.zeros(count).to(context.device) for count in context.counts]
    inputs = [context.make_tensor(count) for count in context.counts]
    host_tensor = torch.ones(1)
    with context.module.stream(context.module.Stream()), context.stall_stream():
        works = []
        for tensor, source in zip(tensors, inputs, strict=True):
            tensor.copy_(source)
            # Each call reads the output of the previous one.
            works += [dist.all_reduce(tensor, group=group, async_op=True) for _ in range(3)]
        host_work = dist.all_reduce(host_tensor, group=group, async_op=True)
        future = works[-1].get_future().then(lambda completed: completed.value()[0].clone())
        time.sleep(0.05)
        assert not any(work.is_completed() for work in (*works, host_work))
    works[2].wait()
    assert_equal(tensors[0], size**2 * context.make_total(24))
    assert_equal(future.wait(), size**2 * context.make_total(context.large_count))
    host_work.wait()
    assert host_tensor.item() == size


def check_small_asynchronous_calls_may_change_threads(context):
    """The caller runs the steps of such a call until one is slow, and a worker runs the others."""
    from unisono.torch._devices import call, host_copies

    def poll_unless_slow(step_indices, slow_step, condition, _seconds):
        return next(step_indices) != slow_step and call.poll_briefly(condition, 60)

    group = context.create_group()
    backend, tensor = context.get_backend(group), context.make_tensor(24)
    dist.all_reduce(tensor.clone(), group=group)  # Allocates a buffer.
    call_count = 1
    for slow_step in (None, 0, 1, 2):
        step_indices = itertools.count()

        tensor = context.make_tensor(24)
        poll = functools.partial(poll_unless_slow, step_indices, slow_step)
        context.module.synchronize()
        with mock.patch.object(host_copies, "poll_briefly", poll):
            work = dist.all_reduce(tensor, group=group, async_op=True)
        assert next(step_indices) == (3 if slow_step is None else slow_step + 1)
        assert slow_step is not None or work.is_completed()
        with context.module.stream(context.module.Stream()):  # It reads the first call's output.
            dist.all_reduce(tensor, group=group, async_op=True).wait()
        assert_equal(work.get_future().wait()[0], context.size * context.make_total(24))
        call_count += 2
        assert backend._get_sequence_number_for_group() == call_count

    context.module.synchronize()
    work = dist.all_reduce(tensor, group=group, async_op=True) if context.rank == 0 else None
    dist.barrier()
    if context.rank == 1:
        group.abort()
    if work is not None:
        with expect_error("all_reduce.* failed: rank 1 .* aborted the group"):
            work.wait()


def check_callbacks_may_issue_collectives(context):
    group, size = context.create_group(), context.size

    def reduce_again(future):
        work = dist.all_reduce(future.value()[0], group=group, async_op=True)
        return work.get_future().wait()

    tensors = [context.make_tensor(count) for count in context.counts * 2]
    futures = []
    for tensor in tensors:
        time.sleep(0.02 * context.rank)
        work = dist.all_reduce(tensor, group=group, async_op=True)
        futures.append(work.get_future().then(reduce_again))
    for tensor, future in zip(tensors, futures, strict=True):
        assert_equal(future.wait()[0], size * context.make_total(len(tensor)))


def check_futures_carry_their_devices(context):
    group, tensor = context.create_group(), context.make_tensor(24)
    backend, default_stream = context.get_backend(group), torch.accelerator.current_stream()
    completed_work = dist.all_reduce(tensor, group=group, async_op=True)
    completed_work.wait()
    works = [completed_work, backend.allreduce([tensor.clone(), tensor.clone()])]
    if not context.is_mock:
        works.append(backend.allreduce([tensor.to_sparse()]))
    backend.start_coalescing()
    for _ in range(2):
        backend.allreduce([context.make_tensor(24)])
    works.append(backend.end_coalescing())
    works.append(dist.all_reduce(context.make_tensor(24), group=group, async_op=True))
    works.append(dist.irecv(tensor.clone(), context.previous_rank, group))
    works.append(dist.isend(tensor, context.next_rank, group))
    for work in works:
        # torch gives a callback a stream of its own only for the devices of its future.
        streams = []
        future = work.get_future()
        future.then(lambda _, s=streams: s.append(torch.accelerator.current_stream())).wait()
        assert streams[0] != default_stream and streams[0].device == context.device


def check_tensors_may_be_freed_while_pending(context):
    group = context.create_group()
    for count in context.counts:
        output = torch.zeros(context.size * count).to(context.device)
        tensor, other = context.make_tensor(count), torch.full((count,), -1.0).to(context.device)
        with context.stall_stream():
            dist.all_gather_into_tensor(output, tensor, group, async_op=True)
            del tensor
            reused_tensors = [other.clone() for _ in range(2)]
        dist.barrier(group)
        expected = torch.cat([context.make_values(count, rank) for rank in range(context.size)])
        assert_equal(output, expected)
        assert_equal(reused_tensors[0], other.cpu())


def check_barrier_waits_for_the_current_stream(context):
    group = context.create_group()
    with context.stall_stream():
        event = torch.accelerator.current_stream().record_event()
        work = dist.barrier(group, async_op=True)
        time.sleep(0.1)
        assert not work.is_completed()
    work.wait()
    assert event.query()
    timer = threading.Timer(0.1, torch.ops.mock.resume if context.is_mock else bool)
    torch.ops.mock.stall() if context.is_mock else torch.cuda._sleep(STALL_CYCLES // 10)
    event = torch.accelerator.current_stream().record_event()
    timer.start()
    dist.barrier(group)
    assert event.query()


def _run_on_new_thread(action):
    """Its current device is 0."""
    with concurrent.futures.ThreadPoolExecutor() as executor:
        return executor.submit(action).result()


def check_no_other_device_is_used(context):
    """Also by a thread that has selected no device, and that makes calls or collects garbage."""
    group, tensor = context.create_group(), context.make_tensor(24)

    def reduce_tensor():
        works = [dist.all_reduce(tensor, group=group, async_op=True) for _ in range(2)]
        works[0].get_future()
        for work in works:
            work.wait()
            work.get_future()
        return works

    garbage = _run_on_new_thread(reduce_tensor)
    dist.barrier()
    group.abort()
    with context.stall_stream():
        try:
            dist.barrier(group)
        except RuntimeError as error:
            garbage += [garbage, error]  # Its traceback has the event that the call waited for.
    assert len(garbage) == 4
    gc.disable()
    del garbage
    _run_on_new_thread(gc.collect)
    gc.enable()

    if context.is_mock:
        uses = [torch.ops.mock.describe_first_use(index) for index in range(2)]
        assert uses.pop(context.device.index) and not uses[0], uses[0]
    else:
        indices = filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))
        assert list(indices) == [context.device.index]


def check_a_device_without_streams(context):
    group = context.create_group()
    for seed, name in enumerate(COLLECTIVE_NAMES):
        compare_with_cpu(context, group, name, context.counts[seed % 2], seed)
    tensor = context.make_tensor(context.large_count)
    assert dist.all_reduce(tensor, group=group, async_op=True).get_future().done()
    previous_rank, next_rank = context.previous_rank, context.next_rank
    exchange_messages(context, group)
    is_unified = hasattr(context.module, "_host_alias_storage")
    assert context.get_backend(group).device_path == ("unified" if is_unified else "staged")

    work = dist.irecv(tensor[:24], previous_rank, group)
    with contextlib.nullcontext() if is_unified else expect_error("has no future"):
        work.get_future()
    dist.barrier(group)
    dist.send(context.make_tensor(24), next_rank, group)
    work.wait()
    assert_equal(tensor[:24], context.make_values(24, previous_rank))
    assert torch.ops.mock.get_foreign_thread_use_count() == 0
