"""``torch.distributed.Work`` over the core's."""

import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import WorkResult

from unisono import errors
from unisono._c10d import versions
from unisono._c10d.errors import convert_error, convert_timeout
from unisono.torch._callbacks import add_ordered_callback
from unisono.torch._devices.message_handles import NativeWork
from unisono.torch._devices.runtime import get_stream_devices, select_first_device
from unisono.torch._profiling import ProfilerEvent

_Future: Any = torch._C.Future


class _Probe(threading.local):
    results: list["BaseWork"] | None = None


_probe = _Probe()


def find_wrapped_work(holder: dist.Work) -> "BaseWork | None":
    """Returns our Work inside torch's C++ holder, through a method that every holder forwards."""
    results = _probe.results = []
    try:
        holder.get_future()
    except RuntimeError:
        pass  # Another backend's Work has no future.
    finally:
        _probe.results = None
    return results[0] if results else None


class BaseWork(dist.Work):
    """A completed call without outputs, and the methods that follow from the others."""

    _future: Any = None
    bypasses_dispatcher = False

    def is_completed(self) -> bool:
        return True

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def result(self) -> list[torch.Tensor]:
        return []

    def _create_future(self, caller: FrameType | None) -> Any:
        outputs = self.result()
        devices = get_stream_devices(outputs)
        future = _Future(devices)
        with select_first_device(devices):
            future.set_result(outputs)
        return future

    def get_future(self) -> Any:
        if _probe.results is not None:
            _probe.results.append(self)
            return _Future([])
        if self._future is None:
            self._future = self._create_future(sys._getframe().f_back)
        return self._future

    @property
    def get_future_result(self) -> Any:
        """If torch 2.16's flight recorder found an override, it would call it for every Work."""
        is_hidden = versions.FORWARDS_ALL_METHODS and not self.bypasses_dispatcher
        return super().get_future_result if is_hidden else self.create_status_future

    def create_status_future(self) -> Any:
        def get_status(future: Any) -> int:
            try:
                future.value()
            except RuntimeError:
                return int(WorkResult.COMM_ERROR.value)
            return int(WorkResult.SUCCESS.value)

        return self.get_future().then(get_status)

    def source_rank(self) -> int:
        return -1

    def _source_rank(self) -> int:
        return self.source_rank()

    def _get_sequence_number(self) -> int:
        return 0

    def exception(self) -> RuntimeError | None:
        try:
            if self.is_completed():
                self.wait()
        except RuntimeError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        if self.is_completed():
            self.exception()

    def block_current_stream(self) -> None:
        self.wait()


class Work(BaseWork):
    _event: ProfilerEvent | None = None

    def __init__(self, native: NativeWork, name: str) -> None:
        dist.Work.__init__(self)
        self._native = native
        self._name = name

    def is_completed(self) -> bool:
        return self._native.is_completed()

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = convert_timeout(timeout) if timeout else 0
        try:
            if not self._native.wait(seconds if seconds > 0 else None):
                raise dist.DistBackendError(
                    f"unisono: Timed out waiting {seconds * 1000:.0f}ms for {self._name}. "
                    "The operation is still pending."
                )
        except errors.Error as error:
            raise convert_error(error) from None
        if self._event is not None:
            self._event.end()
        if self._future is not None:
            with select_first_device(get_stream_devices(self.result())):
                self._future.wait()  # A worker thread completes it.
        return True

    def result(self) -> list[torch.Tensor]:
        return self._native.outputs

    def source_rank(self) -> int:
        return self._native.source

    def _get_sequence_number(self) -> int:
        return self._native.sequence

    def end_on_completion(self, event: ProfilerEvent) -> None:
        self._event = event
        self._native.add_callback(event.end, False)

    def _create_future(self, caller: FrameType | None) -> Any:
        native = self._native
        if _needs_completed_future(caller):
            self.wait()
        if getattr(native, "deferred_copy", None) and not self.is_completed():
            raise RuntimeError(
                f"unisono: a receive on {native.outputs[0].device} has no future, since only the "
                "calling thread may use that device; call wait() or is_completed()"
            )
        if native.has_succeeded():
            return super()._create_future(caller)

        def get_outputs(_trigger: object) -> list[torch.Tensor]:
            try:
                native.wait()
            except errors.Error as error:
                raise convert_error(error) from None
            return native.outputs

        future, complete_future = _create_lazy_future(native.outputs, get_outputs)
        if _may_issue_collectives(caller):
            add_ordered_callback(native, complete_future)
        else:
            native.add_callback(complete_future, False)
        return future


def _create_lazy_future(
    outputs: Sequence[torch.Tensor], get_outputs: Callable[[object], list[torch.Tensor]]
) -> tuple[Any, Callable[..., None]]:
    """Returns a future of the devices of `outputs`, and a function that completes it with
    `get_outputs`. C++ sees the error of a Python future only if a `then` callback raised it."""
    devices = get_stream_devices(outputs)
    trigger = _Future(devices)

    def complete_future(*_arguments: object) -> None:
        with select_first_device(devices):
            trigger.set_result(None)

    return trigger.then(get_outputs), complete_future


def _may_issue_collectives(caller: FrameType | None) -> bool:
    """False if the autograd engine asked for the future, as DDP does without a Python hook."""
    return caller is not None and caller.f_code.co_name != "_engine_run_backward"


def _needs_completed_future(caller: FrameType | None) -> bool:
    """Without warm_start, a PowerSGD callback clears the state of all buckets. That is correct only
    if callbacks run inline, as they do with NCCL."""
    return (
        caller is not None
        and caller.f_code.co_name == "powerSGD_hook"
        and not getattr(caller.f_locals.get("state"), "warm_start", True)
    )


class BatchWork(BaseWork):
    """The calls between the start and the end of coalescing."""

    def __init__(self, works: Sequence[BaseWork]) -> None:
        dist.Work.__init__(self)
        self._works = works

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def result(self) -> list[torch.Tensor]:
        return [tensor for work in self._works for tensor in work.result()]

    def _create_future(self, caller: FrameType | None) -> Any:
        works = self._works

        def get_outputs(_futures: object) -> list[torch.Tensor]:
            return [tensor for work in works for tensor in work.get_future().wait()]

        # collect_all() drops the devices.
        future, complete_future = _create_lazy_future(self.result(), get_outputs)
        futures = [work.get_future() for work in works]
        torch.futures.collect_all(futures).add_done_callback(complete_future)
        return future


class CompletedWork(BaseWork):
    def __init__(self, outputs: Sequence[Any] = ()) -> None:
        dist.Work.__init__(self)
        self._outputs = outputs

    def result(self) -> list[torch.Tensor]:
        return list(self._outputs)
