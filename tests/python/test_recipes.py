"""Runs each recipe of docs/recipes.md with its own command."""

import re
import shlex

import pytest

from ssh import create_ssh_host_pair
from support import ROOT, UNISONO, run_command

PAGE = (ROOT / "docs" / "recipes.md").read_text(encoding="utf-8")
RECIPES = {
    title.split()[-1]: (script, shlex.split(command)[1:])
    for title, script, command in re.findall(
        r"^## (.*?)\n.*?```python\n(.*?)```\s+```sh\n(.*?)\n```", PAGE, re.M | re.S
    )
}
# Each rank draws its own data, so the weights stay equal only if the gradients are averaged.
SEED_RANK = "import os, torch; torch.manual_seed(int(os.environ['RANK']))\n"
CHECK_WEIGHTS = """
weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
gathered = [torch.empty_like(weights) for _ in range(2)]
torch.distributed.all_gather(gathered, weights)
assert torch.equal(*gathered) and weights.isfinite().all()
"""
VARIABLES = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}

pytestmark = pytest.mark.long


def write_recipe(directory, name):
    script, arguments = RECIPES[name]
    (directory / "train.py").write_text(SEED_RANK + script + CHECK_WEIGHTS, encoding="utf-8")
    return arguments


@pytest.mark.parametrize("name", ["Trainer", "Accelerate", "DeepSpeed", "Lightning"])
def test_recipe_trains_one_model_on_unisono(tmp_path, name):
    output = run_command(UNISONO, *write_recipe(tmp_path, name), cwd=tmp_path, env=VARIABLES).stdout
    for rank in range(2):
        assert f"Unisono is active: rank {rank} of 2, transport shm\n" in output


@pytest.mark.parametrize("name", ["Trainer", "Accelerate", "DeepSpeed", "Lightning"])
def test_recipe_runs_on_two_hosts(network, tmp_path, name):
    host, _ = create_ssh_host_pair(network, tmp_path)
    *arguments, script = write_recipe(tmp_path, name)
    arguments += ["-n", 1, "--hosts", "node-a,node-b"]
    arguments += [f"--env={variable}={value}" for variable, value in VARIABLES.items()]
    output = host.run("env", "-C", tmp_path, UNISONO, *arguments, script).stdout
    assert output.count("of 2, transport tcp\n") == 2


@pytest.mark.parametrize("name", ["Trainer", "Accelerate"])
def test_ranks_train_alone_without_the_cpu_setting(tmp_path, name):
    (tmp_path / "train.py").write_text(RECIPES[name][0].replace("use_cpu=True, ", ""))
    result = run_command(
        UNISONO, "run", "-n", 2, "--summary", "train.py", cwd=tmp_path, env=VARIABLES
    )
    assert result.stdout.count("each rank trains alone") == 2 and ", 0 calls each" in result.stderr
