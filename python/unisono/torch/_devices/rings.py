"""The ring buffers that tensors stream through. Each is a rank's fixed array of slots."""

import contextlib
import dataclasses
import os
import threading
from typing import Protocol

import torch

from unisono import _core, errors
from unisono.torch._devices import cuda_ipc
from unisono.torch._devices.host_memory import BufferPool, Registrar, find_shared_offset
from unisono.torch._devices.runtime import DeviceRuntime

SLOT_COUNT = 4
HANDLE_BYTES = 64
# Fastest first. The last needs no mapping.
PATHS = ("ipc", "shared", "staged")
_STAGING_RING_BYTES = 16 << 20


def read_allowed_paths() -> tuple[str, ...]:
    value = os.environ.get("UNISONO_DEVICE_PATH", "").strip().lower() or "auto"
    choices = ("auto", *PATHS[1:])
    if value not in choices:
        raise errors.ArgumentError(
            f"UNISONO_DEVICE_PATH is {value!r}, but must be one of {', '.join(choices)}"
        )
    return PATHS[choices.index(value) :]


class Ring:
    def __init__(self, memory: torch.Tensor) -> None:
        self.memory = memory
        self.slot_bytes = memory.numel() // SLOT_COUNT
        self._typed_views: dict[torch.dtype, torch.Tensor] = {}

    def get_view(self, slot: int, dtype: torch.dtype, offset: int, count: int) -> torch.Tensor:
        """`offset` and `count` are in elements."""
        view = self._typed_views.get(dtype)
        if view is None:
            view = self._typed_views[dtype] = self.memory.view(dtype)
        start = slot % SLOT_COUNT * self.slot_bytes // dtype.itemsize + offset
        return view[start : start + count]


class MappableRing(Protocol):
    """Creates a ring that local peers can read, and maps theirs. Raises OSError on failure."""

    ring: Ring
    handle: bytes

    def map_ring(self, group: _core.Group, rank: int, handle: bytes) -> Ring: ...


class SharedHostRing:
    """In the group's shared memory, which each rank registers as pinned memory."""

    RING_BYTES = 32 << 20

    def __init__(self, group: _core.Group, runtime: DeviceRuntime, registrar: Registrar) -> None:
        self._runtime = runtime
        self._registrar = registrar
        self._peer_rings: dict[int, Ring] = {}  # By address.
        memory = registrar.allocate_shared(group, runtime, self.RING_BYTES)
        self.ring, self.staging_ring = Ring(memory), Ring(memory[:_STAGING_RING_BYTES])
        self.handle = (find_shared_offset(group, memory) or 0).to_bytes(HANDLE_BYTES, "little")

    def map_ring(self, group: _core.Group, rank: int, handle: bytes) -> Ring:
        view = _core.import_memory(group, rank, int.from_bytes(handle, "little"), self.RING_BYTES)
        if view is None:
            raise OSError(f"cannot map the memory of rank {rank}")
        memory = torch.frombuffer(view, dtype=torch.uint8)
        if memory.data_ptr() not in self._peer_rings:
            self._registrar.register_memory(self._runtime, memory)
            self._peer_rings[memory.data_ptr()] = Ring(memory)
        return self._peer_rings[memory.data_ptr()]


class SharedDeviceRing:
    """In the memory of a GPU that all ranks use."""

    RING_BYTES = 128 << 20

    def __init__(self, runtime: DeviceRuntime, registrar: Registrar) -> None:
        self._allocator = cuda_ipc.IpcAllocator(runtime.device)
        registrar.releases.append(self._allocator.release_all)
        memory, self.handle = self._allocator.allocate(self.RING_BYTES)
        self.ring = Ring(memory)
        self._peer_rings: dict[bytes, Ring] = {}

    def map_ring(self, group: _core.Group, rank: int, handle: bytes) -> Ring:
        if handle not in self._peer_rings:
            self._peer_rings[handle] = Ring(self._allocator.open_handle(handle, self.RING_BYTES))
        return self._peer_rings[handle]


@dataclasses.dataclass(frozen=True)
class MappedRings:
    """The rings of all ranks of a group."""

    path: str
    rings: list[Ring]
    has_identical_devices: bool
    shares_device: bool


class RingMemory:
    """The pinned memory and the rings of a rank, which a group shares with its subgroups. Each part
    is allocated on first use."""

    def __init__(self, allows_shared_buffers: bool) -> None:
        self.lock = threading.Lock()
        """Guards the rings of collectives."""
        self.message_locks = {"send": threading.Lock(), "receive": threading.Lock()}
        """Each guards the private ring of that name."""
        self.runtime: DeviceRuntime | None = None
        """The device that the mappable rings belong to."""
        self._allows_shared_buffers = allows_shared_buffers
        self._registrar = Registrar()
        self._pools: dict[DeviceRuntime, BufferPool] = {}
        self._private_rings: dict[tuple[str, str], Ring] = {}  # By name and device type.
        self._mappable_rings: dict[str, MappableRing | None] = {}  # By path.

    def get_buffer_pool(self, runtime: DeviceRuntime) -> BufferPool:
        registrar = self._registrar if self._allows_shared_buffers else None
        return self._pools.get(runtime) or self._pools.setdefault(
            runtime, BufferPool(runtime, registrar)
        )

    def get_private_ring(self, name: str, runtime: DeviceRuntime, size: int) -> Ring:
        key = (name, runtime.device.type)
        if key not in self._private_rings:
            self._private_rings[key] = Ring(runtime.allocate_host_memory(size))
        return self._private_rings[key]

    def get_mappable_ring(self, path: str, group: _core.Group) -> MappableRing | None:
        if path not in self._mappable_rings and self.runtime is not None:
            self._mappable_rings[path] = None
            with contextlib.suppress(OSError):
                self._mappable_rings[path] = (
                    SharedDeviceRing(self.runtime, self._registrar)
                    if path == "ipc"
                    else SharedHostRing(group, self.runtime, self._registrar)
                )
        return self._mappable_rings.get(path)

    def can_share(self, group: _core.Group, runtime: DeviceRuntime) -> bool:
        """Whether a call on `runtime` may use the mappable rings."""
        self.runtime = self.runtime or runtime
        shared = self._mappable_rings.get("shared")
        return self.runtime is runtime and (
            shared is None or find_shared_offset(group, shared.ring.memory) is not None
        )

    def get_staging_ring(
        self, group: _core.Group, runtime: DeviceRuntime, prefers_shared: bool
    ) -> Ring:
        """In a shared ring, the core's collectives are zero-copy."""
        if prefers_shared and self.can_share(group, runtime):
            shared = self.get_mappable_ring("shared", group)
            if isinstance(shared, SharedHostRing):
                return shared.staging_ring
        return self.get_private_ring("staging", runtime, _STAGING_RING_BYTES)
