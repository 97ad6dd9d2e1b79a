"""The streams and events of one device.

When torch records, waits for or destroys an event, it also creates a context on the current device
of the thread. That is device 0 for any thread that has not selected another.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch


class Event:
    """Returns its native event to `pool` rather than destroy it, so any thread may drop it."""

    __slots__ = ("_native", "_pool", "query")

    def __init__(self, native: torch.Event, pool: list[torch.Event]) -> None:
        self._native, self._pool, self.query = native, pool, native.query

    def __del__(self) -> None:
        self._pool.append(self._native)


class DeviceRuntime:
    """Work is enqueued on its two streams only after the work that it depends on has completed. So
    they never stall, and all groups can share them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.module: Any = getattr(torch, device.type, None)
        self.upload_stream: Any = None
        """For copies out of tensors."""
        self.download_stream: Any = None
        """For copies and reductions into tensors."""
        if device.type not in ("cpu", "mps", "meta"):
            with contextlib.suppress(RuntimeError):  # The device cannot create streams.
                self.upload_stream = torch.Stream(device, priority=-1)
                self.download_stream = torch.Stream(device, priority=-1)
        self.has_streams = self.download_stream is not None
        """If false, copies are synchronous, and only the calling thread may use the device."""
        self._idle_events: list[torch.Event] = []
        self._is_capturing = getattr(self.module, "is_current_stream_capturing", bool)

    def select_device(self) -> contextlib.AbstractContextManager[None]:
        return torch.accelerator.device_index(self.device.index if self.has_streams else None)

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Selects the device, and inference mode, since any tensor may have been created in it."""
        with torch._C._InferenceMode(True), torch._C.DisableTorchFunction(), self.select_device():
            yield

    def bind_worker_thread(self) -> None:
        """A new thread defaults to device 0, where torch would otherwise create a context."""
        torch.accelerator.set_device_index(self.device.index)

    def get_current_stream(self) -> Any:
        return torch.accelerator.current_stream(self.device.index) if self.has_streams else None

    def set_current_stream(self, stream: Any) -> None:
        if self.has_streams:
            torch.accelerator.set_stream(stream)

    @contextlib.contextmanager
    def use_stream(self, stream: Any) -> Iterator[None]:
        previous_stream = self.get_current_stream()
        self.set_current_stream(stream)
        try:
            yield
        finally:
            self.set_current_stream(previous_stream)

    def is_capturing(self) -> bool:
        return bool(self._is_capturing())

    def record_event(self, stream: Any = None) -> Event | None:
        """Records on `stream`, by default the current one. Requires that the device is selected. A
        device without streams is synchronized instead, and the result is None."""
        if not self.has_streams:
            getattr(self.module, "synchronize", bool)()
            return None
        try:
            event = self._idle_events.pop()
        except IndexError:
            event = torch.Event(self.device)
        event.record() if stream is None else event.record(stream)
        return Event(event, self._idle_events)

    def allocate_host_memory(self, size: int) -> torch.Tensor:
        """Pinned, if the device copies asynchronously."""
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self.has_streams)


@functools.cache
def get_runtime(device: torch.device) -> DeviceRuntime:
    return DeviceRuntime(device)


def get_stream_devices(tensors: Iterable[torch.Tensor]) -> list[torch.device]:
    """The devices that a future of `tensors` must carry."""
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    return [device for device in devices if get_runtime(device).has_streams]


def select_first_device(devices: Sequence[torch.device]) -> contextlib.AbstractContextManager[None]:
    return get_runtime(devices[0]).select_device() if devices else contextlib.nullcontext()
