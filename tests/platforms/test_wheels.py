"""The contents of the wheels in UNISONO_WHEELS. Run by `dev.py wheels` and `dev.py platforms`."""

import email
import fnmatch
import json
import os
import re
import sys
import zipfile
from pathlib import Path

import lief
import pytest

from support import run_command

WHEELS = [Path(path) for path in os.environ["UNISONO_WHEELS"].split(os.pathsep)]
LIBRARY_LICENSES = {"cli11", "highway", "json", "libuv", "nanobind", "openssl", "robin-map"}
RUNTIME_LICENSES = {
    "linux": {"gcc-runtime"},
    "win": {"gcc-runtime", "mingw-w64", "winpthreads"},
    "macos": {"libcxx", "libcxxabi", "zig"},
}
SYSTEM_LIBRARIES = {
    "linux": r"(ld-linux-.*|lib(c|dl|gcc_s|m|pthread|rt|util))\.so\.\d",
    "win": r"(api-ms-win-.*|advapi32|bcrypt|dbghelp|iphlpapi|kernel32|ntdll|ole32|psapi|python3\d*"
    r"|shell32|user32|userenv|ws2_32)\.dll",
    "macos": r"/usr/lib/lib(system\.b|c\+\+\.1)\.dylib",
}
UNAVOIDABLE_EXPORTS = {
    "linux": "",
    # nanobind marks its exception classes dllexport, which no linker option overrides.
    "win": r".*(python_error|builtin_exception).*",
    # Zig's linker exports its own symbols, and libc++'s operators new and delete.
    "macos": r"_mh_dylib_header|__dso_handle|_Z(d[al]Pv|n[aw]m).*",
}

lief.logging.disable()


def get_system(wheel):
    return re.search("linux|win|macos", wheel.stem.rpartition("-")[2])[0]


def parametrize_wheels(pattern="*"):
    wheels = [wheel for wheel in WHEELS if wheel.match(pattern)]
    return pytest.mark.parametrize("wheel", wheels, ids=lambda wheel: wheel.stem)


def read_file(wheel, pattern):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = fnmatch.filter(archive.namelist(), pattern)
        return archive.read(name)


def parse_module(wheel):
    suffix = "pyd" if get_system(wheel) == "win" else "so"
    return lief.parse(read_file(wheel, f"unisono/_core*.{suffix}"))


def parse_tool(wheel):
    return lief.parse(read_file(wheel, "*.data/scripts/unisono*"))


@parametrize_wheels()
def test_wheel_has_type_stubs_and_no_other_binaries(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
        (tool,) = fnmatch.filter(names, "*.data/scripts/unisono*")
        assert tool.endswith(".exe") or archive.getinfo(tool).external_attr >> 16 & 0o111
    assert {"unisono/py.typed", "unisono/_core.pyi"} <= set(names)
    assert len([name for name in names if not name.endswith((".py", ".pyi", ".typed"))]) == 2


@parametrize_wheels()
def test_torch_is_only_an_extra(wheel):
    metadata = email.message_from_bytes(read_file(wheel, "*.dist-info/METADATA"))
    assert metadata.get_all("Requires-Dist") == [
        'torch>=2.11; extra == "torch"',
        'cloudpickle>=3; extra == "notebook"',
    ]


def list_licenses(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = fnmatch.filter(archive.namelist(), "*.dist-info/licenses/*/*")
        return {Path(file).parent.name for file in files if len(archive.read(file)) > 500}


@parametrize_wheels()
def test_wheel_has_the_license_of_each_library(wheel):
    assert list_licenses(wheel) >= LIBRARY_LICENSES
    assert b"Apache License" in read_file(wheel, "*.dist-info/licenses/LICENSE")


@parametrize_wheels()
def test_wheel_has_each_runtime_license(wheel):
    assert list_licenses(wheel) - LIBRARY_LICENSES == RUNTIME_LICENSES[get_system(wheel)]


@parametrize_wheels()
def test_binaries_link_only_system_libraries(wheel):
    """In particular, no uv.dll, msvcp140.dll or libstdc++.so: PyTorch loads older ones."""
    pattern = SYSTEM_LIBRARIES[get_system(wheel)]
    for binary in (parse_module(wheel), parse_tool(wheel)):
        libraries = binary.libraries
        if get_system(wheel) == "macos":
            libraries = [item.name for item in libraries if item.command != item.TYPE.ID_DYLIB]
        assert libraries
        assert [name for name in libraries if not re.fullmatch(pattern, name.lower())] == []


@parametrize_wheels()
def test_module_exports_only_its_init_function(wheel):
    module = parse_module(wheel)
    if get_system(wheel) == "win":
        names = [entry.name for entry in module.get_export().entries]
    else:
        names = [symbol.name.removeprefix("_") for symbol in module.exported_symbols]
    pattern = UNAVOIDABLE_EXPORTS[get_system(wheel)]
    assert [name for name in names if not re.fullmatch(pattern, name)] == ["PyInit__core"]


@parametrize_wheels("*-manylinux_*")
def test_auditwheel_accepts_the_manylinux_tag(wheel):
    result = run_command(sys.executable, "-m", "auditwheel", "show", "--json", wheel)
    report = json.loads(result.stdout)
    required, claimed = (
        re.search(r"manylinux_2_(\d+)_(\w+)", tag) for tag in (report["overall_tag"], wheel.stem)
    )
    assert required and int(required[1]) <= int(claimed[1]) and required[2] == claimed[2], report


@parametrize_wheels("*-abi3-*")
def test_module_uses_only_the_stable_abi(wheel):
    run_command(sys.executable, "-m", "abi3audit", "--strict", "--verbose", wheel)


@parametrize_wheels("*-macosx_*")
def test_macos_binaries_are_signed_and_target_the_tagged_version(wheel):
    """On arm64, macOS refuses to load code without a signature."""
    version = [int(number) for number in wheel.stem.split("_")[1:3]]
    for binary in (parse_module(wheel), parse_tool(wheel)):
        assert binary.has_code_signature
        assert binary.build_version.minos[:2] == version
