"""Selects a rank's device, and checks whether a group can use NCCL."""

import os

import torch
import torch.distributed as dist


def get_device(local_rank: int) -> torch.device:
    """Assigns the host's accelerators to local ranks round-robin."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    if accelerator.type == "mps":
        return accelerator
    return torch.device(accelerator.type, local_rank % torch.accelerator.device_count())


def has_other_native_backend() -> bool:
    """Whether the accelerator has a native backend other than NCCL, such as XCCL."""
    name = dist.Backend.default_device_backend_map.get(get_device(0).type, "gloo")
    return name not in ("gloo", "nccl", "unisono") and dist.is_backend_available(name)


def get_backend_name(use_nccl: bool) -> str:
    """Returns the backend string that init() passes to torch."""
    return "cpu:unisono,cuda:nccl" if use_nccl else "unisono"


def check_local_nccl_support() -> str | None:
    """Returns the reason why this process cannot use NCCL, or None if it can."""
    if not dist.is_nccl_available():
        return "this torch has no NCCL"
    return None if torch.cuda.is_available() else "there is no GPU"


def get_gpu_uuid(local_rank: int) -> str:
    return str(torch.cuda.get_device_properties(get_device(local_rank)).uuid)


def check_nccl_support(
    store: dist.Store, rank: int, size: int, local_rank: int | None = None
) -> str | None:
    """A collective call. Returns None on all ranks if NCCL is usable, or else a reason."""
    if local_rank is None:
        local_rank = int(
            os.environ.get("LOCAL_RANK", dist.get_rank() if dist.is_initialized() else rank)
        )
    # An earlier group of the same name may have voted in this store.
    prefix = f"unisono/nccl/{(store.add('unisono/nccl/voters', 1) - 1) // size}"
    reason = local_reason = check_local_nccl_support()
    if reason is None and store.add(f"{prefix}/{get_gpu_uuid(local_rank)}", 1) > 1:
        reason = "there are more ranks than GPUs"
    if reason is not None:
        store.set(f"{prefix}/why", reason)
    if store.add(f"{prefix}/counted", 1) == size:
        has_reason = store.check([f"{prefix}/why"])
        store.set(f"{prefix}/verdict", store.get(f"{prefix}/why").decode() if has_reason else "")
    # A rank without NCCL need not wait, so it can share a group with ranks that do not vote.
    return local_reason or store.get(f"{prefix}/verdict").decode() or None
