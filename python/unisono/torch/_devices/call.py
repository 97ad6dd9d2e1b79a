"""A validated call on device tensors, and its waits for the device."""

import os
import socket
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from unisono import _core, errors
from unisono.torch._devices.rings import RingMemory
from unisono.torch._devices.runtime import DeviceRuntime, Event

# A copy completes within this time, and a sleep would add about a tenth of a millisecond.
SPIN_SECONDS = 2e-3
_SLEEP_SECONDS = 5e-5
_LONG_WAIT_SECONDS = 0.1
_LONG_SLEEP_SECONDS = 1e-3


class Operand(NamedTuple):
    tensor: torch.Tensor
    """An alias with no autograd history, and a version counter of its own."""
    is_read: bool
    is_written: bool


class BlockingCall(NamedTuple):
    """A call that copies its tensors to the host and back itself."""

    tensors: Sequence[torch.Tensor]
    run: Callable[..., Any]


def replace_tensors(value: Any, replacements: Mapping[int, torch.Tensor]) -> Any:
    """Copies nested lists, and replaces each tensor whose id is in `replacements`."""
    if isinstance(value, list | tuple):
        return [replace_tensors(item, replacements) for item in value]
    return replacements.get(id(value), value)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values are its bytes, in order."""
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def poll_briefly(condition: Callable[[], bool], seconds: float) -> bool:
    """Returns whether `condition` became true within `seconds`."""
    deadline = time.perf_counter() + seconds
    while not condition():
        if time.perf_counter() > deadline:
            return False
        _core.yield_thread()
    return True


def describe_local_rank(group: _core.Group) -> str:
    return f"rank {group.rank} (pid {os.getpid()} on {socket.gethostname()})"


class DeviceCall:
    def __init__(
        self,
        title: str,
        group: _core.Group,
        runtime: DeviceRuntime,
        memory: RingMemory,
        timeout_seconds: float,
    ) -> None:
        self.title = title
        self.group = group
        self.runtime = runtime
        self.memory = memory
        self.timeout_seconds = timeout_seconds
        self.function: Callable[..., Any] = _core.barrier
        self.args: Sequence[Any] = ()
        """The arguments of `function` between the group and the options."""
        self.options: Any = None
        """Those of a blocking call."""
        self.operands: list[Operand] = []
        self.size = 0
        """The bytes of all inputs or of all outputs, whichever is larger."""

    def set_arguments(
        self, function: Callable[..., Any], args: Sequence[Any], description: "_core.DeviceCall"
    ) -> None:
        entries, _, self.size = description
        aliases: dict[int, torch.Tensor] = {}
        for argument, tensor, is_read, is_written in entries:
            if tensor.device != self.runtime.device:
                raise errors.ArgumentError(
                    "a call's tensors may be on one device, but some are on "
                    f"{self.runtime.device} and some on {tensor.device}"
                )
            alias = aliases.setdefault(id(argument), tensor.data)
            self.operands.append(Operand(alias, is_read, is_written))
        self.function = function
        self.args = replace_tensors(args, aliases)

    def raise_if_failed(self) -> None:
        # A local variable would put the error, and so the call's tensors, in a reference cycle.
        if self.group.error is not None:
            raise self.group.error

    def wait_until(
        self, condition: Callable[[], bool], subject: str, spin_seconds: float = SPIN_SECONDS
    ) -> None:
        """Polls `condition`. Raises if the group fails or the timeout expires."""
        start = time.perf_counter()
        while not condition():
            elapsed = time.perf_counter() - start
            if elapsed < spin_seconds:
                _core.yield_thread()
                continue
            self.raise_if_failed()
            if elapsed >= self.timeout_seconds:
                raise errors.TimedOutError(
                    f"{describe_local_rank(self.group)} timed out after {self.timeout_seconds:g} s "
                    f"in {self.title} on {self.runtime.device}, waiting for {subject}; raise the "
                    "timeout if it is only slow"
                )
            time.sleep(_SLEEP_SECONDS if elapsed < _LONG_WAIT_SECONDS else _LONG_SLEEP_SECONDS)

    def wait_for_event(self, event: Event | None, spin_seconds: float = SPIN_SECONDS) -> None:
        if event is not None:
            self.wait_until(event.query, "the work queued on its stream", spin_seconds)

    def wait_for_current_stream(self) -> None:
        self.wait_for_event(self.runtime.record_event())
