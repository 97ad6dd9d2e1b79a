"""The handle of an asynchronous call on device tensors."""

import copy
import os
import threading
import time
from collections.abc import Callable

import torch

from unisono import _core, _shutdown, errors

# Between checks for Ctrl-C, which does not interrupt a lock on every system.
_POLL_SECONDS = 0.1
# How long a failed call may take to stop accessing its tensors. It takes longer only if the
# device's driver blocks.
STOP_SECONDS = 1.0

_queued_calls: set["PendingCall"] = set()


def wait_for_calls(calls: set["PendingCall"]) -> None:
    """Ignores their errors."""
    completed_calls: set[PendingCall] = set()
    while remaining_calls := set(calls) - completed_calls:  # A call may queue another.
        for call in remaining_calls:
            call.wait_for_action(None)
        completed_calls |= remaining_calls


_shutdown.before_close.append(lambda: wait_for_calls(_queued_calls))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_queued_calls.clear)


class PendingCall:
    """Has the interface of ``_core.TensorWork``. On completion its device work has completed too,
    so the outputs are visible to every stream."""

    source = -1
    sequence = 0
    group: _core.Group | None = None

    def __init__(self, outputs: list[torch.Tensor]) -> None:
        self.outputs = outputs
        self.native: _core.TensorWork
        self._finished = threading.Event()
        self._error: errors.Error | None = None
        self._queue: set[PendingCall] = set()

    def enter_queue(self, queue: set["PendingCall"]) -> None:
        """This call is in `queue`, and delays the exit, until its action has run."""
        self._queue = queue
        queue.add(self)
        _queued_calls.add(self)

    def _leave_queue(self) -> None:
        self._queue.discard(self)
        _queued_calls.discard(self)

    def run_action(self, action: Callable[[], object]) -> None:
        try:
            action()
        except errors.Error as error:
            self._error = copy.copy(error)  # Its traceback would keep temporary tensors alive.
        except BaseException:
            self._error = errors.AbortedError("the call was interrupted")
            raise
        finally:
            self._leave_queue()
            self._finished.set()

    def enqueue_action(
        self,
        group: _core.Group,
        action: Callable[[], object],
        timeout_seconds: float,
        queue: set["PendingCall"],
        is_counted: bool = True,
    ) -> None:
        """Runs `action` on a callback thread, in the order of the collectives of `group`."""
        # Each wait of the action has its own timeout. This one is for a driver that blocks.
        fence_seconds = 3 * timeout_seconds + 10
        try:
            self.enter_queue(queue)
            self.native = _core.start_in_order(
                group, lambda: self.run_action(action), fence_seconds, is_counted
            )
        except BaseException:
            self._leave_queue()
            raise

    def wait_for_action(self, timeout: float | None) -> bool:
        start = last_active_at = time.monotonic()
        while not self._finished.is_set():
            now = time.monotonic()
            # This also lifts the fences of the calling callback that would block the call.
            if not self._has_failed():
                last_active_at = now
            elif now - last_active_at > 2 * STOP_SECONDS:
                return True
            remaining = _POLL_SECONDS if timeout is None else start + timeout - now
            if remaining <= 0:
                return False
            self._finished.wait(min(remaining, _POLL_SECONDS))
        return True

    def _has_failed(self) -> bool:
        native = getattr(self, "native", None)  # Unset until enqueue_action() has returned.
        return native is not None and native.is_completed() and not native.has_succeeded()

    def wait(self, timeout: float | None = None) -> bool:
        if not self.wait_for_action(timeout):
            return False
        if self._error is not None:
            raise copy.copy(self._error)
        return self._finished.is_set() or self.native.wait()

    def is_completed(self) -> bool:
        return self.wait_for_action(0)

    def has_succeeded(self) -> bool:
        return self._finished.is_set() and self._error is None

    def add_callback(self, callback: Callable[[], object], is_ordered: bool, /) -> None:
        self.native.add_callback(callback, is_ordered)
