"""examples/manager_worker.py for mpi4py. The arguments are --width N."""

import hashlib
import runpy
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

example = runpy.run_path(str(Path(__file__).resolve().parents[3] / "examples/manager_worker.py"))
READY_TAG, TASK_TAG, RESULT_TAG, STOP_TAG = range(4)
width = int(sys.argv[2])
world, status = MPI.COMM_WORLD, MPI.Status()

if world.rank == 0:
    bands = {}
    first_rows = list(range(0, width, 10))
    stopped_count = 0
    while stopped_count < world.size - 1:
        message = world.recv(status=status)
        if status.tag == RESULT_TAG:
            bands.update(message)
        if first_rows:
            world.send(first_rows.pop(), status.source, TASK_TAG)
        else:
            world.send(None, status.source, STOP_TAG)
            stopped_count += 1
    image = np.vstack([bands[row] for row in sorted(bands)])
    checksum = hashlib.sha256(image.tobytes()).hexdigest()[:16]
    print(f"{(image == 200).sum()} points are in the set, checksum {checksum}")
else:
    world.send(None, 0, READY_TAG)
    while (row := world.recv(source=0)) is not None:
        counts = example["count_iterations"](range(row, min(row + 10, width)), width)
        world.send({row: counts}, 0, RESULT_TAG)
