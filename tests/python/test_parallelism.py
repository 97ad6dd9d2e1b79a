"""PyTorch's parallelism strategies, each against the same computation in one process."""

import contextlib
import copy
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from support import ROOT, UNISONO, run_command, run_ranks


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))


def make_batch(step, rank=0, size=1):
    return torch.randn(12, 8, generator=torch.Generator().manual_seed(step))[rank::size]


def train_model(model, rank=0, size=1, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for step in range(5):
        optimizer.zero_grad()
        model(make_batch(step, rank, size)).square().mean().backward()
        optimizer.step()
    return model


def get_weights(model):
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def get_gradients(model):
    return [None if p.grad is None else p.grad.to_dense() for p in model.parameters()]


class BranchedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.unused = make_model(), nn.Linear(2, 2)
        self.table = nn.Embedding(50, 8, sparse=True)
        self.register_buffer("flags", torch.tensor([True, False]))

    def forward(self, inputs):
        return self.used(inputs + self.table(inputs[:, 0].abs().mul(10).long()))


def _check_ddp(rank, size):
    model, reference = BranchedModel(), BranchedModel()
    ddp_model = DistributedDataParallel(model, find_unused_parameters=True)
    for step in range(3):
        with ddp_model.no_sync() if step < 2 else contextlib.nullcontext():
            ddp_model(make_batch(step, rank, size)).square().mean().backward()
        reference(make_batch(step)).square().mean().backward()
    assert_close(get_gradients(model), get_gradients(reference))

    # Rank 0 runs out of data a step early.
    ddp_model, reference = DistributedDataParallel(make_model()), make_model()
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.1) for module in (ddp_model, reference)]
    with ddp_model.join():
        for step in range(2 + rank):
            ddp_model.zero_grad()
            ddp_model(make_batch(step, rank, size)).square().mean().backward()
            optimizers[0].step()
    for inputs, loss_scale in [(make_batch(0), 1), (make_batch(1), 1), (make_batch(2, 1, 2), 0.5)]:
        reference.zero_grad()
        (loss_scale * reference(inputs).square().mean()).backward()
        optimizers[1].step()
    assert_close(get_weights(ddp_model), get_weights(reference))


def _check_comm_hooks(rank, size):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    # PowerSGD is lossless when its approximation rank equals the rank of the matrices.
    power_sgd_state = powerSGD_hook.PowerSGDState(None, 8, 2, min_compression_rate=0)
    for state, hook, tolerance in [
        (None, default_hooks.allreduce_hook, 1e-6),
        (None, default_hooks.fp16_compress_hook, 1e-3),
        (power_sgd_state, powerSGD_hook.powerSGD_hook, 1e-3),
    ]:
        ddp_model = DistributedDataParallel(make_model(), bucket_cap_mb=0.0001)
        ddp_model.register_comm_hook(state, hook)
        trained = train_model(ddp_model, rank, size)
        assert_close(
            get_weights(trained), get_weights(train_model(make_model())), atol=tolerance, rtol=0
        )


def _check_zero_optimizer(rank, size):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    ddp_model = DistributedDataParallel(make_model())
    optimizer = ZeroRedundancyOptimizer(
        ddp_model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9
    )
    assert_close(
        get_weights(train_model(ddp_model, rank, size, optimizer)),
        get_weights(train_model(make_model())),
    )


def make_sharded_model(*shape):
    from torch.distributed.fsdp import fully_shard

    names = ("replicate", "shard")[-len(shape) :]
    mesh, model = dist.init_device_mesh("cpu", shape, mesh_dim_names=names), make_model()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def _check_fsdp(rank, size):
    for shape in [(size,), (2, size // 2)]:
        assert_close(
            get_weights(train_model(make_sharded_model(*shape), rank, size)),
            get_weights(train_model(make_model())),
        )


def _check_tensor_parallel(rank, size):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(make_model(), dist.init_device_mesh("cpu", (size,)), plan)
    assert_close(get_weights(train_model(model)), get_weights(train_model(make_model())))


def _check_pipeline(rank, size):
    from torch.distributed import pipelining

    for schedule_class in (pipelining.ScheduleGPipe, pipelining.Schedule1F1B):
        reference = make_model()
        stage_module = copy.deepcopy(reference[:2] if rank == 0 else reference[2:])
        stage = pipelining.PipelineStage(stage_module, rank, size, torch.device("cpu"))
        schedule = schedule_class(stage, 4, loss_fn=nn.functional.mse_loss)
        schedule.step(make_batch(0)) if rank == 0 else schedule.step(target=make_batch(1))
        nn.functional.mse_loss(reference(make_batch(0)), make_batch(1)).backward()
        assert_close(
            get_gradients(stage_module),
            get_gradients(reference[:2] if rank == 0 else reference[2:]),
        )


def _check_compiled(rank, size, compiler="aot_eager"):
    import torch.distributed._functional_collectives as functional

    def reduce_and_gather(inputs):
        total = functional.all_reduce(inputs.sin(), "sum", dist.group.WORLD)
        return functional.all_gather_tensor(total * inputs, 0, dist.group.WORLD) + 1

    total = sum(make_batch(r).sin() for r in range(size))
    expected = torch.cat([total * make_batch(r) for r in range(size)]) + 1
    assert_close(
        torch.compile(reduce_and_gather, fullgraph=True, backend=compiler)(make_batch(rank)),
        expected,
    )


@pytest.mark.long
def test_inductor_compiles_functional_collectives():
    run_ranks(_check_compiled, 2, "shm", "inductor")


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (_check_ddp, 2),
        (_check_comm_hooks, 3),
        (_check_zero_optimizer, 3),
        (_check_fsdp, 4),
        (_check_tensor_parallel, 2),
        (_check_pipeline, 2),
        (_check_compiled, 2),
    ],
)
def test_parallel_result_matches_a_single_process(function, size):
    run_ranks(function, size)


def _check_checkpoint(rank, size, directory):
    import torch.distributed.checkpoint as checkpoint

    model, group = train_model(make_sharded_model(size), rank, size), dist.new_group()
    save_future = checkpoint.async_save(
        model.state_dict(), checkpoint_id=directory, process_group=group
    )
    train_model(model, rank, size)
    save_future.result()
    checkpoint.load(model.state_dict(), checkpoint_id=directory)
    assert_close(get_weights(model), get_weights(train_model(make_model())))


def test_checkpoint_is_saved_while_training_continues(tmp_path):
    run_ranks(_check_checkpoint, 3, "shm", tmp_path / "checkpoint")


def test_language_model_losses_match_on_one_and_two_ranks():
    def get_losses(size):
        command = [UNISONO, "run", "-n", size, ROOT / "examples" / "train_fsdp.py", "--steps", 20]
        output = run_command(*command, env={"OMP_NUM_THREADS": 1})
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output.stdout)]

    reference = get_losses(1)
    assert reference[-1] < reference[0] - 1
    assert get_losses(2) == pytest.approx(reference, abs=2e-3)
