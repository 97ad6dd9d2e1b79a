"""Runs a call on host copies of its whole tensors. To its peers it is a call on CPU tensors."""

import contextlib
from typing import Any

import torch

from unisono import _core, errors
from unisono.torch._devices.call import DeviceCall, poll_briefly, replace_tensors
from unisono.torch._devices.host_memory import BUFFER_BYTES, PinnedBuffer

_ALIGNMENT = 16
# How long the caller of an asynchronous call waits for each step, rather than hand the call to a
# worker. That would add about half of this time.
_INLINE_STEP_SECONDS = 5e-4


def create_host_tensor(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device="cpu")


def resolve_signs(tensor: torch.Tensor) -> torch.Tensor:
    """torch would resolve a lazy view on the host, before an asynchronous copy has arrived."""
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def _get_aligned_size(tensor: torch.Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _fits_buffer(call: DeviceCall) -> bool:
    size = sum(_get_aligned_size(operand.tensor) for operand in call.operands)
    return 0 < size <= BUFFER_BYTES and call.runtime.has_streams


class _HostCopies:
    """It copies on the current stream: asynchronously if it has a buffer."""

    def __init__(self, call: DeviceCall, buffer: PinnedBuffer | None) -> None:
        self._call = call
        self._buffer = buffer
        self._host_tensors: dict[int, torch.Tensor] = {}
        offset = 0
        for tensor, _, _ in call.operands:
            if id(tensor) not in self._host_tensors:
                self._host_tensors[id(tensor)] = (
                    buffer.get_view(offset, tensor) if buffer else create_host_tensor(tensor)
                )
                offset += _get_aligned_size(tensor)

    def _copy_tensors(self, to_device: bool) -> None:
        call, buffer = self._call, self._buffer
        operands = [
            each for each in call.operands if (each.is_written if to_device else each.is_read)
        ]
        try:
            for tensor, _, _ in operands:
                host_tensor = self._host_tensors[id(tensor)]
                if to_device:
                    tensor.copy_(host_tensor, buffer is not None)
                else:
                    host_tensor.copy_(resolve_signs(tensor), buffer is not None)
        finally:
            if buffer and operands:
                buffer.event = call.runtime.record_event()

    def copy_inputs(self) -> None:
        self._copy_tensors(False)

    def copy_outputs(self) -> None:
        self._copy_tensors(True)

    def wait_for_copies(self) -> None:
        if self._buffer:
            self._call.wait_for_event(self._buffer.event)

    def poll_copies(self) -> bool:
        event = self._buffer.event if self._buffer else None
        return event is None or poll_briefly(event.query, _INLINE_STEP_SECONDS)

    def run_collective(self, options: Any) -> Any:
        call = self._call
        return call.function(call.group, *replace_tensors(call.args, self._host_tensors), options)

    def release(self) -> None:
        call, buffer, self._buffer = self._call, self._buffer, None
        if buffer:
            call.memory.get_buffer_pool(call.runtime).release(call.group, buffer)


def run_with_host_copies(call: DeviceCall) -> None:
    """Copies on the current stream. The copies to the device may still be pending on return."""
    pool = call.memory.get_buffer_pool(call.runtime) if _fits_buffer(call) else None
    buffer = pool.try_acquire() if pool else None
    if buffer is None:
        # Pinning memory, or a copy to pageable memory, would wait for the stream with no timeout.
        call.wait_for_current_stream()
        buffer = (pool.try_acquire() or pool.try_create(call.group)) if pool else None
    copies = _HostCopies(call, buffer)
    try:
        copies.copy_inputs()
        copies.wait_for_copies()
        copies.run_collective(call.options)
        copies.copy_outputs()
    finally:
        copies.release()


class InlineCall:
    """An asynchronous call on an idle stream. Its caller runs it for as long as each step is quick.
    Requires that the group has no queued call on device tensors."""

    def __init__(self, call: DeviceCall, buffer: PinnedBuffer) -> None:
        self._call = call
        self._copies = _HostCopies(call, buffer)
        self._has_started_outputs = False
        self.work: _core.TensorWork | None = None
        """The collective on the copies, once it has started."""

    @staticmethod
    def try_create(call: DeviceCall) -> "InlineCall | None":
        if not _fits_buffer(call) or not call.runtime.get_current_stream().query():
            return None
        buffer = call.memory.get_buffer_pool(call.runtime).try_acquire()
        return InlineCall(call, buffer) if buffer else None

    def advance(self, async_options: Any) -> bool:
        """Returns whether the call has completed. If not, a worker must call finish()."""
        runtime, copies = self._call.runtime, self._copies
        copies.copy_inputs()
        if not copies.poll_copies():
            return False
        work = self.work = copies.run_collective(async_options)
        with contextlib.suppress(errors.Error):  # The worker reports it.
            self._has_started_outputs = poll_briefly(lambda: work.wait(0), _INLINE_STEP_SECONDS)
        if not self._has_started_outputs:
            return False
        with runtime.use_stream(runtime.download_stream):
            copies.copy_outputs()
        return copies.poll_copies()

    def finish(self) -> None:
        """Requires that the download stream is current."""
        copies = self._copies
        if self.work is None:
            copies.wait_for_copies()
            copies.run_collective(self._call.options)
        else:
            self.work.wait()
        if not self._has_started_outputs:
            copies.copy_outputs()
        copies.wait_for_copies()

    def release(self) -> None:
        """Requires that the collective has completed or failed, if it has started."""
        self._copies.release()
