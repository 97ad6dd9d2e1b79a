"""The barrier that names the missing ranks. The messages are Gloo's, which programs match."""

import math
import time

import torch.distributed as dist

from unisono import _core, errors

# How long after its timeout rank 0 may take to report.
_REPORT_TIMEOUT_SECONDS = 5


def run_monitored_barrier(parent: _core.Group, timeout: float, wait_all_ranks: bool) -> None:
    # In a separate group, so that a failure leaves nothing pending in `parent`.
    with parent.subgroup(range(parent.size), "monitored_barrier") as group:
        if group.rank == 0:
            _collect_ranks(group, timeout, wait_all_ranks)
        else:
            _report_arrival(group, timeout)


def _report_arrival(group: _core.Group, timeout: float) -> None:
    """Rank 0 sends one message when it arrives, and another when all ranks have."""
    try:
        group.send(b"", 0)
        for seconds in (timeout, timeout + _REPORT_TIMEOUT_SECONDS):
            if not group.receive(bytearray(), 0, async_op=True, timeout=math.inf).wait(seconds):
                raise errors.TimedOutError(f"rank 0 did not respond in {seconds * 1000:.0f} ms")
    except errors.Error as error:
        raise dist.DistBackendError(
            f"Rank {group.rank} successfully reached monitoredBarrier, but received errors while "
            f"waiting for send/recv from rank 0, whose error names the late ranks: {error}"
        ) from None


def _collect_ranks(group: _core.Group, timeout: float, wait_all_ranks: bool) -> None:
    if timeout <= 0:
        raise dist.DistBackendError("Rank 0 timed out in monitoredBarrier after 0 ms")
    deadline = time.monotonic() + timeout
    ranks = range(1, group.size)
    missing_ranks: list[int | None] = []
    cause = ""
    try:
        arrivals = [group.receive(bytearray(), r, async_op=True, timeout=math.inf) for r in ranks]
        for rank in ranks:
            group.send(b"", rank, async_op=True)
        for rank, arrival in zip(ranks, arrivals, strict=True):
            if not arrival.wait(max(deadline - time.monotonic(), 0)):
                missing_ranks.append(rank)
                if not wait_all_ranks:
                    break
    except errors.Error as error:
        missing_ranks.append(error.rank)
        cause = f": {error}"
    if missing_ranks:
        raise dist.DistBackendError(
            f"{'Ranks' if wait_all_ranks else 'Rank'} {', '.join(map(str, missing_ranks))} "
            f"failed to pass monitoredBarrier in {timeout * 1000:.0f} ms{cause}"
        )
    for rank in ranks:
        group.send(b"", rank)
