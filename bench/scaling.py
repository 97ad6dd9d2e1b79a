"""CPU time and memory against the number of groups, pending calls and recoveries, on two ranks."""

import argparse
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from results import format_number, format_table

import unisono

BOTH_RANKS = [0, 1]

# Returns the objects that must stay alive until the measurement ends.
Workload = Callable[[unisono.Group, int], object]


def open_groups(world: unisono.Group, count: int) -> list[unisono.Group]:
    return [world.subgroup(BOTH_RANKS) for _ in range(count)]


def open_and_close_groups(world: unisono.Group, count: int) -> None:
    for _ in range(count):
        with world.subgroup(BOTH_RANKS) as group:
            group.barrier()


def shrink_repeatedly(world: unisono.Group, count: int) -> unisono.Group:
    group = world.subgroup(BOTH_RANKS)
    for _ in range(count):
        group.abort()
        group = group.shrink()
    return group


def make_pending_workload(keep_work: bool, group_per_call: bool) -> Workload:
    def post_and_complete_receives(world: unisono.Group, count: int) -> object:
        groups = open_groups(world, count) if group_per_call else [world] * count
        peer = 1 - world.rank
        works = []
        for tag, group in enumerate(groups):
            work = group.receive(np.empty(1), peer, tag, async_op=True)
            if keep_work:
                works.append(work)
        world.barrier()
        for tag, group in enumerate(groups):
            group.send(np.ones(1), peer, tag)
        for work in works:
            work.wait()
        return groups, works

    return post_and_complete_receives


WORKLOADS: dict[str, Workload] = {
    "Open groups": open_groups,
    "Opened and closed groups": open_and_close_groups,
    "Pending calls in one group, kept": make_pending_workload(True, False),
    "Pending calls in one group, dropped": make_pending_workload(False, False),
    "Pending calls, one per group, kept": make_pending_workload(True, True),
    "Pending calls, one per group, dropped": make_pending_workload(False, True),
    "Recoveries": shrink_repeatedly,
}


def get_peak_memory_bytes() -> int:
    """0 on Windows."""
    if sys.platform == "win32":
        return 0
    if sys.platform == "linux":  # There ru_maxrss starts at the parent process's value.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure_workload(rank: int, name: str, count: int) -> tuple[float, int]:
    """Returns the CPU seconds of all threads, teardown included, and the growth of peak memory."""
    with unisono.Group() as world:
        world.barrier()
        start_bytes, start_seconds = get_peak_memory_bytes(), time.process_time()
        objects = WORKLOADS[name](world, count)
        world.barrier()
        del objects
        world.barrier()
        return time.process_time() - start_seconds, get_peak_memory_bytes() - start_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000])
    counts = parser.parse_args().counts
    rows = []
    for name in WORKLOADS:
        for count in counts:
            results = unisono.spawn(measure_workload, 2, (name, count))
            seconds, size = (max(column) for column in zip(*results, strict=True))
            values = [seconds, 1e6 * seconds / count, size / 2**20, size / count]
            rows.append([name, f"{count:,}", *map(format_number, values)])
    header = ["Workload", "Count", "CPU, s", "CPU each, µs", "Memory, MiB", "Memory each, B"]
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
