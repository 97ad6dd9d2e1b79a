"""Unisono: collective communication over shared memory and TCP.

Once it is installed, ``torch.distributed.init_process_group("unisono")`` needs no import.
``unisono.Group`` works on NumPy and DLPack arrays, without PyTorch.
"""

import importlib

# Every `import torch` imports this package, so it imports its submodules lazily.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from unisono import errors as errors
    from unisono._core import NO_RANK, Group, Store, Work, wait_all, wait_any
    from unisono._spawn import RankError, spawn
    from unisono.errors import Error

__all__ = [
    "NO_RANK",
    "Error",
    "Group",
    "RankError",
    "Store",
    "Work",
    "spawn",
    "wait_all",
    "wait_any",
]
__version__ = "0.1.0"

_MODULE_BY_NAME = {
    "Error": "errors",
    "Group": "_core",
    "NO_RANK": "_core",
    "RankError": "_spawn",
    "Store": "_core",
    "Work": "_core",
    "spawn": "_spawn",
    "wait_all": "_core",
    "wait_any": "_core",
}


def __getattr__(name: str) -> object:
    if name in ("errors", "torch"):
        return importlib.import_module(f"unisono.{name}")
    if name in _MODULE_BY_NAME:
        value = getattr(importlib.import_module(f"unisono.{_MODULE_BY_NAME[name]}"), name)
        globals()[name] = value  # This function takes longer than a small message.
        return value
    raise AttributeError(f"module 'unisono' has no attribute {name!r}")
