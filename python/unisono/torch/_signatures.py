"""The collectives of ``c10d::Backend``, and the overloads that Python callers may use."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from unisono import _core
from unisono.torch import _tensor_lists

_OPTION_FIELDS = {"root": "rootRank", "op": "reduceOp", "timeout": "timeout"}


@dataclasses.dataclass(frozen=True)
class Signature:
    names: tuple[str, ...]
    """The method's names in all torch versions."""
    title: str
    """The profiler's name for it."""
    function: Callable[..., Any]
    options_type: type
    depths: tuple[int | None, ...]
    """The list nesting of each argument before the options, or None if it is not tensors."""
    fields: tuple[str, ...] = ("timeout",)
    """The arguments that an overload takes instead of the options."""

    def normalize(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Converts any overload's arguments to positional ones that end with the options."""
        options = kwargs.pop("opts", None)
        if options is not None and not kwargs and len(args) == len(self.depths):
            return (*args, options)
        fields = {name: kwargs.pop(name) for name in self.fields if name in kwargs}
        # The keywords of the tensors differ among versions. Outputs come first, and sizes last.
        keywords = sorted(kwargs, key=lambda name: ("size" in name, "out" not in name.lower()))
        values = [*args, *(kwargs[name] for name in keywords)]
        extra_values = values[len(self.depths) :]
        if len(extra_values) == 1 and isinstance(extra_values[0], self.options_type):
            options = extra_values.pop()
        if len(values) < len(self.depths) or len(extra_values) > len(self.fields):
            raise TypeError(f"{self.names[0]}() got {len(values)} arguments")
        if options is None:
            options = self.options_type()
            for name, value in (*zip(self.fields, extra_values, strict=False), *fields.items()):
                if value is not None:
                    setattr(options, _OPTION_FIELDS[name], value)
        return (*map(_nest_tensors, values, self.depths), options)


def _nest_tensors(value: Any, depth: int | None) -> Any:
    actual_depth, item = 0, value
    while isinstance(item, list | tuple):
        actual_depth, item = actual_depth + 1, next(iter(item), None)
    if isinstance(item, torch.Tensor):
        for _ in range(actual_depth, depth or 0):
            value = [value]
    return value


def iterate_tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from iterate_tensors(item)


_ROOT = ("root", "timeout")
_OP = ("op", "timeout")
_ALL_GATHER = c10d.AllgatherOptions
_REDUCE_SCATTER = c10d.ReduceScatterOptions

ALL_REDUCE_QUANTIZED = Signature(
    ("allreduce_quantized",),
    "all_reduce",
    _core.all_reduce_quantized,
    c10d.AllreduceOptions,
    (1, None),
    _OP,
)
BARRIER = Signature(("barrier",), "barrier", _core.barrier, c10d.BarrierOptions, ())
COLLECTIVES = (
    Signature(
        ("broadcast",), "broadcast", _tensor_lists.broadcast, c10d.BroadcastOptions, (1,), _ROOT
    ),
    Signature(
        ("allreduce", "allreduce_sparse"),
        "all_reduce",
        _tensor_lists.all_reduce,
        c10d.AllreduceOptions,
        (1,),
        _OP,
    ),
    Signature(
        ("allreduce_coalesced",),
        "all_reduce",
        _core.all_reduce_coalesced,
        c10d.AllreduceCoalescedOptions,
        (1,),
        _OP,
    ),
    Signature(("reduce",), "reduce", _core.reduce, c10d.ReduceOptions, (1,), ("root", *_OP)),
    Signature(("allgather",), "all_gather", _tensor_lists.all_gather, _ALL_GATHER, (2, 1)),
    Signature(
        ("all_gather_single", "_allgather_base"),
        "all_gather",
        _core.all_gather_single,
        _ALL_GATHER,
        (0, 0),
    ),
    Signature(
        ("allgather_coalesced",), "all_gather", _core.all_gather_coalesced, _ALL_GATHER, (2, 1)
    ),
    Signature(
        ("all_gather_single_coalesced", "allgather_into_tensor_coalesced"),
        "all_gather",
        _core.all_gather_single_coalesced,
        _ALL_GATHER,
        (1, 1),
    ),
    Signature(("gather",), "gather", _core.gather, c10d.GatherOptions, (2, 1), _ROOT),
    Signature(
        ("gather_single", "gather_into_tensor"),
        "gather",
        _core.gather_single,
        c10d.GatherOptions,
        (0, 0),
        _ROOT,
    ),
    Signature(("scatter",), "scatter", _core.scatter, c10d.ScatterOptions, (1, 2), _ROOT),
    Signature(
        ("reduce_scatter",), "reduce_scatter", _core.reduce_scatter, _REDUCE_SCATTER, (1, 2), _OP
    ),
    Signature(
        ("reduce_scatter_single", "_reduce_scatter_base"),
        "reduce_scatter",
        _core.reduce_scatter_single,
        _REDUCE_SCATTER,
        (0, 0),
        _OP,
    ),
    Signature(
        ("reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"),
        "reduce_scatter",
        _core.reduce_scatter_single_coalesced,
        _REDUCE_SCATTER,
        (1, 1),
        _OP,
    ),
    Signature(("alltoall",), "all_to_all", _core.all_to_all, c10d.AllToAllOptions, (1, 1)),
    Signature(
        ("all_to_all_single", "alltoall_base"),
        "all_to_all",
        _core.all_to_all_single,
        c10d.AllToAllOptions,
        (0, 0, None, None),
    ),
    BARRIER,
)
