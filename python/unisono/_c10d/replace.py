"""Replaces the backend that a script requests with Unisono."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from unisono._c10d import gloo_class, gloo_peers, registration, rendezvous, split_group

# Since torch 2.14, Gloo is in the backend registry, where it can be overridden.
_GLOO_IS_REGISTERED = hasattr(c10d, "_register_builtin_gloo_backend")

_backend_factory: registration.BackendFactory | None = None  # None while replacement is disabled.
_reported_backends: set[str] = set()


def enable_replacement(create_backend: registration.BackendFactory) -> None:
    global _backend_factory
    if not hasattr(c10d._new_process_group_helper, "is_unisono_wrapper"):
        c10d._new_process_group_helper = _wrap_group_factory(c10d._new_process_group_helper)
    if _GLOO_IS_REGISTERED:
        registration.register_backend("gloo", create_backend)
        gloo_class.install_patches(_get_backend_factory)
    split_group.install_patch()
    _backend_factory = create_backend


def _get_backend_factory() -> registration.BackendFactory | None:
    return _backend_factory


@contextlib.contextmanager
def suspend_replacement() -> Iterator[None]:
    global _backend_factory
    saved_factory, _backend_factory = _backend_factory, None
    if saved_factory and _GLOO_IS_REGISTERED:
        c10d._register_builtin_gloo_backend()
    try:
        yield
    finally:
        if saved_factory:
            enable_replacement(saved_factory)


# Whether NCCL is usable depends on the group, and the selected backend determines the group's
# devices. torch has no hook that runs early enough, so this wraps the function that creates groups.
def _wrap_group_factory(create_group: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(create_group)

    @functools.wraps(create_group)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not _backend_factory:
            return create_group(*args, **kwargs)
        arguments = signature.bind(*args, **kwargs).arguments
        requested = str(arguments["backend"]).lower()
        arguments["backend"] = _select_backend(requested, arguments)

        def create_with_gloo() -> Any:
            with suspend_replacement():
                return create_group(*args, **kwargs)

        if "gloo" in requested or requested == "undefined":
            group, store = gloo_peers.run_with_fallback(
                lambda: create_group(**arguments), create_with_gloo
            )
        else:
            group, store = create_group(**arguments)
        if requested == "gloo" and store is not None:
            c10d._world.pg_map[group] = (dist.Backend(requested), store)  # For get_backend().
        return group, store

    wrapper.is_unisono_wrapper = True  # type: ignore[attr-defined]
    return wrapper


def _select_backend(requested: str, arguments: dict[str, Any]) -> str:
    names = {part.rpartition(":")[2].strip() for part in requested.split(",")}
    gloo = "gloo" if _GLOO_IS_REGISTERED else "unisono"
    members = arguments["global_ranks_in_group"]
    if members and dist.get_rank() not in members:
        return requested  # This rank creates no group.

    if requested == "mpi" and not dist.is_mpi_available():
        if not members:  # torch expects MPI to supply the rank and the world size.
            job = rendezvous.join_default_group("env://", arguments["timeout"])
            arguments["store"], arguments["group_rank"], arguments["group_size"] = job
        return _fall_back_to_unisono(requested, "this torch has no MPI", arguments)
    if requested == "tcp":
        return _fall_back_to_unisono(requested, "PyTorch has removed that backend", arguments)
    if "nccl" in names or requested == "undefined":
        from unisono._c10d import devices

        reason = _check_nccl_support(arguments)
        if requested == "undefined":
            if reason is None:
                return f"cpu:{gloo},cuda:nccl"
            return requested if devices.has_other_native_backend() else "unisono"
        if reason is not None:
            return _fall_back_to_unisono("nccl", reason, arguments)
        return requested.replace("gloo", gloo)
    return requested.replace("gloo", gloo) if "gloo" in names else requested


def _check_nccl_support(arguments: dict[str, Any]) -> str | None:
    """The ranks vote, unless the group may include ranks without Unisono, which would not."""
    from unisono._c10d import devices

    store: Any = dist.PrefixStore(arguments["group_name"], arguments["store"])
    is_side_group = (
        not arguments["global_ranks_in_group"] and arguments.get("group_desc") != "default_pg"
    )
    base = store._underlying_non_prefix_store
    may_have_gloo_ranks = getattr(base, "may_have_gloo_ranks", False)
    if is_side_group or rendezvous.is_fallback_store(base) or may_have_gloo_ranks:
        return devices.check_local_nccl_support()
    return devices.check_nccl_support(store, arguments["group_rank"], arguments["group_size"])


def _fall_back_to_unisono(requested: str, reason: str, arguments: dict[str, Any]) -> str:
    rank = dist.get_rank() if arguments["global_ranks_in_group"] else arguments["group_rank"]
    if rank == 0 and requested not in _reported_backends:
        _reported_backends.add(requested)
        sys.stderr.write(f"unisono: replacing backend '{requested}', since {reason}\n")
    return "unisono"
