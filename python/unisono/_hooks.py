"""The entry points that PyTorch calls. They load the extension module only on first use."""

import os
import warnings


def register() -> None:
    """Registers the backend with ``torch.distributed``."""
    from unisono._c10d import registration

    registration.register_backend("unisono", _create_backend)


def autoload() -> None:
    """Runs at the end of every ``import torch``, so it must not raise."""
    try:
        import torch.distributed as dist

        if not dist.is_available():
            return
        register()
        from unisono._c10d import variables

        if variables.parse_boolean("UNISONO_SHARE_GPUS"):
            from unisono._c10d import gpu_sharing

            gpu_sharing.install_patches()
        should_replace = variables.parse_boolean("UNISONO_REPLACE")
        if should_replace or os.environ.get("UNISONO_LAUNCHER") or os.environ.get("UNISONO_STORE"):
            from unisono._c10d import rendezvous

            rendezvous.install_handlers()
        if should_replace:
            from unisono._c10d import replace

            replace.enable_replacement(_create_backend)
    except Exception as error:
        warnings.warn(f"Unisono could not register with PyTorch: {error!r}", stacklevel=1)


def _create_backend(options: object, name: str) -> object:
    from unisono.torch import _factory

    return _factory.create_backend(options, name)
