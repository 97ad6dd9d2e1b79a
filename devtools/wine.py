"""CPython and PyTorch for Windows, run under Wine."""

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from devtools import toolchains, wheels
from devtools.shell import get_executable, log_step, run_command

PYTHON_VERSION = wheels.STABLE_ABI_VERSION
PYTHON_PREFIX = toolchains.get_python_prefix("win-64", PYTHON_VERSION)
REQUIREMENTS = (
    "accelerate distlib hypothesis numpy pip psutil pytest scikit-learn torch tqdm "
    "safetensors==0.4.3"  # Later versions import bcryptprimitives.dll, which Wine 8 lacks.
)
# torch.multiprocessing.spawn calls os.getppid(), which calls a function that Wine 8 lacks.
SITE_CUSTOMIZATION = "import os; os.getppid = lambda: __import__('psutil').Process().ppid()\n"
ADDR_NO_RANDOMIZE = 0x40000
DLL_OVERRIDES = [
    "mscoree,mshtml=",  # Do not offer to download .NET or a browser.
    "wbemprox=",  # Python's WMI queries call a function that Wine lacks. They have a fallback.
    # NumPy and PyTorch need Microsoft's runtimes, which are installed with Python.
    "ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b",
]
ENVIRONMENT = {
    "WINEPREFIX": str(toolchains.DOWNLOAD_DIRECTORY / "wine"),
    "WINEDEBUG": "-all",
    "WINEPATH": f"Z:{PYTHON_PREFIX};Z:{PYTHON_PREFIX / 'Scripts'}".replace("/", "\\"),
    "WINEDLLOVERRIDES": ";".join(DLL_OVERRIDES),
    "KMP_AFFINITY": "disabled",  # Intel's OpenMP calls a function that Wine lacks.
    "PYTHONDONTWRITEBYTECODE": "",  # Without cached bytecode, each import of torch compiles it.
}
WRITE_LAUNCHERS = """
import importlib.metadata, sysconfig
from distlib.scripts import ScriptMaker
maker = ScriptMaker(None, sysconfig.get_path("scripts"))
maker.variants, maker.clobber = {""}, True
for name in ("torchrun", "accelerate"):
    (entry,) = importlib.metadata.entry_points(group="console_scripts", name=name)
    maker.make(f"{name} = {entry.value}")
"""


@contextlib.contextmanager
def run_server() -> Iterator[None]:
    """Starts Wine's services, which would otherwise inherit the first program's output pipes."""
    # With ASLR, one start in thousands fails: the heap overlaps a page that Wine maps at a fixed
    # address.
    ctypes.CDLL(None).personality(ADDR_NO_RANDOMIZE)
    Path(ENVIRONMENT["WINEPREFIX"]).mkdir(parents=True, exist_ok=True)

    def run_silently(*command: str) -> int:
        environment = {**os.environ, **ENVIRONMENT}
        output = subprocess.DEVNULL
        return subprocess.run(command, env=environment, stdout=output, stderr=output).returncode

    # This fails if a server is running, which then belongs to another process.
    is_owner = run_silently("wineserver", "--persistent=600") == 0
    try:
        if is_owner:
            run_silently("wineboot")
            run_silently("winecfg", "-v", "win10")
        yield
    finally:
        for flag in ("--kill", "--wait") if is_owner else ():
            run_silently("wineserver", flag)


def run_program(*command: str | Path) -> None:
    # Under Wine, Python starts only if its standard streams are pipes or files.
    pipe_wrapper = ["bash", "-o", "pipefail", "-c", 'true | "$@" 2>&1 | cat', "bash"]
    run_command(*pipe_wrapper, "wine", *command, env=ENVIRONMENT)


def download_packages() -> None:
    """Installs Python and REQUIREMENTS with the host's tools, which are faster than under Wine."""
    toolchains.install_python("win-64", PYTHON_VERSION)
    stamp = PYTHON_PREFIX / "requirements.stamp"
    if stamp.exists() and stamp.read_text(encoding="utf-8") == REQUIREMENTS:
        return
    log_step("Installing PyTorch for Windows")
    site_packages = PYTHON_PREFIX / "Lib" / "site-packages"
    run_command(
        *(get_executable("uv"), "pip", "install", "-q", "--no-cache", "--only-binary=:all:"),
        *("--python-platform=windows", f"--python-version={PYTHON_VERSION}"),
        f"--target={site_packages}",
        *REQUIREMENTS.split(),
    )
    (site_packages / "wine.pth").write_text(SITE_CUSTOMIZATION, encoding="utf-8")
    stamp.write_text(REQUIREMENTS, encoding="utf-8")


def install_wheel(wheel: Path) -> None:
    """Installs `wheel` with Windows' pip. The server must be running."""
    download_packages()
    run_program("python", "-c", WRITE_LAUNCHERS)
    options = ["-q", "--isolated", "--no-index", "--force-reinstall", "--disable-pip-version-check"]
    run_program("python", "-m", "pip", "install", *options, f"Z:{wheel}")
