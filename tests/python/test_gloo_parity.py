"""Programs that work on Gloo, and give the same result here."""

import gc
import os
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch._C._distributed_c10d import AllgatherOptions, WorkResult
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from support import (
    UNISONO,
    each_transport,
    get_sorted_lines,
    run_command,
    run_ranks,
    wait_until,
    write_script,
)
from unisono._c10d import versions

needs_python_backends = pytest.mark.skipif(
    not versions.HAS_PYTHON_BACKENDS, reason="needs torch 2.14"
)


def _keep_messages_pending(rank, size):
    group = dist.new_group(timeout=timedelta(seconds=1))
    small, large = torch.full((1,), float(rank)), torch.full((500_000,), float(rank))
    if rank == 0:
        works = [dist.irecv(small, 1, group), dist.isend(large, 1, group)]
    dist.barrier()
    time.sleep(1.5)
    if rank == 0:
        assert all(work.wait(timedelta(seconds=60)) for work in works) and small.item() == 1
    else:
        time.sleep(1.5)  # Rank 0's wait names a longer timeout than the group's.
        dist.irecv(large, 0, group).wait(timedelta(seconds=60))
        dist.isend(small, 0, group).wait(timedelta(seconds=60))
        assert not large.any()
    dist.barrier()
    if rank == 0:
        with pytest.raises(dist.DistBackendError, match="timed out after 1 s"):
            dist.recv(small, 1, group)
    dist.barrier()


def test_the_timeout_of_a_message_starts_at_wait():
    run_ranks(_keep_messages_pending, 2)


def _receive_shorter_messages(rank, size):
    for count in (0, 3, 300_000):
        for step in (1, 2):
            buffer = torch.full((step * (count + 5),), -1.0)
            if rank == 0:
                dist.send(torch.arange(float(count)), 1)
                continue
            dist.recv(buffer[::step], 0)
            assert buffer[::step].tolist() == [*range(count), *[-1] * 5]


@each_transport
def test_a_shorter_message_fills_the_start_of_the_buffer(transport):
    run_ranks(_receive_shorter_messages, 2, transport)


def _wait_for_later_collective(rank, size):
    for wait_for in (
        lambda work, future: work.wait(),
        lambda work, future: wait_until(work.is_completed),
        lambda work, future: future.wait(),
        lambda work, future: future.then(lambda _: None).wait(),
    ):
        tensor = torch.ones(4)
        dist.barrier()
        time.sleep(0.2 * rank)  # So that rank 0's callback does not run inline.
        first = dist.all_reduce(torch.ones(1 << 20), async_op=True).get_future()
        later = dist.all_reduce(tensor, async_op=True)
        future = later.get_future()
        first.then(lambda _, f=wait_for, arguments=(later, future): f(*arguments)).wait()
        assert tensor.tolist() == [2] * 4


def test_a_callback_may_wait_for_a_later_collective():
    run_ranks(_wait_for_later_collective, 2)


def _gather_into_overlapping_outputs(rank, size):
    local = torch.full((4,), rank + 1.0)
    kept, scratch = torch.zeros(4), torch.zeros(4)
    dist.all_gather([kept, scratch, scratch], local)
    assert (kept.tolist(), scratch.tolist()) == ([1] * 4, [3] * 4)
    base = torch.zeros(8)
    dist.all_to_all([base[:4], base[2:6], base[4:]], [local] * size)
    assert base.tolist() == [1, 1, 2, 2, 3, 3, 3, 3]
    dist.gather(local, [base[::2], base[:4], base[:4]] if rank == 0 else None)
    assert rank != 0 or base.tolist() == [3, 3, 3, 3, 1, 3, 1, 3]


def test_outputs_may_overlap_and_the_last_one_wins():
    run_ranks(_gather_into_overlapping_outputs, 3)


def _use_lazy_views(rank, size):
    def make_negated(count):
        return torch.complex(torch.zeros(count), -torch.arange(count) - rank - 1.0).conj().imag

    for count in (1, 5):
        ramp = torch.arange(count) + 1.0
        view = make_negated(count)
        assert view.is_neg()
        dist.all_reduce(view, dist.ReduceOp.MAX)
        assert_close(view, ramp + 1)
        outputs = [make_negated(count), torch.zeros(count)]
        dist.all_gather(outputs, make_negated(count), async_op=True).wait()
        assert_close(outputs, [ramp, ramp + 1])
    conjugated = torch.tensor([complex(1, rank + 1)])
    conjugated = conjugated.conj() if rank == 0 else conjugated
    dist.group.WORLD.allreduce([conjugated]).wait()
    assert conjugated.item() == 2 + 1j

    # Gloo still gets the values of an input.
    outputs = [torch.zeros(1), torch.zeros(1)]
    dist.all_gather(outputs, make_negated(1), dist.new_group(backend="gloo"))
    assert [output.item() for output in outputs] == [1, 2]


def test_negated_and_conjugated_views_are_read_and_written():
    run_ranks(_use_lazy_views, 2)


def _reject_coalesced_calls(rank, size):
    world, large = dist.group.WORLD, 100_000  # Too large to be fused.
    first = torch.ones(2 * large)
    bitwise = dist.AllreduceCoalescedOptions()
    bitwise.reduceOp = dist.ReduceOp.BXOR
    integers = torch.ones(large, dtype=torch.int32)
    for call in (
        lambda: world.allreduce_coalesced([first, torch.ones(1).expand(4)]),
        lambda: world.allreduce_coalesced([integers, first], bitwise),
        lambda: world.allgather_into_tensor_coalesced(
            [first, torch.ones(3)], [torch.zeros(large), torch.ones(2)], AllgatherOptions()
        ),
        lambda: world.reduce_scatter_tensor_coalesced(
            [first, torch.ones(2)],
            [torch.zeros(4 * large), torch.ones(4).double()],
            dist.ReduceScatterOptions(),
        ),
        lambda: world.allgather_coalesced(
            [[first[:large], torch.ones(3)], [first[large:], torch.ones(3)]],
            [torch.zeros(large), torch.ones(2)],
        ),
    ):
        with pytest.raises(RuntimeError):
            call()
        dist.barrier()
        assert first.eq(1).all() and integers.eq(1).all()


def test_a_coalesced_call_with_an_invalid_tensor_writes_nothing():
    run_ranks(_reject_coalesced_calls, 2)


def _miss_monitored_barrier(rank, size):
    dist.monitored_barrier(timeout=timedelta(seconds=60))
    if rank == 1:
        with pytest.raises(RuntimeError, match="rank 0 did not respond in 200 ms"):
            dist.monitored_barrier(timeout=timedelta(milliseconds=200))
    dist.barrier()


def test_monitored_barrier_times_out_without_rank_zero():
    run_ranks(_miss_monitored_barrier, 2)


def _train_with_power_sgd(rank, size):
    for warm_start in (False, True):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(128, 128) for _ in range(6)))
        ddp_model = DistributedDataParallel(model, bucket_cap_mb=0.05)
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, warm_start=warm_start)
        ddp_model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        for step in range(8):
            time.sleep(0.02 * ((rank + step) % 2))
            ddp_model(torch.full((4, 128), rank + 1.0)).sum().backward()
    return [parameter.grad for parameter in model.parameters()]


def test_power_sgd_works_with_several_buckets():
    assert_close(*run_ranks(_train_with_power_sgd, 2))


def _train_with_builtin_hooks(rank, size):
    for hook_type in (dist.BuiltinCommHookType.ALLREDUCE, dist.BuiltinCommHookType.FP16_COMPRESS):
        model = torch.nn.Linear(3, 1, bias=False)
        ddp_model = DistributedDataParallel(model)
        ddp_model._register_builtin_comm_hook(hook_type)
        ddp_model(torch.full((1, 3), rank + 1.0)).sum().backward()
        assert model.weight.grad.tolist() == [[1.5] * 3]


def test_ddp_accepts_its_builtin_hooks():
    run_ranks(_train_with_builtin_hooks, 2)


def _call_overloads(rank, size):
    world, timeout = dist.group.WORLD, timedelta(seconds=60)
    for target in (world, world._get_backend(torch.device("cpu"))):
        tensor, blocks = torch.tensor([rank + 1.0]), [torch.zeros(1), torch.zeros(1)]
        target.allgather(blocks, tensor).wait()
        assert torch.cat(blocks).tolist() == [1, 2]
        target.allreduce(tensor, dist.ReduceOp.MAX).wait()
        target.allreduce(tensors=[tensor], op=dist.ReduceOp.SUM, timeout=timeout).wait()
        assert tensor.item() == 4
        target.reduce(tensor, 1, dist.ReduceOp.PRODUCT).wait()
        target.broadcast(tensor, root=1).wait()
        assert tensor.item() == 16
        target.gather(blocks if rank == 0 else [], tensor + rank, 0).wait()
        target.scatter(tensor, blocks if rank == 0 else [], 0).wait()
        assert tensor.item() == 16 + rank
        target.reduce_scatter(tensor, [tensor + 1, tensor + 2]).wait()
        assert tensor.item() == 35 + 2 * rank
        with pytest.raises(TypeError):
            target.broadcast()

    # The result of a functional collective wraps a tensor that may not be ready.
    pending = functional.all_reduce(torch.ones(3), "sum", world)
    dist.all_reduce(pending)
    assert pending.tolist() == [4] * 3


def test_groups_and_backends_accept_all_overloads():
    run_ranks(_call_overloads, 2)


def _pass_several_tensors(rank, size):
    world = dist.group.WORLD

    def make_tensors():
        return [torch.tensor([10.0 * rank + index]) for index in (1, 2)]

    tensors = make_tensors()
    world.allreduce(tensors, dist.ReduceOp.PRODUCT).wait()
    assert torch.cat(tensors).tolist() == [1 * 2 * 11 * 12] * 2
    tensors, options = make_tensors(), dist.BroadcastOptions()
    options.rootRank = options.rootTensor = 1
    world.broadcast(tensors, options).wait()
    assert torch.cat(tensors).tolist() == [12, 12]
    outputs = torch.zeros(2, 4, 1)
    world.allgather([list(row) for row in outputs], make_tensors()).wait()
    assert outputs.flatten().tolist() == [1, 2, 11, 12] * 2
    with pytest.raises(RuntimeError, match="invalid tensor size"):
        world.allreduce([torch.ones(1), torch.ones(2)])


def test_a_rank_may_pass_several_tensors():
    run_ranks(_pass_several_tensors, 2)


def _inspect_works(rank, size):
    gc.collect()
    tensor = torch.zeros(1)
    if rank == 0:
        work = dist.irecv(tensor)
        assert not work.is_completed()
        with pytest.raises(RuntimeError, match="Timed out waiting 10ms"):
            work.wait(0.01)
    dist.barrier()
    if rank == 0:
        wait_until(work.is_completed)
        assert work.is_success() and work._source_rank() == 1 and work.result()[0].item() == 7
        assert WorkResult(work.get_future_result().wait()) == WorkResult.SUCCESS
    else:
        dist.send(tensor + 7, 0)
    work = dist.all_reduce(torch.ones(2 + rank), async_op=True)
    wait_until(work.is_completed)
    assert not work.is_success()
    assert WorkResult(work.get_future_result().wait()) == WorkResult.COMM_ERROR
    with pytest.raises(RuntimeError, match="different calls"):
        work.get_future().wait()


def test_a_work_reports_its_state_without_wait():
    run_ranks(_inspect_works, 2)


DEBUG_SCRIPT = """
import torch, torch.distributed as dist, unisono.torch
dist.init_process_group("gloo")
tensor = unisono.torch.empty(4).fill_(1)
dist.all_reduce(tensor, group=dist.new_group())
dist.monitored_barrier()
assert unisono.torch.agree(True) and tensor.tolist() == [2] * 4
assert unisono.torch.shrink() == [0, 1]
dist.barrier()
"""


def test_helpers_work_with_the_debug_wrapper(tmp_path):
    script = write_script(tmp_path, DEBUG_SCRIPT)
    run_command(UNISONO, "run", "-n", 2, script, env={"TORCH_DISTRIBUTED_DEBUG": "DETAIL"})


RECORDER_SCRIPT = """
import pickle, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(4))
dist.broadcast(torch.ones(5), 0, dist.new_group())
options = {"backend": "unisono"} if torch.__version__.startswith("2.15.") else {}
entries = pickle.loads(torch._C._distributed_c10d._dump_fr_trace(**options))["entries"]
for entry in entries:
    print_line(entry["profiling_name"].partition(":")[2].replace("_", ""), entry["input_sizes"])
"""


@needs_python_backends
def test_the_flight_recorder_has_the_calls_of_a_replaced_backend(tmp_path):
    script = write_script(tmp_path, RECORDER_SCRIPT)
    result = run_command(UNISONO, "run", "-n", 2, script, env={"TORCH_FR_BUFFER_SIZE": 100})
    assert get_sorted_lines(result) == ["allreduce [[4]]"] * 2 + ["broadcast [[5]]"] * 2


def _hold_gil(rank, size, marker):
    import ctypes

    views = [torch.full((3000, 2000), rank + 1.0).t(), torch.ones(9).to(torch.float8_e5m2)]
    works = []
    dist.barrier()
    if rank == 0:
        works = [dist.all_reduce(view, async_op=True) for view in views]
        marker.with_suffix(".started").touch()
        # PyDLL keeps the GIL. This call returns when rank 1 has completed its collectives.
        os.close(ctypes.PyDLL(None).open(bytes(marker), os.O_RDONLY))
    else:
        wait_until(marker.with_suffix(".started").exists)
        for view in views:
            dist.all_reduce(view)
        marker.open("w").close()
    for work in works:
        work.wait()
    assert views[0].eq(3).all() and views[1].float().eq(2).all()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a FIFO")
def test_a_collective_progresses_while_a_thread_holds_the_gil(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    run_ranks(_hold_gil, 2, "shm", tmp_path / "fifo")


def _reduce_float8(rank, size):
    generator = torch.Generator().manual_seed(5)
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz):
        inputs = torch.randint(256, (size, 20_000), generator=generator).byte().view(dtype)
        tensor = inputs[rank].clone()
        dist.all_reduce(tensor, dist._make_nccl_premul_sum(0.7))
        expected = (inputs.float() * 0.7).sum(0).to(dtype)
        assert_close(tensor.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


def test_float8_rounds_as_torch_does():
    run_ranks(_reduce_float8, 2)
