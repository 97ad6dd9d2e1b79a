"""The memory that each path uses, and the fallback if that is unusable."""

import collections
import contextlib
import os
import re
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from device_checks.harness import MIB, assert_equal

MAX_PINNED_BYTES = 64 * MIB


class _CopyRecorder(TorchDispatchMode):
    """Records the host side of each copy between the host and the device."""

    def __init__(self):
        super().__init__()
        self.written, self.read = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in ("copy_", "_to_copy", "to"):
            source = args[1] if name == "copy_" else args[0]
            if source.is_cpu != result.is_cpu:
                host = source if source.is_cpu else result
                storage = host.untyped_storage()
                records = self.read if source.is_cpu else self.written
                records.append((storage.data_ptr(), storage.nbytes(), host.nbytes))
        return result


def _read_memory_status(name):
    return 1024 * int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


@contextlib.contextmanager
def _limit_memory_growth(size):
    peak_reset = Path("/proc/self/clear_refs")
    if peak_reset.exists():
        peak_reset.write_text("5")
        initial_bytes = _read_memory_status("VmHWM")
    yield
    if peak_reset.exists():
        growth = _read_memory_status("VmHWM") - initial_bytes
        assert growth < size, growth


def check_memory_is_bounded_and_bytes_are_copied_once(context):
    size, count = context.size, 10 * context.ring_bytes // 4
    options = dist.AllreduceOptions()
    options.asyncOp = False
    pinned_storages = {}
    period = context.make_values(1021 * 256)
    tensor = torch.empty(count // len(period) + 1, len(period), device=context.device)
    for path in context.paths:
        backend = context.get_backend(context.create_group(path))
        backend.allreduce([tensor.view(-1)[: context.large_count]], options)  # Maps the rings.
        tensor.copy_(period.to(context.device).expand_as(tensor))
        # The other ranks' rings count as resident too.
        with _limit_memory_growth(size * MAX_PINNED_BYTES), _CopyRecorder() as recorder:
            backend.allreduce([tensor], options)
        total = context.make_total(len(period))
        assert all(torch.equal(row.cpu(), total) for row in tensor)

        pinned_storages.update(
            (address, storage_bytes) for address, storage_bytes, _ in recorder.written
        )
        assert sum(pinned_storages.values()) <= MAX_PINNED_BYTES
        copy_counts = [
            round(sum(record[2] for record in records) / tensor.nbytes, 2)
            for records in (recorder.written, recorder.read)
        ]
        expected_path = (
            (context.best_path if path == "auto" else path) if context.is_local else "staged"
        )
        expected_counts = {"ipc": [0, 0], "shared": [1, round(2 - 2 / size, 2)], "staged": [1, 1]}
        assert backend.device_path == expected_path, (path, backend.device_path)
        assert copy_counts == expected_counts[expected_path], (path, copy_counts)
        if backend.device_path == "shared":
            # The device reads only what the other ranks' devices wrote, so the host copies nothing.
            assert not {record[0] for record in recorder.read} & pinned_storages.keys()

    tensor[:, 0].fill_(context.rank)
    context.module.synchronize()
    with _limit_memory_growth(MAX_PINNED_BYTES // 2):
        if context.rank < 2:
            (backend.recv if context.rank else backend.send)([tensor], 1 - context.rank, 0).wait()
    total[0] = 0 if context.rank < 2 else context.rank
    assert all(torch.equal(row.cpu(), total) for row in tensor)


def _reduce_in_new_backend(context, name, path, patches, count=None):
    """The backend shares no memory with others. Each of `patches` applies to one call of rank 1.
    Returns the path of the last."""
    from unisono.torch import Backend

    store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
    with mock.patch.dict(os.environ, UNISONO_DEVICE_PATH=path):
        backend = Backend.form(store, context.rank, context.size, context.timeout)
    for patch in patches:
        with patch if context.rank == 1 else contextlib.nullcontext():
            for each_count in (24, count or context.large_count):
                tensor = context.make_tensor(each_count)
                backend.allreduce([tensor]).wait()
                assert_equal(tensor, context.make_total(each_count))
    backend.barrier().wait()
    backend.shutdown()
    return backend.device_path


def check_unusable_shared_memory_falls_back(context):
    from unisono import _core

    failing_library = mock.Mock(**{"cudaHostRegister.return_value": 2})
    cases = [
        [mock.patch.object(context.module, "cudart", lambda: failing_library)],
        [mock.patch("unisono.torch._devices.host_memory._is_coherent", return_value=False)],
        # Registration succeeds, but the memory is not the peer's.
        [mock.patch.object(_core, "import_memory", lambda *args: memoryview(bytearray(args[-1])))],
        # The memory is no longer shared, as after a failure while a suspended peer was writing.
        [contextlib.nullcontext(), mock.patch.object(_core, "export_memory", lambda *args: None)],
    ]
    if sys.platform == "linux":
        cases.append([mock.patch("shutil.disk_usage", lambda path: mock.Mock(free=1 << 16))])
    for index, patches in enumerate(cases):
        assert _reduce_in_new_backend(context, f"shared{index}", "shared", patches) == "staged"


def check_unusable_ipc_falls_back(context):
    from unisono.torch._devices import cuda_ipc, group

    def open_other_memory(_allocator, _handle, size):
        return torch.empty(size, dtype=torch.uint8, device=context.device)

    if context.best_path != "ipc":
        return
    for index, patch in enumerate(
        (
            mock.patch.object(cuda_ipc, "_load_driver", side_effect=OSError),
            mock.patch.multiple(
                cuda_ipc, _MAX_FREE_MEMORY_SHARE=0, _idle_blocks=collections.defaultdict(list)
            ),
            mock.patch.object(cuda_ipc._Handle, "from_buffer_copy", lambda _: cuda_ipc._Handle()),
            mock.patch.object(cuda_ipc.IpcAllocator, "open_handle", open_other_memory),
        )
    ):
        assert _reduce_in_new_backend(context, f"ipc{index}", "auto", [patch]) == "shared"
    count = group._MIN_KERNEL_BYTES_PER_RANK * context.size // 4
    for each_count, path in ((count, "ipc"), (count - 1, "staged")):
        patches = [contextlib.nullcontext()]
        assert _reduce_in_new_backend(context, path, "auto", patches, each_count) == path
