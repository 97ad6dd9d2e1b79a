"""Places the communication buffers of DDP and FSDP2 in shared buffers, and keeps the memory of
gradients mapped between steps."""

import ctypes
import functools
import math
import os
import platform
import shutil
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from unisono.torch._backend import Backend
from unisono.torch._groups import find_backend

_CPU = torch.device("cpu")
_MIN_SHARED_BYTES = 64 << 10
_MIN_FSDP2_BYTES = 1 << 20  # It allocates for every call, which must cost less than it saves.
_MAX_SHARED_BYTES = 4 << 30
_MAX_SHARING_RANKS = 32
_MAX_RETAINED_BYTES = 1 << 30
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_MMAP_THRESHOLD = 32 << 20  # The limit of glibc's own adjustment.

_shared_sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # By storage.
# The reducers that have not rebuilt their buckets yet.
_reducer_backends: weakref.WeakKeyDictionary[Any, Backend] = weakref.WeakKeyDictionary()
_trim_threshold = 2 * _MAX_MMAP_THRESHOLD


@functools.cache
def _get_budget_bytes(rank_count: int) -> int:
    """All ranks together leave seven eighths of /dev/shm to others, such as data loaders."""
    if sys.platform != "linux":
        return _MAX_SHARED_BYTES
    return min(shutil.disk_usage("/dev/shm").free // 8 // rank_count, _MAX_SHARED_BYTES)


def _find_sharing_backend(group: dist.ProcessGroup) -> Backend | None:
    backend = find_backend(group)
    if backend is None or backend.reconfiguration is not None:  # It may have no members yet.
        return None
    return backend if backend.transport == "shm" else None


def _try_allocate(backend: Backend, count: int, dtype: torch.dtype) -> torch.Tensor | None:
    size = count * dtype.itemsize
    rank_count = dist.get_world_size() if dist.is_initialized() else backend.size()
    budget = _get_budget_bytes(min(rank_count, _MAX_SHARING_RANKS))
    if not _MIN_SHARED_BYTES <= size <= budget - sum(_shared_sizes.values()):
        return None
    tensor: torch.Tensor = backend.allocate_tensor(count, dtype=dtype, device=_CPU)
    _shared_sizes[tensor.untyped_storage()] = size
    return tensor


class _BucketAllocator(TorchDispatchMode):
    """Serves the reducer's calls to ``at::empty``. Its own allocator hook needs torch 2.16."""

    def __init__(self, backend: Backend) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._backend = backend

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.aten.empty.memory_format and len(args[0]) == 1:
            dtype = kwargs.get("dtype")
            if dtype and dtype.is_floating_point and kwargs.get("device") == _CPU:
                bucket = _try_allocate(self._backend, args[0][0], dtype)
                if bucket is not None:
                    return bucket
        return func(*args, **kwargs)


def _retain_freed_memory(gradient_bytes: int) -> None:
    """glibc returns the freed gradients to the kernel, so each step would fault them in again."""
    global _trim_threshold
    is_configured = any(name.startswith("MALLOC_") and "THRESHOLD" in name for name in os.environ)
    if is_configured or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return
    if sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        _trim_threshold = max(_trim_threshold, min(2 * gradient_bytes, _MAX_RETAINED_BYTES))
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, _trim_threshold)


def patch_ddp() -> None:
    ddp_type: Any = torch.nn.parallel.DistributedDataParallel
    reducer_type: Any = dist.Reducer
    create_reducer, rebuild_original = ddp_type._ddp_init_helper, reducer_type._rebuild_buckets

    def create_sharing_reducer(
        self: Any, parameters: Sequence[torch.Tensor], *args: Any, **kwargs: Any
    ) -> Any:
        backend = None
        if all(item.is_cpu for item in parameters) and find_backend(self.process_group):
            _retain_freed_memory(sum(item.numel() * item.element_size() for item in parameters))
            # These buckets are the gradients, which a forked child would share with its parent.
            default = "1" if self.gradient_as_bucket_view else "0"
            if os.environ.get("DDP_DISABLE_COMM_MEM", default) != "1":
                backend = _find_sharing_backend(self.process_group)
        if backend is None:
            return create_reducer(self, parameters, *args, **kwargs)
        with _BucketAllocator(backend):
            result = create_reducer(self, parameters, *args, **kwargs)
        if self.static_graph or not self.find_unused_parameters:
            _reducer_backends[self.reducer] = backend
        return result

    def rebuild_buckets(self: Any) -> Any:
        if (backend := _reducer_backends.get(self)) is None:
            return rebuild_original(self)
        with _BucketAllocator(backend):
            if is_rebuilt := rebuild_original(self):
                del _reducer_backends[self]
        return is_rebuilt

    ddp_type._ddp_init_helper = create_sharing_reducer
    # Unlike torch.compiler.disable(), this imports Dynamo only at the first call.
    reducer_type._rebuild_buckets = torch._disable_dynamo(rebuild_buckets)


def patch_fsdp2() -> None:
    """Does nothing unless the program has imported FSDP2, which takes about a second."""
    module = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_collectives")
    for name in ("DefaultAllGather", "DefaultReduceScatter"):
        if hasattr(module, name):
            _patch_fsdp2_collective(getattr(module, name))


@functools.cache
def _patch_fsdp2_collective(collective_type: Any) -> None:
    """From the second step on, shares the larger buffer of each call, which is temporary."""
    call_original, allocate_original = collective_type.__call__, collective_type.allocate

    def call(
        self: Any, output_tensor: Any, input_tensor: Any, group: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if input_tensor.is_cpu and not torch.compiler.is_compiling():
            count = max(output_tensor.numel(), input_tensor.numel())
            if count * input_tensor.element_size() >= _MIN_FSDP2_BYTES:
                self._unisono_last_call = (_find_sharing_backend(group), count)
        return call_original(self, output_tensor, input_tensor, group, *args, **kwargs)

    def allocate(self: Any, size: Sequence[int], *, dtype: torch.dtype, device: Any) -> Any:
        backend, count = getattr(self, "_unisono_last_call", (None, 0))
        if backend and torch.device(device).type == "cpu" and math.prod(size) == count:
            tensor = _try_allocate(backend, count, dtype)
            if tensor is not None:
                return tensor
        return allocate_original(self, size, dtype=dtype, device=device)

    collective_type.__call__, collective_type.allocate = call, allocate
