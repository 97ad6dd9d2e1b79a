import json

import torch

from support import UNISONO, run_command


def test_healthy_host_reports_no_problems():
    report = json.loads(run_command(UNISONO, "doctor", "--json").stdout)
    assert report["problems"] == []
    assert report["launcher"]["name"] == "none"
    assert report["torch"]["version"] == torch.__version__
    assert report["torch"]["backends"]["unisono"] and "unisono" in report["torch"]["chosen"]
    assert [(t["transport"], t["passed"]) for t in report["self_test"]] == [
        ("shm", True),
        ("tcp", True),
    ]
    assert any(entry["address"].startswith("127.0.0.1/") for entry in report["interfaces"])


def test_each_rank_pair_is_printed_once_under_a_launcher():
    output = run_command(UNISONO, "run", "-n", 3, UNISONO, "doctor").stdout
    pairs = [line.split()[1:3] for line in output.splitlines() if line.startswith("Pair")]
    assert pairs == [["0-1", "shm:"], ["0-2", "shm:"], ["1-2", "shm:"]]
    assert output.count("No problems found.") == 1


def test_each_problem_is_reported_with_a_fix(network):
    host = network.add_host("small-shm")
    host.run_shell("mount -t tmpfs -o size=1m shm /dev/shm")
    output = host.run(UNISONO, "doctor", env={"RANK": 5, "WORLD_SIZE": 2}, status=1).stdout
    assert output.count("Problem:") == output.count("Fix:") == 2
    assert "--shm-size" in output and "RANK is '5'" in output
