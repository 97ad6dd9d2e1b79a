"""A process group that calls the backend directly when nothing needs torch's dispatcher.

The dispatcher and its way back into Python take longer than a small collective.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from unisono._c10d import versions
from unisono.torch import _signatures
from unisono.torch._backend import Backend

_Base: Any = dist.ProcessGroup
# Each of these asks for a hook that the dispatcher runs.
_HOOK_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_DIST_NAN_CHECK")


class DirectProcessGroup(_Base):  # type: ignore[misc]
    def __init__(self, backend: Backend, store: dist.Store) -> None:
        super().__init__(store, backend.rank(), backend.size())
        self._backend = backend
        self._has_user_hooks = False

    def register_pre_hook(self, *args: Any, **kwargs: Any) -> Any:
        self._has_user_hooks = True
        return super().register_pre_hook(*args, **kwargs)

    def register_post_hook(self, *args: Any, **kwargs: Any) -> Any:
        self._has_user_hooks = True
        return super().register_post_hook(*args, **kwargs)


def try_create_direct_group(backend: Backend) -> dist.ProcessGroup | None:
    """For a backend factory, whose result then replaces the group that torch has created. Returns
    None unless that group has no other backend, and no debugging aid is requested."""
    if not versions.FORWARDS_ALL_METHODS or dist.get_debug_level() == dist.DebugLevel.DETAIL:
        return None
    if any(os.environ.get(name, "") not in ("", "0") for name in _HOOK_VARIABLES):
        return None
    # torch does not pass the group's configuration to the factory.
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    variables = frame.f_locals if frame else {}
    config, original = variables.get("backend_config"), variables.get("pg")
    if config is None or original is None:
        return None
    names = config.get_device_backend_map()
    if set(names.values()) != {backend.requested_name}:
        return None
    group = DirectProcessGroup(backend, original.get_group_store())
    for device in names:
        group._register_backend(torch.device(device), group.CUSTOM, backend)
    group._set_default_backend(group.CUSTOM)
    group.bound_device_id = original.bound_device_id
    return group


def _create_method(name: str) -> Callable[..., Any]:
    call_backend = getattr(Backend, name)
    call_base = getattr(dist.ProcessGroup, name)
    get_mode_count = torch._C._len_torch_dispatch_stack
    registers_works = c10d._allow_inflight_collective_as_graph_input

    def call_dispatcher(self: DirectProcessGroup, *args: Any, **kwargs: Any) -> Any:
        return call_base(self, *args, **kwargs)

    # pybind11 skips the override only if the calling function has the override's name.
    call_dispatcher.__code__ = call_dispatcher.__code__.replace(co_name=name)

    def run_operation(self: DirectProcessGroup, *args: Any, **kwargs: Any) -> Any:
        if not (
            profiler._is_profiler_enabled
            or self._has_user_hooks
            or get_mode_count()
            or registers_works()
        ):
            try:
                if work := call_backend(self._backend, *args, **kwargs):
                    work.bypasses_dispatcher = True
                return work
            except NotImplementedError:
                pass  # A tensor has no storage: it is a meta tensor, or wraps another.
        return call_dispatcher(self, *args, **kwargs)

    return run_operation


if versions.FORWARDS_ALL_METHODS:
    _collective_names = (signature.names[0] for signature in _signatures.COLLECTIVES)
    for _name in (*_collective_names, "send", "recv", "recv_anysource"):
        if hasattr(dist.ProcessGroup, _name):
            setattr(DirectProcessGroup, _name, _create_method(_name))
