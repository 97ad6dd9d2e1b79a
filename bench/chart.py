"""Draws all_reduce's speed-ups from the JSON, as an SVG for light and dark backgrounds."""

import math
from html import escape
from typing import Any

from results import format_number, format_size

# (suite, baseline label, panel title)
PANELS = [
    ("mpi", "best MPI", "C++, against the best MPI"),
    ("torch", "Gloo", "PyTorch, against Gloo"),
    ("tcp", "Open MPI", "C++ over TCP, against Open MPI"),
    ("tcp-torch", "Gloo", "PyTorch over TCP, against Gloo"),
    ("shared", "best MPI", "C++ on shared buffers, against the best MPI"),
    ("ddp", "Gloo", "A whole DDP step, against Gloo"),
]
TEXT_COLOR, FASTER_COLOR, SLOWER_COLOR = "#7a828c", "#3987e5", "#d9730d"
PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, HEADER_HEIGHT = 420, 84, 270, 22, 62


def _draw_text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{escape(text)}</text>'


def _draw_box(x: float, y: float, width: float, height: float, color: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{color}"/>'


def _draw_panel(x: int, y: int, title: str, rows: list[tuple[str, float]]) -> list[str]:
    """Bars start at 1x on a logarithmic scale, so a slowdown extends to the left."""
    values = [math.log(ratio) for _, ratio in rows]
    low, high = min(0, *values), max(math.log(2), *values)

    def get_x(ratio: float) -> float:
        return x + LABEL_WIDTH + BAR_WIDTH * (math.log(ratio) - low) / (high - low)

    shapes = [_draw_text(x + 8, y, title, 'font-weight="600" font-size="14"')]
    for index, (label, ratio) in enumerate(rows):
        top = y + 12 + index * ROW_HEIGHT
        start, end = sorted((get_x(1), get_x(ratio)))
        shapes.append(_draw_text(x + LABEL_WIDTH - 8, top + 12, label, 'text-anchor="end"'))
        color = SLOWER_COLOR if ratio < 1 else FASTER_COLOR
        shapes.append(_draw_box(start, top + 1, end - start, 14, color))
        text_x = x + LABEL_WIDTH + BAR_WIDTH + 10
        shapes.append(_draw_text(text_x, top + 12, f"{format_number(ratio)}x", 'font-weight="600"'))
    return [*shapes, _draw_box(get_x(1) - 0.5, y + 9, 1, len(rows) * ROW_HEIGHT, TEXT_COLOR)]


def draw_chart(report: dict[str, Any]) -> str:
    tables = {table["suite"]: table for table in report["tables"]}
    panels = []
    for suite, baseline, title in PANELS:
        table = tables.get(suite, {"cells": []})
        prefix = "" if table.get("unit") == "bytes" else "width "
        if rows := [
            (prefix + format_size(cell["size"], table["unit"]), cell["versus"][baseline]["ratio"])
            for cell in table["cells"]
            if cell["op"] in ("all_reduce", "ddp")
            and cell["ranks"] == 2
            and baseline in cell["versus"]
        ]:
            rows += [("mean", mean["comparison"]["ratio"]) for mean in table["means"][:1]]
            panels.append((title, rows))
    if not panels:
        raise ValueError(f"the chart needs one of the suites {[row[0] for row in PANELS]}")

    heading = "Unisono's speed-up: all_reduce of float32 on two ranks, log scale from 1x"
    shapes = [_draw_text(8, 18, heading, 'font-weight="600" font-size="15"')]
    for x, color, text in [(8, FASTER_COLOR, "faster"), (88, SLOWER_COLOR, "slower")]:
        shapes += [_draw_box(x, 28, 14, 12, color), _draw_text(x + 20, 38, text)]
    y = HEADER_HEIGHT + 6
    for first in range(0, len(panels), 2):
        pair = panels[first : first + 2]
        for column, (title, rows) in enumerate(pair):
            shapes += _draw_panel(column * PANEL_WIDTH, y, title, rows)
        y += 44 + ROW_HEIGHT * max(len(rows) for _, rows in pair)
    shapes.append(_draw_text(8, y - 10, report["machine"], 'font-size="11"'))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{2 * PANEL_WIDTH}" height="{y}" '
            f'viewBox="0 0 {2 * PANEL_WIDTH} {y}" role="img" fill="{TEXT_COLOR}" font-size="12" '
            'font-family="Helvetica, Arial, sans-serif">',
            f"<title>{escape(heading)}</title>",
            *shapes,
            "</svg>\n",
        ]
    )
