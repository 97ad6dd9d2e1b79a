"""Relays the output of ranks to a `sys.stdout` that they cannot inherit, as in a notebook.

Each rank writes to files, which the parent polls. Unlike pipes, they need no thread on Windows.
"""

import codecs
import contextlib
import io
import os
import sys
from pathlib import Path
from typing import TextIO

_STREAM_NAMES = {1: "stdout", 2: "stderr"}
_CURSOR_UP = "\x1b[A"  # Nested progress bars use it, but it would move to another rank's line.


def needs_relay() -> bool:
    return sys.stdout is not sys.__stdout__ or sys.stderr is not sys.__stderr__


def redirect_rank_output(directory: Path, rank: int) -> None:
    """Replaces the descriptors too, for C libraries and child processes."""
    for descriptor, name in _STREAM_NAMES.items():
        with open(directory / f"{name}{rank}", "ab") as file:
            os.dup2(file.fileno(), descriptor)
        raw = io.FileIO(descriptor, "w", closefd=False)
        stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", "\n", write_through=True)
        setattr(sys, name, stream)


class LineMerger:
    """Writes whole lines, and shows the ranks' progress bars side by side in the last line."""

    def __init__(self, destination: TextIO, rank_count: int) -> None:
        self._destination = destination
        self._partial_lines = [""] * rank_count
        self._displayed_bars = ""

    def write_text(self, rank: int, text: str) -> None:
        text = (self._partial_lines[rank] + text).replace(_CURSOR_UP, "")
        *lines, partial_line = text.split("\n")
        # Only the text after the last "\r" is visible. A final one may be the start of "\r\n".
        start = max(partial_line.rstrip("\r").rfind("\r"), 0)
        self._partial_lines[rank] = partial_line[start:]
        bars = "  ".join(line.strip("\r") for line in self._partial_lines if "\r" in line)
        if not lines and bars == self._displayed_bars:
            return
        output = "".join(line.rstrip("\r").rpartition("\r")[2] + "\n" for line in lines) + bars
        if self._displayed_bars:
            first_line, newline, remainder = output.partition("\n")
            output = "\r" + first_line.ljust(len(self._displayed_bars)) + newline + remainder
        self._displayed_bars = bars
        self._destination.write(output)
        self._destination.flush()

    def end_lines(self) -> None:
        for rank, line in enumerate(self._partial_lines):
            if line:
                self.write_text(rank, "\n")


class OutputRelay(contextlib.ExitStack):
    """Create it before the ranks start. On exit, it relays the remaining output."""

    def __init__(self, directory: Path, rank_count: int) -> None:
        super().__init__()
        self._sources = []
        for name in _STREAM_NAMES.values():
            if (destination := getattr(sys, name)) is None:
                destination = self.enter_context(open(os.devnull, "w", encoding="utf-8"))  # noqa: SIM115
            merger = LineMerger(destination, rank_count)
            self.callback(merger.end_lines)
            for rank in range(rank_count):
                file = self.enter_context((directory / f"{name}{rank}").open("w+b", buffering=0))
                decoder = codecs.getincrementaldecoder("utf-8")("replace")
                self._sources.append((file, decoder, merger, rank))
        self.callback(self.relay_output)

    def relay_output(self) -> None:
        for file, decoder, merger, rank in self._sources:
            # The size bounds the read, even while the rank writes faster.
            if size := os.fstat(file.fileno()).st_size - file.tell():
                merger.write_text(rank, decoder.decode(file.read(size)))
