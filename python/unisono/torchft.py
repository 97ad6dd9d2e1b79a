"""Unisono as the process group of a torchft ``Manager``."""

import threading
from datetime import timedelta

import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from unisono.torch._backend import Backend
from unisono.torch._process_group import create_process_group

__all__ = ["ProcessGroupUnisono"]


class ProcessGroupUnisono(ProcessGroupWrapper):  # type: ignore[misc]
    """Replaces ``torchft.ProcessGroupGloo``. It supports abort, so it needs no subprocess."""

    _pg: dist.ProcessGroup | None

    def __init__(self, timeout: timedelta = timedelta(seconds=60)) -> None:
        super().__init__(timeout)
        self._backend: Backend | None = None

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        self._backend = None
        self._backend = Backend.form(store, rank, world_size, self._timeout)
        return create_process_group(self._backend, store)

    def getBackendName(self) -> str:
        return "torchft-unisono"

    def abort(self, errored: bool = True) -> None:
        backend = self._backend
        super().abort(errored)
        if backend is not None:
            # shutdown() waits a few seconds for a stopped peer, but abort() must not block.
            threading.Thread(target=backend.shutdown).start()

    def shutdown(self) -> None:
        backend, self._backend = self._backend, None
        super().shutdown()
        if backend is not None:
            backend.shutdown()

    def errored(self) -> Exception | None:
        backend = self._backend
        if backend is None or backend.failure is None:
            return None
        return dist.DistBackendError(f"unisono: the process group was aborted: {backend.failure}")

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        if (backend := self._backend) is not None:
            backend.set_timeout(timeout)
