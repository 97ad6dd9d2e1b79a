"""`dev.py test`, `dev.py fuzz` and `dev.py lint`."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from devtools import build, native_gcc, shell, system
from devtools.shell import (
    BUILD,
    PYTHON,
    ROOT,
    get_executable,
    log_duration,
    log_step,
    map_parallel,
    run_command,
)

LAUNCHER_PACKAGES = ["mpich", "munge", "openmpi-bin", "slurm-client", "slurmctld", "slurmd"]
FUZZ_TARGETS = ["frames", "handshake", "node_list", "store", "torch_store", "url"]
# Maps each sanitizer to the tests that it excludes: the shadow memory of huge buffers exceeds RAM,
# and the simulator is single-threaded.
SANITIZERS = {"address,undefined": "*Huge*", "thread": "*Huge*:Simulated*"}


def run_test_shards(
    command: Sequence[str], variables: Mapping[str, str], shard_count: int = 2
) -> None:
    """Runs a GoogleTest executable as `shard_count` processes."""

    def run_shard(index: int) -> None:
        shard = {"GTEST_TOTAL_SHARDS": str(shard_count), "GTEST_SHARD_INDEX": str(index)}
        run_command(*command, "--gtest_brief=1", env={**variables, **shard})

    map_parallel(run_shard, range(shard_count))


def run_cpp_tests(name: str, build_directory: Path, *options: str, shard_count: int = 1) -> None:
    with log_duration(f"Building the {name}"):
        build.build_target(build_directory, "unisono_tests")
    command = [str(get_executable("unisono_tests", build_directory / "bin")), *options]
    variables = {"TSAN_OPTIONS": "suppressions=tests/cpp/tsan-suppressions.txt"}
    with log_duration(name):
        run_test_shards(command, variables, shard_count)


def _run_sanitized_tests() -> None:
    for sanitizer, excluded_tests in SANITIZERS.items():
        build_directory = BUILD / f"sanitize-{sanitizer.partition(',')[0]}"
        build.configure_cmake(
            build_directory,
            "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -g1",
            f"-DUNISONO_SANITIZE={sanitizer}",
            "-DUNISONO_BUILD_TESTS=ON",
            "-DUNISONO_BUILD_TOOL=OFF",
        )
        name = f"C++ tests with -fsanitize={sanitizer}"
        run_cpp_tests(name, build_directory, f"--gtest_filter=-{excluded_tests}", shard_count=2)


def _run_python_tests(pytest_arguments: Sequence[str], include_long_tests: bool) -> None:
    build.build_target(build.MAIN_BUILD, "mock_device")
    system.unpack_ssh_server()
    test_environment = {
        "UNISONO_TESTS_BINARY": str(get_executable("unisono_tests", build.MAIN_BUILD / "bin")),
        "UNISONO_TESTS_BUILD": str(build.MAIN_BUILD),
        **native_gcc.get_preload_variables(),
    }
    marker_options = [] if include_long_tests else ["-m", "not long"]
    options = ["-q", "-n", "2", *marker_options, *pytest_arguments]
    run_command(PYTHON, "-m", "pytest", *options, env=test_environment)


def run_tests(pytest_arguments: Sequence[str], quick: bool, include_long_tests: bool) -> None:
    build.install_package()
    if include_long_tests:
        system.install_apt_packages(LAUNCHER_PACKAGES if system.has_apt() else [])
        build.install_requirements("requirements-all.txt")
    run_cpp_tests("C++ tests", build.MAIN_BUILD)
    with log_duration("Python tests"):
        _run_python_tests(pytest_arguments, include_long_tests)
    if sys.platform == "linux" and not quick:
        _run_sanitized_tests()


def run_fuzzers(seconds: int) -> None:
    build.prepare_environment()
    if not system.has_apt():
        sys.exit("dev.py fuzz requires Debian or Ubuntu: it installs Clang and libFuzzer with apt.")
    system.install_apt_packages(["clang-22", "libclang-rt-22-dev"])
    build_directory = BUILD / "fuzz"
    build.configure_cmake(
        build_directory,
        "-DCMAKE_C_COMPILER=clang-22",
        "-DCMAKE_CXX_COMPILER=clang++-22",
        *native_gcc.get_clang_options(),
        "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -g1",
        "-DUNISONO_SANITIZE=address,undefined,fuzzer-no-link",
        "-DUNISONO_BUILD_TESTS=ON",
    )
    build.build_target(build_directory, "unisono_fuzz")
    fuzzer = build_directory / "tests/cpp/unisono_fuzz"
    flags = [f"-max_total_time={seconds}", "-timeout=10", "-verbosity=0", "-print_final_stats=1"]
    for target in FUZZ_TARGETS:
        log_step(f"Fuzzing {target} for {seconds} s")
        (corpus := build_directory / target).mkdir(exist_ok=True)
        variables = {"UNISONO_FUZZ_TARGET": target}
        run_command(fuzzer, corpus, *flags, env=variables, cwd=build_directory)


@log_duration("clang-tidy")
def run_clang_tidy() -> None:
    build_directory = BUILD / "lint"
    build.configure_cmake(
        build_directory,
        "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON",
        "-DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON",  # Clang cannot read GCC's.
        "-DUNISONO_BUILD_TESTS=ON",
        "-DUNISONO_BUILD_PYTHON=ON",
        f"-DPython_EXECUTABLE={PYTHON}",
    )
    commands = json.loads((build_directory / "compile_commands.json").read_text(encoding="utf-8"))
    third_party = {"_deps", "site-packages"}
    files = [
        entry["file"] for entry in commands if third_party.isdisjoint(Path(entry["file"]).parts)
    ]

    # Otherwise clang-tidy parses the system's libstdc++ headers, which may be older.
    flags = [f"--extra-arg={native_gcc.get_clang_flag()}"] if sys.platform == "linux" else []

    def check_file(file: str) -> str:
        result = subprocess.run(
            [get_executable("clang-tidy"), "--quiet", *flags, "-p", build_directory, file],
            capture_output=True,
            text=True,
            env=shell.make_environment(),
        )
        return result.stdout + result.stderr if result.returncode != 0 else ""

    if findings := "".join(map_parallel(check_file, reversed(files))):
        sys.exit(findings)


def install_linters() -> None:
    build.prepare_environment()
    build.install_requirements("requirements-lint.txt", "--ignore-installed")


@log_duration("clang-format, ruff, mypy")
def run_fast_linters(fix: bool) -> None:
    directories = ["bench", "bindings", "examples", "include", "src", "tests", "tools"]
    files = (file for name in directories for file in (ROOT / name).rglob("*"))
    sources = [file for file in files if file.suffix in (".c", ".cpp", ".h", ".hpp")]
    format_options = ["-i"] if fix else ["--dry-run", "--Werror"]
    run_command(get_executable("clang-format"), *format_options, *sources)
    run_command(get_executable("ruff"), "format", *([] if fix else ["--check"]))
    run_command(get_executable("ruff"), "check", *(["--fix"] if fix else []))
    if not fix:
        run_command(get_executable("mypy"))


def run_linters(fix: bool) -> None:
    install_linters()
    run_fast_linters(fix)
    if not fix:
        run_clang_tidy()
