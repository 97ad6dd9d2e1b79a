"""Keeps a Python ``dist.Store`` alive while torch's C++ objects refer to it.

A PrefixStore or a ProcessGroup holds only the C++ half of such a store, and every call fails once
the Python half has been collected. torch does not expose the C++ reference count, so this module
reads it from memory.
"""

import ctypes
import functools
import sys
import threading

import torch.distributed as dist

from unisono._c10d import versions

_retained_stores: list[dist.Store] = []
_release_lock = threading.Lock()


def retain_if_referenced(store: dist.Store) -> None:
    """Called from ``__del__``, which Python runs at most once for an object."""
    if not _is_layout_known() or _read_reference_count(store) > 1:
        _retained_stores.append(store)


def release_unreferenced() -> None:
    """Frees the retained stores that neither C++ nor Python refers to any more."""
    if not _retained_stores or not _is_layout_known() or not _release_lock.acquire(blocking=False):
        return
    try:
        baseline = _get_python_reference_count([object()], 0)
        for index in reversed(range(len(_retained_stores))):
            if (
                _get_python_reference_count(_retained_stores, index) == baseline
                and _read_reference_count(_retained_stores[index]) == 1
            ):
                del _retained_stores[index]
    finally:
        _release_lock.release()


def _get_python_reference_count(objects: list[dist.Store] | list[object], index: int) -> int:
    return sys.getrefcount(objects[index])


# A pybind11 instance starts with the pointer to its C++ object. There, the count of
# c10::intrusive_ptr_target follows the vtable pointer.
def _read_reference_count(store: dist.Store) -> int:
    address = ctypes.c_size_t.from_address(id(store) + object.__basicsize__).value
    return ctypes.c_uint32.from_address(address + ctypes.sizeof(ctypes.c_void_p)).value


@functools.cache
def _is_layout_known() -> bool:
    """If False, stores are retained until the process exits."""
    if not versions.HAS_KNOWN_OBJECT_LAYOUT:
        return False
    store = dist.Store()
    counts = [_read_reference_count(store)]
    holders = [dist.PrefixStore("", store) for _ in range(2)]
    counts.append(_read_reference_count(store))
    holders.clear()
    return [*counts, _read_reference_count(store)] == [1, 3, 1]
