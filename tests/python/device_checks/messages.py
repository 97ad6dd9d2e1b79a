"""Sends and receives."""

import contextlib
import time
from unittest import mock

import torch
import torch.distributed as dist

from device_checks.harness import MIB, assert_equal, expect_error

# The float32 elements of a message whose slices reuse the slots of a ring.
SLICED_COUNT = 14 * MIB // 4 + 1


def exchange_messages(context, group):
    previous_rank, next_rank = context.previous_rank, context.next_rank
    for count in (*context.counts, SLICED_COUNT):
        buffer = torch.full((count + 5, 2), -1.0).to(context.device)
        work = context.get_backend(group).recv_anysource([buffer[:, 1]], count)
        dist.send(context.make_tensor(count), next_rank, group, tag=count)
        while not work.is_completed():
            time.sleep(0.001)
        expected = torch.full((count + 5, 2), -1.0)
        expected[:count, 1] = context.make_values(count, previous_rank)
        assert_equal(buffer, expected)
        assert work._source_rank() == previous_rank


def check_messages(context):
    group = context.create_group()
    previous_rank, next_rank = context.previous_rank, context.next_rank
    exchange_messages(context, group)
    source, early, late = (context.make_tensor(24) for _ in range(3))
    tensor, host_tensor = torch.zeros(24).to(context.device), torch.zeros(24)
    dist.send(torch.full((24,), 7.0), next_rank, group, tag=1)
    dist.barrier(group)
    with context.stall_stream():
        for target in (tensor, early, late):
            target.copy_(source)
        works = [dist.isend(tensor, next_rank, group), dist.irecv(late, previous_rank, group)]
        host_work = dist.irecv(host_tensor, previous_rank, group)
        works += [dist.irecv(early, previous_rank, group, tag=1)]  # It has already arrived.
        time.sleep(0.05)
        assert not any(work.is_completed() for work in works)
    dist.send(torch.ones(24), next_rank, group)  # It must not overtake the first.
    for work in (*works, host_work):
        work.wait()
    assert_equal(late, context.make_values(24, previous_rank))
    assert_equal(host_tensor, torch.ones(24))
    assert_equal(early, torch.full((24,), 7.0))


def check_sliced_messages(context):
    group, cpu = context.create_group(), torch.device("cpu")
    previous_rank, next_rank = context.previous_rank, context.next_rank
    values, expected = (context.make_values(SLICED_COUNT, rank) for rank in (None, previous_rank))
    # Messages of one tag, with each kind of tensor at each end, are pending at the same time.
    sources = [
        values.to(context.device),
        values + 1,
        torch._neg_view((values + 2).to(context.device)),
    ]
    sources += [sources[0], sources[0][:24]]
    targets = [torch.zeros(SLICED_COUNT).to(each) for each in (cpu, context.device, context.device)]
    targets += [torch.zeros(SLICED_COUNT, 2)[:, 1], torch.zeros(SLICED_COUNT)]
    backend = context.get_backend(group)
    receives = [backend.recv([target], previous_rank, 0) for target in targets]
    future = receives[2].get_future()
    # No thread waits for the receives, since the next rank's sends need them to advance.
    for work in [backend.send([source], next_rank, 0) for source in sources]:
        work.wait()
    assert_equal(future.wait()[0], -2 - expected)
    for work in receives:
        work.wait()
    for index, offset in ((0, 0), (1, 1), (3, 0)):
        assert_equal(targets[index], expected + offset)
    assert_equal(targets[4], torch.cat([expected[:24], torch.zeros(SLICED_COUNT - 24)]))
    dist.barrier(group)

    for target, pattern in (
        (
            targets[2][:-1],
            f"rank 0 sent {4 * SLICED_COUNT} bytes with tag 0, but rank 1 .* at most",
        ),
        (targets[2][:24], "rank 0 .* sent .* bytes with tag 0, but rank 1 .* at most 96"),
    ):
        group = context.create_group()
        if context.rank < 2:
            with expect_error(pattern, dist.DistBackendError):
                dist.recv(target, 0, group) if context.rank else dist.send(sources[0], 1, group)


def check_a_failed_message_releases_its_rings(context):
    from unisono.torch._devices import message_slices

    def pass_message(group):
        dist.recv(tensor, 0, group) if context.rank else dist.send(tensor, 1, group)

    tensor, groups = context.make_tensor(SLICED_COUNT), [context.create_group() for _ in range(2)]
    if context.rank > 1:
        return
    patch = mock.patch.object(message_slices, "_start_copy", side_effect=RuntimeError("bus error"))
    pattern = f"failed: rank 0 .* failed on {context.device.type}.*: bus error"
    with patch if context.rank == 0 else contextlib.nullcontext(), expect_error(pattern):
        pass_message(groups[0])
    pass_message(groups[1])
    assert_equal(tensor, context.make_values(SLICED_COUNT, 0))
