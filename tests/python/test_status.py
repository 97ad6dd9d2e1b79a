"""Job diagnostics: `unisono status` and UNISONO_TRACE."""

import itertools
import json
import os
import signal
import socket
import sys

import pytest

import support
from support import UNISONO, each_transport, linux_only, posix_only, wait_until

BLOCKED_SCRIPT = """
import torch, torch.distributed as dist, unisono.torch
rank = unisono.torch.init().rank
dist.all_reduce(torch.ones(5))
print_line(rank, os.getpid())
if rank == 0:
    dist.barrier()
elif rank == 1:
    dist.recv(torch.ones(2), dist.get_world_size() - 1, tag=7)
time.sleep(600)
"""


@pytest.fixture(autouse=True)
def isolate_temporary_directory(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    for name in ("TMPDIR", "TMP"):
        monkeypatch.setenv(name, str(tmp_path / "tmp"))


@pytest.fixture
def start_blocked_job(tmp_path):
    jobs = []

    def start_job(**env):
        script = support.write_script(tmp_path, BLOCKED_SCRIPT)
        jobs.append(support.start_process(UNISONO, "run", "-n", 3, script, env=env))
        pids = dict(map(int, jobs[-1].stdout.readline().split()) for _ in range(3))
        wait_until(lambda: _get_awaited_ranks(_query_jobs()[0]) == [[1, 2], [2], None])
        return pids

    yield start_job
    for job in jobs:
        job.kill()
        job.communicate()


def _query_jobs(run_command=support.run_command):
    return json.loads(run_command(UNISONO, "status", "--json").stdout)["jobs"]


def _get_awaited_ranks(job):
    return [r["pending"][0]["waiting_for"] if r.get("pending") else None for r in job["ranks"]]


@each_transport
def test_status_shows_the_ranks_that_each_rank_waits_for(start_blocked_job, transport):
    assert support.run_command(UNISONO, "status").stdout.startswith("No job of yours")
    pids = start_blocked_job(UNISONO_TRANSPORT="tcp" if transport == "tcp" else "auto")
    (job,) = _query_jobs()
    assert job["held_up_by"] == [2]
    for index, rank in enumerate(job["ranks"]):
        assert (rank["pid"], rank["host"]) == (pids[index], socket.gethostname())
        assert [call["call"] for call in rank["recent"]] == ["all_reduce #1 (5 x float32, sum)"]
    wait_until(lambda: _query_jobs()[0]["ranks"][0]["pending"][0]["seconds"] > 0.5)

    watcher = support.start_process(UNISONO, "status", "--watch")
    text = "".join(watcher.stdout.readline() for _ in range(14))
    watcher.kill()
    watcher.communicate()
    for part in (
        "barrier #2 for ",
        "(8 bytes from rank 2, tag 7)",
        "no call for",
        "Blocked by rank 2.",
    ):
        assert text.count(part) == 2, text


@posix_only
def test_status_detects_a_stopped_rank_and_cleans_up_after_killed_ranks(
    start_blocked_job, tmp_path
):
    pids = start_blocked_job(UNISONO_ENCRYPT=1)
    os.kill(pids[2], signal.SIGSTOP)
    wait_until(
        lambda: [r["state"] for r in _query_jobs()[0]["ranks"]] == ["waiting"] * 2 + ["silent"]
    )
    (registry,) = (tmp_path / "tmp").glob("unisono-*running")
    labels = {path.stem for path in registry.iterdir()}
    assert len(labels) == 3 and all(path.stat().st_mode & 0o77 == 0 for path in registry.iterdir())
    for pid in pids.values():
        os.kill(pid, signal.SIGKILL)
    assert not any(os.path.exists(f"/dev/shm/unisono-{label}") for label in labels)
    wait_until(lambda: _query_jobs() == [] and not any(registry.iterdir()))


@linux_only
def test_status_includes_ranks_on_other_hosts(network, tmp_path):
    hosts = network.create_host_pair()
    script = support.write_script(tmp_path, BLOCKED_SCRIPT.replace("rank == 1", "False"))
    common = {"WORLD_SIZE": 2, "MASTER_ADDR": "10.77.0.1", "MASTER_PORT": 29500}
    (tmp_path / "other").mkdir()
    hosts[0].start(sys.executable, script, env={**common, "RANK": 0})
    remote_rank = hosts[1].start(
        sys.executable, script, env={**common, "RANK": 1, "TMPDIR": tmp_path / "other"}
    )
    remote_rank.stdout.readline()
    wait_until(lambda: [job["held_up_by"] for job in _query_jobs(hosts[0].run)] == [[1]])
    ranks = _query_jobs(hosts[0].run)[0]["ranks"]
    assert [(r["host"], r["state"]) for r in ranks] == [
        ("node-a", "waiting"),
        ("node-b", "outside"),
    ]


TRACED_SCRIPT = """
import torch, torch.distributed as dist, unisono.torch
rank = unisono.torch.init().rank
for _ in range(5000):
    dist.all_reduce(torch.ones(3))
dist.barrier(dist.new_group())
(dist.send if rank == 0 else dist.recv)(torch.ones(2), 1 - rank)
"""


def test_trace_records_every_call_of_every_rank(tmp_path):
    directory = tmp_path / "new directory" / "tråce"
    script = support.write_script(tmp_path, TRACED_SCRIPT)
    support.run_command(UNISONO, "run", "-n", 2, script, env={"UNISONO_TRACE": directory})
    (file,) = directory.iterdir()
    events = json.loads(file.read_text())
    for pid in (1, 2):
        rank_events = [event for event in events if event["pid"] == pid]
        assert rank_events[0]["args"]["name"].startswith(f"rank {pid - 1} (pid ")
        spans = [event for event in rank_events if event["ph"] == "X"]
        assert [span["name"] for span in spans] == ["all_reduce"] * 5000 + ["barrier"]
        assert spans[-1]["tid"] != spans[0]["tid"]
        assert all(a["ts"] <= b["ts"] and a["dur"] >= 0 for a, b in itertools.pairwise(spans))
        assert [event["ph"] for event in rank_events[-2:]] == ["b", "e"]

    result = support.run_command(sys.executable, script, env={"UNISONO_TRACE": script}, status=1)
    assert "UNISONO_TRACE is '" in result.stderr
