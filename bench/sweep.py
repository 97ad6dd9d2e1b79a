"""Times every operation and type at odd sizes, with warm and cold buffers, to find cliffs."""

import itertools
import statistics
from collections.abc import Sequence

from launching import Job, JobPool, Layout
from programs import UnavailableError
from results import Cell, Table, format_number, format_size, format_table
from suites import COLLECTIVES, INTEGERS, NATIVE, G, M, Suite

OPERATIONS = (*COLLECTIVES, "reduce", "gather", "scatter", "send_receive")
TYPES = ("bool", *INTEGERS, "float16", "bfloat16", "float32", "float64")
SIZES = (1, 7, *(4**power + 4 ** (power - 2) - 1 for power in range(3, 15)), G - 1)
# Exceeding a cache level costs about this factor. A larger step between two sizes is a cliff.
CLIFF_RATIO = 2.0
CONFIRMATION_ROUNDS = 5

SWEEP = Suite(
    "Odd sizes from 1 B to 1 GiB",
    NATIVE,
    [],
    ops=[
        *(op if "reduce" in op else f"{op}:uint8" for op in OPERATIONS),
        *(f"all_reduce:{dtype}" for dtype in TYPES if dtype != "float32"),
    ],
    sizes=SIZES,
    rounds=1,
    seconds=0.004,
)
ALL_OPERATIONS_AND_TYPES = [f"{op}:{dtype}" for op in OPERATIONS for dtype in TYPES]


def detect_cliff(smaller: int, larger: int, smaller_us: float, larger_us: float) -> str | None:
    """Describes the cliff between the times of two adjacent sizes, or returns None."""
    if (cost_ratio := (larger_us / larger) / (smaller_us / smaller)) > CLIFF_RATIO:
        return f"a byte costs {cost_ratio:.1f}x as much"
    if smaller_us > CLIFF_RATIO * larger_us:
        return f"the smaller takes {smaller_us / larger_us:.1f}x as long"
    return None


def _confirm_cliff(job: Job, request: str, pair: Sequence[int], seconds: float) -> str | None:
    ratios = []
    for _ in range(CONFIRMATION_ROUNDS):
        smaller_us, larger_us = (job.measure_us(request, size, seconds) for size in pair)
        ratios.append(larger_us / smaller_us)
    return detect_cliff(pair[0], pair[1], 1, statistics.median(ratios))


def _measure_sizes(job: Job, suite: Suite, request: str, sizes: Sequence[int]) -> dict[int, float]:
    return {
        size: statistics.median(
            job.measure_us(request, size, suite.seconds) for _ in range(suite.rounds)
        )
        for size in sizes
    }


def run_sweep(suite: Suite) -> Table:
    """By default only float32 and uint8 run above 128 MiB, where all buffers are cold anyway."""
    table = Table("sweep", suite.title)
    sizes = sorted({size for size in suite.sizes if size > 0})
    uses_defaults = suite.ops is SWEEP.ops and suite.sizes is SIZES
    rows, cliffs = [], []
    for ranks in suite.ranks:
        with JobPool(Layout(ranks, suite.transport_mode), "cpu") as jobs:
            for op, cold in itertools.product(suite.ops, ("", ":cold")):
                request = op + cold
                is_extra_type = uses_defaults and "all_reduce:" in op
                op_sizes = [size for size in sizes if size < 128 * M or not (cold or is_extra_type)]
                try:
                    job = jobs.get_job(suite.subject.job)
                    times = _measure_sizes(job, suite, request, op_sizes)
                except UnavailableError as error:
                    table.skipped[op] = str(error)
                    continue
                flagged = set()
                for pair in itertools.pairwise(op_sizes):
                    if detect_cliff(*pair, *(times[size] for size in pair)) and (
                        reason := _confirm_cliff(job, request, pair, suite.seconds)
                    ):
                        flagged.add(pair[1])
                        span = " to ".join(map(format_size, pair))
                        cliffs.append(f"- **CLIFF** in {request}, {ranks} ranks, {span}: {reason}.")
                table.cells += [
                    Cell(request, size, ranks, {suite.subject.label: time})
                    for size, time in times.items()
                ]
                row = [format_number(times.get(size)) + " !" * (size in flagged) for size in sizes]
                rows.append([request, str(ranks), *row])
    if rows:
        header = ["Operation, µs", "Ranks", *map(format_size, sizes)]
        table.text = format_table(header, rows) + "\n\n" + ("\n".join(cliffs) or "No cliffs.")
    return table
