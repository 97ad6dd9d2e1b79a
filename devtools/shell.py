"""Project paths, and helpers that run commands."""

import concurrent.futures
import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
VENV = ROOT / ".venv"
WINDOWS = sys.platform == "win32"
SCRIPTS = VENV / ("Scripts" if WINDOWS else "bin")


def get_executable(name: str, directory: Path = SCRIPTS) -> Path:
    return directory / (name + ".exe" if WINDOWS else name)


PYTHON = get_executable("python")


def log_step(message: str) -> None:
    print(f"==> {message}", flush=True)


@contextlib.contextmanager
def log_duration(name: str) -> Iterator[None]:
    log_step(name)
    start = time.monotonic()
    yield
    log_step(f"{name}: finished in {time.monotonic() - start:.0f} s")


def make_environment(overrides: Mapping[str, str] | None = None) -> dict[str, str]:
    path = f"{SCRIPTS}{os.pathsep}{os.environ.get('PATH', '')}"
    return {**os.environ, "PATH": path, **(overrides or {})}


def run_command(
    *command: str | Path,
    env: Mapping[str, str] | None = None,
    cwd: Path = ROOT,
    quiet: bool = False,
) -> None:
    """Runs a command with .venv on PATH. Exits on failure. `quiet` prints only on failure."""
    result = subprocess.run(
        command,
        cwd=cwd,
        env=make_environment(env),
        stdout=subprocess.PIPE if quiet else None,
        stderr=subprocess.STDOUT if quiet else None,
    )
    if result.returncode != 0:
        sys.stdout.buffer.write(result.stdout or b"")
        sys.stdout.flush()
        sys.exit(f"Command failed with status {result.returncode}: {' '.join(map(str, command))}")


def run_pip(*arguments: str | Path) -> None:
    run_command(PYTHON, "-m", "pip", "-q", *arguments)


def map_parallel(function: Callable[[T], R], arguments: Iterable[T]) -> list[R]:
    """Calls `function` on each argument, with one thread per core. Propagates any exception."""
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(function, arguments))


def capture_output(*command: str | Path) -> str | None:
    """Returns a command's standard output, or None if it fails or does not exist."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, env=make_environment())
    except OSError:
        return None
    return result.stdout.strip() if result.returncode == 0 else None
