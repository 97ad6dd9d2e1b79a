"""Loads tests/cpp/mock_device.cpp as ``torch.mock``, with the functions of ``torch.cuda``."""

import contextlib
import ctypes
import mmap
import os
import struct
import sys
import types

import torch

DEVICE_COUNT = 2
HAS_IPC = sys.platform == "linux"


class _RuntimeLibrary:
    @staticmethod
    def cudaHostRegister(address, size, flags):
        torch.ops.mock.set_pinned_size(address, size)
        return 0

    @staticmethod
    def cudaHostUnregister(address):
        torch.ops.mock.set_pinned_size(address, 0)


class _DriverLibrary:
    """Memory is a file in RAM, and its handle is the process and the descriptor."""

    def __init__(self):
        self.tensors, self._descriptors = {}, {}  # By address.

    def __getattr__(self, name):
        assert name.startswith(("cuDevice", "cuCtx")), name
        return lambda *args: 0

    def _map_file(self, descriptor, address):
        # It is resident from the start, so that using it does not count as growth of host memory.
        memory = mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        tensor = torch.frombuffer(memory, dtype=torch.uint8)
        address._obj.value = tensor.data_ptr()
        self.tensors[tensor.data_ptr()] = tensor
        self._descriptors[tensor.data_ptr()] = descriptor

    def cuMemGetInfo_v2(self, free_bytes, total_bytes):
        free_bytes._obj.value = total_bytes._obj.value = 1 << 32

    def cuMemAlloc_v2(self, address, size):
        descriptor = os.memfd_create("mock device")
        os.ftruncate(descriptor, size.value)
        self._map_file(descriptor, address)

    def cuMemFree_v2(self, address):
        raise AssertionError("a peer may have the memory open")

    def cuIpcGetMemHandle(self, handle, address):
        ctypes.memmove(handle, struct.pack("ii", os.getpid(), self._descriptors[address.value]), 8)

    def cuIpcOpenMemHandle_v2(self, address, handle, flags):
        path = "/proc/{}/fd/{}".format(*struct.unpack_from("ii", handle))
        if not os.path.exists(path):
            return 1
        return self._map_file(os.open(path, os.O_RDWR), address)

    def cuIpcCloseMemHandle(self, address):
        del self.tensors[address.value]
        os.close(self._descriptors.pop(address.value))


def _install_driver():
    from unisono.torch._devices import cuda_ipc

    driver = _DriverLibrary()
    cuda_ipc.is_supported, cuda_ipc._load_driver = lambda device: True, lambda: driver
    cuda_ipc._create_tensor = lambda _, address, size: torch.ops.mock.map_to_device(
        driver.tensors[address]
    )


@contextlib.contextmanager
def _use_stream(stream):
    previous_stream = torch.accelerator.current_stream()
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(previous_stream)


def _alias_storage(storage):
    return torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )


def load_library(path, seed=0, has_streams=True, has_unified_memory=False):
    torch.ops.load_library(path)
    torch.ops.mock.set_seed(seed)
    torch.utils.rename_privateuse1_backend("mock")
    module = types.ModuleType("mock")
    module.is_capturing = False
    vars(module).update(
        Event=torch.Event,
        Stream=torch.Stream,
        cudart=_RuntimeLibrary,
        current_device=torch.accelerator.current_device_index,
        current_stream=torch.accelerator.current_stream,
        device_count=lambda: DEVICE_COUNT,
        get_device_properties=lambda device: types.SimpleNamespace(uuid=device.index),
        is_available=lambda: True,
        is_current_stream_capturing=lambda: module.is_capturing,
        is_initialized=lambda: True,
        manual_seed_all=lambda seed: None,
        set_device=torch.accelerator.set_device_index,
        stream=_use_stream,
        synchronize=torch.accelerator.synchronize,
        _is_in_bad_fork=lambda: False,
    )
    if not has_streams:
        torch.ops.mock.remove_stream_pool()
    if has_unified_memory:
        module._host_alias_storage = _alias_storage
    torch._register_device_module("mock", module)
    if HAS_IPC and has_streams:
        _install_driver()
