"""`unisono run` delivers output unchanged or fails, even if a destination blocks or is full."""

import os
import random
import select
import signal
import subprocess
import sys
import time

import pytest

from support import (
    TIMEOUT_SECONDS,
    UNISONO,
    get_sorted_lines,
    linux_only,
    posix_only,
    run_command,
    start_process,
    wait_for_exit,
    wait_until,
    write_script,
)

pytestmark = posix_only

# Writes to the descriptor in argv[1] until it stays full for a second, then records the byte count.
FILL_PIPE = """
    import select
    descriptor, byte_count = int(sys.argv[1]), 0
    while select.select([], [descriptor], [], 1)[1] and byte_count < 64 << 20:
        byte_count += os.write(descriptor, b"x" * 511 + b"\\n")
    os.symlink(str(byte_count), f"count{os.environ['RANK']}")
"""


def start_redirected(redirection, *command, **options):
    return start_process("sh", "-c", f'exec "$@" {redirection}', "sh", *command, **options)


def read_byte_counts(directory):
    paths = [directory / f"count{rank}" for rank in range(2)]
    wait_until(lambda: all(path.is_symlink() for path in paths))
    return [int(os.readlink(path)) for path in paths]


@pytest.mark.parametrize("destination", ["stdout", "stderr", "log"])
def test_blocked_destination_throttles_ranks_and_signals_still_work(tmp_path, destination):
    script = write_script(tmp_path, FILL_PIPE + "    time.sleep(600)")
    os.mkfifo(tmp_path / "rank-0.log")
    reader = os.open(tmp_path / "rank-0.log", os.O_RDONLY | os.O_NONBLOCK)
    redirection, flags, descriptor = {
        "stdout": (">rank-0.log", [], 1),
        "stderr": ("2>rank-0.log", [], 2),
        "log": (">/dev/null", ["--log-dir", "."], 1),
    }[destination]
    command = [UNISONO, "run", "-n", 2, *flags, script, descriptor]
    job = start_redirected(redirection, *command, cwd=tmp_path)
    try:
        assert sum(read_byte_counts(tmp_path)) < 8 << 20
        job.terminate()
        assert job.wait(TIMEOUT_SECONDS) == 128 + signal.SIGTERM
    finally:
        job.kill()
        os.close(reader)


def test_reader_that_resumes_after_the_ranks_exit_gets_every_byte(tmp_path):
    # The filter still holds output when its rank exits.
    script = write_script(tmp_path, FILL_PIPE)
    pipeline = f'mkfifo p$RANK; cat p$RANK & exec "{sys.executable}" "{script}" 1 >p$RANK'
    job = start_process(UNISONO, "run", "-n", 2, "sh", "-c", pipeline, cwd=tmp_path)
    byte_count = sum(read_byte_counts(tmp_path))
    time.sleep(1.5)  # Longer than the launcher waits for descendants.
    assert len(wait_for_exit(job).stdout) == byte_count


def test_failure_stops_the_other_ranks_while_stdout_is_blocked(tmp_path):
    script = write_script(
        tmp_path,
        FILL_PIPE
        + """
    import signal
    if os.environ["RANK"] == "0":
        signal.signal(signal.SIGTERM, lambda *_: (os.mkdir("terminated"), sys.exit(0)))
        os.mkdir("ready")
        time.sleep(600)
    while not os.path.exists("ready"):
        time.sleep(0.01)
    sys.exit(7)
    """,
    )
    job = start_process(UNISONO, "run", "-n", 2, script, 1, cwd=tmp_path)
    try:
        wait_until((tmp_path / "terminated").exists)
    finally:
        wait_for_exit(job, 7)


@linux_only
@pytest.mark.parametrize("descriptor", [1, 2])
def test_failed_write_fails_the_job(descriptor):
    command = [UNISONO, "run", "-n", 2, "sh", "-c", f"[ $RANK = 0 ] || echo x >&{descriptor}"]
    error = wait_for_exit(start_redirected(f"{descriptor}>/dev/full", *command), 1).stderr
    assert descriptor == 2 or "output was lost: cannot write to stdout: no space" in error


@linux_only
def test_full_log_fails_the_job_after_its_ranks_finish(tmp_path):
    (tmp_path / "rank-1.log").symlink_to("/dev/full")
    result = run_command(UNISONO, "run", "-n", 2, "--log-dir", tmp_path, "echo", "x", status=1)
    assert result.stdout == "x\nx\n" and "rank-1.log: No space left" in result.stderr


def test_no_rank_starts_if_a_log_cannot_be_opened(tmp_path):
    (tmp_path / "rank-0.log").mkdir()
    result = run_command(UNISONO, "run", "--log-dir", tmp_path, "echo", "x", status=1)
    assert result.stdout == "" and result.stderr.count("cannot write") == 1


@pytest.mark.parametrize("stdin_is_terminal", [False, True])
@pytest.mark.parametrize("other_descriptor", [1, 2])
def test_no_byte_is_inserted_or_repeated_in_a_file(tmp_path, stdin_is_terminal, other_descriptor):
    script = write_script(
        tmp_path,
        f"""
        import unisono
        group = unisono.Group()
        writes = [(0, 1, b"a\\rb"), (1, {other_descriptor}, b"log\\n"), (0, 1, b"c\\n")]
        for rank, descriptor, data in writes:
            if group.rank == rank:
                os.write(descriptor, data)
                time.sleep(0.2)  # Longer than the prompt delay.
            group.barrier()
        """,
    )
    controller, terminal = os.openpty()
    stdin = terminal if stdin_is_terminal else subprocess.DEVNULL
    command = [UNISONO, "run", "-n", 2, script]
    wait_for_exit(start_redirected(">out 2>err", *command, cwd=tmp_path, stdin=stdin))
    os.close(controller)
    os.close(terminal)
    output = (tmp_path / "out").read_bytes() + (tmp_path / "err").read_bytes()
    assert sorted(output.splitlines(keepends=True)) == [b"a\r", b"bc\n", b"log\n"]


def test_binary_output_longer_than_the_line_limit_is_unchanged(tmp_path):
    data = random.Random(1).randbytes(17 << 20).translate(None, b"\r\n")
    (tmp_path / "data").write_bytes(data)
    script = "[ $RANK = 1 ] || { cat data; echo log >&2; sleep 0.1; cat data; }"
    wait_for_exit(
        start_redirected(">out", UNISONO, "run", "-n", 2, "sh", "-c", script, cwd=tmp_path)
    )
    is_unchanged = (tmp_path / "out").read_bytes() == 2 * data
    assert is_unchanged


def test_lines_are_not_interleaved_when_stdout_and_stderr_share_a_pipe(tmp_path):
    script = write_script(
        tmp_path,
        """
        rank = int(os.environ["RANK"])
        for _ in range(20):
            os.write(1 + rank, b"%d" % rank * 200_000 + b"\\n")
        """,
    )
    output = wait_for_exit(start_redirected("2>&1", UNISONO, "run", "-n", 2, script))
    line_summaries = [(set(line), len(line)) for line in get_sorted_lines(output)]
    assert line_summaries == [({"0"}, 200_000)] * 20 + [({"1"}, 200_000)] * 20


def test_prompt_reaches_a_pipe_if_stdin_is_a_terminal():
    controller, terminal = os.openpty()
    script = "[ $RANK = 1 ] || { printf 'name? '; read name; echo $name; }"
    job = start_process(UNISONO, "run", "-n", 2, "sh", "-c", script, stdin=terminal)
    assert select.select([job.stdout], [], [], TIMEOUT_SECONDS)[0]
    os.write(controller, b"x\n")
    assert wait_for_exit(job).stdout == "name? x\n"
    os.close(controller)
    os.close(terminal)


def test_stdio_output_of_a_stopped_rank_is_not_lost(tmp_path):
    script = write_script(
        tmp_path,
        """
        import ctypes, unisono
        group = unisono.Group()
        if group.rank == 0:
            ctypes.CDLL(None).puts(b"from stdio")
        group.barrier()
        os._exit(7) if group.rank == 1 else time.sleep(600)
        """,
    )
    # Without PYTHONUNBUFFERED, Python leaves stdio as a C program finds it.
    command = ["env", "-u", "PYTHONUNBUFFERED", sys.executable, script]
    assert run_command(UNISONO, "run", "-n", 2, *command, status=7).stdout == "from stdio\n"


@pytest.mark.parametrize("redirection", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
@pytest.mark.parametrize("rank_count", [1, 2])
def test_launcher_works_with_closed_streams(redirection, rank_count):
    command = [UNISONO, "run", "-n", rank_count, "sh", "-ec", "cat; echo out; echo error >&2"]
    wait_for_exit(start_redirected(redirection, *command))


@pytest.mark.parametrize("closes_after_import", [False, True])
def test_library_does_not_reuse_closed_standard_descriptors(tmp_path, closes_after_import):
    script = write_script(
        tmp_path,
        f"""
        import unisono
        if {closes_after_import}:
            unisono.Group
            os.closerange(0, 3)
        group = unisono.Group(sys.argv[1], rank=int(os.environ["RANK"]), size=2)
        group.barrier()
        assert all(os.path.samestat(os.fstat(n), os.stat(os.devnull)) for n in range(3))
        group.close()
        """,
    )
    command = [sys.executable, script, (tmp_path / "store").as_uri()]
    redirection = "" if closes_after_import else "<&- >&- 2>&-"
    for rank in [start_redirected(redirection, *command, env={"RANK": r}) for r in range(2)]:
        wait_for_exit(rank)
