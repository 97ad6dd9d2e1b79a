"""Selects GCC 16 for native Linux builds, and installs it if the system's GCC is older."""

import os
import platform
import shlex
from pathlib import Path

from devtools import system
from devtools.shell import BUILD, capture_output

MIN_MAJOR_VERSION = 16
CONDA_PREFIX = BUILD / f"gcc-{MIN_MAJOR_VERSION}"
WRAPPERS = {"CC": CONDA_PREFIX / "wrappers" / "gcc", "CXX": CONDA_PREFIX / "wrappers" / "g++"}


def _is_supported(compiler: str) -> bool:
    version = capture_output(compiler, "-dumpfullversion")  # Clang rejects this flag.
    return version is not None and int(version.partition(".")[0]) >= MIN_MAJOR_VERSION


def _install_from_conda_forge() -> None:
    """Installs GCC, with wrappers that use the system's headers and libraries, not conda's."""
    machine = platform.machine()
    conda_platform = "linux-64" if machine == "x86_64" else f"linux-{machine}"
    system.install_conda_packages(CONDA_PREFIX, [f"gxx_impl_{conda_platform}={MIN_MAJOR_VERSION}"])
    multiarch = f"{machine}-linux-gnu"
    system_libraries = Path("/usr/lib", multiarch)
    if not system_libraries.is_dir():
        system_libraries = Path("/usr/lib64")
    flags = [
        "--sysroot=/",
        f"-idirafter/usr/include/{multiarch}",
        f"-B{CONDA_PREFIX / 'lib'}",
        f"-B{system_libraries}",
        f"-Wl,-rpath,{CONDA_PREFIX / 'lib'}",
    ]
    for wrapper in WRAPPERS.values():
        wrapper.parent.mkdir(exist_ok=True)
        compiler = CONDA_PREFIX / "bin" / f"{machine}-conda-linux-gnu-{wrapper.name}"
        system.write_wrapper(wrapper, f"exec {shlex.join([str(compiler), *flags])}")


def select_compiler() -> None:
    """Sets CC and CXX in os.environ, unless CXX is set or the default compiler is supported."""
    if os.environ.get("CXX") or _is_supported("c++"):
        return
    if _is_supported(f"g++-{MIN_MAJOR_VERSION}"):
        os.environ.update(CC=f"gcc-{MIN_MAJOR_VERSION}", CXX=f"g++-{MIN_MAJOR_VERSION}")
        return
    if not WRAPPERS["CXX"].exists():
        _install_from_conda_forge()
    os.environ.update({name: str(wrapper) for name, wrapper in WRAPPERS.items()})


def _find_library(name: str) -> Path:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    return Path(capture_output(*compiler, f"-print-file-name={name}") or name).resolve()


def get_preload_variables() -> dict[str, str]:
    """Returns the environment variables that load conda-forge's libstdc++, if it is in use.

    The tests' mock device shares a libstdc++.so with PyTorch, which would load the system's older
    one. The package has its own static copy.
    """
    if os.environ.get("CXX") != str(WRAPPERS["CXX"]):
        return {}
    return {"LD_PRELOAD": str(CONDA_PREFIX / "lib" / "libstdc++.so.6")}


def get_clang_flag() -> str:
    """Returns the flag that makes Clang use the selected GCC's standard library."""
    return f"--gcc-install-dir={_find_library('libgcc.a').parent}"


def get_clang_options() -> list[str]:
    """Returns the CMake options that compile, link and run Clang's output with that library."""
    runtime_directory = _find_library("libstdc++.so").parent
    return [
        f"-DCMAKE_CXX_FLAGS={get_clang_flag()}",
        f"-DCMAKE_EXE_LINKER_FLAGS=-L{runtime_directory} -Wl,-rpath,{runtime_directory}",
    ]
