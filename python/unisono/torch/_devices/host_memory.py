"""Pinned host memory, which is also shared with the other ranks of the host where possible."""

import collections
import concurrent.futures
import contextlib
import os
import shutil
import sys
import threading
import weakref
from collections.abc import Callable

import torch

from unisono import _core
from unisono.torch._devices.runtime import DeviceRuntime, Event

BUFFER_BYTES = 2 << 20
_MAX_BUFFER_COUNT = 4
_MAX_CACHED_VIEW_COUNT = 256
_PATTERN_BYTES = 32 << 10
_PORTABLE_REGISTRATION = 1


def _has_spare_shared_memory(size: int) -> bool:
    """In a container /dev/shm is small, and DataLoader workers crash if it fills up."""
    return sys.platform != "linux" or shutil.disk_usage("/dev/shm").free >= 4 * size


def _release_in_background(releases: list[Callable[[], object]], process_id: int) -> None:
    """Releasing waits for all of the device's streams, which may be stuck."""

    def release_all() -> None:
        while releases:
            releases.pop()()

    if releases and os.getpid() == process_id:
        with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
            threading.Thread(target=release_all, name="unisono-release").start()


def find_shared_offset(group: _core.Group, memory: torch.Tensor) -> int | None:
    """None if `memory` is not shared. A failed call ends the sharing if a suspended peer was
    writing to it. The host then has other pages than those that the device has pinned."""
    return _core.export_memory(group, memory.data_ptr(), memory.nbytes)


def _is_coherent(runtime: DeviceRuntime, memory: torch.Tensor) -> bool:
    """Whether the device and the host see each other's writes, at both ends of `memory`."""
    pattern = torch.frombuffer(bytearray(os.urandom(_PATTERN_BYTES)), dtype=torch.uint8)
    memory[:_PATTERN_BYTES].copy_(pattern)
    memory[-_PATTERN_BYTES:].copy_(memory[:_PATTERN_BYTES].to(runtime.device))
    return torch.equal(memory[-_PATTERN_BYTES:], pattern)


class Registrar:
    """Pins shared memory, for as long as it exists. Its methods raise OSError on failure."""

    def __init__(self) -> None:
        self.releases: list[Callable[[], object]] = []
        weakref.finalize(self, _release_in_background, self.releases, os.getpid()).atexit = False

    def allocate_shared(
        self, group: _core.Group, runtime: DeviceRuntime, size: int
    ) -> torch.Tensor:
        """It waits for the current stream."""
        if not runtime.has_streams or not hasattr(runtime.module, "cudart"):
            raise OSError(f"{runtime.device} cannot register host memory")
        if not _has_spare_shared_memory(group.size * size):
            raise OSError("there is too little shared memory to spare")
        memory = torch.frombuffer(group.allocate(size), dtype=torch.uint8)
        if find_shared_offset(group, memory) is None:
            raise OSError("there is not enough shared memory")
        self.register_memory(runtime, memory)
        if not _is_coherent(runtime, memory):
            raise OSError(f"{runtime.device} does not access the registered memory")
        return memory

    def register_memory(self, runtime: DeviceRuntime, memory: torch.Tensor) -> None:
        def register() -> int:
            runtime.bind_worker_thread()
            address, library = memory.data_ptr(), runtime.module.cudart()
            return int(library.cudaHostRegister(address, memory.numel(), _PORTABLE_REGISTRATION))

        def unregister() -> None:
            runtime.bind_worker_thread()
            runtime.module.cudart().cudaHostUnregister(memory.data_ptr())

        # A failure becomes the thread's last error, which its next kernel launch would report.
        result: concurrent.futures.Future[int] = concurrent.futures.Future()
        thread = threading.Thread(target=lambda: result.set_result(register()))
        with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
            thread.start()
            thread.join()
        if not result.done() or result.result() != 0:
            raise OSError("cudaHostRegister failed")
        self.releases.append(unregister)


class PinnedBuffer:
    def __init__(self, memory: torch.Tensor, is_shared: bool) -> None:
        self._memory = memory
        self._is_shared = is_shared
        self._views: dict[tuple[int, torch.dtype, torch.Size], torch.Tensor] = {}
        self.event: Event | None = None
        """Follows the last copy that used the buffer."""

    def is_usable(self, group: _core.Group) -> bool:
        return not self._is_shared or find_shared_offset(group, self._memory) is not None

    def get_view(self, offset: int, like: torch.Tensor) -> torch.Tensor:
        """Cached, since creating a view takes as long as starting a copy."""
        key = (offset, like.dtype, like.shape)
        view = self._views.get(key)
        if view is None:
            if len(self._views) == _MAX_CACHED_VIEW_COUNT:
                self._views.clear()
            memory = self._memory[offset : offset + like.nbytes]
            view = self._views[key] = memory.view(like.dtype).view(like.shape)
        return view


class BufferPool:
    """Never blocks, since a buffer's user may be waiting for a peer. In shared buffers, the core's
    collectives are zero-copy."""

    def __init__(self, runtime: DeviceRuntime, registrar: Registrar | None) -> None:
        """Without `registrar`, the buffers are private."""
        self._runtime = runtime
        self._registrar = registrar
        self._idle_buffers: collections.deque[PinnedBuffer] = collections.deque()
        self._unused_indices = iter(range(_MAX_BUFFER_COUNT))

    def try_acquire(self) -> PinnedBuffer | None:
        for _ in range(_MAX_BUFFER_COUNT):
            try:
                buffer = self._idle_buffers.pop()
            except IndexError:
                break
            if buffer.event is None or buffer.event.query():
                return buffer
            self._idle_buffers.appendleft(buffer)
        return None

    def try_create(self, group: _core.Group) -> PinnedBuffer | None:
        if next(self._unused_indices, None) is None:
            return None
        if self._registrar is not None:
            with contextlib.suppress(OSError):
                memory = self._registrar.allocate_shared(group, self._runtime, BUFFER_BYTES)
                return PinnedBuffer(memory, True)
        return PinnedBuffer(self._runtime.allocate_host_memory(BUFFER_BYTES), False)

    def release(self, group: _core.Group, buffer: PinnedBuffer) -> None:
        if buffer.is_usable(group):
            self._idle_buffers.append(buffer)
