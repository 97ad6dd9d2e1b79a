"""Collectives on NumPy and DLPack arrays. These also run on Windows under Wine."""

import ctypes
import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import unisono
from array_support import DLPackOnlyArray, assert_equal, make_values
from support import (
    each_transport,
    run_in_threads,
)
from unisono import errors

TYPES = "int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64"
each_mode = pytest.mark.parametrize("async_op", [False, True])


@pytest.mark.parametrize("wrap", [np.asarray, DLPackOnlyArray])
def test_all_reduce_sums_every_dtype_in_place(wrap):
    def main(group):
        for dtype in TYPES.split():
            data = make_values(group.rank, (7, 5), dtype)
            group.all_reduce(wrap(data))
            assert_equal(data, sum(make_values(rank, (7, 5), dtype) for rank in range(3)))
        flags = np.arange(4) == group.rank
        group.all_reduce(wrap(flags))
        assert_equal(flags, [True, True, True, False])

    run_in_threads(3, main)


@pytest.mark.parametrize(
    ("op", "dtype", "expected"),
    [
        ("average", "float64", lambda a, b: (a + b) / 2),
        ("product", "int64", np.multiply),
        ("min", "float32", np.minimum),
        ("max", "int16", np.maximum),
        ("bit_and", "uint8", np.bitwise_and),
        ("bit_or", "int32", np.bitwise_or),
        ("bit_xor", "uint64", np.bitwise_xor),
        ("premultiplied_sum", "float32", lambda a, b: 2 * a + 3 * b),
    ],
)
def test_reduction_with_an_output_does_not_modify_its_input(op, dtype, expected):
    def main(group):
        data, output = make_values(group.rank, 99, dtype), np.empty(99, dtype)
        data.flags.writeable = False
        factor = 2 + group.rank if op == "premultiplied_sum" else 1
        group.all_reduce(data, op, output=output, factor=factor)
        assert_equal(output, expected(make_values(0, 99, dtype), make_values(1, 99, dtype)))

    run_in_threads(2, main)


@each_transport
@each_mode
@pytest.mark.parametrize("count", [0, 5, 100_000])
def test_collectives_match_numpy(monkeypatch, transport, async_op, count):
    monkeypatch.setenv("UNISONO_TRANSPORT", "tcp" if transport == "tcp" else "auto")
    all_inputs = np.stack([make_values(rank, (3, count)) for rank in range(3)])

    def main(group):
        rank, local = group.rank, all_inputs[group.rank]

        def run_collective(name, *arguments, **options):
            work = getattr(group, name)(*arguments, async_op=async_op, **options)
            assert (async_op or work.done()) and work.wait() and work.done()

        assert (group.size, group.transport) == (3, transport)
        run_collective("reduce", data := local.copy(), 1)
        assert_equal(data, all_inputs.sum(0) if rank == 1 else local)
        run_collective("reduce", local, 2, "max", output=(data := np.zeros_like(local)))
        assert_equal(data, all_inputs.max(0) * (rank == 2))
        run_collective("broadcast", data := local.copy(), 2)
        assert_equal(data, all_inputs[2])
        run_collective("all_gather", local, data := np.empty_like(all_inputs))
        assert_equal(data, all_inputs)
        run_collective(
            "gather", local, (data := np.zeros_like(all_inputs)) if rank == 1 else None, 1
        )
        if rank == 1:
            assert_equal(data, all_inputs)
        run_collective(
            "scatter", all_inputs if rank == 2 else None, data := np.empty_like(local), 2
        )
        assert_equal(data, local)
        run_collective("reduce_scatter", local, data := np.empty_like(local[0]))
        assert_equal(data, all_inputs.sum(0)[rank])
        run_collective("all_to_all", local, data := np.empty_like(local))
        assert_equal(data, all_inputs[:, rank])
        run_collective("barrier")

    run_in_threads(3, main)


@each_mode
def test_list_arguments_have_one_array_of_any_size_per_rank(async_op):
    def main(group):
        rank, ranks = group.rank, range(3)
        blocks = [make_values(peer, 2 * peer) for peer in ranks]

        for name, root in [("all_gather", ()), ("gather", (0,))]:
            output = [np.empty_like(block) for block in blocks]
            getattr(group, name)(blocks[rank], output, *root, async_op=async_op).wait()
            if rank == 0 or not root:
                assert_equal(np.concatenate(output), np.concatenate(blocks))
        local = np.empty_like(blocks[rank])
        group.scatter(tuple(blocks), local, async_op=async_op).wait()
        assert_equal(local, blocks[rank])
        group.reduce_scatter(blocks, local, async_op=async_op).wait()
        assert_equal(local, 3 * blocks[rank])
        output = [np.empty(peer + rank, "float32") for peer in ranks]
        sent = [make_values(3 * rank + peer, peer + rank) for peer in ranks]
        group.all_to_all(sent, output, async_op=async_op).wait()
        for peer in ranks:
            assert_equal(output[peer], make_values(3 * peer + rank, peer + rank))

    run_in_threads(3, main)


@each_mode
def test_quantization_error_is_stored_in_the_residuals(async_op):
    inputs = np.random.default_rng(0).uniform(-1, 1, (3, 5000)).astype("float32")

    def main(group):
        data, residual = inputs[group.rank].copy(), np.zeros(5000, "float32")
        group.quantized_all_reduce(data, residual=residual, async_op=async_op).wait()
        return data, residual

    results, residuals = zip(*run_in_threads(3, main), strict=True)
    assert_equal(results, [results[0]] * 3)
    assert 1e-3 < np.abs(results[0] - inputs.sum(0)).max() <= 3 / 125
    np.testing.assert_allclose(results[0] + sum(residuals), inputs.sum(0), atol=1e-5)


def _make_read_only(shape):
    data = np.zeros(shape)
    data.flags.writeable = False
    return data


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g: g.all_reduce(_make_read_only(3)), "all_reduce: `data` is read-only"),
        (lambda g: g.all_reduce(DLPackOnlyArray(_make_read_only(3))), "`data` is read-only"),
        (lambda g: g.receive(b"abc"), "receive: `data` is read-only"),
        (lambda g: g.all_gather(np.zeros(3), [_make_read_only(3)]), "`output[0]` is read-only"),
        (lambda g: g.all_reduce(as_strided(np.zeros(1), [3], [0])), "single memory location"),
        (lambda g: g.all_gather(np.zeros(3), np.zeros(4)), "the input has 3 elements"),
        (lambda g: g.all_gather(np.zeros(3), [np.zeros(3)] * 2), "one output for each"),
        (lambda g: g.all_to_all(np.zeros(3), np.zeros(3, "int64")), "must have one type"),
        (lambda g: g.all_to_all(np.zeros(2), np.zeros(1, complex)), "`output` must be complex"),
        (lambda g: g.all_reduce([1.0]), "`data` must be an array, but its type is list"),
        (lambda g: g.gather(np.zeros(3), None), "`output` must be an array"),
        (lambda g: g.all_reduce(np.zeros(3, ">f4")), "an array has the dtype >f4"),
        (lambda g: g.all_reduce(np.zeros(3, object)), "references to Python objects"),
        (lambda g: g.all_reduce(np.zeros(3, "M8[s]")), "an array has the dtype datetime64[s]"),
        (lambda g: g.broadcast(np.zeros(3, "i4,O")), "references to Python objects"),
        (lambda g: g.broadcast((ctypes.py_object * 2)()), "references to Python objects"),
        (lambda g: g.receive(np.zeros(3, "i4,i4,i4")[["f0", "f2"]]), "a view of some fields"),
        (lambda g: g.all_gather(np.zeros(1, "M8[s]"), np.zeros(1, "M8[h]")), "the same dtype"),
        (lambda g: g.all_reduce(np.zeros(3, "f8,i8")), "`op` is 'sum', which needs"),
        (lambda g: g.all_reduce(np.zeros(3, "f8,i4"), "min_location"), "needs a structured"),
        (lambda g: g.all_reduce(np.zeros(3, ">f8,>i8"), "min_location"), "needs a structured"),
        (lambda g: g.scan(np.zeros(3), "average"), "not defined for a scan"),
        (lambda g: g.probe(1), "probe: invalid source rank 1"),
        (lambda g: unisono.wait_any([None]), "`works` is empty"),
        (lambda g: unisono.wait_all([None, 1]), "`works[1]` must be a Work"),
        (lambda g: g.all_reduce(np.zeros(3), "mean"), "`op` is 'mean', but must be one of sum"),
        (lambda g: g.all_reduce(np.zeros(3, complex), "max"), "not defined for complex"),
        (lambda g: g.all_reduce(np.zeros(3), factor=2), "takes a factor"),
        (lambda g: g.quantized_all_reduce(np.zeros(3)), "can be quantized, not float64"),
        (lambda g: g.quantized_all_reduce(np.zeros(3, "f"), residual=np.zeros(3)), "of float32"),
        (lambda g: g.broadcast(np.zeros(3), 1), "invalid root rank 1"),
        (lambda g: g.barrier(timeout=math.nan), "a timeout must be"),
    ],
)
def test_invalid_argument_is_named_and_the_group_stays_usable(call, message):
    with unisono.Group() as group:
        with pytest.raises(errors.ArgumentError) as raised:
            call(group)
        assert message in str(raised.value) and isinstance(raised.value, ValueError)
        assert group.error is None and group.barrier(timeout=math.inf).done()


def test_torch_tensors_are_accepted_through_dlpack():
    torch = pytest.importorskip("torch")

    def main(group):
        tensor = torch.arange(6, dtype=torch.bfloat16) * (group.rank + 1)
        group.all_reduce(tensor[2:])
        narrow = torch.full((2, 3), group.rank + 1.5).to(torch.float8_e4m3fn)
        group.broadcast(narrow.T)
        assert (narrow.float() == 1.5).all()
        return tensor[2:].tolist()

    assert run_in_threads(2, main) == [[6, 9, 12, 15]] * 2


@each_mode
@pytest.mark.parametrize("wrap", [lambda array: array, DLPackOnlyArray])
def test_strided_arrays_are_used_in_c_order_and_keep_their_gaps(wrap, async_op):
    views = [
        lambda base: base[:40, :60],
        lambda base: base[:60, :40].T,
        lambda base: base[79::-2, 119::-2],
    ]

    def make_base(rank):
        return make_values(rank, 80 * 120).reshape(80, 120)

    def main(group):
        base, expected = make_base(group.rank), make_base(group.rank)
        select_view = views[group.rank]
        group.all_reduce(wrap(select_view(base)), async_op=async_op).wait()
        select_view(expected)[:] = sum(view(make_base(rank)) for rank, view in enumerate(views))
        assert_equal(base, expected)
        gathered = np.zeros((60, 3), base.dtype).T
        row = select_view(make_base(group.rank))[1]
        group.all_gather(wrap(row), wrap(gathered), async_op=async_op).wait()
        assert_equal(gathered, np.stack([view(make_base(r))[1] for r, view in enumerate(views)]))

    run_in_threads(3, main)


def test_allocated_memory_is_reduced_and_outlives_its_group():
    def main(group):
        data = np.frombuffer(group.allocate(400_000), np.float32)
        data[:] = make_values(group.rank, data.size)
        group.all_reduce(data)
        return data

    for result in run_in_threads(2, main):
        assert_equal(result, make_values(0, 100_000) + make_values(1, 100_000))


@each_mode
def test_scans_reduce_the_preceding_ranks(async_op):
    inputs = np.stack([make_values(rank, (30, 20)) for rank in range(4)])

    def main(group):
        data = np.asfortranarray(inputs[group.rank])
        group.scan(data, async_op=async_op).wait()
        assert_equal(data, inputs.cumsum(0)[group.rank])
        output = np.full((30, 40), -1, "float32")[:, ::2]
        group.exclusive_scan(inputs[group.rank], "max", output=output, async_op=async_op).wait()
        assert_equal(output, inputs[: group.rank].max(0, initial=-1))

    run_in_threads(4, main)


def test_location_is_the_lowest_among_equal_values():
    values = np.stack([make_values(rank, 500, "int32") // 9 - 2 for rank in range(3)])

    def main(group):
        for dtype in ("f8,i8", "f4,i4", "i8,i8", "i4,i4"):
            data, output = np.zeros((2, 500), dtype)
            data["f0"], data["f1"] = values[group.rank], group.rank
            group.all_reduce(data, "min_location", output=output)
            assert_equal([output["f0"], output["f1"]], [values.min(0), values.argmin(0)])
            group.all_reduce(data, "max_location")
            assert_equal([data["f0"], data["f1"]], [values.max(0), values.argmax(0)])

    run_in_threads(3, main)


PLAIN_DTYPES = [">f8", ">i4", "u8,f4", "M8[s]", "m8[h]", "U3", "S2", "g", "G", "M8[s],i1", "f8,i8"]


def test_operations_that_only_copy_accept_any_plain_dtype():
    def main(group):
        for dtype in [*PLAIN_DTYPES, np.dtype("u1,f8", align=True)]:
            rank = group.rank
            blocks = make_values(1, (2, 2, 6), "int64").astype(dtype)
            # The ranks differ in order and in alignment, which NumPy's format strings reflect.
            memory = np.zeros(blocks.nbytes + 1, "u1")[rank:][: blocks[0].nbytes].view(dtype)
            output = memory.reshape(6, 2).T if rank else memory.reshape(2, 6)
            group.broadcast(output if rank else blocks[0])
            assert_equal(output, blocks[0] if rank else np.zeros_like(output))
            group.all_gather(blocks[rank, 1], output)
            assert_equal(output, blocks[:, 1])
            group.all_to_all(blocks[rank], output)
            assert_equal(output, blocks[:, rank])
            group.scatter(blocks[1], output[0], 1)
            assert_equal(output[0], blocks[1, rank])
            group.gather(blocks[0, rank], output, 1)
            group.send_receive(output, 1 - rank, output, 1 - rank)
            assert rank == 1 or np.array_equal(output, blocks[0])
        for dtype in ("U2", "c8"):
            with pytest.raises(errors.ArgumentError, match="3 elements, which cannot be split"):
                group.all_to_all(np.zeros(3, dtype), np.zeros(3, dtype))

    run_in_threads(2, main)


@pytest.mark.parametrize("operation", ["broadcast", "all_to_all"])
@pytest.mark.parametrize("dtypes", [(">f8", "<f8"), ("M8[s]", "M8[ms]"), ("S1", "u1")])
def test_different_dtypes_of_one_size_are_a_mismatch(operation, dtypes):
    def main(group):
        data = np.zeros(4, dtypes[group.rank])
        with pytest.raises(errors.MismatchError, match="element format"):
            group.broadcast(data) if operation == "broadcast" else group.all_to_all(data, data)
            group.barrier()

    run_in_threads(2, main)
