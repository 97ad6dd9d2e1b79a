"""The suites that compare every operation of `unisono.Group` with mpi4py's."""

from suites import COLLECTIVES, MPI4PY, Baseline, Candidate, K, M, Suite, make_constant_target

# mpi4py.util.pkl5 sends large buffers out of band, but has a higher overhead.
PKL5 = [Candidate(f"{mpi.label}, pkl5", mpi.job, "{op}:pkl5") for mpi in MPI4PY]
ARRAY_OPERATIONS = (
    *COLLECTIVES,
    *("reduce", "gather", "scatter", "scan", "exclusive_scan", "min_location"),
    *("round_trip", "probe", "send_receive", "wait_all", "wait_any"),
)
OBJECT_OPERATIONS = tuple(
    f"{name}_object"
    for name in (
        *("broadcast", "gather", "all_gather", "scatter", "all_to_all"),
        *("round_trip", "send_receive", "all_reduce", "reduce", "scan"),
    )
)
LIST_OPERATIONS = ("broadcast_list", "send_receive_list")  # Of floats, so pickle dominates.
SCALAR_OPERATIONS = (
    *("barrier", "split", "min_location_scalar"),
    *(f"{name}_scalar" for name in ("broadcast", "all_gather", "round_trip", "all_reduce", "scan")),
)


def _make_suite(
    title: str, ops: tuple[str, ...], candidates: list[Candidate], sizes: tuple[int, ...]
) -> Suite:
    baseline = Baseline("best MPI", candidates, make_constant_target(1), mean_targets=[(ops, 1.5)])
    return Suite(title, Candidate("Unisono", "numpy-unisono"), [baseline], ops, sizes, rounds=5)


SUITES = {
    "mpi4py-arrays": _make_suite(
        "Every operation on arrays, against mpi4py", ARRAY_OPERATIONS, MPI4PY, (64, 64 * K, 25 * M)
    ),
    "mpi4py-objects": _make_suite(
        "Python objects, against mpi4py",
        OBJECT_OPERATIONS + LIST_OPERATIONS,
        MPI4PY + PKL5,
        (64, 64 * K, 25 * M),
    ),
    "mpi4py-scalars": _make_suite(
        "Python floats, barrier and split, against mpi4py", SCALAR_OPERATIONS, MPI4PY, (8,)
    ),
}
