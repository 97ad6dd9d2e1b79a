"""The handles of messages that take more than the core's send or receive. Each has the interface of
``_core.TensorWork``."""

import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import TypeAlias

import torch

from unisono import _core, errors
from unisono.torch._devices.pending import PendingCall


def _get_remaining_seconds(start: float, timeout: float | None) -> float | None:
    return None if timeout is None else max(start + timeout - time.monotonic(), 0)


class PendingMessage(PendingCall):
    """A message of the core, and an action that follows it. The action runs on a worker or, if
    `is_quick()`, on the first thread that finds the message complete."""

    deferred_copy: Callable[[], object] | None = None
    """For a device without streams, on which only a thread that waits may copy."""

    def __init__(
        self,
        outputs: list[torch.Tensor],
        message: _core.TensorWork,
        action: Callable[[], object],
        is_quick: Callable[[], bool],
    ) -> None:
        super().__init__(outputs)
        self.native = message
        self._is_quick = is_quick
        self._lock = threading.Lock()
        self._action: Callable[[], object] | None = action
        self._callbacks: list[Callable[[], object]] | None = []

    @property
    def source(self) -> int:  # type: ignore[override]
        return self.native.source

    def start(self, group: _core.Group) -> None:
        caller = threading.get_ident()

        def handle_completion() -> None:
            if threading.get_ident() == caller and not self._try_complete():
                # A group of its own, since the action must not wait for that of another message.
                with contextlib.suppress(errors.Error):  # If it is closed, the action fails.
                    own_group = group.subgroup([group.rank], "device message")
                    _core.start_in_order(
                        own_group, lambda: self._complete(own_group), math.inf, False
                    )
                    return
            self._complete()

        self.native.add_callback(handle_completion, False)

    def _complete(self, _kept_alive: object = None) -> None:
        with self._lock:
            action, self._action = self._action, None
        if action is None:
            return
        try:
            self.run_action(lambda: self.native.wait() and action())
        finally:
            with self._lock:
                callbacks, self._callbacks = self._callbacks, None
            for callback in callbacks or ():
                callback()

    def _try_complete(self) -> bool:
        if self._action and self.native.has_succeeded() and not self._is_quick():
            return False
        self._complete()
        return True

    def wait_for_action(self, timeout: float | None) -> bool:
        start = time.monotonic()
        with contextlib.suppress(errors.Error):  # The action reports it.
            if not self.native.wait(timeout):
                return False
        self._try_complete()
        return super().wait_for_action(_get_remaining_seconds(start, timeout))

    def _run_deferred_copy(self) -> None:
        action, self.deferred_copy = self.deferred_copy, None
        if action is not None and self.has_succeeded():
            self.run_action(action)

    def wait(self, timeout: float | None = None) -> bool:
        return self.is_completed(timeout) and super().wait(0)

    def is_completed(self, timeout: float | None = 0) -> bool:
        if not self.wait_for_action(timeout):
            return False
        self._run_deferred_copy()
        return True

    def add_callback(self, callback: Callable[[], object], is_ordered: bool, /) -> None:
        with self._lock:
            if self._callbacks is not None:
                return self._callbacks.append(callback)
        callback()


class ChainedWork:
    """`get_last()` may be called once `first` has completed. It returns the work that completes the
    message, which may be `first`."""

    sequence = 0
    group = None

    def __init__(
        self,
        first: _core.TensorWork | PendingCall,
        get_last: Callable[[], _core.TensorWork | PendingCall],
    ) -> None:
        self._first = first
        self._get_last = get_last
        self.outputs = first.outputs

    @property
    def source(self) -> int:
        return self._first.source

    def wait(self, timeout: float | None = None) -> bool:
        start = time.monotonic()
        return self._first.wait(timeout) and self._get_last().wait(
            _get_remaining_seconds(start, timeout)
        )

    def is_completed(self) -> bool:
        return self._first.is_completed() and self._get_last().is_completed()

    def has_succeeded(self) -> bool:
        return self._first.has_succeeded() and self._get_last().has_succeeded()

    def add_callback(self, callback: Callable[[], object], is_ordered: bool, /) -> None:
        self._first.add_callback(lambda: self._get_last().add_callback(callback, False), False)


NativeWork: TypeAlias = _core.TensorWork | PendingCall | ChainedWork
