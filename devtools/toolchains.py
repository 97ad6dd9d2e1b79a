"""Cross-compilers, and the sources and interpreters that cross-builds need."""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from devtools import system
from devtools.shell import BUILD, capture_output, log_step, run_command, run_pip

DOWNLOAD_DIRECTORY = BUILD / "platforms"
CROSS_GCC_VERSION = "15.2"
# Maps each processor to its conda platform and GCC version.
LINUX_COMPILERS = {"x86_64": ("linux-64", "16"), "aarch64": ("linux-aarch64", CROSS_GCC_VERSION)}
GLIBC_VERSION = "2.28"  # The minimum of PyTorch's own wheels.
ZIG_VERSION = "0.17.1"
MACOS_DEPLOYMENT_TARGET = "14.0"

# Maps each library's FetchContent name to its Debian source package.
SOURCE_PACKAGES = {
    "LIBUV": "libuv1",
    "HIGHWAY": "highway",
    "JSON": "nlohmann-json3",
    "CLI11": "cli11",
    "GOOGLETEST": "googletest",
}


def _list_repositories() -> set[str]:
    """Returns "URI SUITE COMPONENT" for each of the distribution's apt repositories."""
    fields = "--format=$(ORIGIN) $(REPO_URI) $(RELEASE) $(COMPONENT)"
    indexes = capture_output("apt-get", "indextargets", fields, "Created-By: Packages") or ""
    return set(re.findall(r"^(?:Debian|Ubuntu) (\S+ \S+ (?:main|universe))$", indexes, re.M))


def _create_source_lists(directory: Path, repositories: set[str]) -> list[str]:
    """Returns the options of apt's tools for private package lists, in an emptied `directory`."""
    shutil.rmtree(directory, ignore_errors=True)
    for name in ("parts", "lists/partial"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    (directory / "sources.list").write_text(
        "".join(f"deb-src {entry}\n" for entry in sorted(repositories))
    )
    options = [
        f"-oDir::Etc::SourceList={directory / 'sources.list'}",
        f"-oDir::Etc::SourceParts={directory / 'parts'}",
        f"-oDir::State::Lists={directory / 'lists'}",
        f"-oDir::Cache={directory}",
    ]
    run_command("apt-get", *options, "update", quiet=True)
    return options


def _extract_source(directory: Path, package: str) -> None:
    files = directory.glob(f"{package}_*.orig.tar.*")
    (archive,) = (path for path in files if path.suffix != ".asc")
    destination = directory / package
    run_command("tar", "-xf", archive, f"--one-top-level={destination}", "--no-same-owner")


def _download_sources(directory: Path) -> None:
    log_step("Downloading the libraries' sources")
    options = _create_source_lists(directory, _list_repositories())
    packages = SOURCE_PACKAGES.values()
    command = ["apt-get", *options, "source", "--download-only", *packages]
    run_command(*command, cwd=directory, quiet=True)
    for package in packages:
        _extract_source(directory, package)
    # These are security fixes. The patches of the other packages change how they are installed.
    _apply_patches(directory, "libuv1")


def _download_openssl(directory: Path) -> None:
    """Downloads the latest release that apt has. On Debian, that is in a development suite."""
    repositories = _list_repositories()
    archives = {entry.split()[0] for entry in repositories if "/debian/ " in entry}
    suites = ("unstable", "experimental")
    repositories |= {f"{uri} {suite} main" for uri in archives for suite in suites}
    options = _create_source_lists(directory, repositories)
    listing = capture_output("apt-cache", *options, "showsrc", "openssl") or ""
    versions = re.findall(r"^Version: (\d+\.\d+\.\d+-\S+)$", listing, re.M)  # No pre-releases.
    versions.sort(key=lambda version: [*map(int, re.findall(r"\d+", version))], reverse=True)
    # A mirror may list a new version before it has the files.
    for version in versions:
        command = ["apt-get", *options, "source", "--download-only", f"openssl={version}"]
        if subprocess.run(command, cwd=directory, capture_output=True).returncode == 0:
            log_step(f"Downloaded OpenSSL {version}")
            return _extract_source(directory, "openssl")
    sys.exit(f"apt cannot download the source of openssl. It lists these versions: {versions}")


def _apply_patches(directory: Path, package: str) -> None:
    """Applies the distribution's patches to an extracted source package."""
    (source,) = (directory / package).iterdir()
    (archive,) = directory.glob(f"{package}_*.debian.tar.*")
    run_command("tar", "-xf", archive, "--no-same-owner", cwd=source)
    series = source / "debian" / "patches" / "series"
    text = series.read_text(encoding="utf-8") if series.exists() else ""
    for name in re.findall(r"^[^#\s]+", text, re.M):
        run_command("patch", "-p1", "-i", series.with_name(name), cwd=source, quiet=True)


def get_library_source_options() -> list[str]:
    """Returns a FETCHCONTENT_SOURCE_DIR option for each library, downloading it if necessary."""
    options = []
    for directory, download, packages in (
        (DOWNLOAD_DIRECTORY / "sources", _download_sources, SOURCE_PACKAGES),
        (DOWNLOAD_DIRECTORY / "openssl", _download_openssl, {"OPENSSL": "openssl"}),
    ):
        if not (directory / "complete").exists():
            download(directory)
            (directory / "complete").touch()
        options += [
            f"-DFETCHCONTENT_SOURCE_DIR_{name}={next((directory / package).iterdir())}"
            for name, package in packages.items()
        ]
    return options


def _install_conda_environment(name: str, packages: Sequence[str], *options: str) -> Path:
    prefix = DOWNLOAD_DIRECTORY / name
    if not (prefix / "complete").exists():
        system.install_conda_packages(prefix, packages, *options)
        (prefix / "complete").touch()
    return prefix


def _install_gcc(conda_platform: str, version: str, triple: str, *packages: str) -> Path:
    """Returns the common prefix of the tools' paths. Append "-gcc" or "-g++" to it."""
    compiler = f"gxx_impl_{conda_platform}={version}"
    prefix = _install_conda_environment(f"gcc-{version}-{conda_platform}", [compiler, *packages])
    return prefix / "bin" / triple


def _install_windows_gcc() -> Path:
    return _install_gcc("win-64", CROSS_GCC_VERSION, "x86_64-w64-mingw32")


def install_linux_gcc(processor: str) -> Path:
    """Installs a GCC that links against glibc GLIBC_VERSION, whatever the host has."""
    conda_platform, version = LINUX_COMPILERS[processor]
    sysroot = f"sysroot_{conda_platform}={GLIBC_VERSION}"
    return _install_gcc(conda_platform, version, f"{processor}-conda-linux-gnu", sysroot)


def _get_gcc_options(system_name: str, processor: str, tool_prefix: Path) -> list[str]:
    return [
        f"-DCMAKE_SYSTEM_NAME={system_name}",
        f"-DCMAKE_SYSTEM_PROCESSOR={processor}",
        f"-DCMAKE_C_COMPILER={tool_prefix}-gcc",
        f"-DCMAKE_CXX_COMPILER={tool_prefix}-g++",
    ]


def get_linux_options(processor: str) -> list[str]:
    return _get_gcc_options("Linux", processor, install_linux_gcc(processor))


def get_windows_options() -> list[str]:
    options = _get_gcc_options("Windows", "AMD64", _install_windows_gcc())
    # For the test executable and its module.
    return [*options, *(f"-DCMAKE_{kind}_LINKER_FLAGS=-static" for kind in ("EXE", "MODULE"))]


def find_mingw_licenses() -> dict[str, list[Path]]:
    """Returns the licenses of MinGW's static libraries. conda leaves them in its package cache."""
    records = _install_windows_gcc().parents[1] / "conda-meta"
    licenses = {}
    for name, package in {"mingw-w64": "crt", "winpthreads": "winpthreads"}.items():
        (record,) = records.glob(f"mingw-w64-*-{package}-*.json")
        directory = Path(json.loads(record.read_bytes())["extracted_package_dir"])
        files = (directory / "info" / "licenses").rglob("*")
        licenses[name] = [file for file in files if file.is_file()]
    return licenses


def find_zig_licenses() -> dict[str, list[Path]]:
    """Returns the licenses of the runtime libraries that Zig links statically."""
    directory = _install_zig().parent
    libraries = ("libcxx", "libcxxabi")
    return {
        "zig": [directory / "LICENSE"],
        **{name: [directory / "lib" / name / "LICENSE.TXT"] for name in libraries},
    }


def _install_zig() -> Path:
    """Zig includes Clang, libc++, the macOS headers and a Mach-O linker."""
    directory = DOWNLOAD_DIRECTORY / f"zig-{ZIG_VERSION}"
    if not (directory / "ziglang").exists():
        log_step(f"Installing Zig {ZIG_VERSION}")
        run_pip("install", "--target", directory, f"ziglang=={ZIG_VERSION}")
    return directory / "ziglang" / "zig"


def get_macos_options(processor: str) -> list[str]:
    """Writes wrapper scripts for Zig's tools, and returns the CMake options that select them."""
    zig = _install_zig()
    options = ["-DCMAKE_SYSTEM_NAME=Darwin", f"-DCMAKE_SYSTEM_PROCESSOR={processor}"]
    # Zig's linker supports neither -bundle nor the response file that lists Python's symbols. Its
    # ranlib accepts none of Apple's flags, only the archive.
    rewrite_flags = (
        "for flag; do shift; case $flag in -bundle) flag=-shared ;; "
        '-Wl,@*) flag=-Wl,-undefined,dynamic_lookup ;; esac; set -- "$@" "$flag"; done'
    )
    # If every link strips, as nanobind's does, Zig builds its libc++ once and with no debug data.
    flags = f"-target {processor}-macos.{MACOS_DEPLOYMENT_TARGET} -fno-sanitize=undefined -Wl,-S"
    # -fno-cxx-modules: otherwise Apple's <math.h> includes <float.h> for INFINITY alone, and the
    # include guard in libc++'s <float.h> then leaves FLT_MAX undefined.
    tools = {
        "C_COMPILER": f'exec "{zig}" cc {flags}',
        "CXX_COMPILER": f'{rewrite_flags}\nexec "{zig}" c++ {flags} -fno-cxx-modules',
        "AR": f'exec "{zig}" ar',
        "RANLIB": f'shift $(($# - 1))\nexec "{zig}" ranlib',
    }
    for variable, command in tools.items():
        script = zig.parents[1] / f"{processor}-{variable.lower()}"
        system.write_wrapper(script, command)
        options.append(f"-DCMAKE_{variable}={script}")
    # The linker does the work of these tools.
    no_op = shutil.which("true")
    return [*options, *(f"-DCMAKE_{tool}={no_op}" for tool in ("INSTALL_NAME_TOOL", "STRIP"))]


def install_actionlint() -> Path:
    if installed := shutil.which("actionlint"):
        return Path(installed)
    return _install_conda_environment("actionlint", ["actionlint"]) / "bin" / "actionlint"


def get_python_prefix(conda_platform: str, version: str) -> Path:
    return DOWNLOAD_DIRECTORY / f"python-{version}-{conda_platform}"


def install_python(conda_platform: str, version: str) -> Path:
    """Installs conda-forge's CPython for any platform, and returns its prefix."""
    name = get_python_prefix(conda_platform, version).name
    prefix = _install_conda_environment(name, [f"python={version}"], "--platform", conda_platform)
    if conda_platform == "win-64":
        # Wine's paths are case-insensitive, so `lib` would shadow `Lib`.
        shutil.rmtree(prefix / "lib", ignore_errors=True)
    return prefix
