"""`unisono run`"""

import ast
import os
import signal
import subprocess
import sys

import pytest

from support import (
    TIMEOUT_SECONDS,
    UNISONO,
    get_sorted_lines,
    posix_only,
    run_command,
    start_process,
    wait_for_exit,
    wait_until,
    write_script,
)

ALL_REDUCE = """
    import torch, torch.distributed as dist
    for backend in sys.argv[1:]:
        dist.init_process_group(backend)
        tensor = torch.tensor([dist.get_rank() + 1])
        dist.all_reduce(tensor)
        print_line(backend, tensor.item())
        dist.destroy_process_group()
"""


def test_ranks_get_torchrun_variables_and_the_same_interpreter(tmp_path):
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_ADDR"]
    script = write_script(
        tmp_path, f"print_line(*(os.environ[name] for name in {names}), sys.prefix)"
    )
    result = run_command(UNISONO, "run", "-n", 3, script, env={"PATH": tmp_path})
    assert get_sorted_lines(result) == [f"{r} {r} 3 3 0 127.0.0.1 {sys.prefix}" for r in range(3)]
    assert result.stderr == ""


def test_program_arguments_are_passed_unchanged(tmp_path):
    argv = ["-n", "5", "--help", "-m", "two words", 'a "b" \\', "", "$HOME;*", "naïve 数", "--"]
    script = write_script(tmp_path, "print_line(ascii(sys.argv[1:]))", name="my script.py")
    write_script(tmp_path, "print_line(ascii(sys.argv[1:]))", name="module.py")
    for program in ([script], ["-m", "module"], ["--", sys.executable, script]):
        result = run_command(UNISONO, "run", "--nproc_per_node=1", *program, *argv, cwd=tmp_path)
        assert ast.literal_eval(result.stdout) == argv


def test_only_rank_zero_reads_stdin(tmp_path):
    script = write_script(tmp_path, "print_line(os.environ['RANK'], repr(sys.stdin.read()))")
    job = start_process(UNISONO, "run", "-n", 2, script, stdin=subprocess.PIPE)
    assert get_sorted_lines(wait_for_exit(job, input="hello")) == ["0 'hello'", "1 ''"]


def test_concurrent_jobs_are_isolated_and_can_reinitialize(tmp_path):
    script = write_script(tmp_path, ALL_REDUCE)
    jobs = [
        start_process(UNISONO, "run", "--no-replace", "-n", n, script, "unisono", "gloo", "unisono")
        for n in (2, 3)
    ]
    for job, n, total in zip(jobs, (2, 3), (3, 6), strict=True):
        assert (
            get_sorted_lines(wait_for_exit(job))
            == [f"gloo {total}"] * n + [f"unisono {total}"] * 2 * n
        )


def test_script_can_serve_a_store_on_master_port(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch.distributed as dist
        rank, port = int(os.environ["RANK"]), int(os.environ["MASTER_PORT"])
        store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, use_libuv=os.name != "nt")
        dist.init_process_group("unisono", store=store, rank=rank, world_size=2)
        dist.barrier()
        """,
    )
    run_command(UNISONO, "run", "-n", 2, script)


def test_rank_failure_stops_the_job_and_sets_the_exit_code(tmp_path):
    script = write_script(tmp_path, "sys.exit(7) if os.environ['RANK'] == '1' else time.sleep(600)")
    error = run_command(UNISONO, "run", "-n", 3, script, status=7).stderr
    assert "rank 1 (pid" in error and "exited with code 7" in error and "Stopped 2" in error


@posix_only
def test_signal_that_killed_a_rank_is_reported(tmp_path):
    script = write_script(tmp_path, "os.kill(os.getpid(), 9)")
    assert "killed by signal 9" in run_command(UNISONO, "run", "-n", 1, script, status=137).stderr


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [(5, 5, "rank 1 (pid"), (0, 1, "after rank 1 exited with code 0 while it was still needed")],
)
def test_root_cause_is_reported_even_if_another_rank_exits_first(tmp_path, code, status, message):
    script = write_script(
        tmp_path,
        f"""
        import torch.distributed as dist
        dist.init_process_group("unisono")
        if dist.get_rank() == 1:
            dist.destroy_process_group()
            time.sleep(1)
            os._exit({code})
        try:
            dist.barrier()
        finally:
            os._exit(1)
        """,
    )
    assert message in run_command(UNISONO, "run", "-n", 2, script, status=status).stderr


def test_failed_job_restarts_with_a_fresh_store(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch.distributed as dist
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        dist.init_process_group("unisono")
        count = dist.distributed_c10d._get_default_store().add(f"runs{dist.get_rank()}", 1)
        print_line(attempt, os.environ["TORCHELASTIC_MAX_RESTARTS"], count)
        dist.barrier()
        if attempt == "0" and dist.get_rank() == 1:
            os._exit(3)
        dist.barrier()
        """,
    )
    result = run_command(UNISONO, "run", "-n", 2, "--max-restarts", 4, script)
    assert get_sorted_lines(result) == ["0 4 1", "0 4 1", "1 4 1", "1 4 1"]
    assert "restart 1 of 4" in result.stderr and "restart 2" not in result.stderr


def test_job_fails_after_max_restarts(tmp_path):
    script = write_script(tmp_path, "sys.exit(10 + int(os.environ['TORCHELASTIC_RESTART_COUNT']))")
    error = run_command(UNISONO, "run", "-n", 2, "--max-restarts", 2, script, status=12).stderr
    assert error.count("failed first") == 3


@posix_only
def test_interrupted_job_does_not_restart(tmp_path):
    script = write_script(tmp_path, "print_line('up'); time.sleep(600)")
    job = start_process(UNISONO, "run", "--max-restarts", 3, script)
    assert job.stdout.readline() == "up\n"
    job.send_signal(signal.SIGINT)
    assert "restart 1" not in wait_for_exit(job, 130).stderr


def test_job_survives_a_rank_failure_with_min_ranks(tmp_path):
    script = write_script(
        tmp_path,
        "sys.exit(7) if os.environ['RANK'] == '1' else print_line(sys.stdin.read() or 'none')",
    )
    job = start_process(UNISONO, "run", "-n", 3, "--min-ranks", 2, script, stdin=subprocess.PIPE)
    message = job.stderr.readline()
    assert "rank 1 (pid" in message and "code 7. The job continues with 2 of 3 ranks." in message
    result = wait_for_exit(job, input="afterwards")
    assert get_sorted_lines(result) == ["afterwards", "none"] and result.stderr == ""


@pytest.mark.parametrize(("restarts", "status"), [(0, 7), (1, 0)])
def test_job_fails_below_min_ranks(tmp_path, restarts, status):
    script = write_script(
        tmp_path,
        """
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            time.sleep(600) if os.environ["RANK"] == "0" else sys.exit(7)
        """,
    )
    flags = ["-n", 3, "--min-ranks", 2, "--max-restarts", restarts]
    error = run_command(UNISONO, "run", *flags, script, status=status).stderr
    assert "Fewer than 2 ranks are left. Stopped 1 other rank." in error


def _is_alive(pid):
    state = run_command("ps", "-o", "stat=", "-p", pid, status=None).stdout.strip()
    return state != "" and not state.startswith("Z")


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_ranks_and_their_children_terminate_with_the_launcher(tmp_path, name):
    script = write_script(
        tmp_path,
        """
        import subprocess
        print_line(os.getpid(), subprocess.Popen(["sleep", "600"]).pid)
        time.sleep(600)
        """,
    )
    job = start_process(UNISONO, "run", "-n", 2, script)
    pids = (job.stdout.readline() + job.stdout.readline()).split()
    assert len(pids) == 4 and all(map(_is_alive, pids))
    signal_number = signal.Signals[name]
    os.kill(job.pid, signal_number)
    wait_for_exit(job, -signal_number if name == "SIGKILL" else 128 + signal_number)
    wait_until(lambda: not any(map(_is_alive, pids)))


@posix_only
@pytest.mark.parametrize("termination", ["success", "failure", "SIGTERM", "SIGKILL"])
def test_detached_descendants_terminate_with_the_job(tmp_path, termination):
    script = write_script(
        tmp_path,
        """
        import subprocess
        def start_orphan(**options):
            command = ["sh", "-c", "sleep 600 >/dev/null 2>&1 & echo $!"]
            return int(subprocess.check_output(command, **options))
        pids = [start_orphan(), start_orphan(start_new_session=True)]
        pids.append(subprocess.Popen(["sleep", "600"], start_new_session=True, env={}).pid)
        print_line(*pids)
        sys.exit(int(input()))
        """,
    )
    job = start_process(UNISONO, "run", script, stdin=subprocess.PIPE)
    pids = job.stdout.readline().split()
    if sys.platform != "linux":  # Only a subreaper finds an orphan with an empty environment.
        os.kill(int(pids.pop()), signal.SIGKILL)
    try:
        assert pids and all(map(_is_alive, pids))
        if termination.startswith("SIG"):
            job.send_signal(signal.Signals[termination])
        else:
            print(int(termination == "failure"), file=job.stdin, flush=True)
        job.wait(TIMEOUT_SECONDS)
        if termination == "SIGKILL":
            wait_until(lambda: not any(map(_is_alive, pids)))
        assert not any(map(_is_alive, pids))
    finally:
        for pid in filter(_is_alive, pids):
            os.kill(int(pid), signal.SIGKILL)


@posix_only
def test_child_created_before_exec_is_not_part_of_the_job():
    shell_script = 'sleep 600 >/dev/null 2>&1 & echo $!; exec "$0" run sh -c "sleep 600 &"'
    pid = run_command("sh", "-c", shell_script, UNISONO).stdout.strip()
    assert _is_alive(pid)
    os.kill(int(pid), signal.SIGKILL)


@posix_only
def test_registry_files_of_a_killed_rank_are_removed(tmp_path):
    script = write_script(
        tmp_path,
        """
        import unisono
        group = unisono.Group()
        group.barrier()
        print_line(os.getpid())
        time.sleep(600)
        """,
    )

    def count_files():
        return len(list(tmp_path.glob("unisono-*running/*")))

    job = start_process(UNISONO, "run", "-n", 2, "--min-ranks", 1, script, env={"TMPDIR": tmp_path})
    try:
        pids = [int(job.stdout.readline()) for _ in range(2)]
        assert count_files() == 4
        os.kill(pids[0], signal.SIGKILL)
        wait_until(lambda: count_files() == 2)
    finally:
        job.kill()
    wait_until(lambda: count_files() == 0)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["run", "-n", "2"], 2, "nothing to run"),
        (["run", "-n", "0", "x"], 2, "not in range"),
        (["run", "-n", "2", "absent.py"], 2, "absent.py: there is no such file"),
        (["run", "-n", "2", "./absent"], 1, "cannot run ./absent: no such file"),
        (["run", "-n", "2", "--min-ranks", "3", "x"], 2, "the job has only 2"),
        (["fly"], 2, "no command 'fly'"),
        (["bench", "-n", "2", "--sizes", "4X"], 2, "'4X' is not a size"),
        (["bench", "-n", "2", "--ops", "sort"], 2, "unknown operation 'sort'"),
        (["bench", "-n", "2", "--dtype", "float"], 2, "choose from bool, int8"),
    ],
)
def test_usage_error_names_the_invalid_argument(arguments, status, message):
    assert message in run_command(UNISONO, *arguments, status=status).stderr


def test_invalid_setting_is_named():
    result = run_command(UNISONO, "bench", "-n", 2, env={"UNISONO_TRANSPORT": "rdma"}, status=2)
    assert result.stderr.count("UNISONO_TRANSPORT is 'rdma'") == 1
