"""torchrun's command line under `unisono run`. test_elastic.py has `--nnodes MIN:MAX`."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed.run import get_args_parser

from support import (
    UNISONO,
    get_sorted_lines,
    posix_only,
    run_command,
    start_process,
    wait_for_exit,
    write_script,
)

# For the options that have no usable default.
SAMPLE_VALUES = {
    "duplicate_stderr_filters": "a,b",
    "duplicate_stdout_filters": "a,b",
    "exit_barrier_timeout": "1.5",
    "local_addr": "127.0.0.1",
    "log_dir": "logs",
    "logs_specs": "default",
    "master_port": "29500",
    "numa_binding": "node",
    "shutdown_timeout": "3",
}
PRINT_STREAMS = """
    for name in ("stdout", "stderr"):
        for word in ("apple", "pear,plum"):
            print(name, word, os.environ["RANK"], file=getattr(sys, name), flush=True)
"""


def test_each_option_of_the_installed_torchrun_is_accepted(tmp_path):
    write_script(tmp_path, "print_line('ran')")
    actions = [action for action in get_args_parser()._actions if action.option_strings]
    assert len(actions) > 20
    for action in actions:
        if action.dest in ("help", "print_completion"):
            continue
        if action.dest == "numa_binding" and sys.platform != "linux":
            continue
        value = SAMPLE_VALUES.get(action.dest, action.default)
        assert value is not None, f"add a sample value for {action.option_strings[0]}"
        programs = {"module": ["script"], "no_python": [sys.executable, "script.py"]}
        flags = [[name] if action.nargs == 0 else [name, value] for name in action.option_strings]
        flags += [[f"{name}={value}"] for name in action.option_strings if action.nargs != 0]
        command = [
            *(word for flag in flags for word in flag),
            *programs.get(action.dest, ["script.py"]),
        ]
        variables = {"CUDA_VISIBLE_DEVICES": "-1"}
        result = run_command(UNISONO, "run", *command, cwd=tmp_path, env=variables)
        assert result.stdout == "ran\n", command


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--rdzv-backend etcd", "use c10d"),
        ("--rdzv_conf store_type=file", "use a HOST:PORT"),
        ("--logs-specs custom", "use --log-dir"),
        ("--event-log-handler console", "use its messages on stderr"),
        ("--print-completion zsh", "use `unisono run --help`"),
        ("--signals-to-handle SIGKILL", "use SIGTERM, SIGINT"),
        ("--nnodes 1:2 --min-ranks 1", "use --max-restarts"),
        ("--nnodes 3:2", "MIN:MAX"),
        ("--tee 4", "from 0 to 3"),
        ("--redirects 0:1,2", "such as 0:1,1:3"),
        ("--local-ranks-filter first", "such as 0,1"),
        ("--rdzv-conf timeout", "KEY=VALUE"),
        ("--rdzv 1", "there is no option '--rdzv'"),
    ],
)
def test_option_that_cannot_be_honored_says_what_to_use(flags, advice):
    assert advice in run_command(UNISONO, "run", *flags.split(), "x", status=2).stderr


def test_abbreviations_macros_and_variables_work_as_in_torchrun(tmp_path):
    script = write_script(
        tmp_path,
        """
        import unisono
        names = "RANK LOCAL_RANK CUDA_VISIBLE_DEVICES ROLE_NAME TORCHELASTIC_RUN_ID".split()
        print_line(*(os.environ[name] for name in names), *sys.argv[1:], unisono.Group().size)
        """,
        name="without-extension",
    )
    flags = ["--nnode=1", "--nproc", 3, "--nproc", 2, "--rdzv_id=job7", "--virtual-local-rank"]
    variables = {"PET_ROLE": "trainer", "CUDA_VISIBLE_DEVICES": "4,6"}
    result = run_command(UNISONO, "run", *flags, script, "--n=${local_rank}", env=variables)
    assert get_sorted_lines(result) == ["0 0 4 trainer job7 --n=0 2", "1 0 6 trainer job7 --n=1 2"]


def _collect_output(launcher, directory, flags):
    """Returns the console's lines, and the lines of each log file that is not empty."""
    directory.mkdir()
    script = write_script(directory, PRINT_STREAMS)
    flags = ["--standalone", "--nproc-per-node=3", "--log-dir", directory / "logs", *flags]
    result = run_command(*launcher, *flags, script, env={"OMP_NUM_THREADS": 1})
    console = [
        sorted(line for line in text.splitlines() if re.search("apple|pear", line))
        for text in (result.stdout, result.stderr)
    ]
    (run_directory,) = (directory / "logs").iterdir()
    files = {path: sorted(path.read_text().splitlines()) for path in run_directory.rglob("*.log")}
    return console, {path.relative_to(run_directory): v for path, v in files.items() if v}


@posix_only
def test_log_options_give_the_same_console_and_files_as_torchrun(tmp_path):
    flags = ["--tee", "0:3,1:1,2:2", "-r", "1:2,2:1", "--local_ranks_filter=0,1", "--role", "w"]
    flags += ["--duplicate-stdout-filters", "r,,p,absent", "--duplicate-stderr-filters=apple"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    console, files = _collect_output([UNISONO, "run"], tmp_path / "unisono", flags)
    assert "[w1]:stdout apple 1" in console[0] and len(files) == 8
    assert (console, files) == _collect_output(torchrun, tmp_path / "torchrun", flags)


def test_each_attempt_has_its_own_logs_in_a_reported_directory(tmp_path):
    script = write_script(tmp_path, "print('a'); sys.exit(1)")
    flags = ["-t", 1, "--log-line-prefix-template", "${rank}/$local_rank> ", "--max-restarts", 1]
    variables = {"TMPDIR": tmp_path, "TMP": tmp_path}
    result = run_command(UNISONO, "run", *flags, script, status=1, env=variables)
    assert result.stdout == "0/0> a\n" * 2
    directory = Path(re.search(r"the logs of \S+ are in (.*)", result.stderr)[1])
    for attempt in range(2):
        assert (directory / f"attempt_{attempt}/0/stdout.log").read_text() == "a\n"


@posix_only
def test_extra_signal_is_forwarded_and_the_shutdown_timeout_applies(tmp_path):
    script = write_script(
        tmp_path,
        """
        import signal
        signal.signal(signal.SIGUSR1, lambda *_: print_line("signaled"))
        print_line("up")
        input()
        time.sleep(6)
        print_line("outlived the default timeout")
        """,
    )
    flags = ["--signals-to-handle", "SIGTERM,SIGUSR1", "--shutdown-timeout", 600]
    job = start_process(UNISONO, "run", *flags, script, stdin=subprocess.PIPE)
    assert job.stdout.readline() == "up\n"
    job.send_signal(signal.SIGUSR1)
    assert job.stdout.readline() == "signaled\n"
    result = wait_for_exit(job, 128 + signal.SIGUSR1, input="\n")
    assert result.stdout == "outlived the default timeout\n"
