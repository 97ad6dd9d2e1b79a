"""Times the launcher, group initialization, subgroups and the store against PyTorch's."""

import functools
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import unisono
from unisono.torch import Store

UNISONO = str(Path(sysconfig.get_path("scripts"), "unisono"))


def time_interleaved(rounds: int, **actions: Callable[[], object]) -> dict[str, float]:
    """Returns the median milliseconds of each action, from interleaved runs."""
    times: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(rounds):
        for name, action in actions.items():
            start = time.perf_counter()
            action()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(samples) for name, samples in times.items()}


def print_results(label: str, results: dict[str, float], unit: str = "ms") -> None:
    print(f"{label:<44}" + ", ".join(f"{name} {x:.4g} {unit}" for name, x in results.items()))


def run_concurrently(*commands: list[str]) -> None:
    env = {**os.environ, "OMP_NUM_THREADS": "1"}  # Otherwise torchrun prints a warning.
    processes = [subprocess.Popen(argv, stdout=subprocess.DEVNULL, env=env) for argv in commands]
    for process in processes:
        if process.wait() != 0:
            sys.exit(f"{process.args!r} failed")


def time_launchers() -> None:
    with tempfile.TemporaryDirectory() as directory:
        empty = str(Path(directory, "empty.py"))
        Path(empty).touch()
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", empty]
        results = time_interleaved(
            7,
            bare=lambda: run_concurrently([sys.executable, empty], [sys.executable, empty]),
            unisono=lambda: run_concurrently([UNISONO, "run", "-n", "2", empty]),
            torchrun=lambda: run_concurrently(torchrun),
        )
    print_results("Two empty scripts", results)
    barriers = [UNISONO, "bench", "-n", "64", "--ops", "barrier", "--seconds", "0"]
    results = time_interleaved(5, unisono=lambda: run_concurrently(barriers))
    print_results("64 ranks: start, initialize, barrier, exit", results)


def time_subgroups(_rank: int) -> dict[str, float]:
    unisono.torch.init()

    def run_once(backend: str) -> None:
        group = dist.new_group(backend=backend)
        assert isinstance(group, dist.ProcessGroup)
        dist.all_reduce(torch.ones(1), group=group)
        dist.destroy_process_group(group)

    return time_interleaved(50, unisono=lambda: run_once("unisono"), gloo=lambda: run_once("gloo"))


def time_stores() -> None:
    stores = {
        "unisono": Store.serve("127.0.0.1", 0, "secret"),
        "TCPStore": dist.TCPStore("127.0.0.1", 0, 1, True, use_libuv=sys.platform != "win32"),
    }
    rounds = 500

    def send_requests(store: dist.Store) -> None:
        for _ in range(rounds):
            store.set("key", "value")
            store.get("key")
            store.add("counter", 1)

    actions = {name: functools.partial(send_requests, store) for name, store in stores.items()}
    rates = {name: 3 * rounds / ms for name, ms in time_interleaved(15, **actions).items()}
    print_results("Store: set, get and add", rates, "k/s")


if __name__ == "__main__":
    time_launchers()
    print_results("Subgroup: create, all_reduce, destroy", unisono.spawn(time_subgroups, 2)[0])
    time_stores()
