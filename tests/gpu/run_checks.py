"""A rank of check_gpu.py's checks. It continues after a failed check."""

import os
import sys
import time
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

import device_checks as checks
from device_checks import failures, harness, memory, results
from unisono._c10d import devices
from unisono.torch._devices import cuda_ipc


def run_check(context, check):
    start = time.monotonic()
    try:
        harness.run_checks(context, [check])
        is_passed = True
    except Exception:
        print(f"rank {context.rank}: {traceback.format_exc(limit=-5)}", flush=True)
        is_passed = False
        # The other ranks may be waiting for this one.
        for group in context.groups:
            context.get_backend(group).abort()
    context.groups.clear()
    if context.rank == 0:
        outcome = "passed" if is_passed else "FAILED"
        print(f"{outcome} {check.__name__} ({time.monotonic() - start:.1f} s)", flush=True)
    return is_passed


def main():
    device = devices.get_device(int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("unisono", timeout=timedelta(seconds=20))
    has_ipc = torch.cuda.device_count() == 1 and cuda_ipc.is_supported(device)
    context = harness.Context(
        device, 3 << 20, memory.MAX_PINNED_BYTES, "ipc" if has_ipc else "shared"
    )
    selected_checks = [*checks.RESULT_CHECKS, results.check_sparse_tensors_equal_those_on_the_cpu]
    if sys.argv[1] == "all":
        selected_checks += [*checks.TRAINING_CHECKS, *checks.HAZARD_CHECKS]
    selected_checks += [memory.check_memory_is_bounded_and_bytes_are_copied_once]
    selected_checks += [failures.check_a_killed_rank_fails_the_call]
    outcomes = []
    for index, check in enumerate(selected_checks):
        # Groups are named by a counter, which a failed check may have left unequal.
        dist.distributed_c10d._world.group_count = 1000 * (index + 1)
        if check is selected_checks[-1] and not all(outcomes):
            break  # The rank that exits in it could not report its failures.
        outcomes.append(run_check(context, check))
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
