"""Sends and receives of device tensors, and receives into large CPU tensors."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from unisono import _core, errors
from unisono.torch._devices.call import DeviceCall, describe_local_rank, poll_briefly
from unisono.torch._devices.failure import FailureGuard
from unisono.torch._devices.host_copies import create_host_tensor, resolve_signs
from unisono.torch._devices.message_handles import ChainedWork, PendingMessage
from unisono.torch._devices.message_slices import (
    FIRST_SLICE_BYTES,
    SliceChannel,
    Trailer,
    find_trailer,
    view_bytes,
)
from unisono.torch._devices.pending import PendingCall
from unisono.torch._devices.runtime import Event

# How long a caller waits for its stream, rather than leave the copy to another thread.
_INLINE_WAIT_SECONDS = 1e-4


def _completes_soon(event: Event | None) -> bool:
    return event is None or poll_briefly(event.query, _INLINE_WAIT_SECONDS)


def _make_dense(tensor: torch.Tensor) -> torch.Tensor:
    return resolve_signs(tensor).contiguous()


class _Receive:
    """The message arrives in the tensor itself, or in pageable memory. Of that, a sliced message
    touches only the pages of its first part."""

    def __init__(
        self, call: DeviceCall, channel: SliceChannel, message: _core.TensorWork | None
    ) -> None:
        """`message` is the receive into the tensor itself, if that has been started."""
        self._call = call
        self._channel = channel
        tensor = self._tensor = call.operands[0].tensor
        self._event = call.runtime.record_event() if call.runtime.has_streams else None
        self._host = tensor if message else create_host_tensor(tensor)
        self.message: _core.TensorWork = message or _core.receive_part(
            call.group, [self._host], *call.args[1:]
        )
        self._size = 0
        """The bytes of `_host` that belong to the message."""
        self._trailer: Trailer | None = None
        """Set while slices remain to be received."""

    def is_quick(self) -> bool:
        return self.message.message_bytes != _core.FIRST_PART_BYTES and _completes_soon(self._event)

    def complete_on_host(self) -> None:
        """Requires that the message has arrived. Does not use the device."""
        self._size = self.message.message_bytes
        trailer = self._trailer = find_trailer(self._host, self._size)
        if trailer is None:
            return
        if trailer.size > (capacity := self._tensor.nbytes):
            tag, receiver = self._call.args[2], describe_local_rank(self._call.group)
            raise errors.MismatchError(
                f"rank {self.message.source} sent {trailer.size} bytes with tag {tag}, but "
                f"{receiver} expected at most {capacity}"
            )
        self._size = FIRST_SLICE_BYTES
        if not self._call.runtime.has_streams:
            self._receive_slices(view_bytes(self._host), trailer)
            self._size, self._trailer = trailer.size, None

    def _receive_slices(self, data: torch.Tensor, trailer: Trailer) -> None:
        self._channel.receive_slices(self._call, self.message.source, trailer, data[: trailer.size])

    def copy_to_tensor(self) -> None:
        call, runtime, tensor, host = self._call, self._call.runtime, self._tensor, self._host
        if host is tensor:
            return
        with runtime.activate(), runtime.use_stream(runtime.download_stream):
            call.wait_for_event(self._event, 0)
            if self._size == tensor.nbytes:
                tensor.copy_(host)
                return
            dense = _make_dense(tensor)  # A shorter message leaves the rest unchanged.
            view_bytes(dense)[: self._size].copy_(view_bytes(host)[: self._size])
            if self._trailer is not None:
                self._receive_slices(view_bytes(dense), self._trailer)
            if dense is not tensor:
                tensor.copy_(dense)
            call.wait_for_current_stream()


class Messenger:
    def __init__(self, group: _core.Group, guard: FailureGuard) -> None:
        self._group = group
        self._guard = guard
        self._channel = SliceChannel(guard)
        self._lock = threading.Lock()
        self._copy_group: _core.Group | None = None
        self.queued_sends: set[PendingCall] = set()
        """A later send must not overtake these."""
        self.active_messages: set[PendingCall] = set()
        """These need the group to stay open."""

    def close(self) -> None:
        if self._copy_group is not None:
            self._copy_group.close()

    def _get_copy_group(self) -> _core.Group:
        """A group of one rank orders the copies, independently of the collectives."""
        with self._lock:
            if self._copy_group is None:
                self._copy_group = self._group.subgroup([self._group.rank], "device copies")
            return self._copy_group

    def _send_sliced(self, call: DeviceCall, outputs: list[torch.Tensor]) -> PendingMessage:
        runtime, (_, peer, tag) = call.runtime, call.args
        data = view_bytes(_make_dense(call.operands[0].tensor))
        part, trailer = self._channel.create_first_part(data)

        def send_slices() -> None:
            with runtime.activate(), runtime.use_stream(runtime.upload_stream):
                self._channel.send_slices(call, peer, trailer, data)

        message = _core.send(call.group, [part], peer, tag)
        pending = PendingMessage(outputs, message, lambda: self._guard.run(call, send_slices), bool)
        pending.enter_queue(self.active_messages)
        pending.start(self._group)
        return pending

    def send(
        self, call: DeviceCall, outputs: list[torch.Tensor]
    ) -> _core.TensorWork | PendingMessage | ChainedWork:
        pending, tensor, runtime = PendingCall(outputs), call.operands[0].tensor, call.runtime
        event = runtime.record_event()
        is_sliced = runtime.has_streams and tensor.nbytes > _core.FIRST_PART_BYTES

        def copy_and_send() -> _core.TensorWork | PendingMessage:
            with runtime.activate(), runtime.use_stream(runtime.upload_stream):
                call.wait_for_event(event, 0)
                if is_sliced:
                    return self._send_sliced(call, outputs)
                host_tensor = create_host_tensor(tensor).copy_(tensor)
            message: _core.TensorWork = _core.send(call.group, [host_tensor], *call.args[1:])
            message.outputs = outputs
            return message

        if not (is_sliced or self.queued_sends) and _completes_soon(event):
            return self._guard.run(call, copy_and_send)
        messages: list[_core.TensorWork | PendingMessage] = []
        pending.enqueue_action(
            self._get_copy_group(),
            lambda: messages.append(self._guard.run(call, copy_and_send)),
            call.timeout_seconds,
            self.queued_sends,
        )
        return ChainedWork(pending, lambda: messages[0] if messages else pending)

    def receive_on_host(
        self, args: Sequence[Any], create_call: Callable[[], DeviceCall]
    ) -> ChainedWork:
        """Into a dense CPU tensor. It costs little more than the core's, unless it is sliced."""
        message: _core.TensorWork = _core.receive_part(self._group, *args)
        remainders: list[PendingMessage] = []

        def get_last() -> _core.TensorWork | PendingMessage:
            if message.message_bytes != _core.FIRST_PART_BYTES:
                return message
            with self._lock:
                if not remainders:
                    remainders.append(self.receive(create_call(), message.outputs, message))
            return remainders[0]

        message.add_callback(get_last, False)
        return ChainedWork(message, get_last)

    def receive(
        self, call: DeviceCall, outputs: list[torch.Tensor], message: _core.TensorWork | None = None
    ) -> PendingMessage:
        receive = _Receive(call, self._channel, message)
        defers_copy = not call.runtime.has_streams and call.runtime.device.type != "cpu"

        def complete_receive() -> None:
            pending.enter_queue(self.active_messages)
            self._guard.run(call, receive.complete_on_host)
            if not defers_copy:
                self._guard.run(call, receive.copy_to_tensor)

        pending = PendingMessage(outputs, receive.message, complete_receive, receive.is_quick)
        if defers_copy:
            pending.deferred_copy = lambda: self._guard.run(call, receive.copy_to_tensor)
        pending.start(self._group)
        return pending
