"""Builds C and C++ programs against Unisono, as a downstream project does."""

import os
from pathlib import Path

import pytest

from support import ROOT, WINDOWS, run_command

CONSUMER = ROOT / "tests" / "consumer"


def install_library(prefix):
    """Installs to another directory and moves it to `prefix`, to check that it is relocatable."""
    if "UNISONO_TESTS_BUILD" not in os.environ:
        pytest.skip("needs a build directory: run through dev.py")
    staging_prefix = prefix.with_name("before-moving")
    run_command(
        "cmake",
        "--install",
        os.environ["UNISONO_TESTS_BUILD"],
        "--component",
        "Unspecified",
        "--prefix",
        staging_prefix,
    )
    return staging_prefix.rename(prefix)


def build_programs(directory, sources, *options):
    source_list = ";".join(Path(source).as_posix() for source in sources)
    run_command("cmake", "-S", CONSUMER, "-B", directory, f"-DSOURCES={source_list}", *options)
    run_command("cmake", "--build", directory, "--parallel", os.cpu_count())
    return [directory / (Path(source).stem + (".exe" if WINDOWS else "")) for source in sources]


def run_on_two_ranks(prefix, *command, **options):
    # Windows searches PATH for DLLs.
    path = f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return run_command(
        prefix / "bin" / "unisono", "run", "-n", 2, *command, env={"PATH": path}, **options
    )
