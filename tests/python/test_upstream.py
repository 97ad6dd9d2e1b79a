import re
import sys

import pytest

import support


@pytest.mark.long
@pytest.mark.parametrize("size", [4, 8])  # Some tests require exactly 4 ranks, others at least 8.
def test_pytorch_distributed_suite_passes(network, size):
    driver = support.ROOT / "tests" / "upstream" / "run_distributed_test.py"
    summary = (
        network.add_host("localhost").run(sys.executable, driver, env={"WORLD_SIZE": size}).stderr
    )
    ran, skipped = (
        int(re.findall(label + r"(\d+)", summary)[-1]) for label in ("Ran ", "skipped=")
    )
    assert ran - skipped > 80
