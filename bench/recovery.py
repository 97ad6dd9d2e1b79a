"""Measures the latency of failure detection and recovery, through PyTorch with four local ranks."""

import argparse
import contextlib
import multiprocessing
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.queues import SimpleQueue

import torch
import torch.distributed as dist

import unisono.torch

RANK_COUNT = 4
# The event that a rank records when it injects the fault. Other events mark the end of a stage.
FAULT_EVENT = "fault injected"

RecordEvent = Callable[[str], None]
Scenario = Callable[[int, RecordEvent], None]
EventQueue = SimpleQueue[tuple[str, float]]


def all_reduce_until_error(tensor: torch.Tensor) -> None:
    try:
        while True:
            dist.all_reduce(tensor)
    except dist.DistBackendError:
        return


def inject_kill(rank: int, record: RecordEvent) -> None:
    def kill_self() -> None:
        record(FAULT_EVENT)
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))

    if rank == 0:
        threading.Timer(0.1, kill_self).start()
    tensor = torch.zeros(1024)
    all_reduce_until_error(tensor)
    record("kill -9 to the error on every survivor, ms")
    unisono.torch.shrink()
    dist.all_reduce(tensor)
    record("kill -9 to their next finished all_reduce, ms")


def inject_abort(rank: int, record: RecordEvent) -> None:
    if rank == 0:
        time.sleep(0.1)
        record(FAULT_EVENT)
        dist.distributed_c10d._get_default_group().abort()
    all_reduce_until_error(torch.zeros(1))
    record("abort() to the error on every rank, ms")


def inject_interrupt(rank: int, record: RecordEvent) -> None:
    def send_sigint() -> None:
        record(FAULT_EVENT)
        signal.raise_signal(signal.SIGINT)

    if rank == RANK_COUNT - 1:
        return time.sleep(0.3)  # Keeps the other ranks blocked.
    if rank == 0:
        threading.Timer(random.uniform(0.1, 0.2), send_sigint).start()
    with contextlib.suppress(KeyboardInterrupt):
        all_reduce_until_error(torch.zeros(1))
    record("Ctrl-C on one rank to the end of every wait, ms")


def inject_mismatch(rank: int, record: RecordEvent) -> None:
    record(FAULT_EVENT)
    try:
        dist.broadcast(torch.zeros(1), (rank + 1) % RANK_COUNT)  # No rank sends: the worst case.
    except dist.DistBackendError:
        record("Mismatched roots to the error on every rank, ms")


def run_scenario(scenario: Scenario, rank: int, path: str, queue: EventQueue) -> None:
    unisono.torch.init(f"file://{path}", rank=rank, world_size=RANK_COUNT)
    dist.barrier()
    scenario(rank, lambda event: queue.put((event, time.perf_counter())))
    time.sleep(0.2)  # A process exit uses much CPU time, which would delay the other ranks.


def measure_idle_cpu_usage(rank: int) -> float:
    unisono.torch.init()
    time.sleep(3 * rank)
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    dist.barrier()
    return (time.process_time() - cpu_start) / (time.perf_counter() - wall_start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_known_args()[0].rounds
    context = multiprocessing.get_context("spawn" if os.name == "nt" else "forkserver")
    context.set_forkserver_preload(["unisono.torch"])
    print("| What | Median | Worst |\n| --- | --- | --- |")
    for scenario in (inject_kill, inject_abort, inject_interrupt, inject_mismatch):
        delays: dict[str, list[float]] = {}
        for _ in range(rounds):
            queue: EventQueue = context.SimpleQueue()
            with tempfile.TemporaryDirectory() as directory:
                path = f"{directory}/store"
                processes = [
                    context.Process(target=run_scenario, args=(scenario, rank, path, queue))  # type: ignore[attr-defined]
                    for rank in range(RANK_COUNT)
                ]
                for process in processes:
                    process.start()
                for process in processes:
                    process.join()
            times: dict[str, list[float]] = {}
            while not queue.empty():
                event, timestamp = queue.get()
                times.setdefault(event, []).append(timestamp)
            start = min(times.pop(FAULT_EVENT))
            for event, samples in times.items():
                delays.setdefault(event, []).append(1e3 * (max(samples) - start))
        for event, samples in delays.items():
            print(f"| {event} | {statistics.median(samples):.1f} | {max(samples):.1f} |")
    print(f"| CPU usage of a waiting rank | {unisono.spawn(measure_idle_cpu_usage, 2)[0]:.2%} | |")


if __name__ == "__main__":
    main()
