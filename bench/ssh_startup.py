"""Times `unisono run --hosts` against ssh itself, on two hosts in network namespaces."""

import functools
import importlib
import os
import sys
import tempfile
from pathlib import Path

import pytest
from startup import UNISONO, print_results, time_interleaved

ROOT = Path(__file__).resolve().parent.parent
ROUND_COUNT = 11
TARGET_EXTRA_MS = 1000


def main() -> None:
    sys.path += [str(ROOT), str(ROOT / "tests" / "python")]
    importlib.import_module("devtools.system").unpack_ssh_server()
    ssh = importlib.import_module("ssh")
    network = importlib.import_module("network").Network()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["HOME"] = directory
        try:
            host, _ = ssh.create_ssh_host_pair(network, Path(directory))
            for label, hosts in [("One", "node-a,node-b"), ("Both", ",".join(ssh.ALIASES))]:
                command = [UNISONO, "run", "--hosts", hosts, "true"]
                results = time_interleaved(
                    ROUND_COUNT,
                    ssh=lambda: host.run("ssh", "node-b", "true"),
                    unisono=functools.partial(host.run, *command),
                )
                print_results(f"{label} of two hosts through ssh", results)
                extra_ms = results["unisono"] - results["ssh"]
                verdict = "met" if extra_ms < TARGET_EXTRA_MS else "MISSED"
                print(f"  {extra_ms:+.0f} ms. Target, under {TARGET_EXTRA_MS} ms: {verdict}")
        finally:
            network.close()


if __name__ == "__main__":
    if sys.platform != "linux":
        print("Skipped: it runs in network namespaces, which only Linux has.")
        sys.exit()
    try:
        main()
    except pytest.skip.Exception as reason:
        print(f"Skipped: {reason}.")
