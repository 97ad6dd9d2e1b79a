"""Tensors on a mock device with asynchronous streams. tests/gpu runs the same checks on a GPU."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import device_checks as checks
import mock_device
from device_checks import failures, harness, memory, streams
from support import ROOT, UNISONO, get_sorted_lines, run_command, run_ranks, write_script

KIB = 1 << 10


@pytest.fixture
def mock_library(cpp_test_binary):
    return str(Path(cpp_test_binary).with_name("mock_device.module"))


def _shrink_rings():
    """Lets a small tensor take many rounds."""
    from unisono.torch._devices import group, pipeline, rings

    group._MAX_UNSLICED_BYTES = group._MAX_UNSLICED_COALESCED_BYTES = 4 * KIB
    group._MIN_KERNEL_BYTES_PER_RANK = 8 * KIB
    pipeline._MAX_ONE_PASS_BYTES = 1024 * KIB
    rings.SharedHostRing.RING_BYTES = rings.SharedDeviceRing.RING_BYTES = 128 * KIB
    rings._STAGING_RING_BYTES = 64 * KIB


def _run_checks(rank, size, library, selected_checks, options):
    from unisono.torch._devices import rings

    has_small_rings = options.pop("has_small_rings", True)
    if has_small_rings:
        _shrink_rings()
    mock_device.load_library(library, seed=rank, **options)
    torch.accelerator.set_device_index(1)
    large_count = (60 if has_small_rings else 1000) * KIB
    best_path = "ipc" if mock_device.HAS_IPC else "shared"
    context = harness.Context(
        torch.device("mock:1"), large_count, rings.SharedHostRing.RING_BYTES, best_path
    )
    harness.run_checks(context, selected_checks)


@pytest.fixture
def run_checks(mock_library):
    def run(selected_checks, size=2, transport="shm", crashed_ranks=(), **options):
        arguments = (mock_library, selected_checks, options)
        run_ranks(_run_checks, size, transport, *arguments, crashed_ranks=crashed_ranks)

    return run


@pytest.mark.parametrize(
    ("size", "transport"),
    [(1, "shm"), (2, "shm"), (3, "shm"), pytest.param(3, "tcp", marks=pytest.mark.long)],
)
def test_collectives_give_the_results_of_cpu_tensors(run_checks, size, transport):
    run_checks(checks.RESULT_CHECKS[: 1 if size == 1 else None], size, transport)


def test_calls_have_the_stream_semantics_of_nccl(run_checks):
    run_checks(checks.HAZARD_CHECKS)


def test_ddp_and_fsdp2_equal_one_process(run_checks):
    run_checks(checks.TRAINING_CHECKS)


def test_a_tensor_of_ten_times_the_ring_needs_no_more_memory(run_checks):
    run_checks([memory.check_memory_is_bounded_and_bytes_are_copied_once], has_small_rings=False)


def test_three_ranks_copy_each_byte_once_and_survive_a_killed_rank(run_checks):
    selected_checks = [
        memory.check_memory_is_bounded_and_bytes_are_copied_once,
        failures.check_a_killed_rank_fails_the_call,
    ]
    run_checks(selected_checks, 3, crashed_ranks=[2])


@pytest.mark.parametrize("has_unified_memory", [False, True])
def test_only_the_caller_uses_a_device_without_streams(run_checks, has_unified_memory):
    selected_checks = [streams.check_a_device_without_streams]
    run_checks(selected_checks, has_streams=False, has_unified_memory=has_unified_memory)


def _check_sparse_sums(rank, size, library):
    from unisono.torch import _sparse

    mock_device.load_library(library)
    devices, dtypes = map(torch.device, ("cpu", "mock:1")), (torch.float32, torch.bfloat16)
    return [_sparse.can_add_entries(device, dtype) for device in devices for dtype in dtypes]


def test_sparse_entries_are_added_only_on_a_device_that_equals_the_cpu(mock_library):
    """The CPU stands for a device with sparse tensors."""
    assert run_ranks(_check_sparse_sums, 1, "shm", mock_library) == [[True, True, False, False]]


def _run_doctor(rank, size, library):
    from unisono import _doctor_devices

    mock_device.load_library(library)
    reports = _doctor_devices.check_devices(rank, ["mock:1", "mock:5"])
    return rank == 0 and [_doctor_devices.summarize_report(report) for report in reports]


def test_doctor_reports_the_path_and_bandwidth_of_each_device(mock_library):
    working, missing = run_ranks(_run_doctor, 2, "shm", mock_library)[0]
    paths = ["ipc", "shared"] if mock_device.HAS_IPC else ["shared"]
    assert re.findall(r"GB/s on the (\w+) path", working) == paths
    assert working.startswith("mock:1: passed") and working.count("GB/s") == len(paths) + 2
    assert missing == "mock:5: FAILED"


def test_ranks_may_outnumber_devices_and_exit_with_a_pending_call(mock_library, tmp_path):
    script = write_script(
        tmp_path,
        f"""
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"  # The mock must be loaded first.
        import torch, torch.distributed as dist, mock_device, unisono._hooks
        mock_device.load_library({mock_library!r})
        unisono._hooks.autoload()

        index = int(os.environ["LOCAL_RANK"])
        torch.mock.set_device(index)
        device = torch.device("mock", index)
        dist.init_process_group("nccl", device_id=device)
        tensors = [torch.ones(1 << 19).to(index), torch.ones(2, device=f"mock:{{index}}")]
        model = torch.nn.Linear(2, 2).to(index)
        torch.nn.parallel.DistributedDataParallel(model, device_ids=[index])(torch.ones(2))
        assert {{tensor.device for tensor in [*tensors, model.weight]}} == {{device}}
        message = torch.full((3 << 20,), float(index)).to(index)  # It is sliced.
        if index == 0:
            time.sleep(0.5)
            dist.recv(message, 1)
            assert message.cpu()[-1] == 1
        elif index == 1:
            dist.isend(message, 0)
        work = dist.all_reduce(tensors[0], async_op=True)
        result = work.wait() and tensors[0].cpu()[-1].item() if index == 0 else "pending"
        print_line(index, device, torch.mock.device_count(), result)
        """,
    )
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    result = run_command(UNISONO, "run", "-n", 3, "--share-gpus", script, env=variables)
    assert get_sorted_lines(result) == [
        "0 mock:0 3 3.0",
        "1 mock:1 3 pending",
        "2 mock:0 3 pending",
    ]


def _select_cuda_devices(rank, size):
    from unisono._c10d import gpu_sharing

    indices = []
    torch.cuda.device_count, torch._C._cuda_setDevice = lambda: 2, indices.append
    os.environ["LOCAL_WORLD_SIZE"] = "4"
    gpu_sharing.install_patches()
    for device in (1, 2, "cuda:3", torch.device("cuda", 2)):
        torch.cuda.set_device(device)
    return indices, torch.cuda.device_count()


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of torch")
def test_shared_gpus_map_the_indices_of_torch_cuda():
    assert run_ranks(_select_cuda_devices, 1) == [([1, 0, 1, 0], 4)]


def _dispatch_with_mps_key(rank, size):
    tensor, keys = torch.tensor([rank + 1.0]), torch.DispatchKeySet(torch.DispatchKey.MPS)
    group = dist.group.WORLD.boxed()
    torch.ops.c10d.broadcast_.default.redispatch(keys, [tensor], group, 1, 0, False, -1)
    assert tensor.item() == 2
    for name in ("allreduce_", "_allgather_base_", "alltoall_base_", "barrier", "send", "recv_"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"c10d::{name}", "MPS")


def test_dispatch_for_mps_reaches_the_backend():
    run_ranks(_dispatch_with_mps_key, 2)


@pytest.mark.long
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_checks_pass_on_a_gpu():
    run_command(sys.executable, ROOT / "tests" / "gpu" / "check_gpu.py", "--only", "checks")
