"""The benchmark suites: the operations, sizes, baselines and targets of each."""

import dataclasses
from collections.abc import Callable, Sequence

K, M, G = 2**10, 2**20, 2**30
SIZES = (64, 4 * K, 64 * K, M, 25 * M, 128 * M)
ODD_SIZES = (64, 5_000, 58_000, 1_200_000, 24_000_000, 111_000_000)
COLLECTIVES = ("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all")
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")

Target = Callable[[str, int], float | None]
"""Maps an operation and a size to the minimum speed-up."""


@dataclasses.dataclass(frozen=True)
class Candidate:
    label: str
    job: str
    """A timing program, `torch` with any suffix, `numpy-<library>`, or `link` for the transfer time
    computed from the link's bit rate."""
    request: str = "{op}"
    """A format string. `base` is `op` without its options."""


@dataclasses.dataclass(frozen=True)
class Baseline:
    """The subject is compared with the fastest of `candidates`."""

    label: str
    candidates: Sequence[Candidate]
    target: Target = lambda _op, _size: None
    max_extra_us: float | None = None
    """A target for the difference of the times instead of their ratio."""
    mean_targets: Sequence[tuple[Sequence[str], float]] = ()
    """Pairs of operations and the target for their geometric mean."""


@dataclasses.dataclass(frozen=True)
class Suite:
    title: str
    subject: Candidate
    baselines: Sequence[Baseline]
    ops: Sequence[str] = ("all_reduce",)
    sizes: Sequence[int] = SIZES
    ranks: Sequence[int] = (2,)
    transport_mode: str = "shm"
    unit: str = "bytes"
    rounds: int = 7
    seconds: float = 0.015
    """Per candidate and round."""


def make_piecewise_target(*limits: tuple[int, float | None], default: float | None) -> Target:
    """`limits` are (max_size, ratio) pairs. The first that covers a size applies."""
    return lambda _op, size: next(
        (ratio for max_size, ratio in limits if size <= max_size), default
    )


def make_constant_target(ratio: float) -> Target:
    return make_piecewise_target(default=ratio)


def make_target_from_size(min_size: int, ratio: float) -> Target:
    return make_piecewise_target((min_size - 1, None), default=ratio)


def make_baseline(candidate: Candidate, target: Target = lambda _op, _size: None) -> Baseline:
    return Baseline(candidate.label, [candidate], target)


def _get_gloo_target(op: str, size: int) -> float | None:
    if op in ("all_reduce", "reduce_scatter"):
        return make_piecewise_target((M - 1, 30), (25 * M - 1, 20), default=7)(op, size)
    return make_piecewise_target((64 * K - 1, 20), (M - 1, 15), (25 * M - 1, 8), default=2.5)(
        op, size
    )


def _make_target_by_size(small: float, at_64k: float, at_1m: float, large: float) -> Target:
    return make_piecewise_target(
        (64 * K - 1, small), (M - 1, at_64k), (25 * M - 1, at_1m), default=large
    )


NATIVE = Candidate("Unisono", "unisono")
TORCH = Candidate("Unisono", "torch")
GLOO = Candidate("Gloo", "torch", "{op}:gloo")
# DDP on Unisono configures malloc, which must not speed up Gloo's steps.
ISOLATED_GLOO = Candidate("Gloo", "torch-gloo", "{op}:gloo")
NO_COMMUNICATION = Candidate("No communication", "torch", "{op}:fake")
OPEN_MPI = Candidate("Open MPI", "openmpi")
MPIS = (OPEN_MPI, Candidate("MPICH", "mpich"), Candidate("Intel MPI", "impi_rt"))
MPI4PY = [Candidate(mpi.label, f"numpy-{mpi.job}") for mpi in MPIS]
LARGE_RANK_COUNTS = (4, 6, 8)

SUITES = {
    "mpi": Suite(
        "C++ collectives",
        NATIVE,
        [
            Baseline(
                "best MPI",
                MPIS,
                lambda op, _size: 1.2 if op == "all_reduce" else 1,
                mean_targets=[(["all_reduce"], 2), (COLLECTIVES, 1.5)],
            )
        ],
        ops=COLLECTIVES,
    ),
    "odd": Suite(
        "C++ collectives at sizes that are not powers of two, on reused and on cold buffers",
        NATIVE,
        [
            Baseline(
                "best MPI",
                MPIS,
                lambda op, _size: 1.2 if op.startswith("all_reduce") else 1,
                mean_targets=[(["all_reduce"], 2)],
            )
        ],
        ops=("all_reduce", "all_reduce:cold", "broadcast"),
        sizes=ODD_SIZES,
    ),
    "shared": Suite(
        "C++ collectives on buffers from Unisono's allocator",
        Candidate("Unisono", "unisono", "{op}:shared"),
        [Baseline("best MPI", MPIS, lambda op, _size: 4 if op == "all_reduce" else 1)],
        ops=("all_reduce", "all_gather", "broadcast"),
        sizes=SIZES[2:5],
    ),
    "messages": Suite(
        "C++ send and receive: a round trip, and an exchange",
        NATIVE,
        [Baseline("best MPI", MPIS, lambda op, _size: 1.2 if op == "exchange" else None)],
        ops=("send_receive", "exchange"),
        sizes=SIZES[:5],
    ),
    "arrays": Suite(
        "Collectives on NumPy arrays, against mpi4py",
        Candidate("Unisono", "numpy-unisono"),
        [Baseline("best MPI", MPI4PY, make_constant_target(1), mean_targets=[(["all_reduce"], 2)])],
        ops=COLLECTIVES,
    ),
    "torch": Suite(
        "PyTorch collectives",
        TORCH,
        [make_baseline(GLOO, _get_gloo_target)],
        ops=COLLECTIVES,
        rounds=5,
    ),
    "odd-torch": Suite(
        "PyTorch all_reduce at sizes that are not powers of two",
        TORCH,
        [
            make_baseline(GLOO, make_piecewise_target((2 * M, 20), default=7)),
            make_baseline(Candidate("Local update", "torch", "local_update")),
        ],
        sizes=ODD_SIZES[3:],
        rounds=5,
    ),
    "busy": Suite(
        "The mean time of a PyTorch all_reduce while a child of each rank keeps a core busy",
        TORCH,
        [make_baseline(GLOO, make_piecewise_target((5_000, 20), default=15))],
        ops=("busy",),
        sizes=ODD_SIZES[1:3],
        rounds=5,
        seconds=0.3,
    ),
    "six-ranks": Suite(
        "PyTorch all_reduce on six ranks",
        TORCH,
        [make_baseline(GLOO, make_piecewise_target((58_000, 30), default=8))],
        sizes=ODD_SIZES[2:4],
        ranks=(6,),
    ),
    "floor": Suite(
        "PyTorch all_reduce against a no-op backend",
        TORCH,
        [Baseline("no backend", [Candidate("Nothing", "torch", "{op}:null")], max_extra_us=2)],
        sizes=(64,),
        rounds=25,
    ),
    "async": Suite(
        "Asynchronous all_reduce in PyTorch: waited for, with a callback, and overlapped",
        TORCH,
        [make_baseline(GLOO), make_baseline(Candidate("Blocking", "torch", "all_reduce"))],
        ops=("waited", "future", "overlapped"),
        sizes=(64, 64 * K, M),
    ),
    "coalesced": Suite(
        "64 tensors in one PyTorch all_reduce",
        TORCH,
        [make_baseline(GLOO), make_baseline(Candidate("One tensor", "torch", "all_reduce"))],
        ops=("coalesced",),
        sizes=SIZES[1:5],
    ),
    "tcp": Suite(
        "C++ all_reduce over TCP",
        NATIVE,
        [
            make_baseline(OPEN_MPI, make_constant_target(1)),
            make_baseline(
                Candidate("Bare socket", "sockets", "exchange"), make_target_from_size(M, 1 / 1.15)
            ),
        ],
        transport_mode="tcp",
    ),
    "tcp-torch": Suite(
        "PyTorch all_reduce over TCP",
        TORCH,
        [make_baseline(GLOO, _make_target_by_size(10, 8, 4, 1.6))],
        transport_mode="tcp",
    ),
    "crowd": Suite(
        "C++ all_reduce with more ranks",
        NATIVE,
        [make_baseline(OPEN_MPI, make_constant_target(1))],
        sizes=SIZES[:5],
        ranks=LARGE_RANK_COUNTS,
        rounds=5,
    ),
    "crowd-torch": Suite(
        "PyTorch all_reduce with more ranks",
        TORCH,
        [make_baseline(GLOO, _make_target_by_size(50, 30, 8, 3))],
        sizes=SIZES[:5],
        ranks=LARGE_RANK_COUNTS,
        rounds=5,
    ),
    "link": Suite(
        "PyTorch all_reduce on two hosts at 1 Gbit/s",
        TORCH,
        [
            make_baseline(GLOO, make_target_from_size(M, 1.4)),
            make_baseline(Candidate("Wire speed", "link"), make_target_from_size(M, 0.9)),
        ],
        sizes=(M, 4 * M, 25 * M),
        ranks=(4,),
        transport_mode="link",
        rounds=3,
        seconds=0.1,
    ),
    "quantized": Suite(
        "Quantized PyTorch all_reduce on two hosts at 1 Gbit/s",
        TORCH,
        [make_baseline(Candidate("Exact", "torch", "all_reduce"), make_target_from_size(M, 3))],
        ops=("quantized",),
        sizes=(M, 25 * M),
        ranks=(2, 4),
        transport_mode="link",
        rounds=3,
        seconds=0.1,
    ),
    "ddp": Suite(
        "A DDP step of an MLP: 0.2M parameters at width 224, 17M at 2,048",
        TORCH,
        [
            make_baseline(ISOLATED_GLOO, make_piecewise_target((224, 3.5), default=1.6)),
            make_baseline(NO_COMMUNICATION),
            make_baseline(Candidate("No DDP", "torch", "local_step")),
        ],
        ops=("ddp", "ddp_views"),
        sizes=(224, 2048),
        unit="width",
        rounds=11,
        seconds=0.05,
    ),
    "generation": Suite(
        "One token from a tensor-parallel Llama with four layers",
        TORCH,
        [make_baseline(GLOO, make_constant_target(3)), make_baseline(NO_COMMUNICATION)],
        ops=("generation",),
        sizes=(256, 768),
        unit="width",
        seconds=0.05,
    ),
    "workloads": Suite(
        "Other training steps, and calls that are not on plain tensors",
        TORCH,
        [make_baseline(GLOO)],
        ops=("fsdp2", "tensor_parallel", "pipeline", "strided", "transposed", "sparse", "objects"),
        sizes=(224, 2048),
        unit="width",
        rounds=5,
    ),
    "types": Suite(
        "C++ all_reduce of other types",
        NATIVE,
        [
            make_baseline(
                Candidate("float32", "unisono", "{base}"),
                lambda op, _size: 0.9 if "float" in op else 0.8,
            )
        ],
        ops=[
            f"all_reduce:{dtype}{option}"
            for option in ("", ":average")
            for dtype in ("bfloat16", "float16", "int8", "int16", "int32", "int64")
        ],
        sizes=(64 * K, M, 25 * M),
        rounds=5,
        seconds=0.008,
    ),
}

SCRIPTS = {
    "startup": "startup.py",
    "ssh": "ssh_startup.py",
    "recovery": "recovery.py",
    "scaling": "scaling.py",
    "encryption": "encryption.py",
}
"""Suites that are separate scripts in this directory. Their standard output is the result."""
