"""Selects the path and the thread of each call on device tensors."""

import copy
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from unisono import _core, errors
from unisono._c10d.errors import convert_timeout
from unisono.torch._devices import negotiation, pipeline, ring_setup, unified_memory
from unisono.torch._devices.call import BlockingCall, DeviceCall, is_dense
from unisono.torch._devices.failure import FailureGuard, stop_copies
from unisono.torch._devices.host_copies import InlineCall, run_with_host_copies
from unisono.torch._devices.messages import Messenger
from unisono.torch._devices.negotiation import Vote
from unisono.torch._devices.pending import PendingCall, wait_for_calls
from unisono.torch._devices.rings import MappedRings, RingMemory, read_allowed_paths
from unisono.torch._devices.runtime import DeviceRuntime, get_runtime
from unisono.torch._devices.transfers import KINDS, Plan, get_dtype
from unisono.torch._work import CompletedWork

# Up to this size, a copy through the core takes less time than the barriers of a pipeline.
_MAX_UNSLICED_BYTES = 1 << 20
# A coalesced call of small tensors is fused by the core, rather than run as many rounds.
_MAX_UNSLICED_COALESCED_BYTES = 4 << 20
# The ranks on one device take turns to run kernels, and copies need no turn. So below this size for
# each rank, the host reduces faster.
_MIN_KERNEL_BYTES_PER_RANK = 2 << 20


def _copy_as_blocking(options: Any) -> SimpleNamespace:
    names = ("timeout", "reduceOp", "rootRank", "rootTensor")
    fields = {name: copy.copy(getattr(options, name)) for name in names if hasattr(options, name)}
    return SimpleNamespace(asyncOp=False, **fields)


def _get_common_size(call: DeviceCall, plan: Plan) -> int:
    """A measure of the call's bytes that is equal on all ranks, after exchange_headers()."""
    first = plan.transfers[0]
    if plan.kind.has_pairwise_sizes:
        return first.max_count * get_dtype(first).itemsize * call.group.size
    return call.size


class DeviceGroup:
    """The state of a group's calls on device tensors."""

    def __init__(self, group: _core.Group, parent: "DeviceGroup | None") -> None:
        self._group = group
        self._inner_group = _core.create_alias(group)
        """For the operations within a call, which must not count as collectives of the program."""
        self._guard = FailureGuard(group)
        self._paths = read_allowed_paths()
        self._memory: RingMemory = parent._memory if parent else RingMemory("shared" in self._paths)
        self._mapped: MappedRings | None = None
        self._has_tried_mapping = False
        self._has_cpu_ranks = False
        self._queued_collectives: set[PendingCall] = set()
        self._messenger = Messenger(group, self._guard)
        self.queued_sends = self._messenger.queued_sends
        self._last_runtime: DeviceRuntime | None = None
        accelerator = torch.accelerator.current_accelerator()
        self._accelerator_type = accelerator.type if accelerator else "cpu"
        module = getattr(torch, self._accelerator_type, None)
        self._is_accelerator_initialized = (
            getattr(module, "is_initialized", bool) if accelerator else bool
        )
        self.timeout_seconds = 0.0
        self.last_path: str | None = None

    def abort(self) -> None:
        self._guard.abort_internal_groups()

    def close(self) -> None:
        """Completes the queued calls, which need the group to be open."""
        for calls in (self._queued_collectives, self.queued_sends, self._messenger.active_messages):
            wait_for_calls(calls)
        self._messenger.close()
        self._guard.close_internal_groups()
        self._memory, self._mapped = RingMemory(False), None

    def _create_call(self, title: str, runtime: DeviceRuntime, options: Any) -> DeviceCall:
        """Requires that `runtime` is active. `options` is None for a message."""
        if runtime.is_capturing():
            raise errors.ArgumentError(
                f"{title} cannot be captured in a graph, since the host takes part in it; call it "
                "outside of the capture"
            )
        seconds = 0 if options is None else convert_timeout(options.timeout)
        if runtime.device.type != "cpu":
            self._last_runtime = runtime
        seconds = seconds if seconds > 0 else self.timeout_seconds
        return DeviceCall(title, self._group, runtime, self._memory, seconds)

    def start_call(
        self,
        title: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        description: "_core.DeviceCall | BlockingCall",
    ) -> Any:
        """Returns None, a Work, or an object with the interface of ``_core.TensorWork``."""
        if isinstance(description, BlockingCall):
            return self._run_blocking_call(title, description, args[-1])
        entries, outputs, _ = description
        is_message, first = function is _core.send or function is _core.receive, entries[0][1]
        runtime = get_runtime(first.device)

        def create_call() -> DeviceCall:
            call = self._create_call(title, runtime, None if is_message else args[-1])
            call.set_arguments(function, args if is_message else args[:-1], description)
            return call

        if is_message and first.is_cpu and is_dense(first):
            return self._messenger.receive_on_host(args, create_call)
        with runtime.activate():
            call = create_call()
            if not is_message:
                return self._start_collective(call, args[-1], outputs)
            if (aliased_args := unified_memory.try_alias_arguments(call)) is not None:
                work = self._start_operation(title, function, *aliased_args)
                work.outputs = outputs
                return work
            if function is _core.send:
                return self._messenger.send(call, outputs)
            return self._messenger.receive(call, outputs)

    def _start_operation(self, title: str, function: Callable[..., Any], *args: Any) -> Any:
        """Calls `function` of the core, on tensors of any device."""
        work = function(self._group, *args)
        return self.start_call(title, function, args, work) if isinstance(work, tuple) else work

    def find_barrier_device(self, options: Any, replaces_gloo: bool) -> torch.device | None:
        """The device whose current stream a barrier waits for. It never creates a context."""
        if self._last_runtime is not None:
            return self._last_runtime.device
        if replaces_gloo or not self._is_accelerator_initialized():
            return None
        indices = options.device_ids or [torch.accelerator.current_device_index()]
        if self._accelerator_type == "cuda" and not torch._C._cuda_hasPrimaryContext(indices[0]):
            return None
        return torch.device(self._accelerator_type, indices[0])

    def start_barrier(self, device: torch.device, _group: _core.Group, options: Any) -> Any:
        runtime = get_runtime(device)
        with runtime.activate():
            return self._start_collective(
                self._create_call("barrier", runtime, options), options, []
            )

    def _run_blocking_call(self, title: str, blocking_call: BlockingCall, options: Any) -> Any:
        def wait_for_streams() -> None:
            for device in {tensor.device for tensor in blocking_call.tensors if not tensor.is_cpu}:
                runtime = get_runtime(device)
                with runtime.activate():
                    call = self._create_call(title, runtime, options)
                    self._guard.run(call, call.wait_for_current_stream)

        wait_for_streams()
        first, *others = blocking_call.tensors
        if first.is_sparse and not others and get_runtime(first.device).has_streams:
            work = blocking_call.run(functools.partial(self._start_operation, "all_gather"))
        else:
            work = blocking_call.run()
        wait_for_streams()
        return work

    def _start_collective(self, call: DeviceCall, options: Any, outputs: list[torch.Tensor]) -> Any:
        is_async = options.asyncOp
        call.options = _copy_as_blocking(options) if is_async else options
        if not call.runtime.has_streams or not (is_async or self._queued_collectives):
            self._guard.run(call, functools.partial(self._run_on_caller, call))
            return CompletedWork(outputs) if is_async else None

        is_inline = is_async and not self._queued_collectives and self._is_small(call)
        if is_inline and (inline_call := InlineCall.try_create(call)):
            return self._start_inline(call, inline_call, options, outputs)
        event = call.runtime.record_event()

        def run_call() -> None:
            call.raise_if_failed()
            call.wait_for_event(event, 1e-4)
            if self._is_small(call) or not self._try_run_sliced(call):
                self._run_unsliced(call)
                call.wait_for_current_stream()

        pending = self._enqueue_call(call, run_call, outputs, is_counted=True)
        if is_async:
            return pending
        try:
            pending.wait()
        except errors.Error:
            raise
        except BaseException:
            self._group.abort()  # Interrupted, so the caller may reuse the tensors.
            self.abort()
            raise
        return None

    def _start_inline(
        self, call: DeviceCall, inline_call: InlineCall, options: Any, outputs: list[torch.Tensor]
    ) -> _core.TensorWork | PendingCall:
        def finish_call() -> None:
            try:
                inline_call.finish()
            finally:
                inline_call.release()

        self.last_path = "unsliced"
        try:
            is_completed = self._guard.run(call, functools.partial(inline_call.advance, options))
        except BaseException:
            inline_call.release()
            raise
        work = inline_call.work
        if work is None or not is_completed:
            return self._enqueue_call(call, finish_call, outputs, is_counted=work is None)
        inline_call.release()
        work.outputs = outputs
        return work

    def _enqueue_call(
        self,
        call: DeviceCall,
        action: Callable[[], None],
        outputs: list[torch.Tensor],
        is_counted: bool,
    ) -> PendingCall:
        """Runs `action` on a worker, with the download stream current."""

        def run_on_worker() -> None:
            call.runtime.bind_worker_thread()
            with call.runtime.activate(), call.runtime.use_stream(call.runtime.download_stream):
                action()

        call.group = self._inner_group
        pending = PendingCall(outputs)
        pending.enqueue_action(
            self._group,
            functools.partial(self._guard.run, call, run_on_worker),
            call.timeout_seconds,
            self._queued_collectives,
            is_counted,
        )
        pending.group, pending.sequence = self._group, pending.native.sequence
        return pending

    def _run_on_caller(self, call: DeviceCall) -> None:
        if call.operands and (args := unified_memory.try_alias_arguments(call)) is not None:
            self.last_path = "unified"
            call.function(call.group, *args, call.options)
            return
        if not self._is_small(call):
            _core.wait_for_earlier_collectives(self._group)
            call.group = self._inner_group
            call.wait_for_current_stream()
            with call.runtime.use_stream(call.runtime.download_stream):
                if self._try_run_sliced(call):
                    return
        self._run_unsliced(call)

    def _is_small(self, call: DeviceCall) -> bool:
        """The result is equal on all ranks, if their calls match."""
        kind = KINDS.get(call.title)
        if kind is None or self._has_cpu_ranks:
            return True
        return call.size <= _MAX_UNSLICED_BYTES and not kind.has_pairwise_sizes

    def _run_unsliced(self, call: DeviceCall) -> None:
        run_with_host_copies(call)
        if call.operands:
            self.last_path = "unsliced"

    def _try_run_sliced(self, call: DeviceCall) -> bool:
        """Runs on the download stream, once the inputs are ready. The result is equal on all ranks.
        If it is true, the device's work has completed."""
        control, plan = self._guard.get_internal_group("device control"), Plan(call)
        if plan.has_copies:
            call.wait_for_current_stream()
        is_matched = negotiation.exchange_headers(control, call, plan)
        if is_matched is None:
            self._has_cpu_ranks = True
            return False
        with negotiation.vote_on_path(control, call, self._propose(call, plan, is_matched)) as vote:
            if vote == Vote.HOST_COPIES:
                return False  # If the calls differ, the core reports how.
            try:
                self._run_pipeline(call, plan, control, vote)
            except BaseException:
                stop_copies(call)  # Before another call uses the rings.
                raise
        if plan.has_copies:
            plan.copy_back()
            call.wait_for_current_stream()
        return True

    def _propose(self, call: DeviceCall, plan: Plan, is_matched: bool) -> Vote:
        size = _get_common_size(call, plan)
        if plan.kind.has_pairwise_sizes:
            is_small = size <= _MAX_UNSLICED_BYTES
        else:
            is_small = len(plan.transfers) > 1 and size <= _MAX_UNSLICED_COALESCED_BYTES
        if is_small or not is_matched or not plan.is_on_device:
            return Vote.HOST_COPIES
        return Vote.ANY_RING if pipeline.can_run_mapped(call, plan) else Vote.STAGED

    def _run_pipeline(self, call: DeviceCall, plan: Plan, control: _core.Group, vote: Vote) -> None:
        if vote == Vote.ANY_RING and not self._has_tried_mapping:
            self._has_tried_mapping = True
            self._mapped = ring_setup.map_rings(control, call, self._paths)
        mapped = self._mapped if vote == Vote.ANY_RING else None
        is_too_small = _get_common_size(call, plan) < _MIN_KERNEL_BYTES_PER_RANK * control.size
        if mapped is not None and not (mapped.shares_device and is_too_small):
            self.last_path = mapped.path
            pipeline.MappedPipeline(call, control, mapped).run_plan(plan)
        else:
            self.last_path = "staged"
            prefers_shared = "shared" in self._paths and control.transport == "shm"
            ring = call.memory.get_staging_ring(control, call.runtime, prefers_shared)
            pipeline.StagedPipeline(call, ring).run_transfers(plan.transfers)
