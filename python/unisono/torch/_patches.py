"""Corrections to torch that the backend needs. They keep the behaviour of other backends."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils import _pytree

from unisono._c10d import versions
from unisono.torch import _training_memory
from unisono.torch._backend import Backend
from unisono.torch._callbacks import prepare_to_wait
from unisono.torch._groups import find_backend
from unisono.torch._process_group import create_process_group
from unisono.torch._signatures import iterate_tensors
from unisono.torch._work import find_wrapped_work

_KEY = torch.DispatchKey


def install_patches() -> None:
    _patch_future_wait()
    # A later torch may not have these private functions.
    if hasattr(c10d, "_create_shrunk_process_group"):
        _patch_shrink_group()
    if hasattr(torch.nn.parallel.DistributedDataParallel, "_register_builtin_comm_hook"):
        _patch_builtin_hook()
    if hasattr(torch.nn.parallel.DistributedDataParallel, "_ddp_init_helper"):
        _training_memory.patch_ddp()
    if hasattr(torch._jit_internal, "_extract_tensors"):
        _patch_tensor_extraction()
    if versions.HAS_PYTHON_BACKENDS:
        _patch_work_holder()
        _register_kernels()
        if not versions.FORWARDS_ALL_METHODS:
            _patch_gather_single()
        if not versions.RECORDS_GLOO_CALLS:
            _patch_group_registration()


def _patch_shrink_group() -> None:
    """PyTorch registers the new backend with Gloo's type, which DDP then casts it to. It also
    reconnects to the store, whose server may be on the failed rank, and treats a subgroup's
    group-relative ranks as global ranks."""
    create_original = c10d._create_shrunk_process_group

    def create_shrunk_group(backend: Any, ranks: list[int], metadata: Any, is_default: bool) -> Any:
        if not isinstance(backend, Backend):
            return create_original(backend, ranks, metadata, is_default)
        if is_default:
            backend.options.global_ranks_in_group = []
        # The caller builds the group's rank map from this list.
        ranks[:] = backend.options.global_ranks_in_group or range(backend.size())
        name = metadata["new_group_name"]
        group = create_process_group(backend, dist.PrefixStore(name, metadata["store"]))
        group._set_group_name(name)
        group._set_group_desc("shrunk")
        group.bound_device_id = metadata["bound_device_id"]
        return group

    c10d._create_shrunk_process_group = create_shrunk_group  # type: ignore[assignment]


def _patch_future_wait() -> None:
    future_type: Any = torch._C.Future
    original = future_type.wait

    def wait(self: Any) -> Any:
        prepare_to_wait(self)
        return original(self)

    future_type.wait = wait


def _patch_tensor_extraction() -> None:
    """C++ gets the tensors of a Python future by pickling its value, which is slow for DDP."""
    module: Any = torch._jit_internal
    original = module._extract_tensors

    def extract_tensors(obj: Any) -> Any:
        if type(obj) is list and len(obj) == 1 and type(obj[0]) is torch.Tensor:
            return obj
        return original(obj)

    module._extract_tensors = extract_tensors


def _patch_builtin_hook() -> None:
    """DDP's C++ hook for float16 rejects the value of a Python future, so use the Python hook."""
    ddp_type: Any = torch.nn.parallel.DistributedDataParallel
    original = ddp_type._register_builtin_comm_hook

    def register_hook(self: Any, comm_hook_type: Any) -> None:
        group = self.process_group
        is_float16 = comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS
        if is_float16 and find_backend(group, self.device):
            from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

            self.register_comm_hook(group, default_hooks.fp16_compress_hook)
        else:
            original(self, comm_hook_type)

    ddp_type._register_builtin_comm_hook = register_hook


def _patch_group_registration() -> None:
    """Attaches the flight recorder to each group in which Unisono replaces Gloo."""
    original = c10d._register_pg_in_world
    hooks: dict[dist.ProcessGroup, Any] = {}

    def register_group(pg: dist.ProcessGroup, *args: Any, **kwargs: Any) -> None:
        original(pg, *args, **kwargs)
        for destroyed_group in hooks.keys() - c10d._world.pg_map.keys():
            hooks.pop(destroyed_group).remove()
        backend = find_backend(pg)
        is_attached = pg in getattr(c10d._world, "pg_flight_recorder_hooks", ())
        if backend and backend.requested_name == "gloo" and not is_attached:
            hooks[pg] = torch._C._distributed_c10d.FlightRecorderHook.attach(pg)

    c10d._register_pg_in_world = register_group


def _patch_gather_single() -> None:
    group_type: Any = dist.ProcessGroup
    original = group_type.gather_single

    def gather_single(
        self: Any, output: torch.Tensor, input: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        if backend := find_backend(self, input.device):
            return backend.gather_single(output, input, *args, **kwargs)
        return original(self, output, input, *args, **kwargs)

    group_type.gather_single = group_type.gather_into_tensor = gather_single


class _HolderMethod:
    """A method of dist.Work that calls our Work instead of torch's holder around it."""

    def __init__(self, original: Any, name: str) -> None:
        self._original = original
        self._name = name

    def __get__(self, holder: Any, owner: type | None = None) -> Any:
        work = find_wrapped_work(holder) if type(holder) is dist.Work else None
        return self._original.__get__(holder, owner) if work is None else getattr(work, self._name)


def _patch_work_holder() -> None:
    names = ["is_success", "exception", "_get_sequence_number", "get_future_result"]
    if not versions.FORWARDS_ALL_METHODS:
        names += ["is_completed", "_source_rank", "source_rank", "result", "block_current_stream"]
    for name in vars(dist.Work).keys() & names:
        target = "create_status_future" if name == "get_future_result" else name
        setattr(dist.Work, name, _HolderMethod(vars(dist.Work)[name], target))


@functools.cache  # The registrations last as long as the result.
def _register_kernels() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if not name.startswith("c10d::") or not has_kernel(name, "CPU"):
            continue
        short_name = name.removeprefix("c10d::")
        if not has_kernel(name, "MPS"):
            library.impl(short_name, functools.partial(_dispatch_mps, short_name), "MPS")
        for key in (_KEY.Negative, _KEY.Conjugate):
            if not has_kernel(name, key.name):
                kernel = functools.partial(_dispatch_lazy_view, short_name, key)
                library.impl(short_name, kernel, key.name, with_keyset=True)
    return library


def _dispatch_mps(name: str, *args: Any, **kwargs: Any) -> Any:
    """The CPU kernels only find the backend for the tensors' device, and call it."""
    operator = getattr(torch.ops.c10d, name).default
    return operator.redispatch(torch.DispatchKeySet(_KEY.CPU), *args, **kwargs)


def _dispatch_lazy_view(name: str, key: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """torch's fallback passes a resolved copy of a negated or conjugated view, and never copies
    the result back. Unisono gets the view itself."""
    operator = getattr(torch.ops.c10d, name).default
    boxed_group = next((value for value in args if isinstance(value, torch.ScriptObject)), None)
    device = next(iterate_tensors(args)).device
    if boxed_group is None or not find_backend(dist.ProcessGroup.unbox(boxed_group), device):
        resolve = torch.resolve_neg if key == _KEY.Negative else torch.resolve_conj
        args = _pytree.tree_map_only(torch.Tensor, resolve, args)
    return operator.redispatch(keys.remove(key), *args, **kwargs)
