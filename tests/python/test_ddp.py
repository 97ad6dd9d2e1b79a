import re
import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from support import ROOT, UNISONO, each_transport, linux_only, run_command, run_ranks, write_script

EXAMPLE = ROOT / "examples" / "train_ddp.py"


def _train_model(rank, size, use_ddp=True):
    torch.manual_seed(rank)  # DDP must broadcast rank 0's weights.
    model = nn.Sequential(
        nn.Linear(20, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 4)
    )
    wrapped = DistributedDataParallel(model, bucket_cap_mb=0.1) if use_ddp else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    generator = torch.Generator().manual_seed(1)
    for _ in range(50):
        inputs = torch.randn(24, 20, generator=generator)[rank::size]
        optimizer.zero_grad()
        nn.functional.cross_entropy(wrapped(inputs), inputs[:, :4].argmax(1)).backward()
        optimizer.step()
    return model.state_dict()


@each_transport
@pytest.mark.parametrize("size", [2, 3, 4])
def test_weights_match_one_process_on_the_combined_batch(size, transport):
    first, *others = run_ranks(_train_model, size, transport)
    torch.testing.assert_close(first, _train_model(0, 1, use_ddp=False), rtol=1e-5, atol=2e-6)
    for weights in others:
        torch.testing.assert_close(weights, first, rtol=0, atol=0)


def _parse_accuracy(output):
    return float(re.search(r"Held-out accuracy: ([\d.]+)%", output)[1])


def test_example_converges_and_prints_step_times():
    output = run_command(UNISONO, "run", "-n", 2, EXAMPLE, "--epochs", 10).stdout
    assert _parse_accuracy(output) > 95
    assert re.match(r"Step time: Unisono [\d.]+ ms, Gloo [\d.]+ ms", output.splitlines()[-1])


@linux_only
def test_example_opens_no_socket_without_a_launcher(tmp_path):
    script = write_script(
        tmp_path,
        f"""
        import glob, runpy
        import torch.distributed as dist

        def list_sockets():
            files = [os.readlink(p) for p in glob.glob("/proc/self/fd/*") if os.path.lexists(p)]
            print_line("sockets:", [name for name in files if name.startswith("socket:")])

        dist.destroy_process_group = list_sockets
        runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
        """,
    )
    output = run_command(sys.executable, script, "--epochs", 10).stdout
    assert _parse_accuracy(output) > 95
    assert "sockets: []" in output
