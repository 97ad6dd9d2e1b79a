"""`dev.py platforms`: cross-builds and tests for Windows, macOS and Arm, run on Linux."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from devtools import build, checks, system, toolchains, wheels, wine
from devtools.shell import BUILD, PYTHON, ROOT, log_duration, run_command

PACKAGES = ["wine", "wine64", "qemu-user"]
ARM_BUILD = BUILD / "cross" / "arm"
WINDOWS_BUILD = wheels.get_build_directory("windows")
# QEMU is slow, so only the tests of code that depends on the processor are built and run.
ARM_TEST_DIRECTORIES = "bootstrap;collectives;kernels;net;p2p;transport"
ARM_TEST_FILTER = (
    "*Kernels*:*EveryOperation*:*Collectives*:*Messages*:Handshake*:Processes*:Shared*"
)
ENVIRONMENT = {
    **wine.ENVIRONMENT,
    "UNISONO_WINDOWS_BIN": str(WINDOWS_BUILD / "bin"),
    "UNISONO_ARM_BIN": str(ARM_BUILD / "bin"),
}


@functools.cache
def _build_windows_wheel() -> Path:
    return wheels.build_wheel("windows", wine.PYTHON_VERSION)


def _build_windows_tests() -> None:
    _build_windows_wheel()
    build.build_target(WINDOWS_BUILD, "unisono_tests")


def _build_arm_tests() -> None:
    build.configure_cmake(
        ARM_BUILD,
        *wheels.get_cmake_options(toolchains.get_linux_options("aarch64"), "-O1"),
        *("-DCMAKE_EXE_LINKER_FLAGS=-static", "-DUNISONO_BUILD_TOOL=OFF", "-DUNISONO_INSTALL=OFF"),
        *("-DUNISONO_BUILD_TESTS=ON", f"-DUNISONO_TEST_DIRECTORIES={ARM_TEST_DIRECTORIES}"),
    )
    build.build_target(ARM_BUILD, "unisono_tests")


@functools.cache
def _build_macos_wheel() -> Path:
    return wheels.build_wheel("macos", wheels.STABLE_ABI_VERSION, "-O0")  # It is not run.


@functools.cache
def _install_windows_wheel() -> None:
    wheel = _build_windows_wheel()
    with wine.run_server():
        wine.install_wheel(wheel)


def _run_pytest(name: str, *options: str) -> None:
    path = ROOT / "tests" / "platforms" / name
    with wine.run_server():
        run_command(PYTHON, "-m", "pytest", "-q", path, *options, env=ENVIRONMENT)


def _check_workflow() -> None:
    workflows = sorted((ROOT / ".github" / "workflows").glob("*.yml"))
    run_command(toolchains.install_actionlint(), *workflows)


def _check_windows() -> None:
    _build_windows_tests()
    with wine.run_server():
        command = ["wine", str(WINDOWS_BUILD / "bin" / "unisono_tests.exe")]
        checks.run_test_shards(command, ENVIRONMENT)
        _run_pytest("test_windows.py")


def _check_windows_python(marker: str) -> None:
    build.install_package()  # Linux computes the expected weights.
    _install_windows_wheel()
    _run_pytest("test_windows_python.py", "-m", marker)


def _check_arm() -> None:
    _build_arm_tests()
    tests = ARM_BUILD / "bin" / "unisono_tests"
    command = ["qemu-aarch64", str(tests), f"--gtest_filter={ARM_TEST_FILTER}"]
    checks.run_test_shards(command, {"UNISONO_TESTS_RUNNER": "qemu-aarch64"})


def _check_mixed() -> None:
    _build_windows_tests()
    _build_arm_tests()
    build.install_package()
    _run_pytest("test_mixed.py")


def _check_wheels() -> None:
    wheels.audit_wheels([_build_windows_wheel(), _build_macos_wheel()])


def _check_macos_extras() -> None:
    """Compiles the tests for arm64, and the core for x86-64."""
    _build_macos_wheel()
    build.build_target(wheels.get_build_directory("macos", "-O0"), "unisono_tests")
    # Only the core has code that depends on the processor. Without a link step, Zig does not have
    # to build its libc++ for a second target.
    build_directory = BUILD / "cross" / "macos-x86_64"
    build.configure_cmake(
        build_directory,
        *wheels.get_cmake_options(toolchains.get_macos_options("x86_64"), "-O0"),
        "-DUNISONO_BUILD_TOOL=OFF",
        *("-DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY", "-DCMAKE_OPTIMIZE_DEPENDENCIES=ON"),
        "-DCMAKE_CXX_FLAGS=-c",  # CMake's compiler identification links otherwise.
    )
    build.build_target(build_directory, "unisono_static")


@dataclasses.dataclass(frozen=True)
class Check:
    run: Callable[[], None]
    is_long: bool = False


CHECKS = {
    "workflow": Check(_check_workflow),
    "windows": Check(_check_windows),
    "windows_python": Check(lambda: _check_windows_python("not long")),
    "arm": Check(_check_arm),
    "mixed": Check(_check_mixed),
    "wheels": Check(_check_wheels),
    "windows_python_long": Check(lambda: _check_windows_python("long"), is_long=True),
    "macos_extras": Check(_check_macos_extras, is_long=True),
}


def prepare_environment() -> None:
    wheels.prepare_environment()
    system.install_apt_packages(PACKAGES)


def download_all() -> None:
    """Downloads what the default checks need."""
    toolchains.get_library_source_options()
    for name in ("windows", "macos"):
        platform = wheels.PLATFORMS[name]
        platform.get_compiler_options()
        toolchains.install_python(platform.conda_platform, wheels.STABLE_ABI_VERSION)
    toolchains.install_linux_gcc("aarch64")
    toolchains.install_actionlint()
    wine.download_packages()


def build_all() -> None:
    """Compiles what the default checks need."""
    builders: dict[str, Callable[[], object]] = {
        "Windows": _build_windows_tests,
        "Arm": _build_arm_tests,
        "macOS": _build_macos_wheel,
    }
    for name, build_platform in builders.items():
        with log_duration(f"Build for {name}"):
            build_platform()


def run_checks(names: Sequence[str], include_long_checks: bool = False) -> None:
    if unknown := set(names) - set(CHECKS):
        sys.exit(f"Unknown check: {', '.join(unknown)}. Valid checks: {', '.join(CHECKS)}")
    prepare_environment()
    defaults = [name for name, check in CHECKS.items() if include_long_checks or not check.is_long]
    for name in names or defaults:
        with log_duration(f"Platforms: {name}"):
            CHECKS[name].run()


def run_under_wine(command: Sequence[str]) -> None:
    prepare_environment()
    _install_windows_wheel()
    with wine.run_server():
        wine.run_program(*command)
