"""`unisono run --hosts`, through a real sshd."""

import ast
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import unisono
from network import SYN
from ssh import ALIASES, create_ssh_host_pair
from support import (
    TIMEOUT_SECONDS,
    UNISONO,
    get_sorted_lines,
    run_command,
    wait_for_exit,
    wait_until,
    write_script,
)

RUN = [UNISONO, "run", "--hosts", "node-a,node-b"]  # On node-a, only node-b needs ssh.
RUN_REMOTELY = [UNISONO, "run", "--hosts", ",".join(ALIASES)]


@pytest.fixture
def hosts(network, tmp_path):
    return create_ssh_host_pair(network, tmp_path)


def in_directory(directory):
    return ["env", "-C", directory]


def start_sleeping_ranks(host, *command):
    """Returns the launcher and the pids of its two ranks, in rank order."""
    job = host.start(*command, "sh", "-c", "echo $RANK $$; exec sleep 600")
    lines = sorted(job.stdout.readline().split() for _ in range(2))
    return job, [int(pid) for _, pid in lines]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def get_parent_pid(pid):
    return int(Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[1])


@pytest.mark.parametrize("command", [RUN, RUN_REMOTELY], ids=["one-remote", "both-remote"])
def test_ranks_communicate_and_get_the_arguments_variables_and_directory(hosts, tmp_path, command):
    directory = tmp_path / "it's a $DIRECTORY"
    directory.mkdir()
    write_script(
        directory,
        """
        import glob, socket, numpy, unisono
        group = unisono.Group()
        total = numpy.array([group.rank + 1])
        group.all_reduce(total)
        token = os.environ["UNISONO_TOKEN"].encode()
        for path in glob.glob("/proc/*/cmdline"):
            try:
                assert token not in open(path, "rb").read()
            except OSError:
                pass
        variables = [os.environ.get(name) for name in ("COPIED", "SET", "UNISONO_STREAMS")]
        print_line(ascii([group.rank, socket.gethostname(), int(total[0]), os.getcwd(), sys.prefix,
                          os.environ["MASTER_ADDR"], variables, sys.argv[1:], sys.stdin.read()]))
        print(token.decode(), os.environ.get("OMITTED"), file=sys.stderr)
        """,
        "my script.py",
    )
    arguments = ["two words", 'a "b" \\', "it's", "", "$HOME;*`id`", "naïve 数\n", "--hosts"]
    flags = ["-n", 2, "--env", "COPIED", "--env", "SET=a=$b c", "--summary"]
    job = hosts[0].start(
        *(*in_directory(directory), *command, *flags, "my script.py", *arguments),
        env={"COPIED": "'x'", "OMITTED": "local", "UNISONO_STREAMS": 2},
        stdin=subprocess.PIPE,
    )
    text = "input\n" * 100_000
    result = wait_for_exit(job, input=text)
    common = [10, str(directory), sys.prefix, "10.77.0.1", ["'x'", "a=$b c", "2"], arguments]
    assert [*map(ast.literal_eval, get_sorted_lines(result))] == [
        [rank, f"node-{'aabb'[rank]}", *common, text if rank == 0 else ""] for rank in range(4)
    ]
    *lines, summary = result.stderr.splitlines()
    assert summary.startswith("unisono: 4 ranks over shm+tcp, 1 call each.")
    tokens, omitted_values = zip(*map(str.split, lines), strict=True)
    assert len(set(tokens)) == 1 and len(tokens[0]) == 64
    assert omitted_values.count("None") == (2 if command == RUN else 4)
    assert not list(tmp_path.glob("*/.unisono"))


def test_host_file_gives_the_rank_counts_and_each_job_has_a_new_secret(hosts, tmp_path):
    host_file = tmp_path / "hosts"
    host_file.write_bytes(b"# The cluster\r\ntester@node-b slots=2 port=22\r\n\r\nnode-a:1\r\n")
    command = [UNISONO, "run", "--hostfile", host_file, "--prefix", "sh", "-c"]
    result = hosts[0].run(*command, "hostname")
    assert get_sorted_lines(result) == ["[0] node-b", "[1] node-b", "[2] node-a"]
    tokens = [hosts[0].run(*command, "echo $UNISONO_TOKEN").stdout.split()[1] for _ in range(2)]
    assert tokens[0] != tokens[1]


def test_paths_in_the_home_directory_are_found_in_another_home(hosts, tmp_path):
    for host in hosts:
        (tmp_path / host.name / "project").mkdir()
        shutil.copy(UNISONO, tmp_path / host.name / "tool")
    home = tmp_path / "node-a"
    hosts[1].run("mount", "-t", "tmpfs", "empty", home)
    command = [*in_directory(home / "project"), home / "tool", *RUN[1:], "pwd"]
    result = hosts[0].run(*command, env={"HOME": home})
    assert get_sorted_lines(result) == [str(tmp_path / host.name / "project") for host in hosts]


def test_first_failure_is_reported_once_after_all_output(hosts):
    script = (
        "[ $RANK = 3 ] || exec sleep 600; seq 50000; echo dying >&2;"
        "exit $((6 + TORCHELASTIC_RESTART_COUNT))"
    )
    result = hosts[0].run(*RUN, "-n", 2, "--max-restarts", 1, "sh", "-c", script, status=7)
    assert result.stdout == "".join(f"{number}\n" for number in range(1, 50_001)) * 2
    lines = result.stderr.splitlines()
    assert re.fullmatch(r"unisono: rank 3 \(pid \d+ on node-b\) failed first.* code 7\.", lines[-1])
    counts = [result.stderr.count(text) for text in ("dying", "failed first", "restart 1 of 1")]
    assert counts == [2, 2, 1]


@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_all_hosts_end_with_the_first_launcher(hosts, name):
    job, pids = start_sleeping_ranks(hosts[0], *RUN)
    job.send_signal(signal.Signals[name])
    result = wait_for_exit(job, 130 if name == "SIGINT" else -signal.SIGKILL)
    if name == "SIGKILL":
        wait_until(lambda: not any(map(is_running, pids)))
    assert not any(map(is_running, pids)) and result.stderr == ""


def test_hosts_end_when_the_first_launcher_is_silent(hosts):
    job, pids = start_sleeping_ranks(hosts[0], *RUN_REMOTELY, "--node-timeout", 3)
    job.send_signal(signal.SIGSTOP)  # Its connections stay open, as if its host had lost power.
    wait_until(lambda: not any(map(is_running, pids)))


def test_lost_launcher_is_named_and_ends_the_job(hosts):
    job, pids = start_sleeping_ranks(hosts[0], *RUN, "--node-timeout", 600)
    os.kill(get_parent_pid(pids[1]), signal.SIGKILL)
    assert "lost the launcher on node-b" in wait_for_exit(job, 1).stderr
    wait_until(lambda: not any(map(is_running, pids)))


def read_until(stream, text):
    while text not in (line := stream.readline()):
        assert line


@pytest.mark.parametrize(
    ("rule", "message"),
    [("drop", "continues with 1 of 2 ranks"), ("tcp dport 22 drop", "lost the launcher on node-b")],
    ids=["all-ports", "ssh-port"],
)
def test_job_with_min_ranks_survives_an_unreachable_host(hosts, rule, message):
    flags = ["--min-ranks", 1, "--node-timeout", 3]
    script = "echo $RANK $$; [ $RANK = 0 ] && read go || exec sleep 600"
    job = hosts[0].start(*RUN, *flags, "sh", "-c", script, stdin=subprocess.PIPE)
    pids = [int(pid) for _, pid in sorted(job.stdout.readline().split() for _ in range(2))]
    hosts[1].add_firewall_rule(rule)  # Its own packets still reach node-a.
    wait_until(lambda: not is_running(pids[1]))
    read_until(job.stderr, message)
    assert is_running(pids[0])
    wait_for_exit(job, input="\n")


def test_job_with_min_ranks_survives_a_host_that_is_cut_off_from_the_store(hosts, tmp_path):
    (tmp_path / "hosts").write_text("node-a:2\nnode-b:1\n")
    command = [UNISONO, "run", "--hostfile", tmp_path / "hosts", "--min-ranks", 2]
    script = "echo; case $RANK in 0) read go;; 2) exec sleep 600;; esac"
    job = hosts[0].start(*command, "--node-timeout", 3, "sh", "-c", script, stdin=subprocess.PIPE)
    assert [job.stdout.readline() for _ in range(3)] == ["\n"] * 3
    hosts[1].add_firewall_rule("tcp dport != 22 drop")
    read_until(job.stderr, "node-b has left the job: node 0 is unreachable")
    wait_for_exit(job, input="\n")


def test_host_that_cannot_start_is_named_before_any_rank_runs(hosts, tmp_path):
    a, b = hosts
    directory = tmp_path / "project"
    directory.mkdir()
    script = write_script(directory, "print('started')")

    def get_error(*arguments, prefix=()):
        result = a.run(*prefix, *RUN, "--join-timeout", TIMEOUT_SECONDS, *arguments, status=1)
        assert result.stdout == ""
        return result.stderr.splitlines()[-1].removeprefix("unisono: node-b: ")

    def get_error_with_tool(shell_script):
        tool = tmp_path / "tool"
        tool.write_text(f"#!/bin/sh\n{shell_script}\n")
        tool.chmod(0o755)
        return get_error("--remote-unisono", tool, script)

    assert get_error("--remote-unisono", "absent", script).startswith("Unisono is not installed")
    error = get_error_with_tool("echo banner; echo unisono agent 0.0.1; exec cat >/dev/null")
    assert error.startswith(f"it has Unisono 0.0.1, but this host has {unisono.__version__}")
    assert get_error_with_tool("exit 2").startswith("its `unisono` exited with code 2")
    lone_tool = shutil.copy(UNISONO, tmp_path / "lone-tool")
    error = get_error("--remote-unisono", lone_tool, "--env", "PATH=/absent", script)
    assert error.endswith("Python (python3) is not installed") and error.startswith("cannot run")
    assert "`ssh node-b true`" in get_error("--ssh", "ssh -o 'Port 23'", script)

    (directory / "inner").mkdir()
    b.run("mount", "-t", "tmpfs", "empty", directory)
    assert get_error(script) == f"cannot run {script}: there is no such file"
    error = get_error("true", prefix=in_directory(directory / "inner"))
    assert error.startswith(f"cannot enter the working directory {directory / 'inner'}")


def test_blocked_store_port_is_explained_and_a_port_range_avoids_it(hosts):
    hosts[0].add_firewall_rule(f"{SYN} tcp dport != 20000-20009 drop")  # No ephemeral port.
    error = hosts[0].run(*RUN, "--join-timeout", 6, "true", status=1).stderr
    assert "UNISONO_PORTS" in error
    hosts[0].run(*RUN, "true", env={"UNISONO_PORTS": "20000-20009"})


def test_slow_reader_loses_no_output_and_causes_no_timeout(hosts):
    script = "yes $RANK$(printf %0998d 0) | head -n 8000"
    job = hosts[0].start(*RUN, "--node-timeout", 3, "sh", "-c", script)
    time.sleep(6)
    lines = get_sorted_lines(wait_for_exit(job))
    assert lines == [f"{rank}{'0' * 998}" for rank in range(2) for _ in range(8000)]


def test_closed_stdout_ends_all_hosts(hosts):
    job = hosts[0].start(*RUN, "yes", "y" * 1000)
    assert job.stdout.readline() == "y" * 1000 + "\n"
    job.stdout.close()
    assert "output was lost" in job.stderr.read() and job.wait(TIMEOUT_SECONDS) == 1


@pytest.mark.parametrize(
    ("text", "expected_counts"),
    [
        ("127.0.0.1 slots=2\n127.0.0.2 slots=1 max_slots=4\n", [2, 1]),
        ("\ufeff# MPICH\r\n127.0.0.1:2 # two\r\n\r\n 127.0.0.2:3", [2, 3]),
        ("127.0.0.1\n127.0.0.2\n127.0.0.1\n", [2, 1]),
        ("127.0.0.1\tslots = 3 // three\n[::1]:2\n127.0.0.2 max-slots=2\n", [3, 2, 2]),
    ],
)
def test_host_file_formats(network, tmp_path, text, expected_counts):
    (tmp_path / "hosts").write_bytes(text.encode())
    command = [UNISONO, "run", "--hostfile", tmp_path / "hosts", "sh", "-c", "echo $GROUP_RANK"]
    nodes = network.add_host("alone").run(*command).stdout.split()
    assert sorted(map(int, nodes)) == [n for n, c in enumerate(expected_counts) for _ in range(c)]


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (b"localhost\nlocalhost slots=x\n", [], "line 2: slots is 'x'"),
        (b"localhost 4\n", [], '"4" is not one of slots=N'),
        (b"localhost:2 slots=3\n", [], "two slot counts"),
        (b"-V\n", [], '"-V" is not a valid host name'),
        (b"# localhost\n", [], "lists no host"),
        ("localhost\n".encode("utf-16"), [], "is not UTF-8"),
        (b"localhost slots=2\n", ["-n", 4], "but localhost has 2 slots"),
        (b"localhost\n", ["--nnodes", 2], "--nnodes cannot be combined with --hosts"),
        (b"localhost\n", ["--env", "UNISONO_TESTS_UNSET"], "a variable that is set"),
    ],
)
def test_invalid_host_file_is_rejected(tmp_path, data, flags, message):
    (tmp_path / "hosts").write_bytes(data)
    command = [UNISONO, "run", "--hostfile", tmp_path / "hosts", "--ssh", "false", *flags, "true"]
    assert message in run_command(*command, status=2).stderr
