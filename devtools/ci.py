"""`dev.py ci`: runs lint, test and platforms, overlapped so that no core is idle.

The tests spend much of their time waiting. The cross-builds and the linters run meanwhile, at
priorities that give them only the CPU time that the tests leave.
"""

import contextlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator

from devtools import checks, platforms, system
from devtools.shell import log_duration

LOWEST_PRIORITY = 19


@contextlib.contextmanager
def run_in_background(function: Callable[[], None]) -> Iterator[None]:
    """Calls `function` in a child process while the block runs, and then waits for it.

    Exits if it fails. If the block fails, terminates the child and its descendants.
    """

    def run_in_new_process_group() -> None:
        os.setpgid(0, 0)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        function()

    process = multiprocessing.get_context("fork").Process(target=run_in_new_process_group)
    process.start()
    try:
        yield
        process.join()
    finally:
        if process.pid and process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)
            process.terminate()  # In case it has not created its group yet.
            process.join()
    if process.exitcode != 0:
        sys.exit(f"{function.__name__} failed with status {process.exitcode}; see above")


def build_platforms() -> None:
    with log_duration("Downloads for other platforms"):
        platforms.download_all()
    os.nice(LOWEST_PRIORITY)
    platforms.build_all()


def run_linters() -> None:
    # Below the cross-builds, which the platforms' tests wait for.
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    checks.run_clang_tidy()


def run_all() -> None:
    with log_duration("CI"):
        # Everything that installs into the system or .venv runs first, since apt and pip cannot
        # run concurrently.
        with log_duration("Setup"):
            platforms.prepare_environment()
            checks.install_linters()
            system.unpack_ssh_server()
        with run_in_background(run_linters):
            with run_in_background(build_platforms):
                checks.run_fast_linters(fix=False)
                checks.run_tests([], quick=False, include_long_tests=False)
            platforms.run_checks([])
        times = os.times()
        print(f"CPU time: {times.children_user + times.children_system:.0f} s")
