"""Recovery from the loss of a rank, for PyTorch programs."""

import dataclasses
import sys
from datetime import timedelta
from types import TracebackType

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from unisono.torch._factory import init_default_group
from unisono.torch._groups import find_backend, get_backend


def agree(
    ok: bool,
    group: dist.ProcessGroup | None = None,
    *,
    timeout: timedelta | None = None,
    allow_minority: bool = False,
) -> bool:
    """Returns on all surviving ranks whether all of them passed True. Works in a failed group."""
    return get_backend(group).agree(ok, timeout, allow_minority)


def shrink(*, timeout: timedelta | None = None, allow_minority: bool = False) -> list[int]:
    """Replaces the default group with a group of the surviving ranks, and destroys all others.

    Returns each survivor's previous rank. A live rank is excluded if it does not make this call
    within `timeout`, which defaults to the group's timeout.
    """
    world = c10d._get_default_group()
    backend = get_backend(world)
    if any(find_backend(world, device) is None for device in world._device_types):
        raise ValueError(
            f"only Unisono's part of '{dist.get_backend_config()}' can be shrunk; "
            "call init_process_group('unisono')"
        )
    new_backend = backend.create_survivor_backend(timeout, allow_minority)
    store = c10d._get_default_store()
    c10d._abort_process_group()
    init_default_group(
        "unisono",
        new_backend,
        store=dist.PrefixStore("shrunk", store),
        rank=new_backend.rank(),
        world_size=new_backend.size(),
        timeout=new_backend.options._timeout,
    )
    return new_backend.parent_ranks


@dataclasses.dataclass
class Attempt:
    """A context manager whose block completes on all surviving ranks, or on none.

    If the default group fails within the block on any rank, the exception is suppressed, the group
    is shrunk, and `completed` stays False on every rank. Other exceptions propagate.
    """

    timeout: timedelta | None = None
    allow_minority: bool = False
    completed: bool = dataclasses.field(default=False, init=False)

    def __enter__(self) -> "Attempt":
        self.completed = False
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        backend = get_backend(None)
        # Through a future, as in DDP, the backend's errors arrive as plain RuntimeErrors.
        if error is not None and not (isinstance(error, RuntimeError) and backend.failure):
            return False
        self.completed = backend.agree(error is None, self.timeout, self.allow_minority)
        if not self.completed:
            survivors = shrink(timeout=self.timeout, allow_minority=self.allow_minority)
            if dist.get_rank() == 0:
                count = f"{len(survivors)} of {backend.size()} ranks"
                sys.stderr.write(f"unisono: continuing with {count}, since {backend.failure}\n")
        return True
