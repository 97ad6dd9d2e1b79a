"""Helpers that run functions as the ranks of a group, and commands as subprocesses."""

import concurrent.futures
import multiprocessing
import os
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
WINDOWS = sys.platform == "win32"
UNISONO = str(Path(sysconfig.get_path("scripts")) / ("unisono.exe" if WINDOWS else "unisono"))
TIMEOUT_SECONDS = 120
TIMEOUT = timedelta(seconds=TIMEOUT_SECONDS)

each_transport = pytest.mark.parametrize("transport", ["shm", "tcp"])
posix_only = pytest.mark.skipif(WINDOWS, reason="needs signals or fork")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or namespaces")

# Importing torch takes longer than most tests, so the fork server imports it once.
_context = multiprocessing.get_context("spawn" if WINDOWS else "forkserver")
if not WINDOWS:
    _context.set_forkserver_preload(["torch", "torch._dynamo", "pytest", "hypothesis"])


def _rank_main(function, rank, size, transport, directory, backend, arguments):
    import torch
    import torch.distributed as dist

    os.environ["UNISONO_TRANSPORT"] = "tcp" if transport == "tcp" else "auto"
    torch.set_num_threads(1)
    try:
        store = dist.FileStore(os.path.join(directory, "store"), size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
        if size > 1:
            assert dist.group.WORLD._get_backend(torch.device("cpu")).transport == transport
        torch.save(function(rank, size, *arguments), os.path.join(directory, f"result{rank}"))
    except BaseException:
        Path(directory, f"error{rank}").write_text(traceback.format_exc())
        raise


def run_ranks(function, size, transport="shm", *arguments, backend="unisono", crashed_ranks=()):
    """Calls function(rank, size, *arguments) in a group, and returns the results."""
    import torch

    with tempfile.TemporaryDirectory() as directory:
        processes = [
            _context.Process(
                target=_rank_main,
                args=(function, rank, size, transport, directory, backend, arguments),
            )
            for rank in range(size)
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + 2 * TIMEOUT_SECONDS
        for process in processes:
            process.join(max(deadline - time.monotonic(), 0))
            process.kill()
        errors = "\n".join(path.read_text() for path in sorted(Path(directory).glob("error*")))
        assert not errors, errors
        survivors = [rank for rank in range(size) if rank not in crashed_ranks]
        assert [processes[rank].exitcode for rank in survivors] == [0] * len(survivors)
        return [
            torch.load(Path(directory, f"result{rank}"), weights_only=False) for rank in survivors
        ]


def run_in_threads(size, function):
    """Runs each rank in a thread, so a blocking call that holds the GIL deadlocks."""
    import unisono

    store = unisono.Store.in_memory()

    def main(rank):
        with unisono.Group.from_store(store, rank, size, timeout=TIMEOUT_SECONDS) as group:
            return function(group)

    with concurrent.futures.ThreadPoolExecutor(size) as pool:
        return list(pool.map(main, range(size)))


def start_process(*command, env=None, **options):
    options.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.Popen(
        [str(argument) for argument in command],
        env={**os.environ, "PYTHONUTF8": "1", **{k: str(v) for k, v in (env or {}).items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        **options,
    )


def wait_for_exit(process, status=0, input=None):
    """Waits for a process, and asserts that its exit code is `status`, unless `status` is None."""
    try:
        stdout, stderr = process.communicate(input, timeout=2 * TIMEOUT_SECONDS)
    finally:
        process.kill()
    assert status is None or process.returncode == status, stdout + stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_command(*command, status=0, **options):
    return wait_for_exit(start_process(*command, **options), status)


def write_script(directory, text, name="script.py"):
    """Prepends os, sys, time and print_line(), which outputs a line with a single write()."""
    path = Path(directory, name)
    prelude = (
        "import os, sys, time\n"
        "def print_line(*values): os.write(1, (' '.join(map(str, values)) + '\\n').encode())\n"
    )
    path.write_text(prelude + textwrap.dedent(text), encoding="utf-8")
    return path


def get_sorted_lines(result):
    return sorted(result.stdout.splitlines())


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"condition is still false after {TIMEOUT_SECONDS} s"
        time.sleep(0.01)
