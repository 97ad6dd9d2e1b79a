"""torchrun's options and PET_ variables under `unisono run`."""

import os

import pytest

from support import UNISONO, get_sorted_lines, linux_only, run_command, write_script

FAKE_TORCH = """
    class Devices:
        def __init__(self, count):
            self.is_available = lambda: count > 0
            self.device_count = lambda: count
    print("a banner", end="")
    accelerator, cuda, xpu = (Devices(int(n)) for n in os.environ["DEVICE_COUNTS"].split())
"""


@pytest.fixture
def run_job(tmp_path):
    """Runs a job with a fake torch. Each rank prints one line."""
    write_script(tmp_path, FAKE_TORCH, name="torch.py")
    script = write_script(tmp_path, "print_line(os.environ.get('OMP_NUM_THREADS'))")

    def run_with_flags(*flags, status=0, **variables):
        variables = {"PYTHONPATH": tmp_path, "DEVICE_COUNTS": "0 0 0", **variables}
        return run_command(UNISONO, "run", *flags, script, env=variables, status=status)

    return run_with_flags


@pytest.mark.parametrize(("value", "rank_count"), [("auto", 5), ("gpu", 3), ("xpu", 4)])
def test_device_name_starts_one_rank_for_each_device(run_job, value, rank_count):
    for flags, variables in [(["-n", value], {}), ([], {"PET_NPROC_PER_NODE": value})]:
        assert run_job(*flags, DEVICE_COUNTS="5 3 4", **variables).stdout.count("\n") == rank_count


@pytest.mark.parametrize("value", ["auto", "cpu"])
def test_without_accelerators_each_core_gets_a_rank(run_job, monkeypatch, value):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    threads_per_rank = int(run_job("-n", 2).stdout.split()[0])
    rank_count = run_job("-n", value).stdout.count("\n")
    assert max(rank_count // 2, 1) == threads_per_rank


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "torch.cuda is not available"),
        ({"DEVICE_COUNTS": "invalid"}, "torch.cuda.device_count() failed"),
    ],
)
def test_missing_gpus_are_an_error(run_job, variables, message):
    assert message in run_job("-n", "gpu", status=2, **variables).stderr


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("PET_NPROC_PER_NODE", "many"),
        ("PET_NPROC_PER_NODE", "0"),
        ("PET_NNODES", "4:1"),
        ("PET_NODE_RANK", "first"),
        ("PET_NODE_RANK", "3"),
        ("PET_MASTER_PORT", "70000"),
        ("PET_MASTER_ADDR", "a b"),
        ("PET_RDZV_ENDPOINT", "localhost:port"),
        ("PET_MAX_RESTARTS", "-1"),
        ("PET_STANDALONE", "perhaps"),
    ],
)
def test_invalid_variable_is_named(run_job, name, value):
    assert f"{name} is " in run_job(status=2, **{name: value}).stderr


def test_option_overrides_its_variable(run_job):
    assert run_job("-n", 2, PET_NPROC_PER_NODE="many").stdout.count("\n") == 2


@pytest.mark.parametrize(
    "flags",
    [
        ["--master-addr", "127.0.0.1", "--master-port", 29501],
        ["--rdzv-backend=c10d", "--rdzv-endpoint=localhost:0"],
        ["--nnodes", 1, "--master", "localhost:29500"],
        ["--standalone", "--rdzv-endpoint", "localhost:29400"],
    ],
)
def test_single_node_job_accepts_a_master_address(run_job, flags):
    assert run_job("-n", 2, *flags).stdout.count("\n") == 2


def _write_two_node_topology(directory):
    """Each of two usable processors is a core, a cache and a NUMA node of one socket."""
    processors = sorted(os.sched_getaffinity(0))[:2]
    for node, index in enumerate(processors):
        files = {
            "topology/physical_package_id": 0,
            "topology/thread_siblings_list": index,
            "cache/index3/shared_cpu_list": index,
            f"node{node}/cpulist": index,
        }
        for name, value in files.items():
            path = directory / f"cpu{index}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")
    return processors


@linux_only
def test_numa_binding_restricts_each_rank_to_its_node(network, tmp_path):
    if len(processors := _write_two_node_topology(tmp_path / "cpu")) < 2:
        pytest.skip("needs two processors")
    first, second = processors
    host = network.add_host("numa")
    host.run("mount", "--bind", tmp_path / "cpu", "/sys/devices/system/cpu")
    script = write_script(tmp_path, "print_line(os.environ['RANK'], *os.sched_getaffinity(0))")

    def run_with_mode(mode, rank_count, status=0):
        launcher = ["taskset", "-c", f"{first},{second}", UNISONO, "run", "-n", rank_count]
        variables = {"CUDA_VISIBLE_DEVICES": "-1"}
        return host.run(*launcher, "--numa-binding", mode, script, status=status, env=variables)

    expected = [f"0 {first}", f"1 {first}", f"2 {second}", f"3 {second}"]
    for mode in ("node", "Core-Complex"):
        assert get_sorted_lines(run_with_mode(mode, 4)) == expected
    assert get_sorted_lines(run_with_mode("exclusive", 2)) == [f"0 {first}", f"1 {second}"]
    assert set(run_with_mode("socket", 1).stdout.split()[1:]) == {str(first), str(second)}
    assert "has 2 ranks and only 1 usable" in run_with_mode("exclusive", 4, status=None).stderr
