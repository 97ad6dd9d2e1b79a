"""Behaviour that the backend provides in a different way for each torch version."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from support import TIMEOUT, run_command, run_ranks, write_script
from unisono._c10d import versions

UNSUPPORTED_SCRIPT = """
import torch
torch.__version__ = "2.9.1"
from unisono import _hooks
_hooks.autoload()
print_line("loaded")
torch.distributed.init_process_group(
    "unisono", store=torch.distributed.HashStore(), rank=0, world_size=1
)
"""


def test_an_unsupported_torch_fails_at_first_use(tmp_path):
    script = write_script(tmp_path, UNSUPPORTED_SCRIPT)
    result = run_command(sys.executable, script, status=1, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": 0})
    assert result.stdout == "loaded\n"
    assert (
        "ImportError: Unisono needs torch 2.11 or later, but this is torch 2.9.1" in result.stderr
    )


def _use_two_backends(rank, size, config):
    excluded = dist.new_group([0], backend=config, timeout=TIMEOUT)
    assert dist.get_rank(excluded) == -rank
    group = dist.new_group(backend=config, timeout=TIMEOUT)
    assert dist.get_backend_config(group) == config
    for entry in config.split(","):
        device, name = entry.split(":")
        backend = group._get_backend(torch.device(device))
        assert type(backend).__module__.startswith("unisono") == (name == "unisono")
    model = torch.nn.Linear(3, 1, bias=False)
    ddp_model = DistributedDataParallel(model, process_group=group)
    ddp_model(torch.full((1, 3), rank + 1.0)).sum().backward()
    assert model.weight.grad.tolist() == [[1.5] * 3]
    ranks = [None] * size
    dist.all_gather_object(ranks, rank, group)
    assert ranks == [0, 1]
    dist.barrier(group)
    dist.destroy_process_group(group)


# Gloo takes the role of NCCL, which cannot be created without a GPU.
@pytest.mark.parametrize("config", ["cpu:unisono,cuda:gloo", "cpu:gloo,cuda:unisono"])
def test_a_group_may_use_another_backend_for_some_devices(config):
    run_ranks(_use_two_backends, 2, "shm", config)


def _observe_calls(rank, size):
    world, tensor, operators, hook_calls = dist.group.WORLD, torch.ones(2), [], []

    class RecordingMode(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator.name())
            return operator(*args, **(kwargs or {}))

    with RecordingMode():
        dist.all_reduce(tensor)
        dist.all_gather_single(tensor, tensor[:1])
    assert {"c10d::allreduce_", "c10d::_allgather_base_"} <= set(operators)
    dist.all_reduce(torch.ones(2, device="meta"))
    with FakeTensorMode():
        dist.all_reduce(torch.ones(2))
    world.register_pre_hook(1, hook_calls.append)
    dist.all_reduce(tensor)
    assert len(hook_calls) == 1 and tensor.tolist() == [4, 4]


@pytest.mark.skipif(not versions.FORWARDS_ALL_METHODS, reason="needs torch 2.16")
def test_modes_hooks_and_tensors_without_storage_use_the_dispatcher():
    run_ranks(_observe_calls, 2)


def _compile_collectives(rank, size):
    def reduce_tensor(tensor, group):
        result = tensor * len(dist.get_process_group_ranks(group)) + dist.get_rank(group)
        dist.all_reduce(result, group=group)
        return result

    compiled = torch.compile(reduce_tensor, backend="aot_eager", fullgraph=True)
    for group in (dist.group.WORLD, dist.new_group()):
        assert compiled(torch.ones(2), group).tolist() == [5, 5]


def test_dynamo_traces_calls_on_a_group():
    run_ranks(_compile_collectives, 2)
