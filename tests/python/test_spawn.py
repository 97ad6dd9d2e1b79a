import os
import sys
import time
import uuid
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import unisono
from support import linux_only, run_command, wait_until, write_script


def _reduce_scaled_rank(rank, scale):
    if rank % 2:
        unisono.torch.init()
    else:
        dist.init_process_group("unisono")
    tensor = torch.tensor([scale * (rank + 1)])
    dist.all_reduce(tensor)
    return rank, tensor


def test_results_are_returned_in_rank_order():
    results = unisono.spawn(_reduce_scaled_rank, 3, args=(10,))
    assert [(rank, tensor.item()) for rank, tensor in results] == [(0, 60), (1, 60), (2, 60)]


def _fail_rank_one(rank, failure_mode):
    dist.init_process_group("unisono")
    if rank == 0:
        dist.barrier()
    elif failure_mode == "die":
        os._exit(4)
    else:
        dist.destroy_process_group()
        time.sleep(0.5)  # Rank 0 fails earlier, but this rank is the root cause.
        raise KeyError("the cause")


def test_first_failure_is_raised_with_its_traceback():
    with pytest.raises(KeyError, match="the cause") as raised:
        unisono.spawn(_fail_rank_one, 2, args=["raise"])
    assert "rank 1 failed" in str(raised.value.__cause__)
    assert "in _fail_rank_one" in str(raised.value.__cause__)


def test_rank_error_names_the_exited_rank():
    with pytest.raises(unisono.RankError, match="rank 1 exited with code 4"):
        unisono.spawn(_fail_rank_one, 2, args=["die"])


def _get_thread_counts(directory, setup):
    script = write_script(
        directory,
        f"""
        import unisono
        def get_thread_count(rank):
            return os.environ["OMP_NUM_THREADS"]
        if __name__ == "__main__":
            os.environ.pop("OMP_NUM_THREADS", None)
            {setup}
            print_line(*unisono.spawn(get_thread_count, 1))
        """,
    )
    return run_command(sys.executable, script).stdout.split()


@linux_only
def test_thread_count_follows_the_affinity_mask(tmp_path):
    setup = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"
    assert _get_thread_counts(tmp_path, setup) == ["1"]


@pytest.fixture
def one_core_cgroup():
    """A new child of this process's cgroup, so that the existing limits still apply."""
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        parent = Path("/sys/fs/cgroup", controllers, path.lstrip("/"))
        if not os.access(parent / "cgroup.procs", os.W_OK):
            continue
        cgroup = parent / f"unisono-test-{uuid.uuid4().hex}"
        cgroup.mkdir()
        try:
            if (quota := cgroup / ("cpu.cfs_quota_us" if controllers else "cpu.max")).exists():
                quota.write_text("100000")
                yield cgroup
                return
        finally:
            wait_until(lambda cgroup=cgroup: not (cgroup / "cgroup.procs").read_text())
            cgroup.rmdir()
    pytest.skip("cannot create a cgroup with a CPU quota")


@linux_only
def test_thread_count_follows_the_cpu_quota(tmp_path, one_core_cgroup):
    setup = f"with open('{one_core_cgroup}/cgroup.procs', 'w') as file: file.write('0')"
    assert _get_thread_counts(tmp_path, setup) == ["1"]
