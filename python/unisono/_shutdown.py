"""Closes open groups and joins their threads before the interpreter finalizes."""

import atexit
import os
import sys
from collections.abc import Callable
from datetime import timedelta

before_close: list[Callable[[], None]] = []
"""Functions that complete pending calls which need their groups to be open."""
_registered: set[tuple[int, object]] = set()


def register_exit_handlers(
    close_all: Callable[[bool], bool], linger: Callable[[timedelta], None]
) -> None:
    """Idempotent for each process and `close_all`.

    `close_all(abort_first)` returns whether the process must exit with status 1. `linger(timeout)`
    waits for the clients of this process's stores to disconnect.
    """
    if (os.getpid(), close_all) in _registered:
        return
    _registered.add((os.getpid(), close_all))

    def close_groups() -> None:
        # After an exception, the other ranks may never issue the pending collectives.
        has_exception = hasattr(sys, "last_value") or isinstance(sys.exc_info()[1], Exception)
        failed = has_exception and not hasattr(sys, "ps1")
        try:
            for complete_calls in () if failed else before_close:
                complete_calls()
        except BaseException:
            close_all(True)
            raise
        close_all(failed)
        linger(timedelta(seconds=1 if failed else 30))

    def override_exit_status() -> None:
        if close_all(False):
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)

    atexit.register(close_groups)
    if "multiprocessing" in sys.modules:
        import multiprocessing.util

        if multiprocessing.parent_process() is not None:
            # A forked child of multiprocessing exits through os._exit, which skips atexit.
            multiprocessing.util.Finalize(None, close_groups, exitpriority=0)
            # Runs last, after the queues have flushed their buffers.
            multiprocessing.util.Finalize(None, override_exit_status, exitpriority=-1000)
