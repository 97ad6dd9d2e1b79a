"""Installing the package into new virtual environments."""

import email
import importlib.metadata
import os
import re
import shutil
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest
import torch

import unisono._core
from support import ROOT, UNISONO, WINDOWS, linux_only, run_command, start_process, write_script

TRAIN = """
    import torch, unisono.torch
    world = unisono.torch.init()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([1.0 + world.rank])).sum().backward()
    print_line(model.module.weight.grad.item())
"""


def run_without_timeout(*command, **options):
    """A full build can exceed the timeout of run_command()."""
    process = start_process(*command, **options)
    output = "".join(process.communicate())
    assert process.returncode == 0, output


class Environment:
    def __init__(self, directory, with_torch=True):
        venv.create(directory, with_pip=True, symlinks=not WINDOWS)
        self.directory = directory
        self.scripts = directory / ("Scripts" if WINDOWS else "bin")
        self.python = self.scripts / "python"
        query = "import sysconfig; print(sysconfig.get_path('purelib'))"
        self.site = Path(run_command(self.python, "-c", query).stdout.strip())
        if with_torch:
            self._link_packages()

    def _link_packages(self):
        """Symlinks torch and the other installed packages. An installer that replaces one of them
        removes only its metadata, which is a copy that lists no files."""
        for entry in Path(torch.__file__).parents[1].iterdir():
            link = self.site / entry.name
            if link.exists() or entry.name.startswith(("unisono", "pip", "setuptools")):
                continue
            if entry.suffix == ".dist-info":
                link.mkdir()
                shutil.copy(entry / "METADATA", link)
                (link / "RECORD").write_text(f"{entry.name}/METADATA,,\n{entry.name}/RECORD,,\n")
                (link / "WHEEL").write_text("Wheel-Version: 1.0\nTag: py3-none-any\n")
            elif entry.suffix != ".pth":
                link.symlink_to(entry, entry.is_dir())

    def is_torch_unchanged(self):
        (record,) = self.site.glob("torch-*.dist-info/RECORD")
        return (self.site / "torch").is_symlink() and len(record.read_text().splitlines()) == 2

    def install_package(self, installer, source):
        command = {"pip": [self.python, "-m", "pip"], "uv": ["uv", "pip"]}
        path = f"{self.scripts}{os.pathsep}{os.environ['PATH']}"
        env = {"VIRTUAL_ENV": self.directory, "PATH": path}
        run_without_timeout(*command[installer], "install", source, env=env, cwd=self.directory)

    def run_script(self, text):
        script = write_script(self.directory, text)
        return run_command(
            self.scripts / "unisono", "run", "-n", 2, script, cwd=self.directory
        ).stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the working tree, committed to a new git repository."""
    directory = tmp_path_factory.mktemp("source")
    for name in run_command(
        "git", "ls-files", "-co", "--exclude-standard", cwd=ROOT
    ).stdout.splitlines():
        if (ROOT / name).exists():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    identity_flags = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for arguments in (["init"], ["add", "."], [*identity_flags, "commit", "-m", "All"]):
        run_command("git", *arguments, cwd=directory)
    return directory


def _build_distribution(source, kind, directory):
    run_without_timeout(sys.executable, "-m", "build", kind, "-o", directory, source, cwd=directory)
    return next(directory.iterdir())


@pytest.fixture(scope="module")
def sdist(source, tmp_path_factory):
    return _build_distribution(source, "--sdist", tmp_path_factory.mktemp("sdist"))


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    return _build_distribution(source, "--wheel", tmp_path_factory.mktemp("wheel"))


@pytest.mark.long
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("source_kind", ["wheel", "sdist", "source"])
def test_install_preserves_the_existing_torch(request, tmp_path, installer, source_kind):
    path = request.getfixturevalue(source_kind)
    environment = Environment(tmp_path / "venv")
    environment.install_package(
        installer, f"git+{path.as_uri()}" if source_kind == "source" else path
    )
    assert environment.is_torch_unchanged()
    assert environment.run_script(TRAIN) == "1.5\n1.5\n"


@pytest.mark.long
def test_wheel_and_sdist_require_no_package(wheel, sdist):
    name = f"unisono-{unisono.__version__}"
    with zipfile.ZipFile(wheel) as wheel_files, tarfile.open(sdist) as sdist_files:
        assert {"unisono/py.typed", "unisono/_core.pyi"} <= set(wheel_files.namelist())
        texts = [
            wheel_files.read(f"{name}.dist-info/METADATA"),
            sdist_files.extractfile(f"{name}/PKG-INFO").read(),
        ]
    for text in texts:
        requirements = email.message_from_bytes(text).get_all("Requires-Dist")
        assert requirements == [
            'torch>=2.11; extra == "torch"',
            'cloudpickle>=3; extra == "notebook"',
        ]


@pytest.mark.long
def test_package_builds_without_torch(sdist, tmp_path):
    environment = Environment(tmp_path / "venv", with_torch=False)
    environment.install_package("pip", sdist)
    assert list(environment.site.glob("torch*")) == []
    code = "import unisono; unisono.Group().all_reduce(data := bytearray([2])); print_line(data[0])"
    assert environment.run_script(code) == "4\n4\n"
    assert "No problems" in run_command(environment.scripts / "unisono", "doctor").stdout


def test_package_includes_the_licences_of_bundled_libraries():
    files = importlib.metadata.distribution("unisono").files
    texts = {file.parent.name: file.read_text() for file in files if "licenses" in file.parts}
    for name in ["cli11", "highway", "json", "libuv", "nanobind", "openssl", "robin-map"]:
        assert "copyright" in texts[name].lower()


@linux_only
@pytest.mark.parametrize("path", [unisono._core.__file__, UNISONO], ids=["module", "tool"])
def test_installed_binaries_need_neither_torch_nor_libstdcxx(path):
    libraries = re.findall(r"NEEDED.*\[(lib[^.]+)", run_command("readelf", "-d", path).stdout)
    assert "libc" in libraries
    assert [name for name in libraries if re.match(r"lib(stdc\+\+|torch|c10)", name)] == []


@linux_only
def test_installed_module_exports_only_its_init_function():
    result = run_command("nm", "-D", "--defined-only", "--just-symbols", unisono._core.__file__)
    assert result.stdout.split() == ["PyInit__core"]


def _configure_as_windows(directory, cmake_code, status):
    """Runs `cmake_code` with the variables that identify Windows and MSVC."""
    (directory / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 4.4)\nproject(test C)\nset(WIN32 ON)\nset(MSVC ON)\n"
        f'set(modules "{ROOT.as_posix()}/cmake")\n{cmake_code}'
    )
    result = run_command("cmake", "-S", directory, "-B", directory / "build", status=status)
    return " ".join(result.stderr.split())


@linux_only
def test_windows_module_ignores_installed_shared_libraries(tmp_path):
    code = """
        set(UNISONO_BUILD_PYTHON ON)
        set(GIT_EXECUTABLE false CACHE FILEPATH "")
        include(${modules}/dependencies.cmake)
    """
    assert "compiles libuv, highway, openssl" in _configure_as_windows(tmp_path, code, status=1)


@linux_only
def test_msvc_build_does_not_depend_on_the_loaded_msvcp140(tmp_path):
    code = """
        set(UNISONO_STATIC_RUNTIME ON)
        include(${modules}/runtime.cmake)
        get_directory_property(definitions COMPILE_DEFINITIONS)
        message("${definitions} ${CMAKE_MSVC_RUNTIME_LIBRARY}")
    """
    output = _configure_as_windows(tmp_path, code, status=0)
    assert output == "_DISABLE_CONSTEXPR_MUTEX_CONSTRUCTOR MultiThreaded"
