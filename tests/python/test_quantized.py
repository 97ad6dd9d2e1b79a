import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import unisono.torch
from support import ROOT, UNISONO, run_command, run_ranks
from unisono import quantized


def _make_input(rank, dtype):
    return torch.randn(257, 400, generator=torch.Generator().manual_seed(rank)).to(dtype)


def _reduce_each_type(rank, size):
    results = []
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        inputs = torch.stack([_make_input(peer, dtype) for peer in range(size)]).double()
        bound = inputs.abs().amax((1, 2)).sum() / 125
        for op, divisor in ((dist.ReduceOp.SUM, 1), (dist.ReduceOp.AVG, size)):
            tensor = _make_input(rank, dtype).t()
            quantized.all_reduce(tensor, op, async_op=True).wait()
            exact = inputs.sum(0).t() / divisor
            error = (tensor - exact).abs() - torch.finfo(dtype).eps * exact.abs()
            assert bound / 50 < divisor * error.max() <= bound
            results.append(tensor)
    return results


def test_each_dtype_is_within_the_error_bound_and_bit_identical_on_all_ranks():
    first, *others = run_ranks(_reduce_each_type, 3, "tcp")
    for results in others:
        torch.testing.assert_close(results, first, rtol=0, atol=0)


def _check_invalid_arguments(rank, size):
    data = torch.ones(8)
    for tensor, options, message in [
        (data, {"op": dist.ReduceOp.MAX}, "SUM or ReduceOp.AVG"),
        (data.long(), {}, "not int64"),
        (data.to_sparse(), {}, "sparse"),
        (data, {"residual": data.double()}, "contiguous float32"),
        (data, {"residual": torch.zeros(3)}, "the residual has 3"),
        (data, {"group": unisono.torch.real_gloo_group()}, "requires Unisono"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            quantized.all_reduce(tensor, **options)
    quantized.all_reduce(data)
    assert data.tolist() == [2] * 8


def test_invalid_argument_is_named_and_the_group_stays_usable():
    run_ranks(_check_invalid_arguments, 2)


def _sum_small_gradients(rank, size):
    model = nn.Sequential(nn.Linear(512, 1, bias=False))
    ddp_model = DistributedDataParallel(model)
    ddp_model.register_comm_hook(quantized.HookState(), quantized.hook)
    # The gradient equals the input. All but one value per block are below half a quantization step.
    inputs = torch.full((1, 512), 0.001 * (rank + 1))
    inputs[0, ::128] = 1
    total = torch.zeros(1, 512)
    for _ in range(100):
        model.zero_grad()
        ddp_model(inputs).sum().backward()
        total += model[0].weight.grad
    return total


def test_hook_accumulates_gradients_smaller_than_the_quantization_step():
    first, second = run_ranks(_sum_small_gradients, 2)
    expected = torch.full((1, 512), 0.15)
    expected[0, ::128] = 100
    torch.testing.assert_close(first, expected, rtol=0, atol=1 / 125)
    assert torch.equal(first, second)


def test_example_converges_with_quantized_gradients():
    example = ROOT / "examples" / "train_ddp.py"
    output = run_command(UNISONO, "run", "-n", 2, example, "--epochs", 10, "--quantized").stdout
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1]) > 95
