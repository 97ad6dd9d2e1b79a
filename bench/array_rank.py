"""A rank that times calls on NumPy arrays and Python objects, as requested by run.py.

Its arguments are `unisono` or `mpi4py`, and the directory of FIFOs that native/timer.hpp describes.
An operation's name may end in `_object`, `_list` or `_scalar`, and then in `:pkl5`.
"""

import functools
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from array_libraries import Library, load_mpi4py, load_unisono
from batches import Call, Timer
from numpy.typing import NDArray

Array = NDArray[Any]
MESSAGES = ("round_trip", "probe", "send_receive", "wait_all", "wait_any")
REDUCTIONS = ("all_reduce", "reduce", "scan")


def compute_result(operation: str, blocks: Array, rank: int) -> Array | None:
    """blocks[r, s] is what rank r sends to rank s. Returns None if `rank` gets no result."""
    if operation in ("barrier", "split") or (operation in ("reduce", "gather") and rank != 0):
        return None
    if operation in MESSAGES:
        return np.asarray(blocks[rank ^ 1])
    if operation in ("scan", "exclusive_scan"):
        operand_count = rank + (operation == "scan")
        return np.asarray(blocks[:operand_count].sum(0)) if operand_count else None
    formulas: dict[str, Callable[[], Array]] = {
        "all_reduce": lambda: blocks.sum(0),
        "reduce": lambda: blocks.sum(0),
        "min_location": lambda: blocks.min(0),
        "reduce_scatter": lambda: blocks[:, rank].sum(0),
        "broadcast": lambda: blocks[0],
        "scatter": lambda: blocks[0, rank],
        "all_gather": lambda: blocks[:, 0],
        "gather": lambda: blocks[:, 0],
        "all_to_all": lambda: blocks[:, rank],
    }
    return formulas[operation]()


def prepare_arrays(library: Library, operation: str, source: Array) -> tuple[Call, Array]:
    """Returns the call, and the result of making it once."""
    if operation == "min_location":
        source = np.rec.fromarrays([source, np.full(source.shape, library.rank)], "f4,i4")
        source = np.asarray(source, "f4,i4")
    if operation in ("all_reduce", "broadcast"):
        result = source
    elif operation in ("all_gather", "gather"):
        result = np.zeros((library.size, len(source)), source.dtype)
    else:
        result = np.zeros_like(source[0] if operation in ("scatter", "reduce_scatter") else source)
    call = functools.partial(library.array_calls[operation], source, result)
    call()
    return call, result["f0"] if operation == "min_location" else result


def prepare_objects(library: Library, operation: str, source: Array) -> tuple[Call, Any]:
    """A reduction gets the array itself. Any other call gets it in a dict, which needs pickle."""

    def wrap(array: Array) -> object:
        return array if operation in REDUCTIONS else {"step": 1, "name": "block", "data": array}

    def unwrap(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(unwrap, value)]
        return value["data"] if isinstance(value, dict) else value

    argument = [*map(wrap, source)] if operation in ("scatter", "all_to_all") else wrap(source)
    call = functools.partial(library.object_calls[operation], argument)
    return call, unwrap(call())


def make_checked_timer(library: Library, name: str, size: int) -> Timer:
    """Verifies the result once, and returns a timer. `size` is the larger array's bytes."""
    operation = re.sub("_(object|list|scalar)$", "", name)
    count = max(
        size // (8 if name == "min_location" or name.endswith("_list") else 4) // library.size, 1
    )
    shape = (library.size, library.size, count)
    blocks = np.random.default_rng(0).integers(0, 100, shape, np.uint8).astype(np.float32)
    if name.endswith("_scalar"):
        blocks = blocks[:, :1, 0]
        call: Call = functools.partial(
            library.object_calls[operation], float(blocks[library.rank, 0])
        )
        result = np.ravel(np.array(call()))
    else:
        source = blocks[library.rank, 0] if "gather" in operation else blocks[library.rank]
        if name.endswith("_list"):
            call = functools.partial(library.object_calls[operation], source.tolist())
            result = np.array(call())
        else:
            prepare = prepare_arrays if name == operation else prepare_objects
            call, result = prepare(library, operation, source.copy())
    expected = compute_result(operation, blocks, library.rank)
    if expected is not None and not np.array_equal(result, expected):
        sys.exit(f"{name} of {size} bytes gave rank {library.rank} a wrong result")
    return Timer(call, library.reduce_max)


def main(library_name: str, pipe_directory: str) -> None:
    library = load_unisono() if library_name == "unisono" else load_mpi4py(uses_pkl5=False)

    @functools.lru_cache(maxsize=2)
    def get_timer(request: str, size: int) -> Timer:
        name, _, variant = request.partition(":")
        return make_checked_timer(load_mpi4py(uses_pkl5=True) if variant else library, name, size)

    with Path(pipe_directory, str(library.rank)).open() as requests:
        for request, size, seconds in map(str.split, requests):
            if request == "end":
                break
            result = get_timer(request, int(size)).measure_us(float(seconds))
            if library.rank == 0:
                print("time", result, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
