"""The c10d backend."""

import functools
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler

from unisono import _core, errors
from unisono._c10d import versions
from unisono._c10d.errors import convert_error, convert_errors, convert_timeout
from unisono._c10d.store import Store
from unisono.torch import _signatures
from unisono.torch._devices.group import DeviceGroup
from unisono.torch._devices.pending import wait_for_calls
from unisono.torch._monitored_barrier import run_monitored_barrier
from unisono.torch._profiling import ProfilerEvent
from unisono.torch._reconfiguration import Reconfiguration
from unisono.torch._work import BaseWork, BatchWork, CompletedWork, Work

_Base: Any = c10d.Backend if versions.HAS_PYTHON_BACKENDS else object
_SHRINK_ABORT = 1


def _create_options(timeout: timedelta) -> Any:
    if versions.HAS_PYTHON_BACKENDS:
        return c10d.Backend.Options("unisono", timeout)
    return SimpleNamespace(
        backend="unisono", _timeout=timeout, global_ranks_in_group=[], group_name=""
    )


class Backend(_Base):  # type: ignore[misc]
    """Implements ``c10d::Backend``. Its collectives are generated from `_signatures`."""

    # torch 2.14 and 2.15 recurse without end on any of these that a subclass does not define.
    supports_splitting = supports_shrinking = supports_reconfigure = True
    supports_coalescing = supports_window = supports_abort_hooks = False
    supports_time_estimate = _supports_time_estimate = False

    def __init__(
        self,
        group: _core.Group | None,
        rank: int,
        size: int,
        timeout: timedelta,
        parent: "Backend | None" = None,
    ) -> None:
        """`group` is None until a reconfigurable backend has been reconfigured. `parent` is the
        backend whose links it shares."""
        super().__init__(*((rank, size) if versions.HAS_PYTHON_BACKENDS else ()))
        self._group = group
        self._devices: DeviceGroup | None = None
        if group is not None:
            self._devices = DeviceGroup(group, parent._devices if parent else None)
        self._rank, self._size = rank, size
        self._options = _create_options(timeout)
        self._batches: dict[int, list[BaseWork]] = {}  # By thread.
        self.reconfiguration: Reconfiguration | None = None
        self.requested_name = "unisono"
        """Differs if this replaces another backend."""
        self.store: dist.Store | None = None
        """A Python store stops working when its last Python reference is dropped."""
        self.set_timeout(timeout)

    @staticmethod
    @convert_errors()
    def form(store: dist.Store, rank: int, size: int, timeout: timedelta) -> "Backend":
        """Creates a backend without a default group. Blocks until all ranks have called it."""
        seconds = convert_timeout(timeout)
        if isinstance(store, Store):
            group = _core.Group.from_store(store.native, rank, size, timeout=seconds)
        else:
            group = _core.Group._from_torch_store(store, rank, size, seconds)
        return Backend(group, rank, size, timeout)

    def _get_group(self) -> _core.Group:
        if self._group is None:
            raise RuntimeError("unisono: this group has no members until it is reconfigured")
        return self._group

    def _create_child(self, group: _core.Group, timeout: timedelta) -> "Backend":
        child = Backend(group, group.rank, group.size, timeout, self)
        child.requested_name = self.requested_name
        global_ranks = self.options.global_ranks_in_group or range(self._size)
        child.options.global_ranks_in_group = [global_ranks[rank] for rank in group.parent_ranks]
        return child

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def getBackendName(self) -> str:
        """The flight recorder keeps the calls under this name."""
        return self.requested_name if versions.RECORDS_GLOO_CALLS else "unisono"

    name = _get_backend_name = getBackendName

    @property
    def options(self) -> Any:
        return self._options

    @property
    def transport(self) -> str:
        return self._get_group().transport

    @property
    def device_path(self) -> str | None:
        """How the latest collective on device tensors moved its data. See docs/gpus.md."""
        return self._devices.last_path if self._devices else None

    @property
    def parent_ranks(self) -> list[int]:
        return self._get_group().parent_ranks

    @property
    def failure(self) -> str | None:
        """The message of the error that failed the group, if any."""
        error = self._group and self._group.error
        return str(error) if error else None

    @convert_errors()
    def route(self, rank: int) -> str:
        return self._get_group().route(rank)

    def get_error(self) -> Any:
        error = self._group and self._group.error
        if error is None:
            return c10d.ErrorType.SUCCESS
        if isinstance(error, errors.TimedOutError):
            return c10d.ErrorType.TIMEOUT
        is_remote = error.rank not in (None, self._rank)
        return c10d.ErrorType.REMOTE_ERROR if is_remote else c10d.ErrorType.COMM_ERROR

    @convert_errors()
    def set_timeout(self, timeout: timedelta) -> None:
        if self._group is not None:
            self._group.set_timeout(convert_timeout(timeout))
        if self._devices is not None:
            self._devices.timeout_seconds = convert_timeout(timeout)
        self._options._timeout = timeout

    _set_default_timeout = set_timeout

    def _get_sequence_number_for_group(self) -> int:
        return _core.get_collective_count(self._group) if self._group else 0

    def _set_sequence_number_for_group(self) -> None:
        """The sequence starts at 0 on all ranks."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        """A group is connected from the start."""

    def perform_nocolor_split(self, device: torch.device) -> None:
        """The ranks that a split leaves out have nothing to do."""

    @staticmethod
    def create_device(*args: Any, **kwargs: Any) -> Any:
        """Programs call this static method of Gloo's through a group's backend."""
        return c10d.ProcessGroupGloo.create_device(*args, **kwargs)

    def abort(self) -> None:
        if self._group is not None:
            self._group.abort()
        if self._devices is not None:
            self._devices.abort()

    @convert_errors()
    def shutdown(self) -> None:
        if self._devices is not None:
            self._devices.close()
        if self._group is not None:
            self._group.close()

    def supports_tensor_alloc(self, device: torch.device | int) -> bool:
        """Only C++ passes an index."""
        return versions.FORWARDS_ALL_METHODS or not isinstance(device, int)

    @convert_errors()
    def allocate_tensor(
        self, size: int, *, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        if torch.device(device).type != "cpu" or size <= 0:
            return torch.empty(size, dtype=dtype, device=device)
        return torch.frombuffer(self._get_group().allocate(size * dtype.itemsize), dtype=dtype)

    @convert_errors()
    def subgroup(self, ranks: Sequence[int], name: str, timeout: timedelta) -> "Backend":
        child = self._create_child(self._get_group().subgroup(ranks, name), timeout)
        child.options.group_name = name
        return child

    def split(self, store: dist.Store, ranks: Sequence[int], opts: Any) -> "Backend | None":
        return self.subgroup(ranks, opts.group_name, opts._timeout) if self._rank in ranks else None

    def merge(self, store: dist.Store, opts: Any, rank: int, size: int) -> "Backend":
        merged = Backend.form(store, rank, size, opts._timeout)
        merged.requested_name = self.requested_name
        merged.options.group_name = opts.group_name
        return merged

    @convert_errors()
    def agree(self, ok: bool, timeout: timedelta | None, allow_minority: bool) -> bool:
        seconds = None if timeout is None else convert_timeout(timeout)
        return self._get_group().agree(bool(ok), timeout=seconds, allow_minority=allow_minority)

    @convert_errors()
    def create_survivor_backend(
        self, timeout: timedelta | None, allow_minority: bool, excluded_ranks: Sequence[int] = ()
    ) -> "Backend":
        group = self._get_group().shrink(
            without=excluded_ranks,
            timeout=None if timeout is None else convert_timeout(timeout),
            allow_minority=allow_minority,
        )
        return self._create_child(group, self.options._timeout)

    def shrink(
        self, ranks_to_exclude: Sequence[int], shrink_flags: int = 0, opts_override: Any = None
    ) -> "Backend":
        if shrink_flags & _SHRINK_ABORT:
            self.abort()
        child = self.create_survivor_backend(None, False, ranks_to_exclude)
        if opts_override is not None:
            child.set_timeout(opts_override._timeout)
        return child

    def _get_reconfiguration(self) -> Reconfiguration:
        if self.reconfiguration is None:
            raise RuntimeError(
                "unisono: pass enable_reconfigure=True to init_process_group to reconfigure it"
            )
        return self.reconfiguration

    def get_reconfigure_handle(self) -> str:
        return self._get_reconfiguration().get_handle(self._group)

    @convert_errors()
    def reconfigure(self, opts: Any) -> BaseWork:
        timeout = convert_timeout(opts.timeout or self.options._timeout)
        group = self._get_reconfiguration().create_group(
            self._group, opts.uuid, opts.handles, timeout
        )
        self._group, self._rank, self._size = group, group.rank, group.size
        self._devices = DeviceGroup(group, None)
        self.set_timeout(self.options._timeout)
        return CompletedWork()

    @convert_errors()
    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """From C++, `timeout` is a BarrierOptions."""
        timeout = getattr(timeout, "timeout", timeout)
        if timeout is None or convert_timeout(timeout) < 0:
            timeout = self.options._timeout
        run_monitored_barrier(self._get_group(), convert_timeout(timeout), wait_all_ranks)

    def start_coalescing(self) -> None:
        """Calls still start immediately. They only share one Work."""
        self._batches[threading.get_ident()] = []

    def end_coalescing(self) -> BaseWork:
        if (works := self._batches.pop(threading.get_ident(), None)) is None:
            raise RuntimeError("unisono: coalescing has not been started")
        return BatchWork(works)

    _start_coalescing, _end_coalescing = start_coalescing, end_coalescing

    def _start_call(
        self, title: str, function: Callable[..., Any], args: tuple[Any, ...], input_index: int
    ) -> BaseWork | None:
        """Returns None for a blocking call, as NCCL does."""
        event = None
        if profiler._is_profiler_enabled:
            inputs = list(_signatures.iterate_tensors(args[input_index]))
            prefix = "sparse_" if inputs and inputs[0].is_sparse else ""
            event = ProfilerEvent(f"{self.requested_name}:{prefix}{title}", inputs)
        work = None
        try:
            work = function(self._group or self._get_group(), *args)
            if work is not None and isinstance(work, tuple) and self._devices:
                work = self._devices.start_call(title, function, args, work)
            if work is not None and (
                type(work) is _core.TensorWork or not isinstance(work, BaseWork)
            ):
                work = Work(work, title)
                if event:
                    work.end_on_completion(event)
                    event = None
        except errors.Error as error:
            raise convert_error(error) from None
        finally:
            if event:
                event.end()
        if self._batches and work is not None:
            self._batches.get(threading.get_ident(), []).append(work)
        return work

    def send(self, tensors: Sequence[torch.Tensor], dstRank: int, tag: int) -> BaseWork | None:
        devices = self._devices
        if devices and devices.queued_sends and any(tensor.is_cpu for tensor in tensors):
            wait_for_calls(devices.queued_sends)
        return self._start_call("send", _core.send, (tensors, dstRank, tag), 0)

    def recv(self, tensors: Sequence[torch.Tensor], srcRank: int, tag: int) -> BaseWork | None:
        return self._start_call("recv", _core.receive, (tensors, srcRank, tag), 0)

    def recv_anysource(self, tensors: Sequence[torch.Tensor], tag: int) -> BaseWork | None:
        return self._start_call("recvAnySource", _core.receive, (tensors, None, tag), 0)

    def barrier(self, *args: Any, **kwargs: Any) -> BaseWork | None:
        """As with NCCL, it first waits for the current stream."""
        if len(args) != 1 or type(args[0]) is not c10d.BarrierOptions or kwargs:
            args = _signatures.BARRIER.normalize(args, kwargs)
        function = _core.barrier
        if devices := self._devices:
            device = devices.find_barrier_device(args[0], self.requested_name == "gloo")
            if device is not None:
                function = functools.partial(devices.start_barrier, device)
        return self._start_call("barrier", function, args, 0)


def _create_method(signature: _signatures.Signature) -> Callable[..., BaseWork | None]:
    title, function, options_type = signature.title, signature.function, signature.options_type
    argument_count = len(signature.depths) + 1
    input_index = max(sum(depth is not None for depth in signature.depths) - 1, 0)

    def run_collective(self: Backend, *args: Any, **kwargs: Any) -> BaseWork | None:
        if len(args) != argument_count or type(args[-1]) is not options_type or kwargs:
            args = signature.normalize(args, kwargs)
        return self._start_call(title, function, args, input_index)

    return run_collective


for _signature in (*_signatures.COLLECTIVES, _signatures.ALL_REDUCE_QUANTIZED):
    for _name in _signature.names if _signature is not _signatures.BARRIER else ():
        setattr(Backend, _name, _create_method(_signature))
