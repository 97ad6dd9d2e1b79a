"""A rank of check_gpu.py's benchmark: all_reduce and a DDP step on each path, beside Gloo's."""

import functools
import os
import statistics
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

from unisono._c10d import devices

KIB, MIB = 1 << 10, 1 << 20
SIZES = (64, 4 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 25 * MIB, 100 * MIB)
PATHS = ("auto", "shared", "staged")
SECONDS_PER_CASE = 0.25
MIN_REPEAT_COUNT, MAX_REPEAT_COUNT = 5, 300


def measure_seconds(action):
    """The slowest rank's median time of `action` followed by a device synchronization."""

    def time_once():
        start = time.perf_counter()
        action()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def reduce_max(value):
        tensor = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.item()

    estimate = reduce_max(min(time_once() for _ in range(3)))
    repeat_count = min(max(int(SECONDS_PER_CASE / estimate), MIN_REPEAT_COUNT), MAX_REPEAT_COUNT)
    return reduce_max(statistics.median(time_once() for _ in range(repeat_count)))


def print_row(label, seconds_by_name, unit_seconds=1e-6):
    """Also prints each speedup over the first entry, if that is Gloo's."""
    gloo_seconds = seconds_by_name.get("gloo")
    cells = (
        f"{name} {seconds / unit_seconds:8.1f}"
        + (f" ({gloo_seconds / seconds:4.1f}x)" if gloo_seconds and name != "gloo" else "")
        for name, seconds in seconds_by_name.items()
    )
    if dist.get_rank() == 0:
        print(f"{label:>22}  {'  '.join(cells)}", flush=True)


def measure_floor_seconds(tensor):
    """Only the copies of a small call and a rendezvous between them, with no reduction."""
    host, token = torch.empty(tensor.shape, pin_memory=True), torch.zeros(1)
    stream, options = torch.cuda.current_stream(), dist.AllreduceOptions()
    options.asyncOp = False
    backend = get_backend(dist.group.WORLD)

    def copy_out_and_in():
        host.copy_(tensor, non_blocking=True)
        stream.synchronize()
        backend.allreduce([token], options)
        tensor.copy_(host, non_blocking=True)

    return measure_seconds(copy_out_and_in)


def measure_bus_seconds(size, device):
    """All ranks copy `size` bytes to pinned memory and from it at once, as an all_reduce must."""
    pairs = [
        (
            torch.empty(size, dtype=torch.uint8, pin_memory=True),
            torch.empty(size, dtype=torch.uint8, device=device),
        )
        for _ in range(2)
    ]
    pairs[1] = pairs[1][::-1]
    streams = [torch.cuda.Stream() for _ in pairs]

    def copy_both_ways():
        dist.all_reduce(torch.zeros(1))
        for stream, (destination, source) in zip(streams, pairs, strict=True):
            with torch.cuda.stream(stream):
                destination.copy_(source, non_blocking=True)

    return measure_seconds(copy_both_ways)


def get_backend(group):
    return group._get_backend(torch.device("cpu"))


def get_label(name, group):
    return f"auto={get_backend(group).device_path}" if name == "auto" else name


def benchmark_all_reduce(groups, device):
    for size in SIZES:
        tensor = torch.zeros(size // 4, device=device)
        results, async_results = {}, {}
        for name, group in groups.items():
            reduce_tensor = functools.partial(dist.all_reduce, tensor, group=group)
            if size > MIB or name in ("gloo", "auto"):
                seconds = measure_seconds(reduce_tensor)
                results[get_label(name, group)] = seconds
            if size <= MIB and name in ("gloo", "auto"):
                async_results[name] = measure_seconds(
                    lambda f=reduce_tensor: f(async_op=True).wait()
                )
        if size > MIB:
            print_row(f"{size} B, us", results | {"bus": measure_bus_seconds(size, device)})
        else:
            print_row(f"{size} B, us", results | {"floor": measure_floor_seconds(tensor)})
            print_row("asynchronous, us", async_results)


def benchmark_time_slicing(device):
    """A round of one trivial kernel on every rank."""
    tensor = torch.zeros(1, device=device)
    seconds = measure_seconds(lambda: (dist.all_reduce(torch.zeros(1)), tensor.add_(1)))
    print_row("time slicing, us", {"one kernel each": seconds})


def benchmark_message(device):
    tensor, rank = torch.zeros(SIZES[-1] // 4, device=device), dist.get_rank()

    def pass_message():
        if rank < 2:
            dist.recv(tensor, 0) if rank else dist.send(tensor, 1)

    print_row(f"{SIZES[-1]} B, us", {"send": measure_seconds(pass_message)})


def benchmark_ddp(groups, device):
    inputs = torch.randn(8, 256, 768, device=device)

    def measure_step(group):
        with device:
            layers = [
                nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in range(12)
            ]
        model = nn.Sequential(*layers)  # 85M parameters.
        if group is not None:
            model = nn.parallel.DistributedDataParallel(model, process_group=group)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)

        def run_step():
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(inputs).float().square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return measure_seconds(run_step)

    results = {}
    for name, group in groups.items():
        results[name] = measure_step(group)
    print_row("DDP step, ms", results | {"no DDP": measure_step(None)}, 1e-3)


def main():
    device = devices.get_device(int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    timeout = timedelta(seconds=30)
    dist.init_process_group("unisono", timeout=timeout)
    groups = {"gloo": dist.new_group(backend="gloo", timeout=timeout)}
    for path in PATHS:
        os.environ["UNISONO_DEVICE_PATH"] = path
        groups[path] = dist.new_group(timeout=timeout)
    if dist.get_rank() == 0:
        print(
            f"{dist.get_world_size()} ranks, {torch.cuda.device_count()} x "
            f"{torch.cuda.get_device_name()}, torch {torch.__version__}",
            flush=True,
        )
    benchmark_time_slicing(device)
    benchmark_all_reduce(groups, device)
    benchmark_ddp(groups, device)
    benchmark_message(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
