"""Output forwarding in `unisono run`, and the tool's help and error messages."""

import os
import select
import subprocess

import pytest

import unisono
from support import (
    TIMEOUT_SECONDS,
    UNISONO,
    get_sorted_lines,
    posix_only,
    run_command,
    start_process,
    wait_for_exit,
    write_script,
)


def test_lines_written_in_fragments_are_not_interleaved(tmp_path):
    script = write_script(
        tmp_path,
        """
        import unisono
        group = unisono.Group()
        for fragment in (b"%d" % group.rank * 100_000, b"-", b"\\r", b"\\n", b"no end"):
            os.write(2, fragment)
            group.barrier()
        """,
    )
    output_lines = sorted(run_command(UNISONO, "run", "-n", 3, script).stderr.splitlines())
    assert output_lines == [str(rank) * 100_000 + "-" for rank in range(3)] + ["no end"] * 3


def test_lines_can_be_prefixed_and_saved(tmp_path):
    script = write_script(tmp_path, "print('a\\nb', os.environ['RANK']); sys.stderr.write('e')")
    result = run_command(
        UNISONO, "run", "-n", 2, "--prefix", "--log-dir", tmp_path / "x" / "y", script
    )
    assert get_sorted_lines(result) == ["[0] a", "[0] b 0", "[1] a", "[1] b 1"]
    assert sorted(result.stderr.splitlines()) == ["[0] e", "[1] e"]
    for rank in range(2):
        log_text = (tmp_path / "x" / "y" / f"rank-{rank}.log").read_text()
        assert "e" in log_text and log_text.replace("e", "") == f"a\nb {rank}\n"


def test_rank_output_precedes_the_failure_report(tmp_path):
    script = write_script(tmp_path, "sys.stderr.write('dying'); sys.exit(3)")
    error = run_command(UNISONO, "run", "--prefix", script, status=3).stderr
    assert error.startswith("[0] dying\nunisono: rank 0") and "\x1b" not in error


def test_closed_stdout_pipe_propagates_to_the_ranks(tmp_path):
    job = start_process(
        UNISONO, "run", "-n", 2, write_script(tmp_path, "while True: print_line('y')")
    )
    assert job.stdout.readline() == "y\n"
    job.stdout.close()
    assert "failed first" in job.stderr.read() and job.wait(TIMEOUT_SECONDS) == 1


@posix_only
def test_orphaned_descendant_does_not_block_job_exit():
    read_end, write_end = os.pipe()
    command = ["sh", "-c", "exec 3<&0; cat <&3 & echo up > /dev/stdout"]
    job = start_process(UNISONO, "run", "-n", 2, *command, stdin=read_end)
    assert wait_for_exit(job).stdout == "up\nup\n"
    os.close(read_end)
    os.close(write_end)


class Terminal:
    def __init__(self, *arguments, **variables):
        self._controller, terminal = os.openpty()
        inherited = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
        self.job = subprocess.Popen(
            [UNISONO, *map(str, arguments)],
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
            env={**inherited, "TERM": "xterm", **variables},
        )
        os.close(terminal)
        self.output = ""

    def expect_output(self, text):
        while text not in self.output:
            assert select.select([self._controller], [], [], TIMEOUT_SECONDS)[0], self.output
            self.output += os.read(self._controller, 4096).decode()

    def send_line(self, line):
        os.write(self._controller, f"{line}\n".encode())


@posix_only
@pytest.mark.parametrize(
    ("flags", "is_terminal"), [([], True), (["--prefix"], False), (["--hosts", "localhost"], False)]
)
def test_rank_zero_supports_pdb_and_progress_bars(tmp_path, flags, is_terminal):
    script = write_script(
        tmp_path,
        """
        if os.environ["RANK"] == "0":
            sys.stderr.write("\\r10%")
            input()
            breakpoint()
            pass
        """,
    )
    terminal = Terminal("run", "-n", 2, *flags, script)
    terminal.expect_output("10%")
    terminal.send_line("")
    terminal.expect_output("(Pdb) ")
    terminal.send_line("p 6 * 7, os.isatty(1)")
    terminal.expect_output(f"(42, {is_terminal})")
    terminal.send_line("continue")
    assert terminal.job.wait(TIMEOUT_SECONDS) == 0


@posix_only
@pytest.mark.parametrize(("variables", "is_coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_error_is_red_on_a_terminal(variables, is_coloured):
    terminal = Terminal("fly", **variables)
    terminal.expect_output("lists them")
    assert (
        terminal.job.wait(TIMEOUT_SECONDS) == 2 and ("\x1b[31m" in terminal.output) == is_coloured
    )


@pytest.mark.parametrize(
    ("arguments", "suggestion"),
    [
        (["rnu"], "run"),
        (["--verison"], "--version"),
        (["run", "--max-restrats=2", "x"], "--max-restarts"),
        (["run", "--nprocs-per-node", "2", "x"], "--nproc-per-node"),
        (["bench", "--size", "4K"], "--sizes"),
        (["doctor", "--jsno"], "--json"),
        (["doctor", "--everything"], None),
    ],
)
def test_mistyped_argument_gets_a_suggestion(arguments, suggestion):
    error = run_command(UNISONO, *arguments, status=2).stderr
    assert f"Did you mean '{suggestion}'?" in error if suggestion else "Did you mean" not in error


@pytest.mark.parametrize("command", ["run", "bench", "doctor", "status"])
def test_help_has_examples(command):
    text = run_command(UNISONO, command, "--help").stdout
    assert "\n  unisono " in text and text == run_command(UNISONO, "help", command).stdout
    assert f"\n  {command} " in run_command(UNISONO, "--help").stdout


def test_tool_and_package_versions_match():
    assert run_command(UNISONO, "--version").stdout == f"unisono {unisono.__version__}\n"
