"""For torch 2.11 to 2.13, where the backend's ProcessGroup replaces the one that torch creates."""

import functools
import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d


@functools.cache
def install_wrappers() -> None:
    """Calls that do not involve Unisono are passed through."""
    c10d._new_process_group_helper = _wrap_group_factory(c10d._new_process_group_helper)
    dist.monitored_barrier = c10d.monitored_barrier = _wrap_barrier(c10d.monitored_barrier)


def _wrap_group_factory(create_group: Callable[..., Any]) -> Callable[..., Any]:
    """torch would drop the backends of other devices, so they get a ProcessGroup of their own."""
    signature = inspect.signature(create_group)

    @functools.wraps(create_group)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        arguments = signature.bind(*args, **kwargs).arguments
        backend = arguments["backend"]
        if "unisono" not in str(backend).lower():
            return create_group(*args, **kwargs)
        config = c10d.BackendConfig(backend)
        names = config.get_device_backend_map()
        other_group = None
        if others := [f"{device}:{name}" for device, name in names.items() if name != "unisono"]:
            other_group, store = create_group(**{**arguments, "backend": ",".join(others)})
            if store is None:
                return other_group, store  # This rank is not a member.
            _unregister_group(other_group)
        group, store = create_group(**{**arguments, "backend": "unisono", "device_id": None})
        if store is not None:
            group.set_routes(
                [device for device in names if names[device] == "unisono"], other_group
            )
            group.bound_device_id = arguments.get("device_id")
            c10d._world.pg_map[group] = (backend, store)
            c10d._world.pg_backend_config[group] = str(config)
        return group, store

    return wrapper


def _unregister_group(group: dist.ProcessGroup) -> None:
    world = c10d._world
    c10d._unregister_process_group(world.pg_names.pop(group))
    del world.pg_map[group], world.pg_backend_config[group], world.pg_to_tag[group]
    for groups in world.tags_to_pg.values():
        groups[:] = [other for other in groups if other is not group]


def _wrap_barrier(run_barrier: Callable[..., Any]) -> Callable[..., Any]:
    """torch accepts only the backend name "gloo"."""

    @functools.wraps(run_barrier)
    def wrapper(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        target: Any = group or dist.group.WORLD
        if not hasattr(target, "set_routes") or torch.device("cpu") not in target._device_types:
            return run_barrier(group, timeout, wait_all_ranks)
        if isinstance(timeout, float):
            timeout = timedelta(seconds=timeout)
        timeout = c10d.default_pg_timeout if timeout is None else timeout
        c10d._check_valid_timeout(timeout)
        return target.monitored_barrier(timeout, wait_all_ranks=wait_all_ranks)

    return wrapper
