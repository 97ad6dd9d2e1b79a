"""One job with ranks on x86 Linux, Windows and Arm Linux. Run by `dev.py platforms`."""

import os
import sys
from pathlib import Path

import pytest

from support import UNISONO, run_command

RANK_DISPATCH_SCRIPT = """
case $RANK in
  0) exec "$1" "$2" ;;
  1) exec wine "$UNISONO_WINDOWS_BIN/unisono_tests.exe" --scenario mixed_with_pytorch ;;
  2) exec qemu-aarch64 "$UNISONO_ARM_BIN/unisono_tests" --scenario mixed_with_pytorch ;;
esac
"""


# With "auto", the two Linux ranks use shared memory. With "tcp", each of the three ranks computes
# small reductions locally, and all connections use TLS.
@pytest.mark.parametrize(
    ("setting", "encrypt", "transport"), [("auto", "", "shm+tcp"), ("tcp", "1", "tcp")]
)
def test_linux_windows_and_arm_results_are_bit_identical(setting, encrypt, transport):
    assert {"UNISONO_WINDOWS_BIN", "UNISONO_ARM_BIN"} <= set(os.environ)
    script = Path(__file__).with_name("pytorch_rank.py")
    command = ["sh", "-c", RANK_DISPATCH_SCRIPT, "sh", sys.executable, script]
    env = {"UNISONO_TRANSPORT": setting, "UNISONO_ENCRYPT": encrypt}
    result = run_command(UNISONO, "run", "-n", 3, *command, env=env)
    assert result.stdout == f"454 calls over {transport}\n"
