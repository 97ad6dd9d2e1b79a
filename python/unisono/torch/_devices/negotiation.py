"""Lets the ranks agree to slice a call.

A rank with CPU tensors knows nothing of slices, and starts the ordinary collective. So the ranks
with device tensors communicate in a control group, until all have arrived there or one finds that
the ordinary collective has started.
"""

import array
import contextlib
import enum
import hashlib
import random
from collections.abc import Iterator

from unisono import _core, errors
from unisono.torch._devices.call import DeviceCall
from unisono.torch._devices.transfers import Plan, get_dtype

_POLL_SECONDS = 2e-3
_MAX_LOCK_SECONDS = 2e-3


class Vote(enum.IntEnum):
    """The lowest vote decides."""

    HOST_COPIES = 0
    RETRY = 1
    STAGED = 2
    ANY_RING = 3


def compute_checksum(value: object) -> int:
    digest = hashlib.blake2b(repr(value).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _describe_call(call: DeviceCall, plan: Plan) -> int:
    """A checksum of all that must be equal on all ranks."""
    kind, options = plan.kind, call.options
    sizes = [
        [block.numel() for block in max(transfer.outputs, transfer.inputs, key=len)]
        for transfer in plan.transfers
        if not kind.has_pairwise_sizes
    ]
    return compute_checksum(
        (
            kind.name,
            call.function is _core.all_reduce_quantized,
            int(options.reduceOp.op) if kind.is_reduction else None,
            options.rootRank if kind.sends_from_root or kind.sends_to_root else None,
            [get_dtype(transfer) for transfer in plan.transfers],
            sizes,
        )
    )


def _list_pairwise_counts(call: DeviceCall, plan: Plan) -> tuple[list[int], list[int]]:
    """The elements that this rank sends to each rank, and those that it expects from each."""
    kind, transfer = plan.kind, plan.transfers[0]

    def list_counts(counts: list[int], is_per_rank: bool) -> list[int]:
        if is_per_rank and counts:
            return counts
        result = [0] * call.group.size
        if not is_per_rank:
            result[call.options.rootRank] = counts[0]
        return result

    if not kind.has_pairwise_sizes:
        return [0] * call.group.size, [0] * call.group.size
    return (
        list_counts([block.numel() for block in transfer.inputs], kind.has_input_per_rank),
        list_counts([block.numel() for block in transfer.outputs], kind.has_output_per_rank),
    )


def exchange_headers(control: _core.Group, call: DeviceCall, plan: Plan) -> bool | None:
    """Returns whether the other ranks' calls match this one, or None if a rank has CPU tensors.
    Sets the `max_count` of a transfer with pairwise sizes."""
    checksum, transfer = _describe_call(call, plan), plan.transfers[0]
    sent_counts, expected_counts = _list_pairwise_counts(call, plan)
    sent = array.array("q")
    for count in sent_counts:
        sent.extend((checksum, transfer.max_count, count))
    received = array.array("q", sent)
    try:
        work = control.all_to_all(sent, received, async_op=True, timeout=call.timeout_seconds)
        while not work.wait(_POLL_SECONDS):
            call.raise_if_failed()
            if _core.is_behind(call.group):
                control.abort()
                return None
    except errors.Error as error:
        # In a rooted collective, a rank with CPU tensors may have completed its part and exited.
        may_have_exited = plan.kind.sends_from_root or plan.kind.sends_to_root
        is_mixed = isinstance(error, errors.AbortedError) or (
            isinstance(error, errors.PeerLostError)
            and (may_have_exited or _core.is_behind(call.group))
        )
        if is_mixed and call.group.error is None:
            return None
        raise
    if plan.kind.has_pairwise_sizes:
        transfer.max_count = max(received[1::3])
    return set(received[0::3]) == {checksum} and list(received[2::3]) == expected_counts


@contextlib.contextmanager
def vote_on_path(control: _core.Group, call: DeviceCall, proposal: Vote) -> Iterator[Vote]:
    """Holds the lock of the call's memory, unless the result is HOST_COPIES.

    Ranks may run the calls of two groups in opposite orders. So a rank keeps its lock only if all
    have theirs, after which the call depends on nothing else. The vote also keeps a rank from
    starting a collective while another still checks for one in exchange_headers().
    """
    vote = array.array("b", [Vote.RETRY])
    memory, is_locked = call.memory, False

    def try_vote() -> bool:
        nonlocal is_locked
        if proposal != Vote.HOST_COPIES:
            is_locked = memory.lock.acquire(blocking=False) or memory.lock.acquire(
                timeout=random.SystemRandom().uniform(0, _MAX_LOCK_SECONDS)
            )
        vote[0] = proposal if is_locked else min(proposal, Vote.RETRY)
        if vote[0] == Vote.ANY_RING and not memory.can_share(control, call.runtime):
            vote[0] = Vote.STAGED
        control.all_reduce(vote, "min", timeout=call.timeout_seconds)
        if is_locked and vote[0] <= Vote.RETRY:
            is_locked = False
            memory.lock.release()
        return vote[0] != Vote.RETRY

    try:
        call.wait_until(try_vote, "a call of another group to release the ring buffers", 0)
        yield Vote(vote[0])
    finally:
        if is_locked:
            memory.lock.release()
