"""Turns the failure of a call on device tensors into that of its group."""

import contextlib
import re
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from unisono import _core, errors
from unisono.torch._devices.call import DeviceCall, describe_local_rank
from unisono.torch._devices.pending import STOP_SECONDS

_Result = TypeVar("_Result")

# The values of the core's ErrorKind.
_ERROR_KINDS: dict[type[BaseException], int] = {
    errors.TimedOutError: 1,
    errors.PeerLostError: 2,
    errors.MismatchError: 3,
    errors.AbortedError: 4,
    errors.ResourceError: 5,
}
# The operation that the core names in a timeout.
_TIMED_OUT_OPERATION = re.compile(r"(?<= s in )\w+ #\d+( \([^)]*\))?(?=, waiting for )")


def stop_copies(call: DeviceCall) -> None:
    """After a failure, waits until the device no longer accesses the call's tensors."""
    runtime = call.runtime
    if not runtime.has_streams:
        return
    with contextlib.suppress(RuntimeError), runtime.activate():  # The device may be lost.
        deadline = time.monotonic() + STOP_SECONDS
        for stream in (runtime.upload_stream, runtime.download_stream):
            event = runtime.record_event(stream)
            while event is not None and not event.query():
                if time.monotonic() > deadline:
                    for operand in call.operands:
                        operand.tensor.record_stream(stream)
                    break
                time.sleep(1e-4)


class FailureGuard:
    """Fails a group, and the internal groups that serve its calls, if a call fails on this rank."""

    def __init__(self, group: _core.Group) -> None:
        self._group = group
        self._lock = threading.Lock()
        self._internal_groups: dict[str, _core.Group] = {}

    def get_internal_group(self, name: str) -> _core.Group:
        """It has all ranks."""
        with self._lock:
            if name not in self._internal_groups:
                self._internal_groups[name] = self._group.subgroup(range(self._group.size), name)
            return self._internal_groups[name]

    def abort_internal_groups(self) -> None:
        for group in list(self._internal_groups.values()):
            group.abort()

    def close_internal_groups(self) -> None:
        for group in list(self._internal_groups.values()):
            group.close()

    def _abort_group(self, call: DeviceCall, error: BaseException) -> None:
        rank: int | None = self._group.rank
        kind = _ERROR_KINDS.get(type(error), _ERROR_KINDS[errors.ResourceError])
        causes = (group.error for group in list(self._internal_groups.values()))
        if not isinstance(error, Exception):
            kind = _ERROR_KINDS[errors.AbortedError]
            message = f"{describe_local_rank(self._group)} was interrupted"
        elif not isinstance(error, errors.Error):
            message = f"{describe_local_rank(self._group)} failed on {call.runtime.device}: {error}"
        elif error.operation and (cause := next(filter(None, causes), None)):
            operation = f"{call.title} ({call.size} bytes on {call.runtime.device})"
            message, rank = _TIMED_OUT_OPERATION.sub(operation, str(cause), count=1), cause.rank
        else:
            message = str(error)
        _core.abort_with_cause(self._group, kind, message, -1 if rank is None else rank)

    def _create_error(self, call: DeviceCall, error: Exception) -> errors.Error:
        failure = self._group.error or errors.ResourceError(str(error))
        if isinstance(failure, errors.MismatchError):
            # Unless one of its operations has failed with it, close() would report it again.
            with contextlib.suppress(errors.Error):
                self._group.send(b"", self._group.rank)
        failure.args = (f"{call.title} failed: {failure}",)
        return failure

    def run(self, call: DeviceCall, action: Callable[[], _Result]) -> _Result:
        try:
            return action()
        except BaseException as error:
            is_reported = self._group.error is not None
            if not is_reported:
                self._abort_group(call, error)
            self.abort_internal_groups()
            stop_copies(call)
            has_title = is_reported and getattr(error, "operation", None) == call.title
            if has_title or not isinstance(error, Exception):
                raise
            raise self._create_error(call, error) from None
