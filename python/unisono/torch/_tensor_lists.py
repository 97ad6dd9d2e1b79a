"""Gloo's forms of three collectives with several tensors per rank. They block."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from unisono import _core
from unisono.torch import _sparse
from unisono.torch._devices.call import BlockingCall
from unisono.torch._work import CompletedWork

Tensors = Sequence[torch.Tensor]

# By the name of the ReduceOp. As in Gloo, an average divides by the number of ranks.
_LOCAL_REDUCTIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def _check_tensors(tensors: Tensors) -> None:
    if not tensors:
        raise RuntimeError("unisono: this operation requires non-empty tensor list")
    first = tensors[0]
    for tensor in tensors:
        if (tensor.dtype, tensor.layout) != (first.dtype, first.layout):
            raise RuntimeError(f"unisono: invalid tensor type {tensor.type()} after {first.type()}")
        if tensor.shape != first.shape:
            raise RuntimeError(f"unisono: invalid tensor size {tensor.shape} after {first.shape}")


def _copy_result(work: Any, result: torch.Tensor, tensors: Tensors) -> CompletedWork:
    if work is not None:
        work.wait()
    with torch.no_grad():
        for tensor in tensors:
            tensor.copy_(result)
    return CompletedWork(tensors)


def _run_on_host(tensors: Tensors, function: Callable[..., Any], *args: Any) -> Any:
    """With device tensors, leaves the call to the backend, which first waits for their streams."""
    if all(tensor.is_cpu for tensor in tensors):
        return function(*args)
    return BlockingCall(tensors, functools.partial(function, *args))


def _all_reduce_list(group: _core.Group, tensors: Tensors, options: Any) -> CompletedWork:
    operands = (tensor.detach().cpu() for tensor in tensors)
    total = functools.reduce(_LOCAL_REDUCTIONS[options.reduceOp.op.name], operands)
    return _copy_result(all_reduce(group, [total], options), total, tensors)


def all_reduce(group: _core.Group, tensors: Tensors, options: Any) -> Any:
    if len(tensors) == 1:
        if tensors[0].is_sparse:
            return _run_on_host(tensors, _sparse.all_reduce, group, tensors[0], options)
        return _core.all_reduce(group, tensors, options)
    _check_tensors(tensors)
    return _run_on_host(tensors, _all_reduce_list, group, tensors, options)


def _broadcast_list(group: _core.Group, tensors: Tensors, options: Any) -> CompletedWork:
    result = tensors[options.rootTensor].cpu()
    return _copy_result(_core.broadcast(group, [result], options), result, tensors)


def broadcast(group: _core.Group, tensors: Tensors, options: Any) -> Any:
    if not 0 <= (index := options.rootTensor) < len(tensors):
        raise RuntimeError(f"unisono: invalid root tensor {index} of {len(tensors)}")
    if len(tensors) == 1:
        return _core.broadcast(group, tensors, options)
    _check_tensors(tensors)
    return _run_on_host(tensors, _broadcast_list, group, tensors, options)


def _all_gather_lists(
    group: _core.Group, outputs: Sequence[Tensors], inputs: Tensors, options: Any
) -> CompletedWork:
    stacked = torch.stack([tensor.detach().cpu() for tensor in inputs])
    gathered = stacked.new_empty(len(inputs) * group.size, *inputs[0].shape)
    work = _core.all_gather_single(group, gathered, stacked, options)
    for index, result in enumerate(gathered):
        _copy_result(work, result, [tensors[index] for tensors in outputs])
    return CompletedWork([tensor for tensors in outputs for tensor in tensors])


def all_gather(
    group: _core.Group, outputs: Sequence[Tensors], inputs: Tensors, options: Any
) -> Any:
    """Each list of `outputs` receives the inputs of all ranks."""
    if len(inputs) == 1:
        return _core.all_gather(group, outputs, inputs, options)
    all_tensors = [*inputs, *(tensor for tensors in outputs for tensor in tensors)]
    _check_tensors(all_tensors)
    count = len(inputs) * group.size
    if [len(tensors) for tensors in outputs] != [count] * len(inputs):
        raise RuntimeError(f"unisono: expected {len(inputs)} output lists of {count} tensors each")
    return _run_on_host(all_tensors, _all_gather_lists, group, outputs, inputs, options)
