"""The operations of `unisono.Group` on Python objects."""

import collections
import functools
import operator
import pickle
import random
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import unisono
from support import UNISONO, each_transport, run_command, run_in_threads, write_script
from unisono import errors


@pytest.fixture
def select_transport(monkeypatch, transport):
    monkeypatch.setenv("UNISONO_TRANSPORT", "tcp" if transport == "tcp" else "auto")


def make_object(*seed):
    """Sizes straddle the limits of an envelope, of a small segment and of an eager message."""
    generator = random.Random(str(seed))

    def make_array():
        count = generator.choice([0, 3, 19, 20, 21, 4095, 4096, 8200, 40_000])
        values = np.random.default_rng(generator.getrandbits(32)).integers(0, 99, 2 * count)
        dtype = generator.choice(["f8", "i2", "?", "c8", ">f4", "M8[s]", "U2", "f8,i1", "O"])
        array = values.astype(dtype).reshape(2, count)
        return generator.choice([array, array.T, array[:, ::2], array[0]])

    return generator.choice(
        [
            lambda: generator.choice([None, True, -0.0, 1.5, -(2**63), 2**63, "text", 1j, ()]),
            lambda: generator.randbytes(generator.choice([0, 168, 169, 32_768, 100_001])),
            lambda: [generator.random() for _ in range(generator.choice([5, 9000]))],
            lambda: {index: make_array() for index in range(generator.randrange(5))},
            lambda: np.array(generator.random()),
            make_array,
            make_array,
        ]
    )()


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert np.array_equal(actual, expected) and actual.flags.writeable and actual.flags.aligned
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert repr(actual) == repr(expected)


@each_transport
@pytest.mark.usefixtures("select_transport")
@pytest.mark.parametrize("size", [1, 3])
def test_collectives_and_messages_transfer_any_object(size):
    ranks = range(size)
    # objects[seed][r][s] is what rank r sends to rank s.
    objects = [[[make_object(seed, r, s) for s in ranks] for r in ranks] for seed in range(14)]
    copies = pickle.loads(pickle.dumps(objects, 5))

    def main(group):
        rank, following, previous = group.rank, (group.rank + 1) % size, (group.rank - 1) % size
        for seed, (sent, expected) in enumerate(zip(objects, copies, strict=True)):
            root, local, firsts = seed % size, sent[rank], [row[0] for row in expected]
            result = group.broadcast_object(local[0], root)
            assert (result is local[0]) or rank != root
            assert_same(result, local[0] if rank == root else firsts[root])
            assert_same(group.all_gather_object(local[0]), firsts)
            assert_same(group.gather_object(local[0], root), firsts if rank == root else None)
            assert_same(group.scatter_object(iter(local), root), expected[root][rank])
            assert_same(group.all_to_all_object(local), [row[rank] for row in expected])
            assert_same(group.send_receive_object(local[0], following, previous), firsts[previous])
            work = group.receive_object(None, None, async_op=True)
            group.send_object(local[0], following, seed)
            assert_same(work.result(), firsts[previous])
            assert (work.source, work.tag) == (previous, seed) and work.result() is work.result()
            work = group.send_object(local[0], following, async_op=True)
            assert_same(group.receive_object(previous), firsts[previous])
            assert work.result() is None

    run_in_threads(size, main)


def test_array_subclass_metadata_order_and_identity_are_preserved():
    dtype = np.dtype("f8", metadata={"unit": "m"})
    with unisono.Group() as group:
        transfer = functools.partial(group.send_receive_object, destination=0)
        assert transfer(np.zeros(3, dtype)).dtype.metadata == {"unit": "m"}
        assert transfer(np.ma.array([1, 2], mask=[True, False])).tolist() == [None, 2]
        assert transfer(np.zeros((300, 200), order="F")).flags.f_contiguous
        array = np.arange(3)
        array.flags.writeable = False
        first, second, with_unit = transfer([array, array, np.zeros(3, dtype)])
        assert first is second and not first.flags.writeable and with_unit.dtype.metadata
        assert group.send_receive_object(1, unisono.NO_RANK, unisono.NO_RANK) is None


def test_large_buffers_are_not_copied_into_a_pickle():
    state = {"weights": np.arange(2**20), "step": 3}
    with unisono.Group() as group:
        tracemalloc.start()
        try:
            copies = [*group.all_gather_object(state), group.send_receive_object(state, 0)]
            assert tracemalloc.get_traced_memory()[1] < 2**20
        finally:
            tracemalloc.stop()
    for copy in copies:
        assert_same(copy, state)
        assert not np.shares_memory(copy["weights"], state["weights"])


def test_object_may_be_modified_after_an_asynchronous_send():
    with unisono.Group() as group:
        data = np.arange(100_000)
        group.send_object({"data": data}, 0, async_op=True)
        data[:] = 0
        assert_same(group.receive_object(), {"data": np.arange(100_000)})


def _make_array(rank, count, dtype):
    return np.random.default_rng(rank).integers(1, 9, (2, count)).astype(dtype)


REDUCTIONS = [
    ("sum", operator.add, lambda rank: 0.1 * (rank + 1)),
    ("sum", operator.add, lambda rank: [rank] * 20_000 * rank),
    ("sum", operator.add, lambda rank: collections.Counter("abca"[rank:])),
    ("sum", operator.add, lambda rank: _make_array(rank, 9000, "c8")),
    ("sum", operator.add, lambda rank: _make_array(rank, 9000, "f4" if rank else "i4")),
    ("sum", operator.add, lambda rank: _make_array(rank, 3, "i4")),
    ("product", operator.mul, lambda rank: 2**40 + rank),
    ("product", operator.mul, lambda rank: _make_array(rank, 9000, "c8")),
    ("bit_xor", operator.xor, lambda rank: _make_array(rank, 9000, "u2")),
    ("bit_or", operator.or_, lambda rank: {rank}),
    ("bit_and", operator.and_, lambda rank: 7 - rank),
    ("min", min, lambda rank: "bac"[rank]),
    ("max", max, lambda rank: [1, 3, 2][rank]),
    ("min_location", min, lambda rank: ([2, 1, 1][rank], -rank)),
    ("max_location", lambda a, b: min(a, b, key=lambda p: (-p[0], p[1])), lambda r: (r > 0, r)),
    ("logical_and", lambda a, b: a and b, lambda rank: ["a", "", "c"][rank]),
    ("logical_or", lambda a, b: a or b, lambda rank: ["", "b", "c"][rank]),
    (operator.sub, operator.sub, lambda rank: 10**rank),
]


def test_reductions_combine_objects_in_rank_order():
    def main(group):
        for op, function, make_operand in REDUCTIONS:
            operands = [make_operand(rank) for rank in range(3)]
            prefixes = [None] + [functools.reduce(function, operands[:end]) for end in (1, 2, 3)]
            local = operands[group.rank]
            assert_same(group.all_reduce_object(local, op), prefixes[3])
            assert_same(group.reduce_object(local, 1, op), prefixes[3 * (group.rank == 1)])
            assert_same(group.scan_object(local, op), prefixes[group.rank + 1])
            assert_same(group.exclusive_scan_object(local, op), prefixes[group.rank])
            assert_same(local, make_operand(group.rank))
        for dtype in ("f8", "i8"):
            operands = [_make_array(rank, 9000, dtype) for rank in range(3)]
            assert_same(group.all_reduce_object(operands[group.rank], "average"), sum(operands) / 3)
        assert group.scan_object(group.rank, "average") == group.rank / 2

    run_in_threads(3, main)


@pytest.mark.parametrize(
    ("call", "error_type", "message"),
    [
        (lambda g: g.broadcast_object(1, -1), errors.ArgumentError, "`root` is -1, but"),
        (lambda g: g.gather_object(1, 1), errors.ArgumentError, "`root` is 1, but"),
        (lambda g: g.scatter_object(), errors.ArgumentError, "`objects` must be iterable"),
        (lambda g: g.all_to_all_object([1, 2]), errors.ArgumentError, "`objects` has 2 items"),
        (lambda g: g.scan_object(1, "mean"), errors.ArgumentError, "`op` is 'mean', but must"),
        (lambda g: g.send_object(1, 1), errors.ArgumentError, "invalid destination rank 1"),
        (lambda g: g.send_object(threading.Lock(), 0), TypeError, "cannot pickle"),
        (
            lambda g: g.send_object([a[:] for a in [np.empty(2**24, "u1")] * 1025], 0),
            errors.ArgumentError,
            r"but the limit is 17179869184 \(16 GiB\)",
        ),
    ],
)
def test_invalid_argument_leaves_the_group_usable(call, error_type, message):
    with unisono.Group() as group:
        with pytest.raises(error_type, match=message):
            call(group)
        assert group.all_gather_object(1) == [1] and group.try_probe() is None


def test_pickling_is_reentrant_and_keeps_no_reference():
    with unisono.Group() as group:

        class Nested:
            def __reduce__(self):
                return list, (group.all_gather_object(("inner", np.ones(1)))[0],)

        array = np.arange(2)
        reference = weakref.ref(array)
        for _ in range(2):
            result = group.send_receive_object([array, Nested()], 0)
            assert_same(result, [array, ["inner", np.ones(1)]])
        del array
        assert reference() is None


class FailsToUnpickle:
    def __reduce__(self):
        return int, ("not a number",)


def test_failure_to_unpickle_leaves_the_group_usable():
    def main(group):
        with pytest.raises(ValueError, match="not a number"):
            group.all_gather_object([FailsToUnpickle(), np.zeros(9000 * group.rank)])
        assert group.all_reduce_object(1) == 2

    run_in_threads(2, main)


@pytest.mark.parametrize(
    ("calls", "messages"),
    [
        (
            [lambda g: g.broadcast_object(1), lambda g: g.broadcast(bytearray(208))],
            ["broadcast #1 (objects, root 0)", "broadcast #1 (208 x uint8, root 0)"],
        ),
        (
            [lambda g: g.scatter_object([1, 2]), lambda g: g.scatter(None, bytearray(208))],
            ["scatter #1 (objects, root 0)", "208 x uint8"],
        ),
        (
            [lambda g: g.gather_object(1, 0), lambda g: g.gather_object(1, 1)],
            ["rank 0: gather_object, root 0", "rank 1: gather_object, root 1"],
        ),
        (
            [lambda g: g.all_reduce_object(1, "min"), lambda g: g.all_reduce_object(1, max)],
            ["rank 0: all_reduce_object, min", "rank 1: all_reduce_object, a function"],
        ),
        (
            [lambda g: g.all_gather_object(1), lambda g: g.scan_object(1)],
            ["rank 0: all_gather_object", "rank 1: scan_object, sum"],
        ),
        (
            [lambda g: g.send_object(1, 1), lambda g: g.receive(bytearray(24), 0)],
            ["sent a serialized object with tag 0", "expected an array"],
        ),
    ],
)
def test_mismatched_calls_fail_the_group(calls, messages):
    def main(group):
        with pytest.raises(errors.MismatchError) as raised:
            calls[group.rank](group)
            group.barrier()
        assert all(message in str(raised.value) for message in messages), raised.value
        assert isinstance(group.error, errors.MismatchError)

    run_in_threads(2, main)


def test_numpy_is_imported_only_by_a_rank_that_receives_an_array(tmp_path):
    script = write_script(
        tmp_path,
        """
        import unisono
        group = unisono.Group()
        assert group.all_gather_object({1: "a"}) == [{1: "a"}] * 2 and "numpy" not in sys.modules
        array = __import__("numpy").arange(3) if group.rank == 0 else None
        assert group.broadcast_object(array).tolist() == [0, 1, 2]
        group.receive_object(async_op=True)  # It is still pending at exit.
        group.barrier()
        """,
    )
    assert run_command(UNISONO, "run", "-n", 2, script).stderr == ""


@pytest.mark.long
def test_object_may_exceed_four_gibibytes():
    def main(group):
        array = np.zeros(2**32 + 8, "u1") if group.rank == 0 else None
        if group.rank == 0:
            array[-1] = 7
        assert group.broadcast_object({"array": array})["array"][-2:].tolist() == [0, 7]

    run_in_threads(2, main)
