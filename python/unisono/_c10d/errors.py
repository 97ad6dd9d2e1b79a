"""Converts the core's errors to torch's, and torch's timeouts to the core's."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import ParamSpec, TypeVar

import torch.distributed as dist

from unisono import errors

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def convert_error(error: errors.Error) -> RuntimeError:
    """An invalid argument becomes a RuntimeError, as with Gloo. The rest, DistBackendError."""
    message = f"unisono: {error}"
    if isinstance(error, errors.ArgumentError):
        return RuntimeError(message)
    # Gloo's text, by which torchft's tests and many restart scripts recognize a lost rank.
    suffix = " (Connection closed by peer)" if message.endswith(" exited") else ""
    return dist.DistBackendError(message + suffix)


@contextlib.contextmanager
def convert_errors() -> Iterator[None]:
    try:
        yield
    except errors.Error as error:
        raise convert_error(error) from None


def convert_store_errors(
    function: Callable[_Parameters, _Result],
) -> Callable[_Parameters, _Result]:
    @functools.wraps(function)
    def wrapper(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except errors.Error as error:
            raise dist.DistStoreError(f"unisono: {error}") from None

    return wrapper


def convert_timeout(timeout: timedelta | float) -> float:
    """Returns seconds. torch's bindings accept a float too, and overflow on timedelta.max, to about
    -185,000 years."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return math.inf if seconds < -1e9 else seconds
