"""Lets the `backend` filter of ``split_group`` name the backends that Unisono has replaced."""

import functools
import inspect
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_REPLACEABLE_NAMES = ("gloo", "nccl")


def install_patch() -> None:
    split = c10d.split_group
    signature = inspect.signature(split)
    if "backend" not in signature.parameters or hasattr(split, "is_unisono_wrapper"):
        return

    @functools.wraps(split)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        requested = call.arguments.get("backend")
        parent = call.arguments.get("parent_pg") or dist.group.WORLD
        if requested is None or parent not in c10d._world.pg_map:
            return split(*args, **kwargs)
        parent_backends = c10d.BackendConfig(dist.get_backend(parent)).get_device_backend_map()
        call.arguments["backend"] = _translate_filter(str(requested).lower(), parent_backends)
        return split(*call.args, **call.kwargs)

    wrapper.is_unisono_wrapper = True  # type: ignore[attr-defined]
    c10d.split_group = dist.split_group = wrapper


def _translate_filter(requested: str, parent_backends: dict[str, str]) -> str:
    """torch requires each name in `requested` to equal the parent's name for that device."""
    if ":" not in requested:
        names = parent_backends.values()
        is_replaced = requested in _REPLACEABLE_NAMES and requested not in names
        return "unisono" if is_replaced and "unisono" in names else requested
    parts = []
    for part in requested.split(","):
        device, _, name = map(str.strip, part.partition(":"))
        is_replaced = name in _REPLACEABLE_NAMES and parent_backends.get(device) == "unisono"
        parts.append(f"{device}:unisono" if is_replaced else part)
    return ",".join(parts)
