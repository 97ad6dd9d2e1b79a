"""CPU aliases of tensors in unified memory, which torch exposes for MPS from version 2.13."""

import functools
from typing import Any

import torch

from unisono.torch._devices.call import DeviceCall, replace_tensors
from unisono.torch._devices.runtime import DeviceRuntime


def _create_alias(runtime: DeviceRuntime, tensor: torch.Tensor) -> torch.Tensor:
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    if tensor.numel() == 0:
        return alias.view(tensor.shape)
    storage = runtime.module._host_alias_storage(tensor.untyped_storage())
    alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    alias = alias.conj() if tensor.is_conj() else alias
    return torch._neg_view(alias) if tensor.is_neg() else alias


@functools.cache
def has_unified_memory(runtime: DeviceRuntime) -> bool:
    """Checks that the host and the device see each other's writes through an alias."""
    if runtime.has_streams or not hasattr(runtime.module, "_host_alias_storage"):
        return False
    values = torch.arange(1, 1025, dtype=torch.int32, device="cpu")
    try:
        tensor = values.to(runtime.device)[1:]
        runtime.module.synchronize()
        alias = _create_alias(runtime, tensor)
        is_readable = torch.equal(alias, values[1:])
        alias.neg_()
        return is_readable and torch.equal(tensor.clone().cpu(), -values[1:])
    except RuntimeError:
        return False


def try_alias_arguments(call: DeviceCall) -> list[Any] | None:
    """Waits for the device, and returns the call's arguments with CPU aliases of its tensors."""
    runtime = call.runtime
    if runtime.has_streams or not has_unified_memory(runtime):
        return None
    try:
        aliases = {id(tensor): _create_alias(runtime, tensor) for tensor, _, _ in call.operands}
    except RuntimeError:
        return None  # A tensor is in memory that only the device can access.
    runtime.module.synchronize()
    return list(replace_tensors(call.args, aliases))
