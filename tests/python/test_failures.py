"""Error reporting, exit behaviour and resource usage of PyTorch programs."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from support import each_transport, linux_only, posix_only, run_ranks, wait_until


def _crash_rank_one(rank, size):
    tensor = torch.ones(300_000)
    dist.all_reduce(tensor)
    dist.barrier(dist.new_group())  # No rank may still be in the all_reduce when rank 1 exits.
    if rank == 1:
        os._exit(3)
    future = dist.all_reduce(tensor, async_op=True).get_future()
    message = r"all_reduce #\d failed: rank 1 \(pid \d+ on .*\) exited"
    with pytest.raises(RuntimeError, match=message):
        future.wait()
    with pytest.raises(dist.DistBackendError, match=message):
        dist.all_reduce(tensor)


@each_transport
def test_calls_and_futures_name_the_crashed_rank(transport):
    run_ranks(_crash_rank_one, 3, transport, crashed_ranks=[1])


def _reduce_mismatched_sizes(rank, size):
    with pytest.raises(dist.DistBackendError, match=r"(?s)4 x float32.*5 x float32"):
        dist.all_reduce(torch.ones(4 + rank))


def test_mismatch_error_describes_both_calls():
    run_ranks(_reduce_mismatched_sizes, 2)


def _trigger_timeout(rank, size):
    group = dist.new_group(timeout=timedelta(milliseconds=300))
    if rank == 0:
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        with pytest.raises(dist.DistBackendError, match="waiting for rank 1"):
            work.wait()
    dist.barrier()


def test_timeout_names_the_late_rank_and_does_not_affect_other_groups():
    run_ranks(_trigger_timeout, 2)


def _interrupt_wait(rank, size):
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.5, signal.raise_signal, [signal.SIGINT]).start()
            dist.all_reduce(torch.ones(1))
    else:
        with pytest.raises(dist.DistBackendError, match=r"rank 0 .* was interrupted"):
            dist.recv(torch.ones(1), 0)


def test_sigint_interrupts_a_wait():
    run_ranks(_interrupt_wait, 2)


def _exit_with_pending_work(rank, size):
    for _ in range(20):
        dist.all_reduce(torch.ones(200_000), async_op=True).get_future().then(lambda f: f.value())
    dist.irecv(torch.ones(1), 1 - rank)


@each_transport
def test_exit_is_clean_with_work_in_flight(transport):
    for _ in range(5):
        run_ranks(_exit_with_pending_work, 2, transport)


def _fork_children(rank, size):
    child = os.fork()
    if child == 0:
        try:
            dist.barrier()
        except RuntimeError as error:
            dist.destroy_process_group()
            os._exit(0 if "forked" in str(error) else 1)
        os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()

    # A surviving child must not prevent peers from detecting its parent's exit.
    rank_zero_pid = torch.tensor([os.getpid()])
    dist.broadcast(rank_zero_pid, 0)
    if rank == 1:
        if os.fork() == 0:
            with pytest.raises(ProcessLookupError):
                wait_until(lambda: os.kill(rank_zero_pid.item(), 0))
        os._exit(0)
    with pytest.raises(dist.DistBackendError, match="exited"):
        dist.barrier()


@posix_only
@each_transport
def test_forked_child_gets_an_error_and_does_not_affect_the_group(transport):
    run_ranks(_fork_children, 2, transport, crashed_ranks=[1])


def _measure_wait_cpu_usage(rank, size):
    time.sleep(rank)
    wall_start, cpu_start = time.monotonic(), time.process_time()
    dist.barrier()
    return (time.process_time() - cpu_start) / (time.monotonic() - wall_start)


@each_transport
def test_waiting_rank_sleeps(transport):
    assert run_ranks(_measure_wait_cpu_usage, 2, transport)[0] < 0.2


def _measure_peak_memory_growth(rank, size):
    def get_peak_rss():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024

    tensor, output = torch.ones(3 * 2**24), torch.ones(3 * 2**24)
    before = get_peak_rss()
    for call in (
        lambda: dist.all_reduce(tensor),
        lambda: dist.broadcast(tensor, 0),
        lambda: dist.reduce(tensor, 2),
        lambda: dist.all_to_all_single(output, tensor),
        lambda: dist.all_to_all_single(tensor, tensor),
    ):
        time.sleep(0.1 * rank)  # Data that arrives before the call must be buffered.
        call()
    return get_peak_rss() - before


@linux_only
@each_transport
def test_memory_usage_does_not_grow_with_message_size(transport):
    assert max(run_ranks(_measure_peak_memory_growth, 3, transport)) < 20 * 2**20
