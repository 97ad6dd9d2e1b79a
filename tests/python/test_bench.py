"""`unisono bench`, and bench/run.py"""

import csv
import importlib
import json
import sys
from xml.etree import ElementTree

import pytest

from support import ROOT, UNISONO, linux_only, run_command

OPERATIONS = "all_reduce,broadcast,all_gather,reduce_scatter,all_to_all,reduce,gather,scatter"


def run_bench(*arguments, **options):
    output = run_command(UNISONO, "bench", "--csv", "--seconds", 0, *arguments, **options).stdout
    return list(csv.DictReader(output.splitlines()))


@pytest.mark.parametrize(("setting", "transport"), [("", "shm"), (" TCP\r", "tcp")])
def test_output_has_a_row_per_operation_and_size(setting, transport):
    arguments = ["-n", 2, "--ops", OPERATIONS + ",send_receive,exchange", "--sizes", "64,4K,1M"]
    rows = run_bench(*arguments, env={"UNISONO_TRANSPORT": setting})
    assert [(row["op"], row["bytes"]) for row in rows] == [
        (op, size) for op in arguments[3].split(",") for size in ("64", "4096", "1048576")
    ]
    for row in rows:
        assert (row["dtype"], row["ranks"], row["transport"]) == ("float32", "2", transport)
        assert float(row["median_us"]) > 0


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "bfloat16", "float64"])
def test_result_validation_passes_for_each_dtype_on_three_ranks(dtype):
    assert (
        len(run_bench("-n", 3, "--ops", OPERATIONS, "--sizes", "0,1,999", "--dtype", dtype)) == 24
    )


def test_operation_names_and_sizes_accept_alternative_spellings():
    rows = run_bench("-n", 1, "--ops", "AllReduce, All-Gather", "--sizes", "1.5k, 2 KiB")
    assert [(row["op"], row["bytes"]) for row in rows[1:3]] == [
        ("all_reduce", "2048"),
        ("all_gather", "1536"),
    ]


HARNESS = ROOT / "bench" / "run.py"


@pytest.fixture
def import_bench_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.syspath_prepend(ROOT / "bench")
    return importlib.import_module


def test_rounds_are_compared_pairwise_with_the_fastest_baseline(import_bench_module):
    baseline = import_bench_module("suites").SUITES["shared"].baselines[0]
    times = {"Open MPI": [9, 18, 9], "MPICH": [3, 6, 30]}
    comparison = import_bench_module("measure").compare_with_baseline(
        [1, 2, 1], times, baseline, "all_reduce", 2**20
    )
    assert (comparison.ratio, comparison.met) == (3, False)
    assert comparison.format_cells() == ["3.00x", "4x: **MISSED**"]


def test_sweep_detects_discontinuities_in_both_directions(import_bench_module):
    find_discontinuity = import_bench_module("sweep").detect_cliff
    assert find_discontinuity(100, 400, 1, 1) is None
    assert find_discontinuity(100, 400, 1, 6) is None
    assert find_discontinuity(100, 400, 1, 12) == "a byte costs 3.0x as much"
    assert find_discontinuity(100, 400, 3, 1) == "the smaller takes 3.0x as long"


@pytest.mark.parametrize(
    ("arguments", "message"), [(["mpj"], "unknown suite 'mpj'"), (["--sizes", "4Q"], "'4q' is not")]
)
def test_harness_names_an_invalid_argument(arguments, message):
    assert message in run_command(sys.executable, HARNESS, *arguments, status=2).stderr


def test_scaling_suite_has_a_row_for_each_workload(import_bench_module):
    output = run_command(sys.executable, ROOT / "bench" / "scaling.py", "--counts", 20).stdout
    names = [line.split("|")[1].strip() for line in output.splitlines()[2:]]
    assert names == list(import_bench_module("scaling").WORKLOADS)


@pytest.mark.long
@linux_only
def test_harness_runs_suites_and_writes_json_and_svg(tmp_path):
    files = ["--json", tmp_path / "bench.json", "--svg", tmp_path / "bench.svg"]
    flags = ["--ops", "all_reduce:int8", "--sizes", "64,1M", "--rounds", 1]
    output = run_command(sys.executable, HARNESS, "types", "sweep", *flags, *files).stdout
    assert "| all_reduce:int8:cold |" in output
    run_command(sys.executable, HARNESS, "torch", "--ops", "all_reduce", *flags[2:], *files)
    (table,) = json.loads(files[1].read_text())["tables"]
    assert [cell["versus"]["Gloo"]["target"] for cell in table["cells"]] == [30, 20]
    run_command(sys.executable, HARNESS, "--chart", *files)
    assert "1 MiB" in ElementTree.parse(files[3]).getroot().itertext()
