"""Device memory that the ranks on one NVIDIA GPU map, through the driver's library."""

import collections
import contextlib
import ctypes
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch

_LAZY_ENABLE_PEER_ACCESS = 1
# An allocation may take at most this share of the free memory, which the program may yet need.
_MAX_FREE_MEMORY_SHARE = 1 / 8

# The addresses and handles of released blocks, by device and size. A block is reused and never
# freed, since that is undefined while a peer has it open.
_idle_blocks: dict[tuple[torch.device, int], list[tuple[int, bytes]]] = collections.defaultdict(
    list
)


class _Handle(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 64),)


def is_supported(device: torch.device) -> bool:
    """NVIDIA advises against IPC on Windows."""
    return sys.platform == "linux" and device.type == "cuda" and torch.version.hip is None


def _load_driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _create_tensor(device: torch.device, address: int, size: int) -> torch.Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


class IpcAllocator:
    """Its methods raise OSError on failure. torch's own sharing would leave files behind a killed
    rank, and warn at every exit."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._driver = _load_driver()
        self._blocks: list[tuple[int, tuple[int, bytes]]] = []  # With their sizes.
        self._opened_addresses: list[ctypes.c_uint64] = []

    def _call_driver(self, name: str, *args: Any) -> None:
        if status := getattr(self._driver, name)(*args):
            raise OSError(f"{name} failed with status {status}")

    @contextlib.contextmanager
    def _use_context(self) -> Iterator[None]:
        device, context = ctypes.c_int(), ctypes.c_void_p()
        self._call_driver("cuDeviceGet", ctypes.byref(device), self._device.index)
        self._call_driver("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        with contextlib.ExitStack() as stack:
            stack.callback(self._driver.cuDevicePrimaryCtxRelease_v2, device)
            self._call_driver("cuCtxPushCurrent_v2", context)
            stack.callback(self._driver.cuCtxPopCurrent_v2, ctypes.byref(context))
            yield

    def _create_block(self, size: int) -> tuple[int, bytes]:
        address, handle = ctypes.c_uint64(), _Handle()
        free_bytes, total_bytes = ctypes.c_size_t(), ctypes.c_size_t()
        with self._use_context(), contextlib.ExitStack() as stack:
            self._call_driver(
                "cuMemGetInfo_v2", ctypes.byref(free_bytes), ctypes.byref(total_bytes)
            )
            if size > _MAX_FREE_MEMORY_SHARE * free_bytes.value:
                raise OSError("there is too little device memory to spare")
            self._call_driver("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
            stack.callback(self._driver.cuMemFree_v2, address)
            self._call_driver("cuIpcGetMemHandle", ctypes.byref(handle), address)
            stack.pop_all()
        return address.value, bytes(handle)

    def allocate(self, size: int) -> tuple[torch.Tensor, bytes]:
        """Returns the memory and its handle."""
        try:
            address, handle = _idle_blocks[self._device, size].pop()
        except IndexError:
            address, handle = self._create_block(size)
        self._blocks.append((size, (address, handle)))
        return _create_tensor(self._device, address, size), handle

    def open_handle(self, handle: bytes, size: int) -> torch.Tensor:
        address = ctypes.c_uint64()
        with self._use_context():
            self._call_driver(
                "cuIpcOpenMemHandle_v2",
                ctypes.byref(address),
                _Handle.from_buffer_copy(handle),
                _LAZY_ENABLE_PEER_ACCESS,
            )
        self._opened_addresses.append(address)
        return _create_tensor(self._device, address.value, size)

    def release_all(self) -> None:
        with contextlib.suppress(OSError), self._use_context():
            self._call_driver("cuCtxSynchronize")  # A failed call may have left copies pending.
            for address in self._opened_addresses:
                self._driver.cuIpcCloseMemHandle(address)
            for size, block in self._blocks:
                _idle_blocks[self._device, size].append(block)
