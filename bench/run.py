"""Times Unisono against MPI, Gloo and lower bounds, and compares each cell with its target.

The candidates run interleaved for several rounds. A time is the median over rounds, and a speed-up
is the median of the rounds' ratios. Markdown goes to standard output.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import platform
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))  # For devtools.

import chart
import mpi4py_suites
import programs
import suites
import sweep
from launching import CORE_COUNT
from measure import measure_suite
from results import UNITS, Table
from suites import SCRIPTS

from devtools import build
from devtools.shell import BUILD, ROOT, make_environment

SUITES = suites.SUITES | mpi4py_suites.SUITES
SUITE_NAMES = [*SUITES, "sweep", *SCRIPTS]


def parse_list(text: str, parse_item: Callable[[str], object] = str) -> list[object]:
    items = [item.strip().lower() for item in text.split(",")]
    if not all(re.fullmatch(r"[\w:.]+", item) for item in items):
        raise argparse.ArgumentTypeError(f"{text!r} is not a comma-separated list")
    return [*map(parse_item, items)]


def parse_size(text: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([KMG]?)(?:I?B)?", text.upper())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number with an optional K, M or G")
    return int(float(match[1]) * UNITS.get(match[2], 1))


def parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    titles = {name: suite.title for name, suite in {**SUITES, "sweep": sweep.SWEEP}.items()}
    titles |= {name: f"bench/{script}" for name, script in SCRIPTS.items()}
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:<16}{title}" for name, title in titles.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", help="default: all")
    add("--ops", type=parse_list, help="C++ suites accept the suffixes :TYPE, :average and :cold")
    add("--sizes", "--widths", type=lambda text: parse_list(text, parse_size), help="e.g. 64,4K")
    add("--ranks", "-n", type=lambda text: parse_list(text, parse_count))
    add("--rounds", type=parse_count)
    add("--seconds", type=float, help="per candidate and round")
    add("--wiring", dest="transport_mode", choices=["shm", "tcp", "link"], help="default: by suite")
    add("--device", default="cpu", help="the tensors' device; cuda times host staging")
    add("--full", action="store_true", help="sweep every operation with every type")
    add("--json", type=Path, default=BUILD / "bench.json", help="default: build/bench.json")
    add("--chart", action="store_true", help="only draw the chart from the JSON")
    add("--svg", type=Path, default=ROOT / "docs/performance.svg", help="output of --chart")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.suites if name not in SUITE_NAMES]:
        parser.error(f"unknown suite {unknown[0]!r}; choose from {', '.join(SUITE_NAMES)}")
    return options


def describe_machine() -> str:
    cpus = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpus.read_text()) if cpus.exists() else None
    versions = {"torch": importlib.metadata.version("torch"), **programs.get_mpi_versions()}
    processor = f"{CORE_COUNT} cores of {model[1] if model else platform.machine()}"
    return ", ".join([processor, platform.system(), *map(" ".join, versions.items())])


def run_script(name: str) -> Table:
    build.install_package()
    command = [sys.executable, str(ROOT / "bench" / SCRIPTS[name])]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=make_environment())
    if result.returncode != 0:
        sys.exit(f"{result.stdout}bench/{SCRIPTS[name]} failed with status {result.returncode}")
    return Table(name, f"bench/{SCRIPTS[name]}", text=f"```\n{result.stdout}```")


def run_suite(name: str, options: argparse.Namespace) -> Table:
    if name in SCRIPTS:
        return run_script(name)
    fields = ["ops", "sizes", "ranks", "rounds", "seconds", "transport_mode"]
    overrides = {key: value for key in fields if (value := getattr(options, key)) is not None}
    if name != "sweep":
        return measure_suite(name, dataclasses.replace(SUITES[name], **overrides), options.device)
    if options.full:
        overrides.setdefault("ops", sweep.ALL_OPERATIONS_AND_TYPES)
    return sweep.run_sweep(dataclasses.replace(sweep.SWEEP, **overrides))


def main() -> None:
    options = parse_arguments()
    if options.chart:
        try:
            svg = chart.draw_chart(json.loads(options.json.read_text(encoding="utf-8")))
        except (OSError, ValueError) as error:
            sys.exit(f"Cannot draw {options.json}: {error}")
        options.svg.write_text(svg, encoding="utf-8")
        return
    tables = []
    options.json.parent.mkdir(parents=True, exist_ok=True)
    for name in options.suites or SUITE_NAMES:
        tables.append(run_suite(name, options))
        print(tables[-1].format_markdown(), flush=True)
        report = {"machine": describe_machine(), "tables": [*map(dataclasses.asdict, tables)]}
        options.json.write_text(json.dumps(report, indent=1), encoding="utf-8")
    results = [met for table in tables for met in table.list_target_results()]
    print(f"Targets: {sum(results)} met, {results.count(False)} missed. On {describe_machine()}.")


if __name__ == "__main__":
    main()
