"""Runs a function on several local ranks."""

import builtins
import contextlib
import dataclasses
import linecache
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from unisono import _spawn_output, errors
from unisono._spawn_pickle import deserialize_in_rank, serialize_value

T = TypeVar("T")

# How long to wait for the root cause while all reported failures are secondary.
_ROOT_CAUSE_TIMEOUT_SECONDS = 3.0


class RankError(RuntimeError):
    """A rank died, or raised an exception that cannot be re-raised in this process."""


class _RemoteTraceback(Exception):
    pass


@dataclasses.dataclass(order=True)
class _Failure:
    """Sorts root causes first, and then by time."""

    is_secondary: bool
    timestamp: float
    rank: int
    description: str
    pickled_error: bytes = b""

    def raise_error(self) -> None:
        try:
            error = pickle.loads(self.pickled_error)
        except Exception:
            raise RankError(f"rank {self.rank} {self.description}") from None
        raise error from _RemoteTraceback(f"rank {self.rank} {self.description}")


def spawn(function: Callable[..., T], n: int, args: Sequence[Any] = ()) -> list[T]:
    """Calls ``function(rank, *args)`` in ``n`` new processes, and returns their results in order.

    In them, ``Group()``, ``unisono.torch.init()`` and ``init_process_group`` need no arguments.
    If a rank fails, the others are stopped and its exception is raised here, with its traceback as
    the cause. The function, its arguments and its result must be picklable. With cloudpickle, that
    includes closures and the definitions of a notebook.
    """
    if n < 1:
        raise ValueError(f"n must be at least 1, but is {n}")
    # Not at module level: the ranks import this module, and may not need the extension.
    from unisono._core import get_usable_core_count

    thread_count = max(get_usable_core_count() // n, 1)
    is_main_shared = _can_import_main()
    pickled_call = serialize_value((function, tuple(args)), is_main_shared)
    is_relayed = _spawn_output.needs_relay()
    context = multiprocessing.get_context("spawn")
    # On Windows, a rank's children may still have its output files open.
    with tempfile.TemporaryDirectory(prefix="unisono-", ignore_cleanup_errors=True) as name:
        directory = Path(name)
        # Use a file: sending a large pickle through each rank's pipe would serialize their startup.
        (directory / "call.pickle").write_bytes(pickled_call)
        (directory / "sources.pickle").write_bytes(pickle.dumps(_get_cell_sources()))
        processes = [
            context.Process(target=_run_rank, args=(rank, n, directory, thread_count, is_relayed))
            for rank in range(n)
        ]
        with _spawn_output.OutputRelay(directory, n if is_relayed else 0) as relay:
            try:
                with contextlib.nullcontext() if is_main_shared else _hide_main():
                    for process in processes:
                        process.start()
                failure = _wait_for_ranks(processes, directory, relay)
            finally:
                _kill_ranks([process for process in processes if process.pid is not None])
        if failure is not None:
            failure.raise_error()
        return [pickle.loads((directory / f"result{rank}").read_bytes()) for rank in range(n)]


def _can_import_main() -> bool:
    """Whether multiprocessing's import of `__main__` gives a rank the same definitions."""
    if hasattr(sys, "ps1") or hasattr(builtins, "__IPYTHON__"):
        return False  # Some editors set `__file__` to the file that the cells come from.
    main = sys.modules["__main__"]
    if (spec := getattr(main, "__spec__", None)) is not None:
        return bool(spec.name.rpartition(".")[2] != "__main__")
    return os.path.isfile(getattr(main, "__file__", ""))


@contextlib.contextmanager
def _hide_main() -> Iterator[None]:
    """Keeps multiprocessing from running `__main__` in the processes that it starts."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _get_cell_sources() -> dict[str, Any]:
    """Returns the source lines that exist in no file, for tracebacks and `inspect`."""
    entries: dict[str, Any] = linecache.cache.copy()
    return {
        name: (entry[0], None, [*map(str, entry[2])], entry[3])
        for name, entry in entries.items()
        if len(entry) == 4 and entry[1] is None
    }


def _kill_ranks(processes: Sequence[multiprocessing.process.BaseProcess]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.join()


def _wait_for_ranks(
    processes: Sequence[multiprocessing.process.BaseProcess],
    directory: Path,
    relay: _spawn_output.OutputRelay,
) -> _Failure | None:
    running = dict(enumerate(processes))
    failures: list[_Failure] = []
    deadline = float("inf")
    while running and time.monotonic() < deadline:
        multiprocessing.connection.wait([process.sentinel for process in running.values()], 0.05)
        relay.relay_output()
        for rank, process in list(running.items()):
            code = process.exitcode
            if (report := directory / f"failure{rank}").exists():
                failures.append(pickle.loads(report.read_bytes()))
            elif code is None:
                continue
            elif code != 0 or not (directory / f"result{rank}").exists():
                cause = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
                failures.append(_Failure(False, time.time(), rank, f"{cause} without a result"))
            del running[rank]
        if failures:
            timeout = _ROOT_CAUSE_TIMEOUT_SECONDS if min(failures).is_secondary else 0
            deadline = min(deadline, time.monotonic() + timeout)
    return min(failures, default=None)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)


def _run_rank(rank: int, n: int, directory: Path, thread_count: int, is_relayed: bool) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    if is_relayed:
        _spawn_output.redirect_rank_output(directory, rank)
    linecache.cache.update(pickle.loads((directory / "sources.pickle").read_bytes()))
    for name in ("TORCHELASTIC_RUN_ID", "UNISONO_LAUNCHER"):
        os.environ.pop(name, None)
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(n),
        LOCAL_WORLD_SIZE=str(n),
        UNISONO_STORE=(directory / "store").as_uri(),
    )
    uses_default_thread_count = "OMP_NUM_THREADS" not in os.environ
    os.environ.setdefault("OMP_NUM_THREADS", str(thread_count))
    if torch := sys.modules.get("torch"):  # Imported by the main module, without these variables.
        from unisono import _hooks

        _hooks.autoload()
        if uses_default_thread_count:
            torch.set_num_threads(thread_count)
    try:
        function, args = deserialize_in_rank((directory / "call.pickle").read_bytes())
        (directory / f"result{rank}").write_bytes(serialize_value(function(rank, *args)))
    except BaseException as error:
        _report_failure_and_exit(error, rank, directory)


def _is_secondary_error(error: BaseException) -> bool:
    """Whether another rank's failure can cause an exception of this type."""
    dist = sys.modules.get("torch.distributed")  # Without it, `error` cannot be one of torch's.
    torch_errors = getattr(dist, "DistBackendError", ())
    return isinstance(error, (errors.PeerLostError, errors.AbortedError, torch_errors))


def _report_failure_and_exit(error: BaseException, rank: int, directory: Path) -> None:
    description = f"failed:\n{traceback.format_exc()}"
    failure = _Failure(_is_secondary_error(error), time.time(), rank, description)
    try:
        if isinstance(error, Exception):  # A rank's SystemExit must not exit the caller.
            failure.pickled_error = serialize_value(error)
    except Exception as pickle_error:
        failure.description += f"(It cannot be pickled: {pickle_error})"
    sys.stdout.flush()
    temporary_file = directory / f"failure{rank}.tmp"
    temporary_file.write_bytes(pickle.dumps(failure))
    temporary_file.replace(directory / f"failure{rank}")
    os._exit(1)
