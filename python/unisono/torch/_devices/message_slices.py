"""Streams a large message from a device, with both copies overlapping the transfer.

The first part is an ordinary message, so the core matches it with a receive. It ends with a
trailer, whose identifier gives the tags of the other slices in an internal group. The sender takes
its ring only once the receiver has its own. So a rank that holds a ring waits for no other receive.
"""

import collections
import functools
import itertools
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from unisono import _core
from unisono.torch._devices.call import DeviceCall
from unisono.torch._devices.failure import FailureGuard
from unisono.torch._devices.rings import SLOT_COUNT

_TRAILER = struct.Struct("<16sQQ")
_MAGIC = bytes.fromhex("b7c41e9a52f0468d8e3b6d17a9c0f25e")
FIRST_SLICE_BYTES = _core.FIRST_PART_BYTES - _TRAILER.size
_SLICE_BYTES = 1 << 20
_DEPTH = SLOT_COUNT // 2
_POLL_SECONDS = 2e-3
_IDENTIFIER_COUNT = 1 << 30

# Starts to move a slice of a tensor from or to its slot. Returns a function that waits for that.
_Stage = Callable[[torch.Tensor, torch.Tensor], Callable[[], object]]


class Trailer(NamedTuple):
    identifier: int
    size: int
    """The bytes of the whole message."""


def view_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` must be dense."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def find_trailer(received: torch.Tensor, size: int) -> Trailer | None:
    """`received` is a dense CPU tensor that starts with a message of `size` bytes."""
    if size != _core.FIRST_PART_BYTES:
        return None
    magic, *fields = _TRAILER.unpack(bytes(view_bytes(received)[FIRST_SLICE_BYTES:size].tolist()))
    return Trailer(*fields) if magic == _MAGIC else None


def _start_copy(
    call: DeviceCall, destination: torch.Tensor, source: torch.Tensor
) -> Callable[[], None]:
    destination.copy_(source, True)
    return functools.partial(call.wait_for_event, call.runtime.record_event())


def _create_waiter(call: DeviceCall, work: _core.TensorWork, peer: int) -> Callable[[], None]:
    subject = f"rank {peer} to continue a message of {call.size} bytes"
    return functools.partial(call.wait_until, lambda: work.wait(_POLL_SECONDS), subject, 0)


def _run_stages(
    pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], fill: _Stage, drain: _Stage
) -> None:
    """Each pair is a slice and its slot, which is drained before it is filled again."""
    fills = collections.deque(fill(*pair) for pair in pairs[:_DEPTH])
    drains: collections.deque[Callable[[], object]] = collections.deque()
    for index, pair in enumerate(pairs):
        fills.popleft()()
        drains.append(drain(*pair))
        if len(drains) > SLOT_COUNT - _DEPTH:
            drains.popleft()()
        if index + _DEPTH < len(pairs):
            fills.append(fill(*pairs[index + _DEPTH]))
    for wait in drains:
        wait()


class SliceChannel:
    """Its methods copy on the current stream. `data` is the bytes of a whole message."""

    def __init__(self, guard: FailureGuard) -> None:
        self._guard = guard
        self._counter = itertools.count()

    def _get_group(self) -> _core.Group:
        return self._guard.get_internal_group("device slices")

    def create_first_part(self, data: torch.Tensor) -> tuple[torch.Tensor, Trailer]:
        trailer = Trailer(next(self._counter) % _IDENTIFIER_COUNT, data.numel())
        part = torch.empty(_core.FIRST_PART_BYTES, dtype=torch.uint8, device="cpu")
        part[:FIRST_SLICE_BYTES].copy_(data[:FIRST_SLICE_BYTES])
        encoded = bytearray(_TRAILER.pack(_MAGIC, *trailer))
        part[FIRST_SLICE_BYTES:].copy_(torch.frombuffer(encoded, dtype=torch.uint8))
        return part, trailer

    def _run_with_ring(
        self, call: DeviceCall, name: str, data: torch.Tensor, run: Callable[..., None]
    ) -> None:
        """Calls `run` with the pairs of a slice and its slot. CPU tensors need no ring."""
        slices = [
            data[i : i + _SLICE_BYTES] for i in range(FIRST_SLICE_BYTES, len(data), _SLICE_BYTES)
        ]
        if data.is_cpu:
            return run(list(zip(slices, slices, strict=True)))
        lock = call.memory.message_locks[name]
        subject = f"another {name} to release the ring buffer"
        call.wait_until(lambda: lock.acquire(timeout=_POLL_SECONDS), subject, 0)
        try:
            ring = call.memory.get_private_ring(name, call.runtime, SLOT_COUNT * _SLICE_BYTES)
            slots = (ring.get_view(i, torch.uint8, 0, len(each)) for i, each in enumerate(slices))
            # After a failure, the guard ends the messages and copies that access the ring.
            self._guard.run(call, functools.partial(run, list(zip(slices, slots, strict=True))))
        finally:
            lock.release()

    def send_slices(
        self, call: DeviceCall, peer: int, trailer: Trailer, data: torch.Tensor
    ) -> None:
        group, tag = self._get_group(), 2 * trailer.identifier

        def upload(block: torch.Tensor, slot: torch.Tensor) -> Callable[[], None]:
            return _start_copy(call, slot, block)

        def send(_block: torch.Tensor, slot: torch.Tensor) -> Callable[[], None]:
            return _create_waiter(call, _core.send(group, [slot], peer, tag), peer)

        signal = torch.empty(0, device="cpu")
        _create_waiter(call, _core.receive_part(group, [signal], peer, tag + 1), peer)()
        self._run_with_ring(call, "send", data, lambda pairs: _run_stages(pairs, upload, send))

    def receive_slices(
        self, call: DeviceCall, peer: int, trailer: Trailer, data: torch.Tensor
    ) -> None:
        group, tag = self._get_group(), 2 * trailer.identifier

        def receive(_block: torch.Tensor, slot: torch.Tensor) -> Callable[[], None]:
            return _create_waiter(call, _core.receive_part(group, [slot], peer, tag), peer)

        def download(block: torch.Tensor, slot: torch.Tensor) -> Callable[[], object]:
            return bool if block is slot else _start_copy(call, block, slot)

        def run(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
            _core.send(group, [torch.empty(0, device="cpu")], peer, tag + 1)
            _run_stages(pairs, receive, download)

        self._run_with_ring(call, "receive", data, run)
