"""Reports whether a process group uses Unisono, which its backend name does not show."""

import dataclasses
import os
import sys

import torch
import torch.distributed as dist

from unisono.torch._groups import find_backend


@dataclasses.dataclass(frozen=True)
class Status:
    """The result of get_status(). It is true if Unisono is active, and prints as one line."""

    is_active: bool
    transport: str | None
    """`shm`, `tcp`, `shm+tcp` or, in a group of one, `none`. None unless Unisono is active."""
    description: str

    def __bool__(self) -> bool:
        return self.is_active

    def __str__(self) -> str:
        return f"Unisono is {'active' if self.is_active else 'not active'}: {self.description}"


def _describe_missing_group() -> str:
    world_size = os.environ.get("WORLD_SIZE", "1")
    if world_size == "1":
        return "there is no process group"
    return f"there is no process group, so each of the {world_size} ranks works alone"


def _is_accelerate_single_process() -> bool:
    """On the CPU, Accelerate can create a process group and then not use it."""
    state_class = getattr(sys.modules.get("accelerate.state"), "PartialState", None)
    return bool(getattr(state_class, "_shared_state", {}).get("num_processes") == 1)


def get_status(group: dist.ProcessGroup | None = None) -> Status:
    """Returns whether `group`, or else the default group, uses Unisono. It does not communicate."""
    if group is None and not dist.is_initialized():
        return Status(False, None, _describe_missing_group())
    group = group or dist.distributed_c10d._get_default_group()
    if not isinstance(group, dist.ProcessGroup):
        return Status(False, None, "this rank is not a member of the group")
    backends = {device.type: find_backend(group, device) for device in group._device_types}
    backend = next((backend for backend in backends.values() if backend is not None), None)
    configuration = dist.get_backend_config(group)
    if backend is None:
        return Status(False, None, f"the group has PyTorch's own '{configuration}'")
    description = f"rank {group.rank()} of {group.size()}, transport {backend.transport}"
    for device, other_backend in backends.items():
        if other_backend is None:
            name = group._get_backend(torch.device(device)).name()
            description += f"; {device} tensors use {name}"
    if group.size() > 1 and _is_accelerate_single_process():
        description += "; but under Accelerate each rank trains alone: set ACCELERATE_USE_CPU=1"
    return Status(True, backend.transport, description)
