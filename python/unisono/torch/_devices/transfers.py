"""Describes every collective as transfers between one-dimensional blocks, which can be sliced."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from unisono import _core
from unisono.torch._devices.call import DeviceCall, is_dense, replace_tensors

Blocks = list[torch.Tensor]


class Kind(NamedTuple):
    name: str
    run_on_host: Callable[[_core.Group, Blocks, Blocks, Any], object]
    """Takes the group, the outputs, the inputs and the options."""
    has_input_per_rank: bool = False
    """If so, a rank receives the input at its own index, and otherwise the only input."""
    has_output_per_rank: bool = False
    is_reduction: bool = False
    sends_from_root: bool = False
    sends_to_root: bool = False

    @property
    def is_in_place(self) -> bool:
        return not (self.has_input_per_rank or self.has_output_per_rank)

    @property
    def has_pairwise_sizes(self) -> bool:
        """Whether a rank knows only the sizes of the blocks that it sends or receives."""
        return self.name in ("gather", "scatter", "all_to_all")


ALL_REDUCE = Kind("all_reduce", lambda g, o, i, s: _core.all_reduce(g, i, s), is_reduction=True)
REDUCE = Kind(
    "reduce", lambda g, o, i, s: _core.reduce(g, i, s), is_reduction=True, sends_to_root=True
)
BROADCAST = Kind(
    "broadcast", lambda g, o, i, s: _core.broadcast(g, i or o, s), sends_from_root=True
)
ALL_GATHER = Kind(
    "all_gather", lambda g, o, i, s: _core.all_gather(g, [o], i, s), has_output_per_rank=True
)
GATHER = Kind(
    "gather",
    lambda g, o, i, s: _core.gather(g, [o], i, s),
    has_output_per_rank=True,
    sends_to_root=True,
)
SCATTER = Kind(
    "scatter",
    lambda g, o, i, s: _core.scatter(g, o, [i], s),
    has_input_per_rank=True,
    sends_from_root=True,
)
REDUCE_SCATTER = Kind(
    "reduce_scatter",
    lambda g, o, i, s: _core.reduce_scatter(g, o, [i], s),
    has_input_per_rank=True,
    is_reduction=True,
)
ALL_TO_ALL = Kind("all_to_all", _core.all_to_all, has_input_per_rank=True, has_output_per_rank=True)

# By the title of a call.
KINDS = {
    kind.name: kind
    for kind in (
        ALL_REDUCE,
        REDUCE,
        BROADCAST,
        ALL_GATHER,
        GATHER,
        SCATTER,
        REDUCE_SCATTER,
        ALL_TO_ALL,
    )
}


@dataclasses.dataclass
class Transfer:
    kind: Kind
    outputs: Blocks
    inputs: Blocks
    max_count: int
    """The elements of the largest block of any rank."""


def _flatten_list(tensors: Sequence[torch.Tensor]) -> Blocks:
    return [tensor.reshape(-1) for tensor in tensors]


def _split_rows(tensor: torch.Tensor, count: int, row_counts: Sequence[int] = ()) -> Blocks:
    if row_counts:
        return _flatten_list(torch.atleast_1d(tensor).split(list(row_counts)))
    return list(tensor.reshape(count, tensor.numel() // count).unbind())


def _list_blocks(call: DeviceCall, args: Sequence[Any]) -> list[tuple[Blocks, Blocks]]:
    """Returns the outputs and the inputs of each operation."""
    size, name = call.group.size, call.function.__name__
    is_root = getattr(call.options, "rootRank", None) == call.group.rank
    match name:
        case "all_reduce" | "all_reduce_quantized" | "all_reduce_coalesced":
            return [([block], [block]) for block in _flatten_list(args[0])]
        case "reduce":
            return [(_flatten_list(args[0] if is_root else ()), _flatten_list(args[0]))]
        case "broadcast":
            blocks = _flatten_list(args[0])
            return [([], blocks) if is_root else (blocks, [])]
        case "all_gather" | "gather":
            has_outputs = is_root or name == "all_gather"
            return [(_flatten_list(args[0][0] if has_outputs else ()), _flatten_list(args[1]))]
        case "all_gather_single" | "gather_single":
            has_outputs = is_root or name == "all_gather_single"
            return [(_split_rows(args[0], size) if has_outputs else [], [args[1].reshape(-1)])]
        case "all_gather_coalesced":
            return [
                (_flatten_list([outputs[index] for outputs in args[0]]), [block])
                for index, block in enumerate(_flatten_list(args[1]))
            ]
        case "all_gather_single_coalesced":
            pairs = zip(args[0], _flatten_list(args[1]), strict=True)
            return [(_split_rows(output, size), [block]) for output, block in pairs]
        case "reduce_scatter" | "scatter":
            has_inputs = is_root or name == "reduce_scatter"
            return [(_flatten_list(args[0]), _flatten_list(args[1][0] if has_inputs else ()))]
        case "reduce_scatter_single":
            return [([args[0].reshape(-1)], _split_rows(args[1], size))]
        case "reduce_scatter_single_coalesced":
            pairs = zip(args[1], _flatten_list(args[0]), strict=True)
            return [([block], _split_rows(whole, size)) for whole, block in pairs]
        case "all_to_all":
            return [(_flatten_list(args[0]), _flatten_list(args[1]))]
        case "all_to_all_single":
            return [(_split_rows(args[0], size, args[2]), _split_rows(args[1], size, args[3]))]
    raise NotImplementedError(f"{name} has no transfers")


def _copy_overlapping_inputs(transfer: Transfer, rank: int) -> bool:
    """A block may be in place, as the input and the output of the same rank. Any other overlap
    would overwrite slices that have yet to be read. Returns whether it copied a block."""

    def list_ranges(blocks: Blocks, is_per_rank: bool) -> list[tuple[int, int, int]]:
        return [
            (block.data_ptr(), block.data_ptr() + block.nbytes, index if is_per_rank else rank)
            for index, block in enumerate(blocks)
        ]

    outputs = list_ranges(transfer.outputs, transfer.kind.has_output_per_rank)
    has_copies = False
    for index, source in enumerate(list_ranges(transfer.inputs, transfer.kind.has_input_per_rank)):
        if any(
            source[0] < other[1] and other[0] < source[1] and source != other for other in outputs
        ):
            transfer.inputs[index] = transfer.inputs[index].clone()
            has_copies = True
    return has_copies


class Plan:
    """The transfers of a call. Creating it enqueues, on the current stream, a contiguous copy of
    each input that is a strided or lazy view."""

    def __init__(self, call: DeviceCall) -> None:
        self._call = call
        self._copies: dict[int, torch.Tensor] = {}
        for tensor, is_read, _ in call.operands:
            if not is_dense(tensor):
                if id(tensor) not in self._copies:
                    self._copies[id(tensor)] = torch.empty(
                        tensor.shape, dtype=tensor.dtype, device=tensor.device
                    )
                if is_read:
                    self._copies[id(tensor)].copy_(tensor)
        self.kind = KINDS[call.title]
        self.transfers = [
            Transfer(self.kind, outputs, inputs, max(block.numel() for block in outputs + inputs))
            for outputs, inputs in _list_blocks(call, replace_tensors(call.args, self._copies))
        ]
        self.is_on_device = not any(
            block.is_cpu
            for transfer in self.transfers
            for block in transfer.outputs + transfer.inputs
        )
        self.has_copies = bool(self._copies)
        if not self.kind.is_in_place:
            for transfer in self.transfers:
                self.has_copies |= _copy_overlapping_inputs(transfer, call.group.rank)

    def copy_back(self) -> None:
        for tensor, _, is_written in self._call.operands:
            if is_written and id(tensor) in self._copies:
                tensor.copy_(self._copies[id(tensor)])


def get_dtype(transfer: Transfer) -> torch.dtype:
    return (transfer.inputs or transfer.outputs)[0].dtype


def list_sources(kind: Kind, size: int, root: int) -> list[Sequence[int]]:
    """For each output, the ranks whose inputs it is made of, in reduction order."""
    if kind.has_output_per_rank:
        return [(rank,) for rank in range(size)]
    return [range(size) if kind.is_reduction else (root,)]
