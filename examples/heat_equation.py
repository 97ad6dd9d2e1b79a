"""Solves the heat equation on a square plate. Each rank has a strip of columns, and two halos.

unisono run -n 4 examples/heat_equation.py
"""

import argparse
import hashlib

import numpy as np

import unisono

DIFFUSION_NUMBER = 0.2  # The explicit scheme is stable up to 0.25.


def main() -> None:
    parser = argparse.ArgumentParser(description="Solves the heat equation on a square plate.")
    parser.add_argument("--width", type=int, default=128, help="grid points per side")
    parser.add_argument("--tolerance", type=float, default=1e-3, help="the last step's change")
    options = parser.parse_args()

    group = unisono.Group()
    if options.width < group.size:
        parser.error(f"--width must be at least the number of ranks, {group.size}")
    left = group.rank - 1 if group.rank > 0 else unisono.NO_RANK
    right = group.rank + 1 if group.rank + 1 < group.size else unisono.NO_RANK
    column_count = (options.width + group.rank) // group.size
    first_column = group.exclusive_scan_object(column_count) or 0

    # The border of `plate` holds the halos, or the boundary temperature of 0.
    plate = np.zeros((options.width + 2, column_count + 2))
    interior = plate[1:-1, 1:-1]
    rows, columns = np.indices(interior.shape)
    interior[:] = (7 * rows + 13 * (first_column + columns)) % 101

    step_count, max_change = 0, np.inf
    while max_change > options.tolerance:
        group.send_receive(plate[:, -2], right, plate[:, 0], left)
        group.send_receive(plate[:, 1], left, plate[:, -1], right)
        neighbors = plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]
        change = DIFFUSION_NUMBER * (neighbors - 4 * interior)
        interior += change
        max_change = group.all_reduce_object(float(np.abs(change).max()), "max")
        step_count += 1

    row, column = divmod(int(interior.argmax()), column_count)
    local_peak = float(interior[row, column]), (row, first_column + column)
    peak, location = group.all_reduce_object(local_peak, "max_location")
    strips = group.gather_object(interior)
    if strips is not None:
        checksum = hashlib.sha256(np.hstack(strips).tobytes()).hexdigest()[:16]
        print(f"{step_count} steps, peak {peak!r} at {location}, checksum {checksum}")


if __name__ == "__main__":
    main()
