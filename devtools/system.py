"""Installs compilers and libraries with apt and conda."""

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from devtools.shell import BUILD, capture_output, log_step, run_command

DEBIAN_PACKAGES = [
    "g++",
    "iproute2",
    "libcli11-dev",
    "libgmock-dev",
    "libgtest-dev",
    "libhwy-dev",
    "libssl-dev",
    "libuv1-dev",
    "nftables",
    "nlohmann-json3-dev",
    "pkg-config",
    "procps",
]


def has_apt() -> bool:
    return sys.platform == "linux" and shutil.which("apt-get") is not None


def install_apt_packages(packages: Sequence[str]) -> None:
    """Installs the missing `packages`. Without root access, exits and prints the command."""
    missing = [
        name
        for name in packages
        if capture_output("dpkg-query", "-W", "-f=${db:Status-Status}", name) != "installed"
    ]
    if not missing:
        return
    install = ["apt-get", "install", "-y", "--no-install-recommends", *missing]
    sudo = [] if capture_output("id", "-u") == "0" else ["sudo"]
    can_prompt = shutil.which("sudo") is not None and sys.stdin.isatty()
    if sudo and not can_prompt and capture_output("sudo", "-n", "true") is None:
        sys.exit(
            f"Some system packages are missing. Install them with:\n  sudo {' '.join(install)}"
        )
    log_step(f"Installing system packages: {' '.join(sudo + install)}")
    run_command(*sudo, "apt-get", "update", quiet=True)
    run_command(*sudo, "env", "DEBIAN_FRONTEND=noninteractive", *install, quiet=True)


def unpack_ssh_server() -> None:
    """Gives the tests an sshd in build/openssh. Installing its package would start a server."""
    directory = BUILD / "openssh"
    if not has_apt() or capture_output("id", "-u") != "0":
        return  # Its tests need root.
    install_apt_packages(["libwrap0", "openssh-client"])
    if any((root / "usr/sbin/sshd").exists() for root in (directory, Path("/"))):
        return
    log_step(f"Unpacking openssh-server into {directory}")
    directory.mkdir(parents=True, exist_ok=True)
    run_command("apt-get", "update", quiet=True)
    run_command("apt-get", "download", "openssh-server", cwd=directory, quiet=True)
    run_command("dpkg-deb", "--extract", max(directory.glob("*.deb")), directory)


def install_conda_packages(prefix: Path, packages: Sequence[str], *options: str) -> None:
    """Creates a conda environment at `prefix` that contains `packages`, from conda-forge."""
    names = ", ".join(packages)
    conda = next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)
    if conda is None:
        sys.exit(
            f"Installing {names} from conda-forge requires micromamba, mamba or conda on PATH. "
            "To install micromamba, see:\n"
            "  https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
        )
    log_step(f"Installing {names} from conda-forge")
    shutil.rmtree(prefix, ignore_errors=True)
    channel = ["--override-channels", "-c", "conda-forge"]
    # The solver needs these versions when --platform is not the host's.
    variables = {"CONDA_OVERRIDE_GLIBC": "2.28", "CONDA_OVERRIDE_OSX": "14.0"}
    command = [conda, "create", "-y", "-p", str(prefix), *channel, *options, *packages]
    run_command(*command, env=variables, quiet=True)


def write_wrapper(script: Path, command: str) -> None:
    """Writes a shell script that runs `command` with the script's arguments appended."""
    script.write_text(f'#!/bin/sh\n{command} "$@"\n', encoding="utf-8")
    script.chmod(0o755)


def install_prerequisites() -> None:
    """Installs DEBIAN_PACKAGES with apt. Without apt, only checks that there is a compiler."""
    if has_apt():
        packages = list(DEBIAN_PACKAGES)
        if sys.base_prefix == "/usr":
            python = f"python{sys.version_info.major}.{sys.version_info.minor}"
            packages += [f"{python}-dev", f"{python}-venv"]
        install_apt_packages(packages)
    elif sys.platform == "darwin":
        if capture_output("xcode-select", "-p") is None:
            sys.exit("A compiler is missing. Install it with:\n  xcode-select --install")
    elif sys.platform == "win32":
        program_files = os.environ.get("PROGRAMFILES(X86)", "")
        vswhere = os.path.join(program_files, "Microsoft Visual Studio", "Installer", "vswhere.exe")
        component = "Microsoft.VisualStudio.Component.VC.Tools.x86.x64"
        query = ["-products", "*", "-requires", component, "-property", "instanceId"]
        if not capture_output(vswhere, *query):
            sys.exit(
                "A compiler is missing. Install it with:\n"
                "  winget install Microsoft.VisualStudio.2022.BuildTools --override "
                '"--passive --add Microsoft.VisualStudio.Workload.VCTools --includeRecommended"'
            )
    elif not (os.environ.get("CXX") or shutil.which("c++")):
        sys.exit(
            "A compiler is missing. Install GCC 16 or later, for example with:\n"
            "  sudo dnf install gcc-c++ git python3-devel"
        )
