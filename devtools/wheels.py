"""`dev.py wheels`: cross-builds self-contained wheels for each platform, on Linux."""

import dataclasses
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from devtools import build, system, toolchains
from devtools.shell import BUILD, PYTHON, ROOT, log_duration, run_command

OUTPUT_DIRECTORY = ROOT / "dist"
# nanobind supports the stable ABI from 3.12. For older versions it needs a package at run time.
STABLE_ABI_VERSION = "3.12"
PYTHON_TAGS = {"3.10": "cp310-cp310", "3.11": "cp311-cp311", STABLE_ABI_VERSION: "cp312-abi3"}
FULL_OPTIMIZATION = "-O3"


@dataclasses.dataclass(frozen=True)
class Platform:
    tag: str
    conda_platform: str
    # Formatted with the digits of a Python version.
    module_suffix: str
    stable_abi_suffix: str
    get_compiler_options: Callable[[], list[str]]
    # The licenses of static runtime libraries, by name. CMake finds GCC's.
    find_runtime_licenses: Callable[[], dict[str, list[Path]]] = dict


def _make_linux_platform(processor: str) -> Platform:
    return Platform(
        tag=f"manylinux_{toolchains.GLIBC_VERSION.replace('.', '_')}_{processor}",
        conda_platform=toolchains.LINUX_COMPILERS[processor][0],
        module_suffix=f".cpython-{{}}-{processor}-linux-gnu.so",
        stable_abi_suffix=".abi3.so",
        get_compiler_options=lambda: toolchains.get_linux_options(processor),
    )


PLATFORMS = {
    "linux-x86_64": _make_linux_platform("x86_64"),
    "linux-arm64": _make_linux_platform("aarch64"),
    "windows": Platform(
        tag="win_amd64",
        conda_platform="win-64",
        module_suffix=".cp{}-win_amd64.pyd",
        stable_abi_suffix=".pyd",
        get_compiler_options=toolchains.get_windows_options,
        find_runtime_licenses=toolchains.find_mingw_licenses,
    ),
    "macos": Platform(
        tag=f"macosx_{toolchains.MACOS_DEPLOYMENT_TARGET.replace('.', '_')}_arm64",
        conda_platform="osx-arm64",
        module_suffix=".cpython-{}-darwin.so",
        stable_abi_suffix=".abi3.so",
        get_compiler_options=lambda: toolchains.get_macos_options("aarch64"),
        find_runtime_licenses=toolchains.find_zig_licenses,
    ),
}


def get_build_directory(name: str, optimization: str = FULL_OPTIMIZATION) -> Path:
    """All Python versions share it, so that the core is compiled once."""
    return BUILD / "wheels" / f"{name}{optimization}"


def get_cmake_options(compiler_options: Sequence[str], optimization: str) -> list[str]:
    """Returns the options of a cross-build that links all libraries statically."""
    flags = f"{optimization} -g0 -DNDEBUG"
    return [
        *compiler_options,
        *toolchains.get_library_source_options(),
        f"-DCMAKE_C_FLAGS_RELEASE={flags} -w",  # All C code is third-party.
        f"-DCMAKE_CXX_FLAGS_RELEASE={flags}",
        "-DCMAKE_SKIP_RPATH=ON",
        "-DUNISONO_WERROR=ON",
    ]


def _get_python_options(platform: Platform, version: str) -> list[str]:
    prefix = toolchains.install_python(platform.conda_platform, version)
    digits = version.replace(".", "")
    is_stable_abi = version == STABLE_ABI_VERSION
    suffix = platform.stable_abi_suffix if is_stable_abi else platform.module_suffix.format(digits)
    options = [f"-DPython_EXECUTABLE={PYTHON}", f"-DUNISONO_MODULE_SUFFIX={suffix}"]
    if platform.conda_platform != "win-64":
        return [*options, f"-DPython_INCLUDE_DIR={prefix}/include/python{version}"]
    return [
        *options,
        f"-DPython_INCLUDE_DIR={prefix}/include",
        f"-DPython_LIBRARY={prefix}/libs/python{digits}.lib",
        f"-DPython_SABI_LIBRARY={prefix}/libs/python3.lib",
    ]


def _collect_runtime_licenses(platform: Platform) -> Path:
    directory = toolchains.DOWNLOAD_DIRECTORY / "licenses" / platform.tag
    directory.mkdir(parents=True, exist_ok=True)
    for name, files in platform.find_runtime_licenses().items():
        (directory / name).mkdir(exist_ok=True)
        for file in files:
            shutil.copy(file, directory / name)
    return directory


def build_wheel(name: str, version: str, optimization: str = FULL_OPTIMIZATION) -> Path:
    """Builds a wheel inside its build directory, which can also build `unisono_tests`."""
    platform = PLATFORMS[name]
    build_directory = get_build_directory(name, optimization)
    options = [
        *get_cmake_options(platform.get_compiler_options(), optimization),
        *_get_python_options(platform, version),
        f"-DUNISONO_EXTRA_LICENSES={_collect_runtime_licenses(platform)}",
        "-DUNISONO_BUILD_TESTS=ON",
    ]
    settings = [
        f"build-dir={build_directory}",
        "build.targets=unisono_tool;_core",
        "cmake.python-hints=false",  # They describe the host's Python.
        f"wheel.tags={PYTHON_TAGS[version]}-{platform.tag}",
        *(f"cmake.define.{option.removeprefix('-D')}" for option in options),
    ]
    output_directory = build_directory / "dist" / version
    shutil.rmtree(output_directory, ignore_errors=True)
    run_command(
        *(PYTHON, "-m", "pip", "wheel", "--no-build-isolation", "--no-deps", "."),
        f"--wheel-dir={output_directory}",
        *(f"--config-settings={setting}" for setting in settings),
        quiet=True,
    )
    (wheel,) = output_directory.iterdir()
    return wheel


def prepare_environment() -> None:
    if not system.has_apt():
        sys.exit("Cross-builds require Debian or Ubuntu: they get the libraries' sources with apt.")
    build.prepare_environment()
    system.install_apt_packages(["make", "patch", "perl"])
    build.install_requirements("requirements-platforms.txt")


def audit_wheels(wheels: Sequence[Path]) -> None:
    variables = {"UNISONO_WHEELS": os.pathsep.join(map(str, wheels))}
    run_command(PYTHON, "-m", "pytest", "-q", "tests/platforms/test_wheels.py", env=variables)


def build_release(names: Sequence[str], versions: Sequence[str] | None) -> None:
    if unknown := set(names) - set(PLATFORMS):
        sys.exit(f"Unknown platform: {', '.join(unknown)}. Valid platforms: {', '.join(PLATFORMS)}")
    prepare_environment()
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    wheels = []
    for name in names or PLATFORMS:
        for version in versions or PYTHON_TAGS:
            with log_duration(f"Wheel for {name}, Python {version}"):
                wheels.append(Path(shutil.copy(build_wheel(name, version), OUTPUT_DIRECTORY)))
    audit_wheels(wheels)
    print(*wheels, sep="\n")
