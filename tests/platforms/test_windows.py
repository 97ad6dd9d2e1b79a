"""The Windows build of the tool, under Wine. Run by `dev.py platforms`."""

import csv
import json
import os
import select
import signal
import socket
from pathlib import Path

import pytest

from support import TIMEOUT_SECONDS, run_command, start_process, wait_for_exit, wait_until

TOOL = Path(os.environ["UNISONO_WINDOWS_BIN"], "unisono.exe")
TESTS = "Z:" + str(TOOL.with_name("unisono_tests.exe")).replace("/", "\\")
OPERATIONS = "all_reduce,broadcast,all_gather,reduce_scatter,all_to_all,send_receive"


@pytest.mark.parametrize(("setting", "transport"), [("auto", "shm"), ("tcp", "tcp")])
def test_bench_runs_each_operation_and_size(setting, transport):
    arguments = ["-n", 3, "--ops", OPERATIONS, "--sizes", "64,3M", "--seconds", 0, "--csv"]
    result = run_command("wine", TOOL, "bench", *arguments, env={"UNISONO_TRANSPORT": setting})
    rows = list(csv.DictReader(result.stdout.splitlines()))
    assert [row["transport"] for row in rows] == [transport] * 12


def test_doctor_measures_each_pair():
    tool = TESTS.replace("unisono_tests", "unisono")
    report = json.loads(run_command("wine", TOOL, "run", "-n", 2, tool, "doctor", "--json").stdout)
    assert [test["transport"] for test in report["self_test"] if test["passed"]] == ["shm", "tcp"]
    assert [pair["route"] for pair in report["pairs"]] == ["shm"]


@pytest.mark.parametrize("method", ["drive", "backslashes", "tcp", "ms-mpi"])
def test_ranks_rendezvous_without_unisono_run(tmp_path, method):
    (tmp_path / "my store").mkdir()
    path = f"z:{tmp_path}/my store/f"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    variables = {
        "drive": {"UNISONO_STORE": f"file:///{path}"},
        "backslashes": {"UNISONO_STORE": "file://" + path.replace("/", "\\")},
        "tcp": {"UNISONO_STORE": f"tcp://localhost:{port}", "UNISONO_ENCRYPT": 1},
        "ms-mpi": {"PMI_KVS": os.urandom(8).hex(), "MSMPI_LOCAL_ONLY": 1},
    }[method]
    argv = ["wine", TOOL, "bench", "--ops", "all_reduce", "--sizes", "1M", "--seconds", 0, "--csv"]
    common = {**variables, "PMI_SIZE": 2, "UNISONO_TRANSPORT": "tcp"}
    ranks = [start_process(*argv, env={**common, "PMI_RANK": rank}) for rank in (1, 0)]
    assert ",2,tcp," in "".join(wait_for_exit(process).stdout for process in ranks)


def test_waiting_rank_logs_to_a_stderr_pipe(tmp_path):
    variables = {"UNISONO_STORE": f"file:///z:{tmp_path}/f", "PMI_SIZE": 2, "PMI_RANK": 1}
    rank = start_process("wine", TOOL, "bench", env=variables)
    try:
        assert select.select([rank.stderr], [], [], TIMEOUT_SECONDS)[0]
        assert "has waited 20 s for rank 0" in rank.stderr.readline()
    finally:
        rank.kill()


def test_arguments_are_passed_unchanged():
    arguments = [
        "two words",
        'a "b" c',
        "back\\slash\\",
        'end \\"',
        "",
        "%PATH%&*",
        "naïve 数 🎵",
        "-n",
    ]
    result = run_command(
        "wine", TOOL, "run", "-n", 1, TESTS, "--echo", *arguments, env={"LC_ALL": "C.UTF-8"}
    )
    assert result.stdout == "".join(f"[{argument}]" for argument in arguments)


def test_rank_failure_stops_the_job_and_sets_the_exit_code():
    result = run_command("wine", TOOL, "run", "-n", 3, TESTS, "--scenario", "one_fails", status=7)
    assert "rank 1 (pid" in result.stderr and "Stopped 2" in result.stderr


def test_stopped_rank_gets_a_grace_period_and_keeps_its_output():
    result = run_command(
        "wine", TOOL, "run", "-n", 2, TESTS, "--scenario", "saves_checkpoint", status=7
    )
    assert result.stdout == "checkpoint saved\n" and "Stopped 1" in result.stderr


def test_job_restarts_and_output_is_forwarded():
    flags = ["-n", 3, "--max-restarts", 1]
    result = run_command("wine", TOOL, "run", *flags, TESTS, "--scenario", "one_fails", status=7)
    assert result.stderr.count("failed first") == 2 and "restart 1 of 1" in result.stderr
    result = run_command("wine", TOOL, "run", "-n", 2, "--prefix", TESTS, "--echo", "word")
    assert sorted(result.stdout.splitlines()) == ["[0] [word]", "[1] [word]"]


def _find_rank_pids(marker):
    pids = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            variables = (process / "environ").read_bytes()
            if marker.encode() in variables and (process / "comm").read_text().startswith(
                "unisono_t"
            ):
                pids.append(int(process.name))
        except OSError:
            continue
    return pids


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_ranks_terminate_with_the_launcher(name):
    marker = os.urandom(8).hex()
    job = start_process(
        "wine", TOOL, "run", "-n", 2, TESTS, "--scenario", "sleeps", env={"MARK": marker}
    )
    assert job.stdout.readline() == "ready\n"
    assert len(_find_rank_pids(marker)) == 2
    job.send_signal(signal.Signals[name])  # Wine turns SIGINT into Ctrl-C.
    wait_for_exit(job, 130 if name == "SIGINT" else -9)
    wait_until(lambda: not _find_rank_pids(marker))


def test_status_lists_a_job_and_its_trace_is_written(tmp_path):
    def get_recent_calls():
        jobs = json.loads(run_command("wine", TOOL, "status", "--json").stdout)["jobs"]
        return [
            [call["call"] for call in rank.get("recent", [])]
            for job in jobs
            for rank in job["ranks"]
        ]

    def count_traced_barriers():
        return "".join(file.read_text() for file in tmp_path.iterdir()).count('"barrier #1"')

    command = ["run", "-n", 2, TESTS, "--scenario", "sleeps"]
    job = start_process("wine", TOOL, *command, env={"UNISONO_TRACE": f"Z:{tmp_path}"})
    try:
        assert job.stdout.readline().strip() == "ready"
        wait_until(
            lambda: get_recent_calls() == [["barrier #1"]] * 2 and count_traced_barriers() == 2
        )
    finally:
        job.send_signal(signal.SIGINT)
        wait_for_exit(job, None)
