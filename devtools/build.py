"""Creates the virtual environment, and runs the CMake and pip builds."""

import importlib.metadata
import sys
import sysconfig
import venv
from pathlib import Path

from devtools import native_gcc, shell, system
from devtools.shell import BUILD, PYTHON, ROOT, VENV, WINDOWS, get_executable, log_step, run_pip

# One build directory per platform and Python version.
MAIN_BUILD = BUILD / sysconfig.get_platform() / (sys.implementation.cache_tag or "python")
MIN_TORCH_VERSION = (2, 11)
TORCH_REQUIREMENT = "torch>={}.{}".format(*MIN_TORCH_VERSION)
BUILD_FILES = ["CMakeLists.txt", "pyproject.toml"]


def _is_stamp_current(name: str, state: str) -> bool:
    stamp = VENV / f"{name}.stamp"
    return stamp.exists() and stamp.read_text(encoding="utf-8") == state


def _write_stamp(name: str, state: str) -> None:
    (VENV / f"{name}.stamp").write_text(state, encoding="utf-8")


def _find_torch_site_packages() -> Path | None:
    try:
        torch = importlib.metadata.distribution("torch")
    except importlib.metadata.PackageNotFoundError:
        return None
    if tuple(map(int, torch.version.split(".")[:2])) < MIN_TORCH_VERSION:
        log_step(f"Ignoring torch {torch.version}: Unisono needs {TORCH_REQUIREMENT}")
        return None
    return Path(str(torch.locate_file("")))


def get_site_packages(python: Path) -> Path:
    script = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(shell.capture_output(python, "-c", script) or "")


def _create_venv() -> None:
    log_step(f"Creating {VENV}")
    venv.create(VENV, with_pip=True, clear=True, symlinks=not WINDOWS)
    if (torch_site := _find_torch_site_packages()) is not None:
        # Install these before writing the .pth file. Otherwise pip accepts the copies in
        # torch_site, and creates no executables in .venv.
        run_pip("install", "cmake", "ninja")
        log_step(f"Using the torch in {torch_site}")
        pth_file = get_site_packages(PYTHON) / "existing-torch.pth"
        pth_file.write_text(f"{torch_site}\n", encoding="utf-8")
    _write_stamp("created", "")


def install_requirements(name: str, *pip_arguments: str) -> None:
    state = (ROOT / name).read_text(encoding="utf-8") + " ".join(pip_arguments)
    if not _is_stamp_current(name, state):
        log_step(f"Installing {' '.join([name, *pip_arguments])}")
        run_pip("install", "-r", name, *pip_arguments)
        _write_stamp(name, state)


def prepare_environment() -> None:
    system.install_prerequisites()
    if sys.platform == "linux":
        native_gcc.select_compiler()
    if not (_is_stamp_current("created", "") and PYTHON.exists()):
        _create_venv()
    install_requirements("requirements-dev.txt", TORCH_REQUIREMENT)


def _compute_source_fingerprint() -> str:
    paths = [*BUILD_FILES, "bindings", "cmake", "include", "python", "src", "tools"]
    files = (file for path in paths for file in [ROOT / path, *(ROOT / path).rglob("*")])
    return "\n".join(
        f"{file} {file.stat().st_mtime_ns}"
        for file in sorted(files)
        if file.is_file() and "__pycache__" not in file.parts
    )


def install_package() -> None:
    """Builds the library, the tool and the module, and installs the package into .venv."""
    prepare_environment()
    state = _compute_source_fingerprint()
    is_installed = MAIN_BUILD.exists() and get_executable("unisono").exists()
    if is_installed and _is_stamp_current("package", state):
        return
    with shell.log_duration("Building Unisono (a few minutes the first time)"):
        shell.run_command(
            *(PYTHON, "-m", "pip", "install", "--no-build-isolation", "--no-deps", "."),
            f"--config-settings=build-dir={MAIN_BUILD}",
            "--config-settings=cmake.define.UNISONO_BUILD_TESTS=ON",
            "--config-settings=cmake.define.UNISONO_INSTALL=ON",
            "--config-settings=build.targets=unisono_tool;unisono_shared;_core",
            quiet=True,
        )
    _write_stamp("package", state)


def run_cmake(*arguments: str | Path) -> None:
    shell.run_command(get_executable("cmake"), *arguments, quiet=True)


def configure_cmake(build_directory: Path, *options: str) -> None:
    run_cmake("-S", ROOT, "-B", build_directory, "-G", "Ninja", *options)


def build_target(build_directory: Path, target: str) -> None:
    run_cmake("--build", build_directory, "--config", "Release", "--target", target)
