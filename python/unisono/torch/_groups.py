"""Finds Unisono's backend in PyTorch's process groups."""

import torch
import torch.distributed as dist

from unisono.torch._backend import Backend

_CPU = torch.device("cpu")


def find_backend(group: dist.ProcessGroup, device: torch.device = _CPU) -> Backend | None:
    """Returns the group's backend for `device`, or None if that is not Unisono."""
    has_device = torch.device(device.type) in group._device_types
    backend = group._get_backend(device) if has_device else None
    backend = getattr(backend, "wrapped_pg", backend)  # With TORCH_DISTRIBUTED_DEBUG=DETAIL.
    return backend if isinstance(backend, Backend) else None


def get_backend(group: dist.ProcessGroup | None, device: torch.device = _CPU) -> Backend:
    """Like find_backend(), but raises ValueError. `group=None` is the default group."""
    group = group or dist.distributed_c10d._get_default_group()
    if (backend := find_backend(group, device)) is None:
        raise ValueError(
            f"this call requires Unisono for {device.type} tensors, "
            f"but the group has '{dist.get_backend_config(group)}'"
        )
    return backend
