"""Messages and `Work` in the array API. These also run on Windows under Wine."""

import array
import gc
import weakref

import numpy as np

import unisono
from array_support import assert_equal, make_values
from support import (
    run_in_threads,
    wait_until,
)


def test_receive_matches_tags_and_reports_the_source():
    def main(group):
        if group.rank == 1:
            group.send(b"first", 0, tag=1)
            group.send(array.array("d", [1.5, 2.5]), 0, tag=2, async_op=True).wait()
            return
        numbers, text = np.empty(2), bytearray(5)
        assert group.receive(numbers, tag=2).source == 1
        work = group.receive(text, 1, tag=1, async_op=True)
        assert work.wait() and work.source == 1
        assert (list(numbers), text) == ([1.5, 2.5], b"first")

    run_in_threads(2, main)


def test_dropped_work_references_its_array_until_completion():
    group = unisono.Group()
    data = np.zeros(4)
    reference = weakref.ref(data)
    work = group.receive(data, 0, async_op=True)
    assert not work.wait(0.01) and not work.done() and work.source is None
    del data, work
    gc.collect()
    assert reference() is not None
    group.send(np.ones(4), 0)
    group.close()
    assert reference() is None


def test_dropped_work_is_released_while_older_work_is_pending():
    with unisono.Group() as group:
        arrays = [np.zeros(1) for _ in range(100)]
        references = [weakref.ref(data) for data in arrays]
        for tag in range(100):
            group.receive(arrays[tag], 0, tag, async_op=True)
        del arrays
        group.send(np.ones(1), 0, 50)
        wait_until(lambda: group.barrier().done() and references[50]() is None)
        assert sum(reference() is None for reference in references) == 1
    assert all(reference() is None for reference in references)


def test_wait_releases_the_array_buffer():
    text = bytearray(3)
    group = unisono.Group()
    work = group.all_reduce(text, async_op=True)
    work.wait()
    text += b"!"  # A bytearray cannot be resized while its buffer is exported.
    assert text == b"\0\0\0!"


def test_send_receive_shifts_columns():
    def main(group):
        rank = group.rank
        grid, expected = make_values(rank, (9, 4)), make_values(rank, (9, 4))
        left = rank - 1 if rank > 0 else unisono.NO_RANK
        right = rank + 1 if rank < 2 else unisono.NO_RANK
        work = group.send_receive(grid[:, 1], right, grid[:, 0] if rank else None, left, 5, None)
        if rank > 0:
            expected[:, 0] = make_values(left, (9, 4))[:, 1]
        assert_equal(grid, expected)
        return work.source, work.tag, work.message_bytes

    assert run_in_threads(3, main) == [(None, None, None), (0, 5, 36), (1, 5, 36)]


def test_probe_and_receive_report_the_tag_and_size():
    def main(group):
        assert group.try_probe() is None
        group.barrier()
        if group.rank == 1:
            group.send(b"first", 0, tag=8)
            group.send(b"second", 0, tag=3)
            return
        found = group.probe(tag=3)
        assert (found.source, found.tag, found.message_bytes) == (1, 3, 6)
        assert group.try_probe().tag == 8 and group.try_probe(0) is None
        work = group.receive(text := bytearray(b"......."), tag=None, allow_shorter=True)
        assert (work.tag, work.message_bytes, text) == (8, 5, b"first..")

    run_in_threads(2, main)


def test_wait_any_and_wait_all_skip_none_and_release_the_arrays():
    with unisono.Group() as group:
        texts = [bytearray(1), bytearray(1)]
        works = [None] + [group.receive(texts[tag], 0, tag, async_op=True) for tag in range(2)]
        assert unisono.wait_any(works, 0.001) is None
        group.send(b"b", 0, 1)
        assert unisono.wait_any(works) == 2 and not unisono.wait_all(works, 0.001)
        texts[1] += b"!"
        group.send(b"a", 0, 0)
        assert unisono.wait_all(iter(works))
        texts[0] += b"!"
        assert texts == [b"a!", b"b!"]
