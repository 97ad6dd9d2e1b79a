"""Soak tests: a thousand injected faults, a million calls, and hundreds of interpreter exits."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import support
from support import UNISONO, each_transport, linux_only, posix_only, wait_until

EXCLUDED_EXIT_CODE = 3


class SoakJob:
    """Three ranks on one host and two on another. A rank that exits is replaced."""

    def __init__(self, network, program, directory):
        self.hosts = network.create_host_pair()
        self.command = [program, "--scenario", "recovers_from_faults"]
        self.env = {"SOAK_DIRECTORY": directory, "TMPDIR": directory}
        (directory / "log").touch()
        self.log = (directory / "log").open()
        self.rounds = set()
        self.ranks = [
            self._start_rank(0, SOAK_IS_INITIAL_RANK=1),
            *map(self._start_rank, range(1, 5)),
        ]

    def _start_rank(self, index, **extra_env):
        return self.hosts[index // 3].start(*self.command, env={**self.env, **extra_env})

    def kill_rank(self, index):
        self.ranks[index].kill()
        self.ranks[index].wait()

    def _read_group_sizes(self):
        for line in self.log.readlines():
            round_number, size = map(int, line.split())
            assert round_number not in self.rounds, f"two groups completed round {round_number}"
            self.rounds.add(round_number)
            yield size

    def _replace_exited_ranks(self):
        for index, rank in enumerate(self.ranks):
            if rank.poll() is not None:
                error = rank.communicate()[1]
                assert rank.returncode in (-signal.SIGKILL, EXCLUDED_EXIT_CODE), error
                self.ranks[index] = self._start_rank(index)

    def wait_for_round(self, sizes, replace=True):
        list(self._read_group_sizes())
        matching_sizes = []

        def has_completed_round():
            if replace:
                self._replace_exited_ranks()
            matching_sizes.extend(size for size in self._read_group_sizes() if size in sizes)
            return len(matching_sizes) >= 2  # The first round may predate this call.

        wait_until(has_completed_round)


def _inject_fault(job, rng):
    fault_selector, index = rng.random(), rng.randrange(5)
    if fault_selector < 0.6:
        job.kill_rank(index)
        if fault_selector < 0.15:  # Kill a second rank during the shrink.
            time.sleep(rng.random() / 500)
            job.kill_rank(rng.randrange(5))
        return
    is_persistent = rng.random() < 0.04
    if fault_selector < 0.9:
        job.ranks[index].send_signal(signal.SIGSTOP)
    else:
        job.hosts[1].add_firewall_rule("iifname eth0 drop")
    if is_persistent:
        job.wait_for_round({3, 4}, replace=False)
    else:
        time.sleep(rng.random() / 20)
    if fault_selector < 0.9:
        job.ranks[index].send_signal(signal.SIGCONT)
    else:
        job.hosts[1].run_shell("nft flush ruleset")


@pytest.mark.long
def test_repeated_kills_stops_and_partitions_cause_no_hang_wrong_value_or_leak(
    network, cpp_test_binary, tmp_path
):
    job = SoakJob(network, cpp_test_binary, tmp_path)
    rng = random.Random(1)
    for _ in range(int(os.environ.get("SOAK_FAULTS", 1000))):
        job.wait_for_round({5})
        time.sleep(rng.random() / 100)
        _inject_fault(job, rng)
    job.wait_for_round({5})
    for rank in job.ranks:
        assert len(os.listdir(f"/proc/{rank.pid}/fd")) < 40
    for index in range(5):
        job.kill_rank(index)
    assert [host.run_shell("ls /dev/shm") for host in job.hosts] == ["", ""]


@pytest.mark.long
@linux_only
@each_transport
def test_memory_and_descriptor_usage_is_constant_over_a_million_calls(cpp_test_binary, transport):
    job = support.start_process(
        *(UNISONO, "run", "-n", 2, cpp_test_binary, "--scenario", "million_calls"),
        env={"UNISONO_TRANSPORT": "tcp" if transport == "tcp" else "auto"},
        stdin=subprocess.PIPE,
    )
    usage = []
    for _ in range(2):
        process = Path("/proc", job.stdout.readline().strip())
        pages = int((process / "statm").read_text().split()[1])
        usage.append((pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir(process / "fd"))))
        print(file=job.stdin, flush=True)
    support.wait_for_exit(job)
    assert usage[1][0] - usage[0][0] < 2**21 and usage[1][1] == usage[0][1], usage


@pytest.mark.long
def test_simulated_fault_tests_pass_with_more_seeds(cpp_test_binary):
    test_filter = "--gtest_filter=SimulatedRecovery*:SimulatedMembership*:*ADeathAtAnyStep*"
    support.run_command(cpp_test_binary, test_filter, env={"UNISONO_TESTS_EFFORT": 20})


# A forked child that reaches the end of the script finalizes its interpreter normally, and forking
# avoids importing torch for each job.
EXIT_SCRIPT = """
import gc, torch, torch.distributed as dist, unisono.torch
gc.freeze()

def fork_ranks():
    for job in range(int(sys.argv[1])):
        children = []
        for rank in range(2):
            if (child := os.fork()) == 0:
                return job, rank
            children.append(child)
        print_line(*(os.waitpid(child, 0)[1] for child in children))
    sys.exit()

job, rank = fork_ranks()
os.environ["UNISONO_TRANSPORT"] = ["auto", "tcp"][job // 2 % 2]
store = unisono.torch.Store.in_file(f"{sys.argv[2]}/{job}")
dist.init_process_group("unisono", store=store, rank=rank, world_size=2)
for _ in range(job % 7):
    dist.all_reduce(torch.ones(30_000), async_op=True).get_future().then(lambda f: f.value())
dist.all_reduce(torch.ones(30_000), async_op=True)
dist.irecv(torch.ones(1), 1 - rank)
if job % 2:
    dist.destroy_process_group()
"""


@posix_only
@pytest.mark.parametrize("job_count", [8, pytest.param(500, marks=pytest.mark.long)])
def test_interpreter_exits_cleanly_with_work_in_flight(tmp_path, job_count):
    job = support.start_process(
        sys.executable, support.write_script(tmp_path, EXIT_SCRIPT), job_count, tmp_path
    )
    assert [job.stdout.readline() for _ in range(job_count)] == ["0 0\n"] * job_count
    assert "Traceback" not in support.wait_for_exit(job).stderr
