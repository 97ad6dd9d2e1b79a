"""`unisono.torch.get_status()`, and the summary line of `unisono run`."""

import re

from support import TIMEOUT_SECONDS, UNISONO, posix_only, run_command, write_script
from test_output import Terminal

SUMMARY = re.compile(
    r"unisono: (\d+) ranks over (\S+), (\d+) calls? (each|in total)\. They waited (\d+)% of the "
    r"time, and the slowest, rank (\d+), waited (\d+)%\."
)


def test_status_distinguishes_unisono_from_gloo(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch.distributed as dist
        from unisono.torch import get_status, real_gloo_group
        assert not get_status() and "each of the 2 ranks works alone" in str(get_status())
        dist.init_process_group("gloo")
        assert dist.get_backend() == "gloo" and get_status() and get_status().transport == "shm"
        gloo_status = get_status(real_gloo_group())
        assert not gloo_status and gloo_status.transport is None
        assert str(gloo_status).startswith("Unisono is not active: the group has PyTorch's own")
        assert bool(get_status(dist.new_group([0]))) == (dist.get_rank() == 0)
        print_line(get_status())
        """,
    )
    lines = sorted(run_command(UNISONO, "run", "-n", 2, script).stdout.splitlines())
    assert lines == [f"Unisono is active: rank {rank} of 2, transport shm" for rank in range(2)]


def run_with_summary(directory, text, rank_count, **variables):
    script = write_script(directory, text)
    result = run_command(UNISONO, "run", "-n", rank_count, "--summary", script, env=variables)
    return SUMMARY.fullmatch(result.stderr.strip()).groups()


def test_summary_names_the_rank_that_the_others_wait_for(tmp_path):
    text = """
        import numpy, unisono
        group = unisono.Group()
        # Neither this receive nor the time before the first call counts as waiting.
        work = group.receive(numpy.empty(100_000), 0, async_op=True) if group.rank == 1 else None
        for step in range(4):
            time.sleep(0.4 if group.rank == 1 else 0)
            group.barrier() if step % 2 else group.barrier(async_op=True).wait()
        if group.rank == 0:
            group.send(numpy.empty(100_000), 1)
        work and work.wait()
    """
    *fields, mean, slowest_rank, slowest_percent = run_with_summary(tmp_path, text, 3)
    assert fields == ["3", "shm", "14", "in total"] and slowest_rank == "1"
    assert int(slowest_percent) < 30 < int(mean) < 85


def test_summary_adds_up_the_groups_of_each_rank(tmp_path):
    text = """
        import unisono
        for _ in range(2):
            with unisono.Group() as group:
                for _ in range(500):
                    group.barrier()
    """
    fields = run_with_summary(tmp_path, text, 2, UNISONO_TRANSPORT="tcp")
    assert fields[:4] == ("2", "tcp", "1000", "each")


@posix_only
def test_summary_is_the_default_only_on_a_terminal():
    terminal = Terminal("run", "-n", 2, "true")
    terminal.expect_output("none of the 2 ranks reported a Unisono group")
    assert terminal.job.wait(TIMEOUT_SECONDS) == 0
    assert run_command(UNISONO, "run", "-n", 2, "true").stderr == ""
    assert run_command(UNISONO, "run", "-n", 2, "--summary", "--no-summary", "true").stderr == ""
