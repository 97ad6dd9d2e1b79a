"""Checks and benchmarks Unisono on this host's GPU, with the installed CUDA torch and no network.

    python3 tests/gpu/check_gpu.py dist/unisono-*.whl

The wheel is installed into a temporary directory. Without one, the installed package is used.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DIRECTORY = Path(__file__).resolve().parent
TIME_LIMIT_SECONDS = 470


def list_steps(launcher):
    """Returns each step's group, command, variables and timeout in seconds."""

    def launch(rank_count, script, *arguments, option="--no-replace"):
        program = [sys.executable, DIRECTORY / script, *arguments]
        return [launcher, "run", "-n", str(rank_count), option, *program]

    return [
        ("checks", launch(2, "run_checks.py", "all"), {}, 120),
        ("benchmark", launch(2, "benchmark.py"), {}, 90),
        ("benchmark", launch(4, "benchmark.py"), {}, 120),
        ("checks", launch(3, "run_checks.py", "results"), {}, 80),
        ("checks", launch(2, "run_checks.py", "results"), {"UNISONO_TRANSPORT": "tcp"}, 60),
        ("sharing", launch(2, "nccl_scripts.py", option="--share-gpus"), {}, 90),
        ("doctor", [launcher, "doctor"], {}, 60),
    ]


def run_step(command, variables, timeout_seconds):
    print(f"\n$ {' '.join(Path(part).name for part in command)}", *variables.items(), flush=True)
    with subprocess.Popen(command, env=os.environ | variables) as process:
        try:
            return process.wait(timeout_seconds) == 0
        except subprocess.TimeoutExpired:
            print(f"timed out after {timeout_seconds:.0f} s", flush=True)
            process.terminate()  # The launcher stops its ranks.
            return False


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("wheel", nargs="?")
    parser.add_argument(
        "--only", action="append", choices=["checks", "benchmark", "sharing", "doctor"]
    )
    parser.add_argument("--time-limit", type=float, default=TIME_LIMIT_SECONDS, metavar="SECONDS")
    arguments = parser.parse_args()
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        import_paths = [str(DIRECTORY.parent / "python"), os.environ.get("PYTHONPATH")]
        program_paths = [str(Path(sys.executable).parent), os.environ["PATH"]]
        if arguments.wheel:
            options = ["--quiet", "--no-index", "--no-deps", "--target", directory]
            subprocess.run(
                [sys.executable, "-m", "pip", "install", *options, arguments.wheel], check=True
            )
            import_paths.insert(0, directory)
            program_paths[:0] = [str(Path(directory, name)) for name in ("bin", "Scripts")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, import_paths))
        os.environ["PATH"] = os.pathsep.join(program_paths)
        if sys.platform == "linux":
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        failure_count = 0
        for group, command, variables, timeout_seconds in list_steps(shutil.which("unisono")):
            if arguments.only and group not in arguments.only:
                continue
            remaining_seconds = start + arguments.time_limit - time.monotonic()
            failure_count += not run_step(
                command, variables, min(timeout_seconds, remaining_seconds)
            )
    print(f"\n{failure_count} steps failed, in {time.monotonic() - start:.0f} s")
    return 1 if failure_count else 0


if __name__ == "__main__":
    sys.exit(main())
