"""`dev.py torch-versions`: tests one Linux wheel beside several versions of torch."""

import os
import platform
import re
import shutil
import subprocess
import sys
import venv
from collections.abc import Sequence
from pathlib import Path

from devtools import build, system, wheels
from devtools.shell import BUILD, PYTHON, ROOT, get_executable, log_duration, run_command

DEFAULT_VERSIONS = ["2.11", "2.14", "2.15", "2.16"]
DIRECTORY = BUILD / "torch-versions"
BUILD_TOOL_PATTERN = re.compile(
    r"(.+-)?(as|c\+\+|c89|c99|cc|clang(\+\+)?|cmake|cpp|g\+\+|gcc|ld(\..+)?|make|ninja)(-[\d.]+)?"
)


def link_programs_except_build_tools(sources: Sequence[Path], directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    programs = {path.name: path for source in sources for path in source.glob("*")}
    for name, path in programs.items():
        if not BUILD_TOOL_PATTERN.fullmatch(name) and name != "nvcc":
            (directory / name).symlink_to(path)


def _create_environment(version: str, torch_directory: str, wheel: Path) -> Path:
    """Returns the interpreter. It finds pytest and torch's other dependencies in .venv."""
    directory = DIRECTORY / version
    python = directory / "bin" / "python"
    venv.create(directory, symlinks=True)
    install = [str(get_executable("uv")), "pip", "install", "-q", f"--python={python}"]
    search_path = [build.get_site_packages(PYTHON)]
    if torch_directory:
        search_path.insert(0, Path(torch_directory).resolve())
        system.write_wrapper(python.with_name("torchrun"), f'"{python}" -m torch.distributed.run')
    else:
        run_command(*install, "--compile-bytecode", f"torch=={version}.*")
    run_command(*install, "--no-index", "--reinstall", wheel)
    text = "".join(f"{path}\n" for path in search_path)
    (build.get_site_packages(python) / "search-path.pth").write_text(text, encoding="utf-8")
    return python


def _find_backend_tests() -> list[str]:
    files = sorted((ROOT / "tests" / "python").glob("test_*.py"))
    pattern = re.compile(rb"import torch|run_ranks|write_report_script")
    return [str(file) for file in files if pattern.search(file.read_bytes())]


def _run_tests(python: Path, version: str, pytest_arguments: Sequence[str]) -> bool:
    excluded = ("CC", "CXX", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    variables = {name: value for name, value in os.environ.items() if name not in excluded}
    variables["PATH"] = f"{python.parent}{os.pathsep}{DIRECTORY / 'bin'}"
    script = f"import torch; assert (v := torch.__version__).startswith('{version}.'), v"
    has_paths = any(
        argument.startswith(("tests/", str(ROOT / "tests"))) for argument in pytest_arguments
    )
    options = ["-q", "-n", "2", "-m", "not long", *pytest_arguments]
    commands = [
        ["-c", script],
        ["-m", "pytest", *options, *([] if has_paths else _find_backend_tests())],
    ]
    return all(
        subprocess.run([str(python), *arguments], env=variables, cwd=ROOT).returncode == 0
        for arguments in commands
    )


def run_tests(specifications: Sequence[str] | None, pytest_arguments: Sequence[str]) -> None:
    """Each specification is VERSION, or VERSION=DIRECTORY to use the torch in that directory."""
    wheels.prepare_environment()
    python_version = min(sys.version_info[:2], (3, 12))
    name = "linux-x86_64" if platform.machine() == "x86_64" else "linux-arm64"
    with log_duration(f"Wheel for {name}"):
        wheel = wheels.build_wheel(name, "{}.{}".format(*python_version))
    system_directories = [Path(path) for path in ("/sbin", "/bin", "/usr/sbin", "/usr/bin")]
    link_programs_except_build_tools(system_directories, DIRECTORY / "bin")
    failed_versions = []
    for specification in specifications or DEFAULT_VERSIONS:
        version, _, torch_directory = specification.partition("=")
        with log_duration(f"Tests with torch {version}"):
            python = _create_environment(version, torch_directory, wheel)
            if not _run_tests(python, version, pytest_arguments):
                failed_versions.append(version)
    if failed_versions:
        sys.exit(f"The tests failed with torch {', '.join(failed_versions)}")
