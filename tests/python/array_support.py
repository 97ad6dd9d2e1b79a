"""Inputs and comparisons for the tests of the array API."""

import numpy as np


def make_values(seed, shape, dtype="float32"):
    values = np.random.default_rng(seed).integers(0, 40, shape).astype(dtype)
    return values + 1j * values[::-1] if values.dtype.kind == "c" else values


def assert_equal(actual, expected):
    np.testing.assert_array_equal(actual, expected)


class DLPackOnlyArray:
    def __init__(self, inner):
        self.inner = inner

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.inner.__dlpack_device__()
