"""A rank that times calls through torch.distributed, as requested by run.py.

Rank 0 reads requests from its standard input, and replies as native/timer.hpp describes. A request
names a call in workloads.py. The suffix `:gloo`, `:null` or `:fake` selects another backend. The
last is torch's, in C++, and does no communication.
"""

import functools
import importlib
import statistics
import sys

import torch
import torch.distributed as dist
from batches import Call, Timer
from workloads import make_call

import unisono.torch


class NullBackend(torch._C._distributed_c10d.Backend):
    """The lower bound for a Python backend: its blocking all_reduce does nothing."""

    supports_abort_hooks = False

    def getBackendName(self) -> str:
        return "null"

    def allreduce(self, *_arguments: object) -> None:
        pass


@functools.cache
def get_group(backend: str) -> dist.ProcessGroup:
    if backend == "gloo":
        return unisono.torch.real_gloo_group()
    if backend == "null":
        dist.Backend.register_backend(
            backend, lambda _store, rank, size, _timeout: NullBackend(rank, size), devices=["cpu"]
        )
    if backend == "fake":
        importlib.import_module("torch.testing._internal.distributed.fake_pg")
    if backend in ("null", "fake"):
        group = dist.new_group(backend=backend)
        assert isinstance(group, dist.ProcessGroup)
        return group
    if backend:
        raise ValueError(f"unknown backend {backend!r}")
    return dist.distributed_c10d._get_default_group()


def add_device_sync(call: Call, device: str) -> Call:
    def call_and_synchronize() -> None:
        call()
        torch.accelerator.synchronize()

    return call if device == "cpu" else call_and_synchronize


def reduce_max(value: float) -> float:
    values = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return values.item()


@functools.lru_cache(maxsize=3)  # One entry for each candidate of a table cell.
def get_timer(call_name: str, size: int, device: str) -> Timer:
    name, _, backend = call_name.partition(":")
    call = make_call(name, size, device, get_group(backend))
    # A median would omit the calls that lose a time slice.
    summarize = statistics.fmean if name == "busy" else statistics.median
    return Timer(add_device_sync(call, device), reduce_max, summarize)


def main(device: str) -> None:
    dist.init_process_group("unisono")
    while True:
        request = [sys.stdin.readline() if dist.get_rank() == 0 else ""]
        dist.broadcast_object_list(request)
        call_name, size, seconds = (request[0] or "end 0 0").split()
        if call_name == "end":
            break
        result = get_timer(call_name, int(size), device).measure_us(float(seconds))
        if dist.get_rank() == 0:
            print("time", result, flush=True)
    get_timer.cache_clear()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
