"""Computes the Mandelbrot set. Rank 0 gives the next band of rows to whichever worker is idle.

unisono run -n 4 examples/manager_worker.py
"""

import argparse
import hashlib

import numpy as np
from numpy.typing import NDArray

import unisono

MANAGER = 0
READY_TAG, TASK_TAG, RESULT_TAG, STOP_TAG = range(4)
BAND_ROW_COUNT = 16
MAX_ITERATIONS = 200


def count_iterations(rows: range, width: int) -> NDArray[np.int32]:
    points = np.add.outer(3j * np.array(rows) / width - 1.5j, 3 * np.arange(width) / width - 2)
    values = np.zeros_like(points)
    counts = np.zeros(points.shape, np.int32)
    for _ in range(MAX_ITERATIONS):
        is_bounded = np.abs(values) <= 2
        values[is_bounded] = values[is_bounded] ** 2 + points[is_bounded]
        counts += is_bounded
    return counts


def run_manager(group: unisono.Group, width: int) -> None:
    image = np.zeros((width, width), np.int32)
    tasks = [range(width)[row : row + BAND_ROW_COUNT] for row in range(0, width, BAND_ROW_COUNT)]
    worker_count = group.size - 1
    while worker_count > 0:
        message = group.receive_object(tag=None, async_op=True)
        result = message.result()
        assert message.source is not None
        if message.tag == RESULT_TAG:
            image[result["rows"]] = result["counts"]
        if tasks:
            group.send_object(tasks.pop(), message.source, TASK_TAG)
        else:
            group.send_object(None, message.source, STOP_TAG)
            worker_count -= 1
    checksum = hashlib.sha256(image.tobytes()).hexdigest()[:16]
    print(f"{(image == MAX_ITERATIONS).sum()} points are in the set, checksum {checksum}")


def run_worker(group: unisono.Group, width: int) -> None:
    group.send_object(None, MANAGER, READY_TAG)
    while group.probe(MANAGER).tag == TASK_TAG:
        rows = group.receive_object(MANAGER, TASK_TAG)
        result = {"rows": rows, "counts": count_iterations(rows, width)}
        group.send_object(result, MANAGER, RESULT_TAG)
    group.receive_object(MANAGER, STOP_TAG)


def main() -> None:
    parser = argparse.ArgumentParser(description="Computes the Mandelbrot set.")
    parser.add_argument("--width", type=int, default=600, help="pixels per side")
    options = parser.parse_args()
    with unisono.Group() as group:
        if group.size < 2:
            parser.error("needs a manager and a worker: start it with `unisono run -n 2`")
        (run_manager if group.rank == MANAGER else run_worker)(group, options.width)


if __name__ == "__main__":
    main()
