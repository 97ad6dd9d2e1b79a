"""The device check of ``unisono doctor``: two ranks reduce a tensor on each device."""

import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from unisono.torch import Backend
from unisono.torch._devices.runtime import get_runtime

_TENSOR_BYTES = 32 << 20
_REPEAT_COUNT = 3
_TIMEOUT = timedelta(seconds=20)


def _measure_bandwidth(device: torch.device, action: Callable[[], object]) -> float:
    """Returns the best of several runs, in GB/s."""
    durations = []
    for _ in range(_REPEAT_COUNT):
        start = time.perf_counter()
        action()
        torch.accelerator.synchronize(device)
        durations.append(time.perf_counter() - start)
    return _TENSOR_BYTES / min(durations) / 1e9


def _check_path(backend: Backend, device: torch.device) -> tuple[str | None, float]:
    """Returns the path of a large all_reduce, and its bandwidth."""
    values = torch.arange(_TENSOR_BYTES // 4, dtype=torch.float32) % 1021
    options = dist.AllreduceOptions()
    options.asyncOp = False
    for count in (1000, len(values)):
        tensor = (values[:count] * (backend.rank() + 1)).to(device)
        backend.allreduce([tensor], options)
        if not torch.equal(tensor.cpu(), 3 * values[:count]):
            raise RuntimeError(f"an all_reduce of {count} elements gave a wrong result")
    bandwidth = _measure_bandwidth(device, lambda: backend.allreduce([tensor], options))
    return backend.device_path, bandwidth


def _check_device(backend: Backend, device: torch.device) -> dict[str, Any]:
    bandwidths = dict([_check_path(backend, device)])
    if "ipc" in bandwidths:  # Ranks on different devices take the next path.
        with mock.patch.dict(os.environ, UNISONO_DEVICE_PATH="shared"):
            subgroup = backend.subgroup(range(2), "without ipc", _TIMEOUT)
        bandwidths.update([_check_path(subgroup, device)])
        subgroup.shutdown()
    report: dict[str, Any] = {"all_reduce_gb_per_s": bandwidths}
    if backend.rank() == 0:
        host = get_runtime(device).allocate_host_memory(_TENSOR_BYTES)
        tensor = host.to(device)
        report["to_host_gb_per_s"] = _measure_bandwidth(device, lambda: host.copy_(tensor))
        report["to_device_gb_per_s"] = _measure_bandwidth(device, lambda: tensor.copy_(host))
    return report


def check_devices(rank: int, devices: list[str]) -> list[dict[str, Any]]:
    """Runs on two ranks. Rank 0's result is the report."""
    if not dist.is_initialized():
        dist.init_process_group("unisono", timeout=_TIMEOUT)
    store = dist.distributed_c10d._get_default_store()
    reports = []
    for name in devices:
        report: dict[str, Any] = {"device": name, "passed": False}
        reports.append(report)
        device = torch.device(name)
        backend = Backend.form(dist.PrefixStore(name, store), rank, 2, _TIMEOUT)
        try:
            if device.type != "mps":
                torch.accelerator.set_device_index(device.index)
            report |= _check_device(backend, device) | {"passed": True}
            backend.barrier().wait()  # type: ignore[union-attr]
        except RuntimeError as error:
            report |= {"passed": False, "error": str(error)}
            backend.abort()
        backend.shutdown()
    return reports


def summarize_report(report: dict[str, Any]) -> str:
    if not report["passed"]:
        return f"{report['device']}: FAILED"
    paths = ", ".join(
        f"{bandwidth:.1f} GB/s on the {path} path"
        for path, bandwidth in report["all_reduce_gb_per_s"].items()
    )
    return (
        "{device}: passed; all_reduce {paths}; copies {to_host_gb_per_s:.1f} GB/s to the host, "
        "{to_device_gb_per_s:.1f} GB/s to the device"
    ).format(paths=paths, **report)
