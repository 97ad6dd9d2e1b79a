#!/usr/bin/env python3
"""Sets up, builds and checks Unisono. Each command installs what it needs, into .venv."""

import argparse
import sys

# Before the imports below, which fail on older versions. This file must stay parsable by those.
if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit("Unisono needs Python 3.10 or later, but this is Python " + sys.version.split()[0])

from devtools import build, checks, ci, platforms, torch_versions, wheels
from devtools.shell import PYTHON, get_executable, run_command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train a model on two ranks, and compare its speed with Gloo")
    commands.add_parser("build", help="build, and install the package into .venv")
    test = commands.add_parser("test", help="run the tests; other arguments go to pytest")
    test.add_argument("--quick", action="store_true", help="skip the sanitizer builds")
    test.add_argument("--all", action="store_true", help="add MPI, Slurm, Ray, frameworks and more")
    fuzz = commands.add_parser("fuzz", help="run libFuzzer on the parsers")
    fuzz.add_argument("--seconds", type=int, default=60, help="for each parser")
    lint = commands.add_parser("lint", help="run clang-format, clang-tidy, ruff and mypy")
    lint.add_argument("--fix", action="store_true", help="only reformat and apply ruff's fixes")
    cross = commands.add_parser("platforms", help="from Linux, check Windows, macOS and Arm")
    cross.add_argument("only", nargs="*", help="any of: " + ", ".join(platforms.CHECKS))
    cross.add_argument("--all", action="store_true", help="add the long checks")
    wine = commands.add_parser("wine", help="run a Windows program beside the Windows wheel")
    wine.add_argument("program", help="python, unisono, torchrun, accelerate or a path")
    wine.add_argument("arguments", nargs=argparse.REMAINDER)
    wheel = commands.add_parser("wheels", help="from Linux, build the wheels into dist/")
    wheel.add_argument("only", nargs="*", help="any of: " + ", ".join(wheels.PLATFORMS))
    wheel.add_argument(
        "--python", action="append", choices=wheels.PYTHON_TAGS, help="default: all of them"
    )
    versions = commands.add_parser(
        "torch-versions", help="test the Linux wheel on several torches; the rest goes to pytest"
    )
    versions.add_argument(
        "--torch",
        action="append",
        metavar="VERSION[=DIRECTORY]",
        help="DIRECTORY has that torch installed; default: download "
        + ", ".join(torch_versions.DEFAULT_VERSIONS),
    )
    commands.add_parser("ci", help="run lint, test and platforms, overlapped")
    commands.add_parser("bench", help="run the benchmarks; takes --help", add_help=False)

    options, extra_arguments = parser.parse_known_args()
    if extra_arguments and options.command not in ("test", "torch-versions", "bench"):
        parser.error("unrecognized arguments: " + " ".join(extra_arguments))
    if options.command == "test":
        checks.run_tests(extra_arguments, options.quick, options.all)
    elif options.command == "fuzz":
        checks.run_fuzzers(options.seconds)
    elif options.command == "lint":
        checks.run_linters(options.fix)
    elif options.command == "platforms":
        platforms.run_checks(options.only, options.all)
    elif options.command == "wine":
        platforms.run_under_wine([options.program, *options.arguments])
    elif options.command == "torch-versions":
        torch_versions.run_tests(options.torch, extra_arguments)
    elif options.command == "ci":
        ci.run_all()
    elif options.command == "wheels":
        wheels.build_release(options.only, options.python)
    else:
        build.install_package()
    if options.command == "demo":
        run_command(get_executable("unisono"), "run", "-n", "2", "examples/train_ddp.py")
    elif options.command == "bench":
        run_command(PYTHON, "bench/run.py", *extra_arguments)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit(130) from None
