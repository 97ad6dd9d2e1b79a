"""Streams transfers through ring buffers, one slice of every block per round.

A round uploads its inputs into a slot, exchanges them, and downloads the outputs. While one round
is exchanged, the next is uploaded and the previous two are downloaded.
"""

import abc
import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from unisono import _core
from unisono.torch._devices import transfers as kinds
from unisono.torch._devices.call import DeviceCall
from unisono.torch._devices.rings import SLOT_COUNT, MappedRings, Ring
from unisono.torch._devices.runtime import Event
from unisono.torch._devices.transfers import Blocks, Plan, Transfer, get_dtype

_UPLOAD_DEPTH = SLOT_COUNT // 2
_ALIGNMENT = 256
# A transfer that fits one slot is still split into this many rounds, so that its copies overlap,
# if each then has at least _MIN_ROUND_BYTES.
_MIN_ROUND_COUNT = 4
_MIN_ROUND_BYTES = 2 << 20
# On the ipc path, an all_reduce takes one pass if the ranks then read no more than this from their
# peers. That takes less time than the switches between their contexts in a second pass.
_MAX_ONE_PASS_BYTES = 512 << 20
_FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class _Round(NamedTuple):
    slot: int
    transfer: Transfer
    start: int
    step: int
    """The elements of each block's slice, and the distance between those slices in the slot."""

    def slice_block(self, block: torch.Tensor) -> torch.Tensor:
        if self.start == 0 and block.numel() <= self.step:
            return block
        return block[self.start : self.start + self.step]

    def get_view(self, ring: Ring, index: int, like: torch.Tensor) -> torch.Tensor:
        return ring.get_view(self.slot, like.dtype, index * self.step, like.numel())


class _Pipeline(abc.ABC):
    def __init__(self, call: DeviceCall, ring: Ring) -> None:
        self._call = call
        self._ring = ring
        self._is_async = call.runtime.has_streams
        self._round_count = 0

    @abc.abstractmethod
    def _count_slot_blocks(self, kind: kinds.Kind) -> int: ...

    @abc.abstractmethod
    def _upload(self, round: _Round) -> None: ...

    @abc.abstractmethod
    def _exchange(self, round: _Round) -> None: ...

    @abc.abstractmethod
    def _download(self, round: _Round) -> None: ...

    def _list_rounds(self, transfers: Sequence[Transfer]) -> list[_Round]:
        """The result depends only on values that are equal on all ranks."""
        rounds = []
        for transfer in transfers:
            element_bytes = get_dtype(transfer).itemsize
            block_count = self._count_slot_blocks(transfer.kind)
            round_bytes = self._ring.slot_bytes
            if self._ring.memory.is_cpu:
                total_bytes = transfer.max_count * element_bytes * block_count
                round_bytes = min(
                    round_bytes, max(_MIN_ROUND_BYTES, total_bytes // _MIN_ROUND_COUNT)
                )
            step = round_bytes // block_count // _ALIGNMENT * _ALIGNMENT // element_bytes
            for start in range(0, transfer.max_count, step):
                rounds.append(_Round(self._round_count, transfer, start, step))
                self._round_count += 1
        return rounds

    def run_transfers(self, transfers: Sequence[Transfer]) -> None:
        """Returns when all downloads have completed, with the download stream current.

        A rank enters the exchange of round k after its download of round k - 2. So once that
        exchange has completed, no rank reads the slot that round k + 2 uploads to.
        """
        call, runtime = self._call, self._call.runtime
        rounds = self._list_rounds(transfers)
        uploads: collections.deque[Event | None] = collections.deque()
        downloads: collections.deque[Event | None] = collections.deque()

        def start_uploads(selected_rounds: Sequence[_Round]) -> None:
            for round in selected_rounds:
                runtime.set_current_stream(runtime.upload_stream)
                self._upload(round)
                uploads.append(runtime.record_event(runtime.upload_stream))

        start_uploads(rounds[:_UPLOAD_DEPTH])
        for index, round in enumerate(rounds):
            call.wait_for_event(uploads.popleft())
            if len(downloads) == SLOT_COUNT - _UPLOAD_DEPTH:
                call.wait_for_event(downloads.popleft())
            self._exchange(round)
            start_uploads(rounds[index + _UPLOAD_DEPTH : index + _UPLOAD_DEPTH + 1])
            runtime.set_current_stream(runtime.download_stream)
            self._download(round)
            downloads.append(runtime.record_event(runtime.download_stream))
        for event in downloads:
            call.wait_for_event(event)


class StagedPipeline(_Pipeline):
    """The core runs the collective on each slot, so it works on any transport."""

    def _count_slot_blocks(self, kind: kinds.Kind) -> int:
        size = self._call.group.size
        if kind.is_in_place:
            return 1
        return (size if kind.has_input_per_rank else 1) + (size if kind.has_output_per_rank else 1)

    def _list_views(
        self, round: _Round, blocks: Blocks, is_output: bool
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        kind = round.transfer.kind
        first_index = 0
        if is_output and not kind.is_in_place:
            first_index = self._call.group.size if kind.has_input_per_rank else 1
        return [
            (block, round.get_view(self._ring, index, block))
            for index, block in enumerate(map(round.slice_block, blocks), first_index)
        ]

    def _upload(self, round: _Round) -> None:
        for block, view in self._list_views(round, round.transfer.inputs, False):
            view.copy_(block, self._is_async)

    def _exchange(self, round: _Round) -> None:
        call, transfer = self._call, round.transfer
        inputs = [view for _, view in self._list_views(round, transfer.inputs, False)]
        if call.function is _core.all_reduce_quantized:
            residual = None if call.args[1] is None else round.slice_block(call.args[1].view(-1))
            _core.all_reduce_quantized(call.group, inputs, residual, call.options)
        else:
            outputs = [view for _, view in self._list_views(round, transfer.outputs, True)]
            transfer.kind.run_on_host(call.group, outputs, inputs, call.options)

    def _download(self, round: _Round) -> None:
        for block, view in self._list_views(round, round.transfer.outputs, True):
            block.copy_(view, self._is_async)


def can_run_mapped(call: DeviceCall, plan: Plan) -> bool:
    """Whether the call only copies, or a device computes the same result as the core."""
    if not plan.kind.is_reduction:
        return True
    op = call.options.reduceOp.op
    types = (*_FLOAT_TYPES, torch.int32, torch.int64) if op == dist.ReduceOp.SUM else _FLOAT_TYPES
    return (
        op in (dist.ReduceOp.SUM, dist.ReduceOp.AVG)
        and call.function is not _core.all_reduce_quantized
        and all(get_dtype(transfer) in types for transfer in plan.transfers)
    )


class MappedPipeline(_Pipeline):
    """Devices read the other ranks' slots and do the arithmetic. The host only runs barriers."""

    def __init__(self, call: DeviceCall, control: _core.Group, mapped: MappedRings) -> None:
        super().__init__(call, mapped.rings[control.rank])
        self._control = control
        self._mapped = mapped
        self._rank, self._size = control.rank, control.size
        self._root: int = getattr(call.options, "rootRank", 0)

    def _prefers_one_pass(self) -> bool:
        """With two ranks, one pass moves as many bytes as two. But then every device computes."""
        if self._size <= 2:
            return self._mapped.has_identical_devices
        read_bytes = self._size * (self._size - 1) * self._call.size
        return self._mapped.path == "ipc" and read_bytes <= _MAX_ONE_PASS_BYTES

    def run_plan(self, plan: Plan) -> None:
        if plan.kind is not kinds.ALL_REDUCE or self._prefers_one_pass():
            self.run_transfers(plan.transfers)
        else:
            shard_lists = [self._split_shards(transfer.inputs[0]) for transfer in plan.transfers]
            self.run_transfers(
                [
                    Transfer(kinds.REDUCE_SCATTER, [shards[self._rank]], shards, shards[0].numel())
                    for shards in shard_lists
                ]
            )
            self.run_transfers(
                [
                    Transfer(kinds.ALL_GATHER, shards, [shards[self._rank]], shards[0].numel())
                    for shards in shard_lists
                ]
            )
        # After the first barrier no rank reads this ring. A rank that fails in it releases its ring
        # early, so the second fails the ranks that may then have read another call's data.
        for _ in range(2):
            self._control.barrier(timeout=self._call.timeout_seconds)

    def _split_shards(self, block: torch.Tensor) -> Blocks:
        count = -(-block.numel() // (self._size * _ALIGNMENT)) * _ALIGNMENT
        return [block[rank * count : (rank + 1) * count] for rank in range(self._size)]

    def _count_slot_blocks(self, kind: kinds.Kind) -> int:
        return self._size if kind.has_input_per_rank else 1

    def _upload(self, round: _Round) -> None:
        kind = round.transfer.kind
        if self._size == 1 or (kind.sends_to_root and self._rank == self._root):
            return
        for index, block in enumerate(round.transfer.inputs):
            if not kind.has_input_per_rank or index != self._rank:
                source = round.slice_block(block)
                round.get_view(self._ring, index, source).copy_(source, True)

    def _exchange(self, round: _Round) -> None:
        self._control.barrier(timeout=self._call.timeout_seconds)

    def _download(self, round: _Round) -> None:
        transfer = round.transfer
        index = self._rank if transfer.kind.has_input_per_rank else 0
        sources = kinds.list_sources(transfer.kind, self._size, self._root)
        for block, ranks in zip(transfer.outputs, sources, strict=False):
            output = round.slice_block(block)
            operands = [
                round.slice_block(transfer.inputs[index])
                if rank == self._rank
                else round.get_view(self._mapped.rings[rank], index, output)
                for rank in ranks
            ]
            if len(operands) > 1:
                self._reduce(operands, output)
            elif operands[0].data_ptr() != output.data_ptr():
                output.copy_(operands[0], self._is_async)

    def _reduce(self, operands: Blocks, output: torch.Tensor) -> None:
        """As in the core: in rank order, and with 16-bit floats accumulated in float32."""
        device = output.device
        first, *rest, last = (operand.to(device, non_blocking=True) for operand in operands)
        is_average = self._call.options.reduceOp.op == dist.ReduceOp.AVG
        if not rest and not is_average:
            torch.add(first, last, out=output)
            return
        is_narrow = output.dtype in (torch.float16, torch.bfloat16)
        total = first.float() if is_narrow else first
        for operand in rest:
            total = total + operand if total is first else total.add_(operand)
        if not is_average:
            torch.add(total, last, out=output)
            return
        # A device multiplies by the reciprocal of a Python number, which is exact only for these.
        is_power_of_two = self._size & (self._size - 1) == 0
        divisor = self._size if is_power_of_two else total.new_full((), self._size)
        torch.div(total + last, divisor, out=output)
