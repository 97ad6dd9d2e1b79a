"""Describes the NumPy dtypes that are not numbers of a native type, for the extension module."""

import functools
import platform
import zlib
from typing import Any, NamedTuple


class DtypeInfo(NamedTuple):
    checksum: int
    """Equal on two ranks if the same bytes have the same meaning there."""
    located_type: str
    """The name of the core's type if the fields are a value and a location, otherwise empty."""
    has_padding: bool


@functools.lru_cache(maxsize=256)
def describe_dtype(dtype: Any) -> DtypeInfo:
    try:
        layout = str(dtype.descr)
    except ValueError:  # The fields overlap, or are not in the order of their offsets.
        layout = str(dtype)
    if dtype.names is None:
        layout += dtype.name  # The types of ml_dtypes differ only in name.
    if "f16" in layout or "c32" in layout:
        layout += platform.machine()  # The format of long double depends on the processor.
    fields = [dtype.fields[name][:2] for name in dtype.names or ()]
    is_located = (
        len(fields) == 2
        and dtype.isnative
        and [(field.itemsize, offset) for field, offset in fields]
        == [(dtype.itemsize / 2, 0), (dtype.itemsize / 2, dtype.itemsize / 2)]
    )
    return DtypeInfo(
        zlib.crc32(layout.encode()),
        "_".join(field.name for field, _ in fields) if is_located else "",
        bool(fields) and sum(field.itemsize for field, _ in fields) < dtype.itemsize,
    )
