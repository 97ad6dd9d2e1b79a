"""Registers the backend with ``torch.distributed``."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from unisono._c10d import versions

# Takes torch's backend options, and the name that the backend was requested by.
BackendFactory = Callable[[Any, str], Any]


def register_backend(name: str, create_backend: BackendFactory) -> None:
    dist.Backend.register_backend(
        name,
        lambda options, _user_options: create_backend(options, name),
        extended_api=True,
        devices=["cpu", "cuda", "mps", "xpu"],
    )
    # Listing it in `devices` would make this backend that device's default.
    dist.Backend.backend_capability[name].append("privateuseone")
    if not versions.HAS_PYTHON_BACKENDS and versions.check_torch() is None:
        from unisono._c10d import group_routing

        group_routing.install_wrappers()
