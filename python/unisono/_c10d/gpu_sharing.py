"""Lets a script use one device index per local rank on a host with fewer devices.

Changing LOCAL_RANK instead would be simpler, but scripts also use it to shard their data.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# The methods that take a device as their first positional argument.
_METHOD_NAMES = ("to", "cuda", "xpu")


class _DeviceIndexMode(TorchFunctionMode):
    """Maps the device arguments of torch's functions, and the results of torch.device."""

    def __init__(self, device_type: str, device_count: int) -> None:
        super().__init__()
        self._device_type = device_type
        self._device_count = device_count

    def map_device(self, value: Any) -> Any:
        if type(value) is int:
            return value % self._device_count if value > 0 else value
        device = torch.device(value) if isinstance(value, str) else value
        if isinstance(device, torch.device) and device.type == self._device_type and device.index:
            return torch.device(device.type, device.index % self._device_count)
        return value

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.device:
            return self.map_device(func(*args, **kwargs))
        if "device" in kwargs:
            kwargs = {**kwargs, "device": self.map_device(kwargs["device"])}
        elif len(args) > 1 and getattr(func, "__name__", None) in _METHOD_NAMES:
            args = (args[0], self.map_device(args[1]), *args[2:])
        return func(*args, **kwargs)


def _patch_index_functions(map_device: Callable[[Any], Any]) -> None:
    """torch's device modules convert their arguments with functions that they import by name."""

    @functools.cache
    def wrap_function(original: Callable[..., int]) -> Callable[..., int]:
        @functools.wraps(original)
        def get_device_index(device: Any, *args: Any, **kwargs: Any) -> int:
            return int(map_device(original(device, *args, **kwargs)))

        return get_device_index

    for name, module in list(sys.modules.items()):
        if name.startswith("torch.") and (original := vars(module).get("_get_device_index")):
            vars(module)["_get_device_index"] = wrap_function(original)


def install_patches() -> None:
    """Has no effect unless this host's ranks outnumber its devices."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return
    module: Any = torch.get_device_module(accelerator)
    device_count, rank_count = module.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not 0 < device_count < rank_count:
        return
    mode = _DeviceIndexMode(accelerator.type, device_count)
    _patch_index_functions(mode.map_device)
    module.device_count = lambda: rank_count
    mode.__enter__()  # type: ignore[no-untyped-call]
