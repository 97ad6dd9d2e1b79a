"""Integration with torchft and its lighthouse server."""

import sys

import pytest

import support

pytestmark = pytest.mark.long

REPLICA = """
from datetime import timedelta
import torch, torch.distributed as dist, torchft
from unisono.torchft import ProcessGroupUnisono

name = sys.argv[1]
torch.manual_seed(os.getpid())
model = torch.nn.Linear(8, 8)
sgd = torch.optim.SGD(model.parameters(), lr=0.01)
store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
timeout = timedelta(seconds=60)
manager = torchft.Manager(
    pg=ProcessGroupUnisono(timeout), min_replica_size=1, replica_id=name, rank=0, world_size=1,
    load_state_dict=model.load_state_dict, state_dict=model.state_dict, hostname="localhost",
    store_addr="localhost", store_port=store.port, lighthouse_addr="http://localhost:29510",
)
ddp_model = torchft.DistributedDataParallel(manager, model)
optimizer = torchft.Optimizer(manager, sgd)
while True:
    previous_step = manager.current_step()
    optimizer.zero_grad()
    ddp_model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
    if manager.current_step() > previous_step:
        print_line(manager.current_step(), manager.num_participants(), model.weight.sum().item())
    time.sleep(0.02)
"""


def _read_steps(replica, participant_count, count=5):
    """Returns the weight sum by step, for the next `count` steps with `participant_count`."""
    steps = {}
    while len(steps) < count:
        line = replica.stdout.readline()
        assert line, replica.stderr.read()
        step, actual_count, weights = line.split()
        if int(actual_count) == participant_count:
            steps[int(step)] = weights
    return steps


def _check_weights_match(a, b):
    steps_a, steps_b = _read_steps(a, 2), _read_steps(b, 2)
    common = steps_a.keys() & steps_b.keys()
    assert common and all(steps_a[step] == steps_b[step] for step in common)
    return max(common)


def test_training_survives_a_replica_failure_and_the_replica_rejoins(network, tmp_path):
    host = network.add_host("localhost")
    log_stderr = ["sh", "-c", f'exec "$@" 2>>{tmp_path}/log', "sh"]
    flags = ["--min_replicas", 1, "--join_timeout_ms", 1000, "--heartbeat_timeout_ms", 2000]
    host.start(*log_stderr, "torchft_lighthouse", *flags)
    script = support.write_script(tmp_path, REPLICA)
    a, b = (host.start(*log_stderr, sys.executable, script, name) for name in "ab")
    last_common_step = _check_weights_match(a, b)
    b.kill()
    solo_steps = _read_steps(a, 1)
    assert min(solo_steps) > last_common_step
    assert _check_weights_match(a, host.start(*log_stderr, sys.executable, script, "b")) > max(
        solo_steps
    )


UPSTREAM = """
from datetime import timedelta
import unittest
from torchft import process_group_test as upstream
from unisono.torchft import ProcessGroupUnisono

class UnisonoTest(upstream.MultiPgBaseTest):
    WORLD_SIZE = 3

    @classmethod
    def _create_pg(cls, backend):
        return ProcessGroupUnisono(timedelta(seconds=60))

for name in upstream._ALL_COLLECTIVES:
    setattr(UnisonoTest, f"test_1_{name}", lambda self, name=name: self._run_parallel(name))
    setattr(UnisonoTest, f"test_2_{name}", lambda self, name=name: self._run_with_resiliency(name))
unittest.main()
"""


def test_torchft_process_group_tests_pass(network, tmp_path):
    result = network.add_host("localhost").run(
        sys.executable, support.write_script(tmp_path, UPSTREAM)
    )
    assert "Ran 0" not in result.stderr and "skipped" not in result.stderr
