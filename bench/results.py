"""Benchmark results and their Markdown formatting. The field names are the JSON keys."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import field

UNITS = {"G": 2**30, "M": 2**20, "K": 2**10}


@dataclasses.dataclass
class Comparison:
    ratio: float
    """The baseline's time divided by Unisono's."""
    target: float | None
    met: bool | None
    extra_us: float | None = None
    """Unisono's time minus the baseline's, if `target` is for that instead of `ratio`."""

    def format_cells(self) -> list[str]:
        status = "met" if self.met else "**MISSED**"
        if self.extra_us is not None:
            return [f"{self.extra_us:+.2f} µs", f"within {self.target:g} µs: {status}"]
        target = "" if self.target is None else f"{self.target:.2g}x: {status}"
        return [f"{format_number(self.ratio)}x", target]


@dataclasses.dataclass
class Cell:
    op: str
    size: int
    ranks: int
    microseconds: dict[str, float]
    versus: dict[str, Comparison] = field(default_factory=dict)


@dataclasses.dataclass
class Mean:
    over: str
    comparison: Comparison


@dataclasses.dataclass
class Table:
    suite: str
    title: str
    unit: str = "bytes"
    cells: list[Cell] = field(default_factory=list)
    means: list[Mean] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    text: str = ""
    """Markdown that replaces the table of cells."""

    def list_target_results(self) -> list[bool]:
        comparisons = [comparison for cell in self.cells for comparison in cell.versus.values()]
        comparisons += [mean.comparison for mean in self.means]
        return [comparison.met for comparison in comparisons if comparison.met is not None]

    def format_markdown(self) -> str:
        parts = [f"## {self.title} (`{self.suite}`)", self.text or self._format_cells()]
        for mean in self.means:
            ratio, target = mean.comparison.format_cells()
            parts.append(f"Geometric mean of {mean.over}: {ratio}. Target {target}.")
        parts += [f"Skipped {label}: {reason}." for label, reason in self.skipped.items()]
        return "\n\n".join(part for part in parts if part) + "\n"

    def _format_cells(self) -> str:
        labels = list(dict.fromkeys(label for cell in self.cells for label in cell.microseconds))
        baselines = list(dict.fromkeys(label for cell in self.cells for label in cell.versus))
        header = ["Operation", "Ranks", self.unit.capitalize()]
        header += [f"{label}, µs" for label in labels]
        header += [text for label in baselines for text in (f"Against {label}", "Target")]
        rows = []
        for cell in self.cells:
            row = [cell.op, str(cell.ranks), format_size(cell.size, self.unit)]
            row += [format_number(cell.microseconds.get(label)) for label in labels]
            for label in baselines:
                row += cell.versus[label].format_cells() if label in cell.versus else ["", ""]
            rows.append(row)
        return format_table(header, rows) if rows else ""


def format_number(value: float | None) -> str:
    """Formats `value` with three significant digits."""
    if value is None:
        return ""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 99.95 else f"{value:#.3g}"


def format_size(size: int, unit: str = "bytes") -> str:
    if unit != "bytes":
        return f"{size:,}"
    for prefix, scale in UNITS.items():
        if size >= scale and size % scale == 0:
            return f"{size // scale} {prefix}iB"
    return f"{size:,} B"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a Markdown table, padded to align in a terminal. Omits empty columns."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    padded = []
    for title, *values in columns:
        width = max(3, *map(len, [title, *values]))
        padded.append([text.ljust(width) for text in (title, "-" * width, *values)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))
