"""Makes ``ProcessGroupGloo(...)`` return Unisono's backend. Needs torch 2.14 or later."""

import functools
import sys
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from unisono._c10d import gloo_peers, registration

_BackendType = dist.ProcessGroup.BackendType


@functools.cache
def install_patches(get_factory: Callable[[], registration.BackendFactory | None]) -> None:
    """`get_factory` returns None while replacement is disabled."""
    if not dist.is_gloo_available():
        return
    replacement = _create_replacement_class(c10d.ProcessGroupGloo, get_factory)
    for module in (dist, c10d, torch._C._distributed_c10d):
        vars(module)["ProcessGroupGloo"] = replacement
    _patch_backend_types()


def _is_unisono_backend(backend: object) -> bool:
    return getattr(backend, "requested_name", None) in ("gloo", "unisono")


def _create_replacement_class(
    gloo_class: Any, get_factory: Callable[[], registration.BackendFactory | None]
) -> type:
    """Subclasses of the result are ordinary subclasses of `gloo_class`."""

    class Metaclass(type(gloo_class)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not replacement:
                return super().__call__(*args, **kwargs)
            create_gloo = functools.partial(gloo_class, *args, **kwargs)
            # torch's own uses, for RPC and for the debug wrapper, stay on Gloo.
            caller = sys._getframe(1).f_globals.get("__name__", "")
            create_backend = None if caller.startswith("torch.distributed.") else get_factory()
            request = _parse_arguments(gloo_class, args, kwargs)
            if create_backend is None or request is None:
                return create_gloo()
            return gloo_peers.run_with_fallback(
                lambda: create_backend(request, "gloo"), create_gloo
            )

        def __instancecheck__(cls, instance: object) -> bool:
            if cls is not replacement:
                return bool(super().__instancecheck__(instance))
            return _is_unisono_backend(instance) or isinstance(instance, gloo_class)

        def __subclasscheck__(cls, subclass: type) -> bool:
            if cls is not replacement:
                return bool(super().__subclasscheck__(subclass))
            return issubclass(subclass, gloo_class)

    namespace = {"__module__": gloo_class.__module__, "__doc__": gloo_class.__doc__}
    replacement: type = Metaclass("ProcessGroupGloo", (gloo_class,), namespace)
    return replacement


def _parse_arguments(gloo_class: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns the options of a backend factory, or None for a call that Gloo must handle."""
    arguments = dict(zip(("store", "rank", "size", "timeout"), args, strict=False)) | kwargs
    if len(arguments) != len(args) + len(kwargs) or arguments.pop("enable_reconfigure", False):
        return None
    store, rank, size = (arguments.pop(name, None) for name in ("store", "rank", "size"))
    options = arguments.pop(
        "options" if "options" in arguments else "timeout", c10d.default_pg_timeout
    )
    if isinstance(options, float):
        options = timedelta(seconds=options)
    if isinstance(options, timedelta):
        timeout, options = options, gloo_class._Options()
        options._timeout = timeout
    is_valid = isinstance(store, dist.Store) and isinstance(options, gloo_class._Options)
    if arguments or not is_valid or getattr(options, "enable_reconfigure", False):
        return None
    return SimpleNamespace(
        store=store,
        group_rank=rank,
        group_size=size,
        timeout=options._timeout,
        group_id=options.group_name,
        global_ranks_in_group=[],
        gloo_options=options,
    )


def _patch_backend_types() -> None:
    """DDP casts the backend of a group whose default type is GLOO to Gloo's class, unchecked."""
    group_class: Any = dist.ProcessGroup
    register_backend = group_class._register_backend
    set_default_backend = group_class._set_default_backend

    @functools.wraps(register_backend)
    def register_as_custom(group: Any, device: Any, backend_type: Any, backend: Any = None) -> None:
        if backend_type == _BackendType.GLOO and _is_unisono_backend(backend):
            backend_type = _BackendType.CUSTOM
            if group._get_backend_name() == "gloo":
                set_default_backend(group, backend_type)
        register_backend(group, device, backend_type, backend)

    @functools.wraps(set_default_backend)
    def set_custom_default(group: Any, backend_type: Any) -> None:
        if backend_type == _BackendType.GLOO and any(
            _is_unisono_backend(group._get_backend(device)) for device in group._device_types
        ):
            backend_type = _BackendType.CUSTOM
        set_default_backend(group, backend_type)

    group_class._register_backend = register_as_custom
    group_class._set_default_backend = set_custom_default
