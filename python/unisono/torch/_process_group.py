"""Process groups that dispatch to the backend."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from unisono._c10d import versions
from unisono.torch import _signatures
from unisono.torch._backend import Backend
from unisono.torch._work import CompletedWork

_Base: Any = dist.ProcessGroup


def _get_device_types() -> list[str]:
    custom = torch._C._get_privateuse1_backend_name()
    return ["cpu", "cuda", "mps", "xpu", *([custom] if custom != "privateuseone" else [])]


def _register_backend(group: dist.ProcessGroup, backend: Backend) -> dist.ProcessGroup:
    custom = dist.ProcessGroup.BackendType.CUSTOM
    for device in _get_device_types():
        group._register_backend(torch.device(device), custom, backend)
    group._set_default_backend(custom)
    return group


def create_process_group(backend: Backend, store: dist.Store) -> dist.ProcessGroup:
    """Returns a process group that dispatches tensors of every device to `backend`."""
    if not versions.HAS_PYTHON_BACKENDS:
        return RoutingProcessGroup(backend, store)
    if backend.reconfiguration is not None:
        return _register_backend(_PythonProcessGroup(backend, store), backend)
    return _register_backend(dist.ProcessGroup(store, backend.rank(), backend.size()), backend)


class _PythonProcessGroup(_Base):  # type: ignore[misc]
    """Takes its rank and size from the Python object, since C++ cannot see them change."""

    def __init__(self, backend: Backend, store: dist.Store) -> None:
        super().__init__(backend.rank(), backend.size())
        self._backend = backend
        self._store = store

    def getRank(self) -> int:
        return self._backend.rank()

    def getSize(self) -> int:
        return self._backend.size()

    rank, size = getRank, getSize

    def get_group_store(self) -> dist.Store:
        return self._store


class _ProcessGroupAlias(type(dist.ProcessGroup)):  # type: ignore[misc]
    """Makes a class equal to ProcessGroup, the only type that torch 2.11's Dynamo traces."""

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is dist.ProcessGroup

    def __hash__(cls) -> int:
        return hash(dist.ProcessGroup)


class RoutingProcessGroup(_PythonProcessGroup, metaclass=_ProcessGroupAlias):
    """For torch 2.11 to 2.13. It calls the backend directly, and another group for the devices
    that use another backend."""

    def __init__(self, backend: Backend, store: dist.Store) -> None:
        super().__init__(backend, store)
        self._name = self._description = ""
        self._devices: Sequence[str] = _get_device_types()
        self._other_group: Any = None

    def set_routes(self, devices: Sequence[str], other_group: Any) -> None:
        """Uses the backend for `devices`, and `other_group`, which may be None, for the rest."""
        self._devices = [torch.device(device).type for device in devices]
        self._other_group = other_group
        # For the calls from C++ that torch does not forward to Python.
        for device in other_group._device_types if other_group else ():
            other = other_group._get_backend(device)
            name = other.name().upper()
            self._register_backend(device, getattr(self.BackendType, name, self.CUSTOM), other)

    def _get_target(self, device: torch.device) -> Any:
        other = self._other_group
        return self._backend if other is None or device.type in self._devices else other

    @property
    def _device_types(self) -> list[torch.device]:
        other_devices = self._other_group._device_types if self._other_group else []
        return [*map(torch.device, self._devices), *other_devices]

    def _get_backend(self, device: torch.device) -> Any:
        target = self._get_target(torch.device(device))
        return target if target is self._backend else target._get_backend(device)

    def getBackendName(self) -> str:
        return self._other_group.name() if self._other_group else "custom"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = self._backend.options.group_name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _get_sequence_number_for_group(self) -> int:
        return self._backend._get_sequence_number_for_group()

    def _set_sequence_number_for_group(self) -> None:
        self._backend._set_sequence_number_for_group()

    def _has_hooks(self) -> bool:
        return False

    def _call_all(self, name: str, *args: Any) -> None:
        for target in filter(None, (self._other_group, self._backend)):
            getattr(target, name)(*args)

    def abort(self) -> None:
        self._call_all("abort")

    def shutdown(self) -> None:
        self._call_all("shutdown")

    def set_timeout(self, timeout: timedelta) -> None:
        self._call_all("set_timeout", timeout)

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        self._get_target(torch.device("cpu")).monitored_barrier(timeout, wait_all_ranks)

    def _start_coalescing(self, device: torch.device) -> None:
        self._get_backend(device)._start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Any:
        return self._get_backend(device)._end_coalescing()

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        **other_options: Any,
    ) -> "RoutingProcessGroup | None":
        name = group_name or f"{self._name}:split:{list(ranks)}"
        other_group = self._other_group and self._other_group.split_group(
            ranks, timeout, opts, name, group_desc, **other_options
        )
        if self.rank() not in ranks:
            return None
        backend = self._backend.subgroup(ranks, name, timeout or self._backend.options._timeout)
        group = self._create_related_group(backend, self._store, name, group_desc)
        group.set_routes(self._devices, other_group)
        return group

    def merge_remote_group(
        self,
        store: dist.Store,
        size: int,
        timeout: timedelta = timedelta(minutes=30),
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> "RoutingProcessGroup":
        if self._other_group is not None:
            raise RuntimeError("unisono: merging a group with two backends needs torch 2.14")
        backend = Backend.form(store, store.add("mergeRemoteGroup", 1) - 1, size, timeout)
        return self._create_related_group(
            backend, store, group_name or f"{self._name}:merge", group_desc
        )

    def _create_related_group(
        self, backend: Backend, store: dist.Store, name: str, description: str | None
    ) -> "RoutingProcessGroup":
        group = RoutingProcessGroup(backend, dist.PrefixStore(f"{name}/", store))
        group.setGroupName(name)
        group.setGroupDesc(description or self._description)
        return group


def _create_routing_method(name: str) -> Callable[..., Any]:
    completed_work = CompletedWork()

    def route_call(self: RoutingProcessGroup, *args: Any, **kwargs: Any) -> Any:
        target = self._backend
        if self._other_group is not None:
            values = [*args, *kwargs.values()]
            # A barrier has no tensor, but its options have a device.
            source = next(_signatures.iterate_tensors(values), values[0] if values else None)
            target = self._get_target(getattr(source, "device", None) or torch.device("cpu"))
        # These versions' C++ callers accept no None.
        return getattr(target, name)(*args, **kwargs) or completed_work

    return route_call


_COLLECTIVE_NAMES = (name for signature in _signatures.COLLECTIVES for name in signature.names)
for _name in (*_COLLECTIVE_NAMES, "send", "recv", "recv_anysource"):
    if hasattr(dist.ProcessGroup, _name):
        setattr(RoutingProcessGroup, _name, _create_routing_method(_name))
