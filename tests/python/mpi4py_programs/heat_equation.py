"""examples/heat_equation.py for mpi4py. The arguments are --width N --tolerance X."""

import hashlib
import sys

import numpy as np
from mpi4py import MPI

width, tolerance = int(sys.argv[2]), float(sys.argv[4])
world = MPI.COMM_WORLD
left, right = world.Create_cart([world.size]).Shift(0, 1)
column_count = (width + world.rank) // world.size
first_column = world.exscan(column_count) or 0

# Fortran order makes the halos contiguous.
u = np.zeros((width + 2, column_count + 2), order="F")
u[1:-1, 1:-1] = np.add.outer(7 * np.arange(width), 13 * (first_column + np.arange(column_count)))
u %= 101

step_count = 0
while True:
    world.Sendrecv(u[:, -2], right, recvbuf=u[:, 0], source=left)
    world.Sendrecv(u[:, 1], left, recvbuf=u[:, -1], source=right)
    delta = 0.2 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    u[1:-1, 1:-1] += delta
    step_count += 1
    if world.allreduce(abs(delta).max(), MPI.MAX) <= tolerance:
        break

strip = u[1:-1, 1:-1]
row, column = map(int, np.unravel_index(strip.argmax(), strip.shape))
peak, location = world.allreduce((float(strip.max()), (row, first_column + column)), MPI.MAXLOC)
strips = world.gather(strip)
if world.rank == 0:
    checksum = hashlib.sha256(np.hstack(strips).tobytes()).hexdigest()[:16]
    print(f"{step_count} steps, peak {peak!r} at {location}, checksum {checksum}")
