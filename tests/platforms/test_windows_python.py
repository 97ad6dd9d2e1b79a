"""The Windows wheel beside PyTorch for Windows, under Wine. Run by `dev.py platforms`."""

import re
import socket
import subprocess
import sys

import pytest
import torch

from support import ROOT, UNISONO, get_sorted_lines, start_process, write_script

EXAMPLES = ROOT / "examples"
# Runs the README's example, and saves each rank's weights before the example's benchmark changes
# them. The benchmark uses Gloo, which cannot connect Linux to Windows, so it is optional.
EXAMPLE_SCRIPT = f"""
    sys.path.insert(0, {str(EXAMPLES)!r})
    import torch, torch.distributed as dist, train_ddp

    def make_trainer(*arguments, make=train_ddp.make_trainer):
        trainers.append(make(*arguments))
        if len(trainers) == 2:
            weights = trainers[0][0].state_dict()
            torch.save(weights, f"{{sys.platform}}-{{dist.get_rank()}}.pt")
            if not has_benchmark:
                sys.exit()
        return trainers[-1]

    trainers, has_benchmark = [], sys.argv[1:] == ["benchmark"]
    train_ddp.make_trainer, sys.argv[1:] = make_trainer, ["--epochs=10"]
    train_ddp.main()
"""
# A program written for Gloo. Its arguments are the init methods to use, one after the other.
GLOO_SCRIPT = """
    import torch, torch.distributed as dist

    def train(rank, init_methods):
        for method in init_methods:
            dist.init_process_group("gloo", init_method=method, rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
            model(torch.tensor([2.0 * rank])).backward()
            backend = type(dist.group.WORLD._get_backend(torch.device("cpu")))
            print_line(method, backend.__module__.split(".")[0], model.module.weight.grad.item())
            dist.destroy_process_group()

    if __name__ == "__main__":
        if "RANK" in os.environ:
            train(int(os.environ["RANK"]), sys.argv[1:])
        else:
            torch.multiprocessing.spawn(train, (sys.argv[1:],), nprocs=2)
"""


def run_job(*command, timeout=600, env=None, **options):
    """The timeout is long because the first import of a module compiles it, under Wine."""
    process = start_process(*command, env={"OMP_NUM_THREADS": 1, **(env or {})}, **options)
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, stdout + stderr
    return subprocess.CompletedProcess(process.args, 0, stdout, stderr)


def run_on_windows(*command, **options):
    # Under Wine, Python starts only if its standard streams are pipes or files.
    return run_job("wine", *command, stdin=subprocess.PIPE, **options)


def run_pytest_on_windows(*names):
    paths = [f"tests/python/{name}" for name in names]
    command = ["python", "-m", "pytest", "-q", "-p", "no:cacheprovider", *paths]
    assert " passed" in run_on_windows(*command, cwd=ROOT, timeout=3000).stdout


@pytest.fixture(scope="module")
def linux_weights(tmp_path_factory):
    directory = tmp_path_factory.mktemp("linux")
    run_job(UNISONO, "run", "-n", 2, write_script(directory, EXAMPLE_SCRIPT), cwd=directory)
    return torch.load(directory / "linux-0.pt")


def assert_weights_match(paths, expected):
    for path in paths:
        torch.testing.assert_close(torch.load(path), expected, rtol=1e-4, atol=1e-5)


def test_array_tests_pass():
    run_pytest_on_windows("test_arrays.py", "test_array_groups.py", "test_array_messages.py")


def test_readme_example_gets_the_weights_of_linux(tmp_path, linux_weights):
    script = write_script(tmp_path, EXAMPLE_SCRIPT)
    result = run_on_windows("unisono", "run", "-n", 2, script.name, "benchmark", cwd=tmp_path)
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", result.stdout)[1]) > 95
    assert re.search(r"Step time: Unisono [\d.]+ ms, Gloo [\d.]+ ms", result.stdout)
    assert_weights_match([tmp_path / "win32-0.pt", tmp_path / "win32-1.pt"], linux_weights)


def test_linux_and_windows_ranks_train_one_model(tmp_path, linux_weights):
    script = write_script(tmp_path, EXAMPLE_SCRIPT)
    dispatch = 'if [ $RANK = 0 ]; then exec "$1" "$2"; else true | wine python "$2"; fi'
    command = ["sh", "-c", dispatch, "sh", sys.executable, script.name]
    run_job(UNISONO, "run", "-n", 2, *command, cwd=tmp_path)
    assert_weights_match([tmp_path / "linux-0.pt", tmp_path / "win32-1.pt"], linux_weights)


@pytest.mark.long
def test_operation_tests_pass():
    run_pytest_on_windows("test_operations.py")


@pytest.mark.long
def test_fsdp2_losses_match_one_process():
    def get_losses(size):
        command = ["unisono", "run", "-n", size, "train_fsdp.py", "--steps", 20]
        output = run_on_windows(*command, cwd=EXAMPLES).stdout
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", output)]

    expected = get_losses(1)
    assert expected[-1] < expected[0] - 1
    assert get_losses(2) == pytest.approx(expected, abs=2e-3)


@pytest.mark.long
def test_survivors_recover_from_a_killed_rank():
    example = ["train_resilient.py", "--steps", 30, "--kill", 0]
    result = run_on_windows("unisono", "run", "-n", 3, "--min-ranks", 2, *example, cwd=EXAMPLES)
    assert get_sorted_lines(result) == [
        "Rank 1, now 0 of 2: weights match",
        "Rank 2, now 1 of 2: weights match",
    ]


def find_free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [item.getsockname()[1] for item in sockets]
    for item in sockets:
        item.close()
    return ports


@pytest.mark.long
@pytest.mark.parametrize(
    "launcher",
    [
        "unisono run -n 2",
        "torchrun --nproc-per-node=2 --master-port={port}",
        "torchrun --nproc-per-node=2 --standalone --local-addr=127.0.0.1",
        "accelerate launch --multi_gpu --num_processes=2 --main_process_port={port}",
        "python",
    ],
    ids=["unisono", "torchrun", "torchrun-standalone", "accelerate", "spawn"],
)
def test_gloo_script_starts_unchanged_with_each_init_method(tmp_path, launcher):
    master_port, port = find_free_ports(2)
    drive_path = f"Z:{tmp_path}"
    methods = [
        "env://",
        f"tcp://localhost:{port}",
        f"file:///{drive_path}/slashes",
        "file://" + f"{drive_path}/backslashes".replace("/", "\\"),
    ]
    variables = {} if launcher.startswith("unisono") else {"UNISONO_REPLACE": 1}
    if launcher == "python":
        variables |= {"MASTER_ADDR": "localhost", "MASTER_PORT": master_port}
    command = [*launcher.format(port=master_port).split(), write_script(tmp_path, GLOO_SCRIPT).name]
    result = run_on_windows(*command, *methods, env=variables, cwd=tmp_path)
    assert get_sorted_lines(result) == sorted([f"{method} unisono 1.0" for method in methods] * 2)
    assert "USE_LIBUV" not in result.stderr
