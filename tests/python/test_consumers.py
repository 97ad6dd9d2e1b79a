"""C and C++ programs that use the installed library, or its source."""

import shlex

import pytest

import native
import unisono
from support import ROOT, UNISONO, linux_only, posix_only, run_command

SOURCES = [native.CONSUMER / "from_c.c", native.CONSUMER / "from_cpp.cpp"]
C_OUTPUT = f"{unisono.__version__}\n" * 2
CPP_OUTPUT = "3 20 broadcast\n" * 2


@pytest.fixture
def prefix(tmp_path):
    return native.install_library(tmp_path / "prefix")


def test_cmake_finds_the_installed_package(prefix, tmp_path):
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DUNISONO_VERSION={unisono.__version__}"]
    c, cpp = native.build_programs(tmp_path / "build", SOURCES, *options)
    assert native.run_on_two_ranks(prefix, c, tmp_path / "store").stdout == C_OUTPUT
    assert native.run_on_two_ranks(prefix, cpp).stdout == CPP_OUTPUT


@posix_only
def test_pkg_config_flags_build_a_strict_c99_program(prefix, tmp_path):
    (directory,) = prefix.rglob("pkgconfig")
    flags = run_command(
        "pkg-config", "--cflags", "--libs", "unisono", env={"PKG_CONFIG_PATH": directory}
    )
    strict_flags = [
        "-std=c99",
        "-Wall",
        "-Wextra",
        "-Wpedantic",
        "-Werror",
        f"-Wl,-rpath,{directory.parent}",
    ]
    run_command("cc", *strict_flags, SOURCES[0], "-o", tmp_path / "c", *shlex.split(flags.stdout))
    assert native.run_on_two_ranks(prefix, tmp_path / "c", tmp_path / "store").stdout == C_OUTPUT


@linux_only
def test_library_exports_no_symbols_of_its_dependencies(prefix):
    (library,) = prefix.rglob("libunisono.so")
    names = run_command("nm", "-DC", "--defined-only", library).stdout
    assert "unisono_all_reduce" in names and "unisono::Group::barrier" in names
    assert [symbol for symbol in (" uv_", " SSL_", " EVP_", " hwy::") if symbol in names] == []


@pytest.mark.long
def test_source_tree_builds_as_a_cmake_subdirectory(tmp_path):
    c, cpp = native.build_programs(
        tmp_path / "build", SOURCES, f"-DUNISONO_SOURCE={ROOT.as_posix()}"
    )
    assert run_command(UNISONO, "run", "-n", 2, c, tmp_path / "store").stdout == C_OUTPUT
    assert run_command(UNISONO, "run", "-n", 2, cpp).stdout == CPP_OUTPUT
