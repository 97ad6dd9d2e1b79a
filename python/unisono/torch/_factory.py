"""Creates backends for ``torch.distributed``."""

from typing import Any

import torch.distributed as dist

from unisono._c10d import gloo_peers, registration, replace, versions
from unisono._c10d.store import Store
from unisono.torch import _groups, _training_memory
from unisono.torch._backend import Backend
from unisono.torch._direct_group import try_create_direct_group
from unisono.torch._process_group import create_process_group
from unisono.torch._reconfiguration import Reconfiguration

# The backend that create_backend() returns next, instead of creating one.
_pending_backends: list[Backend] = []
# Before torch 2.16, the debug wrapper does not keep the Python object of its backend alive.
_wrapped_backends: list[Backend] = []


def init_default_group(name: str, backend: Backend | None = None, **options: Any) -> None:
    """Calls ``init_process_group(name, **options)`` without replacement. Uses `backend` if set."""
    registration.register_backend("unisono", create_backend)
    if backend is not None:
        _pending_backends.append(backend)
    with replace.suspend_replacement():
        dist.init_process_group(name, **options)


def create_backend(options: Any, name: str) -> Backend | dist.ProcessGroup:
    """A ProcessGroup, if returned, replaces the one that torch has created."""
    backend = _pending_backends.pop() if _pending_backends else _create_from_options(options)
    _training_memory.patch_fsdp2()
    backend.requested_name = name
    backend.store = _get_base_store(options.store)
    if gloo_options := getattr(options, "gloo_options", None):  # From ProcessGroupGloo(...).
        backend._options = gloo_options
    else:
        backend.options.global_ranks_in_group = options.global_ranks_in_group
        backend.options.group_name = options.group_id
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:
        _wrapped_backends.append(backend)
    if versions.HAS_PYTHON_BACKENDS and backend.reconfiguration is None:
        return try_create_direct_group(backend) or backend
    return create_process_group(backend, options.store)


def _get_base_store(store: dist.Store) -> dist.Store:
    return getattr(store, "_underlying_non_prefix_store", store)


def _create_from_options(options: Any) -> Backend:
    rank, size, timeout = options.group_rank, options.group_size, options.timeout
    if getattr(options, "enable_reconfigure", False):
        backend = Backend(None, rank, size, timeout)
        backend.reconfiguration = Reconfiguration(options.store)
        return backend
    # A subgroup shares the links of the default group, if that uses Unisono.
    world = options.global_ranks_in_group and dist.group.WORLD
    if world and (parent := _groups.find_backend(world)):
        return parent.subgroup(options.global_ranks_in_group, options.group_id, timeout)
    return Backend.form(_select_bootstrap_store(options), rank, size, timeout)


def _select_bootstrap_store(options: Any) -> dist.Store:
    if options.group_size == 1:
        return Store.in_memory()
    store, base = options.store, _get_base_store(options.store)
    if isinstance(base, Store) and base.is_fresh and not dist.is_initialized():
        store, base.is_fresh = base, False  # Ranks that use the C++ API add no key prefix.
        if not base.may_have_gloo_ranks:
            return store
    return gloo_peers.monitor_store(store, options.store, options.group_rank, options.group_size)
