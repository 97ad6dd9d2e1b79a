"""Helpers for PyTorch programs."""

import dataclasses
import sys
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from unisono._c10d import versions

if _problem := versions.check_torch():
    raise ImportError(_problem)

from unisono._c10d import devices, rendezvous, replace
from unisono._c10d.store import Store
from unisono.errors import NotAMemberError
from unisono.torch import _patches
from unisono.torch._backend import Backend
from unisono.torch._factory import init_default_group
from unisono.torch._groups import get_backend
from unisono.torch._recovery import Attempt, agree, shrink
from unisono.torch._status import Status, get_status

_patches.install_patches()

__all__ = [
    "Attempt",
    "Backend",
    "Status",
    "Store",
    "World",
    "agree",
    "empty",
    "get_status",
    "init",
    "real_gloo_group",
    "shrink",
]


@dataclasses.dataclass(frozen=True)
class World:
    """The result of init()."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    device: torch.device
    """The device for this rank's model."""
    backend: str
    launcher: str
    reason: str
    """The environment variables that identified the launcher."""
    meeting_point: str


def init(
    url: str = "env://",
    *,
    rank: int | None = None,
    world_size: int | None = None,
    timeout: timedelta = timedelta(minutes=30),
) -> World:
    """Detects the launcher and this process's rank, and calls ``init_process_group``.

    Without a launcher the world size is 1. A process that the launcher started, but not as a rank,
    prints a message and exits with status 0.
    """
    if dist.is_initialized():
        raise RuntimeError("the default process group exists; call destroy_process_group() first")
    metadata = "nccl" if devices.check_local_nccl_support() is None else ""
    try:
        job, store = rendezvous.join_job(url, rank, world_size, timeout, metadata)
    except NotAMemberError as error:
        print(f"unisono: {error}", file=sys.stderr)
        raise SystemExit(0) from error

    device = devices.get_device(job.local_rank)
    if device.index is not None:
        torch.accelerator.set_device_index(device.index)
    # Vote only if all ranks advertised NCCL: those that do not call this function cannot vote.
    use_nccl = set(job.notes) == {"nccl"} and not devices.check_nccl_support(
        store, job.rank, job.size, job.local_rank
    )
    backend = devices.get_backend_name(use_nccl)
    init_default_group(backend, store=store, rank=job.rank, world_size=job.size, timeout=timeout)
    return World(
        rank=job.rank,
        world_size=job.size,
        local_rank=job.local_rank,
        local_world_size=job.local_size,
        device=device,
        backend=backend,
        launcher=job.launcher,
        reason=job.reason,
        meeting_point=job.place,
    )


def empty(
    *size: int | Sequence[int],
    dtype: torch.dtype | None = None,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """Like ``torch.empty``, in memory that the other ranks of this host reduce from directly."""
    shape = torch.empty(*size, device="meta").shape  # type: ignore[arg-type]
    flat: torch.Tensor = get_backend(group).allocate_tensor(
        shape.numel(), dtype=dtype or torch.get_default_dtype(), device=torch.device("cpu")
    )
    return flat.view(shape)


def real_gloo_group(**options: Any) -> dist.ProcessGroup:
    """Like ``new_group(backend="gloo")``, but uses Gloo even while Unisono replaces it."""
    with replace.suspend_replacement():
        return cast(dist.ProcessGroup, dist.new_group(backend="gloo", **options))
