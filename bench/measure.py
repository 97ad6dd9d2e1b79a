"""Runs a suite. Candidates are interleaved, so that changes in machine load affect all alike."""

import dataclasses
import itertools
import statistics
from collections.abc import Sequence

from launching import LINK_BITS_PER_SECOND, JobPool, Layout
from programs import UnavailableError
from results import Cell, Comparison, Mean, Table
from suites import Baseline, Candidate, Suite

Samples = dict[str, list[float]]
"""Maps a candidate's label to its microseconds in each round."""


@dataclasses.dataclass
class SuiteRunner:
    jobs: JobPool
    suite: Suite
    skipped: dict[str, str]
    """Maps the label of each unavailable candidate to the reason."""

    def _measure_us(self, candidate: Candidate, op: str, size: int) -> float:
        if candidate.job == "link":
            return 1e6 * 8 * size / LINK_BITS_PER_SECOND  # Each host must send `size` bytes.
        request = candidate.request.format(op=op, base=op.partition(":")[0])
        return self.jobs.get_job(candidate.job).measure_us(request, size, self.suite.seconds)

    def time_interleaved(self, candidates: Sequence[Candidate], op: str, size: int) -> Samples:
        """Returns no samples if the first candidate, the suite's subject, is unavailable."""
        times: Samples = {candidate.label: [] for candidate in candidates}
        for _, candidate in itertools.product(range(self.suite.rounds), candidates):
            if candidate.label in times and candidates[0].label in times:
                try:
                    times[candidate.label].append(self._measure_us(candidate, op, size))
                except UnavailableError as error:
                    self.skipped[candidate.label] = str(error)
                    del times[candidate.label]
        return times if candidates[0].label in times else {}


def compare_with_baseline(
    subject_times: Sequence[float], times: Samples, baseline: Baseline, op: str, size: int
) -> Comparison | None:
    """Compares round by round, because both times of a round share the same conditions."""
    available = [times[other.label] for other in baseline.candidates if other.label in times]
    if not available:
        return None
    pairs = list(zip(subject_times, min(available, key=statistics.median), strict=True))
    ratio = statistics.median(other / subject for subject, other in pairs)
    if baseline.max_extra_us is not None:
        extra_us = statistics.median(subject - other for subject, other in pairs)
        return Comparison(ratio, baseline.max_extra_us, extra_us <= baseline.max_extra_us, extra_us)
    target = baseline.target(op, size)
    return Comparison(ratio, target, None if target is None else ratio >= target)


def _compute_means(suite: Suite, cells: Sequence[Cell]) -> list[Mean]:
    means = []
    for baseline in suite.baselines:
        label = baseline.label
        for ops, target in baseline.mean_targets:
            selected = [cell for cell in cells if cell.op in ops and label in cell.versus]
            if {cell.op for cell in selected} == set(ops):
                ratio = statistics.geometric_mean(cell.versus[label].ratio for cell in selected)
                comparison = Comparison(ratio, target, ratio >= target)
                means.append(Mean(f"{', '.join(ops)} against the {label}", comparison))
    return means


def measure_suite(name: str, suite: Suite, device: str) -> Table:
    table = Table(name, suite.title, suite.unit)
    others = [candidate for baseline in suite.baselines for candidate in baseline.candidates]
    for ranks in suite.ranks:
        with JobPool(Layout(ranks, suite.transport_mode), device) as jobs:
            runner = SuiteRunner(jobs, suite, table.skipped)
            for op, size in itertools.product(suite.ops, suite.sizes):
                if not (times := runner.time_interleaved([suite.subject, *others], op, size)):
                    continue
                medians = {label: statistics.median(values) for label, values in times.items()}
                cell = Cell(op, size, ranks, medians)
                subject_times = times[suite.subject.label]
                for baseline in suite.baselines:
                    if result := compare_with_baseline(subject_times, times, baseline, op, size):
                        cell.versus[baseline.label] = result
                table.cells.append(cell)
    table.means = _compute_means(suite, table.cells)
    return table
