"""The workloads of torch_rank.py. Each factory returns a function that runs once on `group`."""

import functools
import subprocess
import sys

import torch
import torch.distributed as dist
from batches import Call
from llama import Llama
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel

import unisono.quantized

Group = dist.ProcessGroup

OPERATIONS = ["all_reduce", "reduce_scatter", "broadcast", "all_gather", "all_to_all"]


def make_collective(name: str, size: int, device: str, group: Group) -> Call:
    """`size` is the larger tensor's bytes. Data is random: some machines copy zeros faster."""
    block = torch.rand(max(size // 4 // group.size(), 1), device=device)
    buffer = block.repeat(group.size())
    if name == "all_reduce":
        return functools.partial(dist.all_reduce, buffer, group=group)
    if name == "broadcast":
        return functools.partial(dist.broadcast, buffer, 0, group=group)
    if name == "all_to_all":
        return functools.partial(dist.all_to_all_single, buffer.clone(), buffer, group=group)
    # Newer torch versions rename these two, and warn on every call of the old names.
    if name == "all_gather":
        gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
        return functools.partial(gather, buffer, block, group=group)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    return functools.partial(scatter, block, buffer, group=group)


def _make_model(width: int) -> nn.Sequential:
    torch.manual_seed(0)
    layers = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
    return nn.Sequential(*layers)


def _make_mesh(group: Group, device: str) -> DeviceMesh:
    """Names the dimension, or DTensor's caches would confuse the two backends' meshes."""
    return DeviceMesh.from_group(group, device, mesh_dim_names=(dist.get_backend(group),))


def _make_training_step(model: nn.Module, width: int, device: str) -> Call:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inputs = torch.randn(32, width, device=device)

    def step() -> None:
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    return step


def make_ddp(width: int, device: str, group: Group, has_bucket_views: bool = False) -> Call:
    model = nn.parallel.DistributedDataParallel(
        _make_model(width).to(device), process_group=group, gradient_as_bucket_view=has_bucket_views
    )
    if dist.get_backend(group) == "fake":  # DDP rejects its futures, which have no value.
        model.register_comm_hook(None, noop_hook)
    return _make_training_step(model, width, device)


def make_ddp_views(width: int, device: str, group: Group) -> Call:
    return make_ddp(width, device, group, has_bucket_views=True)


def make_local_step(width: int, device: str, _group: Group) -> Call:
    """The step without DDP, which is its lower bound."""
    return _make_training_step(_make_model(width).to(device), width, device)


def make_local_update(size: int, device: str, _group: Group) -> Call:
    """Reads and writes each byte once, which is the lower bound of an all_reduce."""
    return torch.rand(max(size // 4, 1), device=device).neg_


def make_generation(width: int, device: str, group: Group) -> Call:
    """One token from a tensor-parallel Llama."""
    model = Llama(width).to(device)
    model.parallelize(_make_mesh(group, device))
    token = torch.zeros(1, dtype=torch.int64, device=device)
    return torch.no_grad()(lambda: model(token))


@functools.cache
def _start_busy_child() -> subprocess.Popen[bytes]:
    """The child keeps a core busy until this process exits."""
    script = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**6))"
    return subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.DEVNULL)


def make_busy(size: int, device: str, group: Group) -> Call:
    _start_busy_child()
    return make_collective("all_reduce", size, device, group)


def make_fsdp2(width: int, device: str, group: Group) -> Call:
    model, mesh = _make_model(width), _make_mesh(group, device)
    for module in (*list(model)[::2], model):
        fully_shard(module, mesh=mesh)
    return _make_training_step(model, width, device)


def make_tensor_parallel(width: int, device: str, group: Group) -> Call:
    styles = [parallel.ColwiseParallel, parallel.RowwiseParallel]
    plan = {str(2 * layer): styles[layer % 2]() for layer in range(4)}
    mesh = _make_mesh(group, device)
    return _make_training_step(
        parallel.parallelize_module(_make_model(width), mesh, plan), width, device
    )


def make_pipeline(width: int, device: str, group: Group) -> Call:
    """Ignores `device`, because Gloo's send supports only CPU tensors."""
    rank, stage_module = group.rank(), _make_model(width)[:4]
    stage = pipelining.PipelineStage(
        stage_module, rank, group.size(), torch.device("cpu"), group=group
    )
    schedule = pipelining.Schedule1F1B(stage, 8, loss_fn=nn.functional.mse_loss)
    data = torch.randn(32, width)
    return functools.partial(schedule.step, *([data] if rank == 0 else []), target=data)


def make_strided(width: int, device: str, group: Group) -> Call:
    tensor = torch.rand(width, 2 * width, device=device)[:, :width]
    return functools.partial(dist.all_reduce, tensor, group=group)


def make_transposed(width: int, device: str, group: Group) -> Call:
    tensor = torch.rand(width, width, device=device).t()
    return functools.partial(dist.all_reduce, tensor, group=group)


def make_sparse(width: int, device: str, group: Group) -> Call:
    rows = (torch.rand(10 * width, 1) < 0.1) * torch.ones(width // 8)
    gradient = rows.to_sparse(1).to(device)
    return lambda: dist.all_reduce(gradient.clone(), group=group)


def make_objects(width: int, device: str, group: Group) -> Call:
    gathered: list[object] = [None] * group.size()
    return functools.partial(dist.all_gather_object, gathered, list(range(width)), group=group)


def make_waited(size: int, device: str, group: Group) -> Call:
    tensor = torch.rand(max(size // 4, 1), device=device)
    return lambda: _start_all_reduce(tensor, group).wait()


def make_future(size: int, device: str, group: Group) -> Call:
    """Adds a callback, as a DDP hook does, which costs a round trip to a worker thread."""
    tensor = torch.rand(max(size // 4, 1), device=device)
    return lambda: (
        _start_all_reduce(tensor, group).get_future().then(lambda result: result.value()).wait()
    )


def make_overlapped(size: int, device: str, group: Group) -> Call:
    """Overlaps a matrix product, which slows down if a worker thread competes for the core."""
    tensor = torch.rand(max(size // 4, 1), device=device)
    matrix = torch.randn(256, 256, device=device)

    def call() -> None:
        work = _start_all_reduce(tensor, group)
        torch.mm(matrix, matrix)
        work.wait()

    return call


def _start_all_reduce(tensor: torch.Tensor, group: Group) -> dist.Work:
    work: dist.Work | None = dist.all_reduce(tensor, group=group, async_op=True)
    assert work is not None
    return work


def make_coalesced(size: int, device: str, group: Group) -> Call:
    """One call with 64 tensors of `size` bytes in total."""
    tensors = [torch.rand(max(size // 4 // 64, 1), device=device) for _ in range(64)]
    return lambda: group.allreduce_coalesced(tensors).wait()


def make_quantized(size: int, device: str, group: Group) -> Call:
    tensor = torch.randn(max(size // 4, 1), device=device)
    return functools.partial(unisono.quantized.all_reduce, tensor, dist.ReduceOp.AVG, group)


WORKLOADS = {
    factory.__name__.removeprefix("make_"): factory
    for factory in (
        *(make_ddp, make_fsdp2, make_tensor_parallel, make_pipeline),
        *(make_ddp_views, make_local_step, make_local_update, make_generation, make_busy),
        *(make_strided, make_transposed, make_sparse, make_objects),
        *(make_waited, make_future, make_overlapped, make_coalesced, make_quantized),
    )
}


def make_call(name: str, size: int, device: str, group: Group) -> Call:
    if name in OPERATIONS:
        return make_collective(name, size, device, group)
    if name not in WORKLOADS:
        raise ValueError(f"unknown call {name!r}; choose from {[*OPERATIONS, *WORKLOADS]}")
    return WORKLOADS[name](size, device, group)
