"""Lets a future's callback wait for any future.

The later collectives of a group wait for the callback, so that those it issues have the same order
on all ranks. If it waits for a future while nothing else can make progress, they are released.
"""

import threading
from collections.abc import Callable
from typing import Any

from unisono import _core
from unisono.torch._devices.message_handles import NativeWork


class _Callback:
    def __init__(self, group: _core.Group | None, parent: "_Callback | None") -> None:
        self.group = group  # None for a message.
        self.ancestors: list[_Callback] = [parent, *parent.ancestors] if parent else []


class _ThreadState(threading.local):
    callback: _Callback | None = None


_thread_state = _ThreadState()
_progress = threading.Condition()
_pending_callbacks: set[_Callback] = set()
_waiting_callbacks: set[_Callback] = set()


def _notify_waiters(_future: object = None) -> None:
    with _progress:
        _progress.notify_all()


def add_ordered_callback(work: NativeWork, action: Callable[[], object]) -> None:
    """Calls `action` when `work` has completed, ahead of the later collectives of its group."""
    callback = _Callback(work.group, _thread_state.callback)
    # A message from elsewhere may stay pending for ever.
    if callback.group is not None or callback.ancestors:
        _pending_callbacks.add(callback)

    def run_action() -> None:
        outer_callback, _thread_state.callback = _thread_state.callback, callback
        try:
            action()
        finally:
            _thread_state.callback = outer_callback
            _pending_callbacks.discard(callback)
            if _waiting_callbacks:
                _notify_waiters()

    work.add_callback(run_action, True)


def _can_progress(callback: _Callback) -> bool:
    return all(
        waiting.group is not callback.group or waiting in callback.ancestors
        for waiting in _waiting_callbacks
    )


def prepare_to_wait(future: Any) -> None:
    """Call this before waiting for `future`. It has an effect only within a callback."""
    callback = _thread_state.callback
    if callback is None or callback.group is None or future.done():
        return
    future.add_done_callback(_notify_waiters)
    with _progress:
        _waiting_callbacks.add(callback)
        _progress.notify_all()
        try:
            _progress.wait_for(
                lambda: future.done() or not any(map(_can_progress, list(_pending_callbacks)))
            )
        finally:
            _waiting_callbacks.discard(callback)
    if not future.done():
        _core.lift_fences()
