"""Installs the MPIs and builds the timing programs, when they are first needed."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

from devtools import build
from devtools.shell import BUILD, PYTHON, ROOT

OUTPUT_DIRECTORY = build.MAIN_BUILD / "bench"
MPIS = ("openmpi", "mpich", "impi_rt")  # conda-forge package names.


class UnavailableError(Exception):
    """A library cannot be timed on this machine. The suite skips it, and reports the message."""


@functools.cache
def _configure_build() -> None:
    if not (cache := build.MAIN_BUILD / "CMakeCache.txt").exists():
        build.install_package()
    targets = (ROOT / "bench/native/targets.cmake").as_posix()
    if targets not in cache.read_text(encoding="utf-8"):
        build.run_cmake(f"-DCMAKE_PROJECT_unisono_INCLUDE={targets}", build.MAIN_BUILD)


@functools.cache
def build_program(target: str) -> Path:
    _configure_build()
    build.build_target(build.MAIN_BUILD, target)
    return OUTPUT_DIRECTORY / target


@functools.cache
def install_mpi(package: str) -> Path:
    prefix = BUILD / "peers" / package
    if not (installed := prefix / "installed.stamp").exists():
        if (micromamba := shutil.which("micromamba")) is None:
            raise UnavailableError("it is installed with micromamba, which is not on the PATH")
        print(f"Installing {package} from conda-forge into {prefix}", file=sys.stderr)
        channel = ["--override-channels", "-c", "conda-forge"]
        command = [micromamba, "create", "-qy", "-p", str(prefix), *channel, package]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            raise UnavailableError(f"micromamba failed: {' '.join(result.stderr.split())[-200:]}")
        installed.touch()
    return prefix


def get_timer_command(name: str, uses_numpy: bool) -> list[object]:
    if uses_numpy:
        build.install_package()
        if name in MPIS:
            build.install_requirements("requirements-bench.txt")
        return [PYTHON, ROOT / "bench" / "array_rank.py", "mpi4py" if name in MPIS else name]
    if name in MPIS:
        install_mpi(name)
    if name == "impi_rt":
        install_mpi("mpich")  # For its headers.
    return [build_program(f"time_{name}")]


def get_mpi_versions() -> dict[str, str]:
    return {
        package: record.name.split("-")[1]
        for package in MPIS
        for record in (BUILD / "peers" / package).glob(f"conda-meta/{package}-[0-9]*.json")
    }
