"""At most one partition continues, and excluded ranks hold none of its resources."""

import contextlib
import os
import signal
import sys

import pytest

from support import (
    UNISONO,
    each_transport,
    posix_only,
    run_command,
    start_process,
    wait_for_exit,
    write_script,
)

PRELUDE = """
    import signal, numpy as np, unisono
    url, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    group = unisono.Group(url, rank=rank, size=size, timeout=100)
    def stop_process(): os.kill(os.getpid(), signal.SIGSTOP)
"""


@contextlib.contextmanager
def start_ranks(directory, text, size, transport, *arguments):
    command = [sys.executable, write_script(directory, PRELUDE + text), (directory / "f").as_uri()]
    variables = {"UNISONO_TRANSPORT": "tcp" if transport == "tcp" else "auto"}
    ranks = [start_process(*command, rank, size, *arguments, env=variables) for rank in range(size)]
    try:
        yield ranks
    finally:
        for process in ranks:
            process.kill()
            process.wait()


def wait_until_stopped(process):
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])


STOP_WITH_FULL_LINKS = """
    subgroups = [group.subgroup([rank, 2], f"{rank}") for _ in range(16 * (rank < 2))]
    group.barrier()
    if rank == 2:
        stop_process()
    else:
        while not os.path.exists(f"{sys.argv[5]}/stopped"):
            time.sleep(0.01)
        for subgroup in subgroups:
            subgroup.broadcast(np.ones(2**20), async_op=True)
            for _ in range(10):
                subgroup.send(np.ones(1), 1, async_op=True)
        time.sleep(0.3)
        group.abort()
    try:
        group = group.shrink(timeout=2)
        print_line(group.parent_ranks)
        group.barrier()
    except unisono.Error as error:
        print_line(error)
    if sys.argv[4] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    for subgroup in subgroups:
        subgroup.abort()
"""


@posix_only
@each_transport
@pytest.mark.parametrize(("termination", "status"), [("closes", 0), ("killed", -9)])
def test_stopped_rank_that_outlives_the_others_does_not_continue(
    tmp_path, transport, termination, status
):
    with start_ranks(tmp_path, STOP_WITH_FULL_LINKS, 3, transport, termination, tmp_path) as ranks:
        wait_until_stopped(ranks[2])
        (tmp_path / "stopped").touch()
        assert [wait_for_exit(process, status).stdout for process in ranks[:2]] == ["[0, 1]\n"] * 2
        ranks[2].send_signal(signal.SIGCONT)
        output = wait_for_exit(ranks[2], status).stdout
    assert "is in a minority" in output or "have continued without rank 2" in output


STOP_RANKS_SEQUENTIALLY = """
    for step in range(5):
        data = np.full(2**21, step if rank == 0 else -1, np.int32)
        subgroup = group.subgroup(range(group.size))
        group.barrier()
        if group.rank == group.size - 1:
            stop_process()
            try:
                subgroup.broadcast(data[: 2**16], timeout=5)
                print_line("received", np.unique(data[: 2**16]).tolist() == [step])
            except unisono.Error as error:
                print_line(error)
            os._exit(0)
        while not os.path.exists(f"{sys.argv[4]}/stopped{step}"):
            time.sleep(0.01)
        subgroup.broadcast(data[: 2**16], timeout=20)
        pending = group.broadcast(data, async_op=True)
        time.sleep(0.2)
        group.abort()
        group = group.shrink(without=[group.size - 1], timeout=20)
        data[:] = 100 + step if rank == 0 else -1
        group.broadcast(data, timeout=20)
        assert (data == 100 + step).all()
    print_line("finished")
"""


@posix_only
def test_excluded_ranks_hold_no_slots_and_never_read_reused_ones(tmp_path):
    with start_ranks(tmp_path, STOP_RANKS_SEQUENTIALLY, 7, "shm", tmp_path) as ranks:
        for step in range(5):
            wait_until_stopped(ranks[6 - step])
            (tmp_path / f"stopped{step}").touch()
        assert [wait_for_exit(process).stdout for process in ranks[:2]] == ["finished\n"] * 2
        for process in ranks[2:]:
            process.send_signal(signal.SIGCONT)
        outputs = [wait_for_exit(process).stdout for process in ranks[2:]]
    assert all(text == "received True\n" or "has reclaimed the data" in text for text in outputs)
    assert "has reclaimed the data" in outputs[-1]


SHRINK_AFTER_RESET = """
    import unisono
    group = unisono.Group()
    group.barrier()
    print_line("ready")
    try:
        while True:
            group.barrier(async_op=True).wait(0.05)
    except unisono.Error:
        pass
    try:
        print_line(group.shrink().parent_ranks)
    except unisono.Error as error:
        print_line(error)
"""


def test_connection_reset_by_a_firewall_is_not_treated_as_an_exit(network, tmp_path):
    hosts = network.create_host_pair()
    script = write_script(tmp_path, SHRINK_AFTER_RESET)
    common = {"WORLD_SIZE": 2, "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": 29500}
    ranks = [
        host.start(sys.executable, script, env={**common, "RANK": rank})
        for rank, host in enumerate(hosts)
    ]
    assert [rank.stdout.readline() for rank in ranks] == ["ready\n"] * 2
    for host in hosts:
        host.add_firewall_rule("iifname eth0 tcp flags & rst == 0 reject with tcp reset")
    first, second = (wait_for_exit(rank).stdout for rank in ranks)
    assert first == "[0]\n" and "is in a minority" in second


MISMATCHED_ROOTS = {
    "arrays": """
        import numpy as np, unisono
        group = unisono.Group()
        control = group.subgroup([0, 1, 2])
        group.broadcast(np.zeros(1), root=2 * (group.rank == 2))
        control.barrier()
    """,
    "forked": """
        import multiprocessing, numpy as np, unisono
        groups = []
        def main():
            groups.append(group := unisono.Group())
            control = group.subgroup([0, 1, 2])
            group.broadcast(np.zeros(1), root=2 * (group.rank == 2))
            control.barrier()
        (child := multiprocessing.get_context("fork").Process(target=main)).start()
        child.join()
        sys.exit(child.exitcode)
    """,
    "torch": """
        import torch, torch.distributed as dist
        dist.init_process_group("unisono")
        control = dist.new_group()
        dist.broadcast(torch.zeros(1), 2 * (dist.get_rank() == 2))
        dist.barrier(control)
    """,
}


@pytest.mark.parametrize("kind", ["arrays", pytest.param("forked", marks=posix_only), "torch"])
def test_mismatch_in_the_last_call_fails_the_job(tmp_path, kind):
    error = run_command(
        UNISONO, "run", "-n", 3, write_script(tmp_path, MISMATCHED_ROOTS[kind]), status=1
    ).stderr
    assert "the ranks made different calls" in error and "root 2" in error


def test_destroy_process_group_raises_a_mismatch_in_the_last_call(tmp_path):
    script = write_script(tmp_path, MISMATCHED_ROOTS["torch"] + "    dist.destroy_process_group()")
    assert "DistBackendError" in run_command(UNISONO, "run", "-n", 3, script, status=1).stderr
