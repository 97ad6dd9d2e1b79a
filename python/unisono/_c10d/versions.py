"""The differences between torch versions that the backend depends on."""

import re

import torch

MIN_VERSION = (2, 11)
VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))

# Before this, only ProcessGroup can be subclassed in Python.
HAS_PYTHON_BACKENDS = VERSION >= (2, 14)
# Before this, torch forwards to Python neither gather_single() nor allocate_tensor() of a Backend,
# and only wait() and get_future() of a Work.
FORWARDS_ALL_METHODS = VERSION >= (2, 16)
# Before this, torch's flight recorder leaves a backend named "gloo" to record its own calls.
RECORDS_GLOO_CALLS = VERSION >= (2, 16)
# Whether store_lifetime.py may read the memory of torch's objects.
HAS_KNOWN_OBJECT_LAYOUT = VERSION <= (2, 16)


def check_torch() -> str | None:
    """Returns the reason why the backend cannot use this torch, or None if it can."""
    if VERSION < MIN_VERSION:
        required = "{}.{}".format(*MIN_VERSION)
        return f"Unisono needs torch {required} or later, but this is torch {torch.__version__}"
    if not torch.distributed.is_available():
        return f"this build of torch {torch.__version__} has no torch.distributed"
    return None
