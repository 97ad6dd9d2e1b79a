"""Finds the fastest rings that all ranks of a group can map, and checks that they work."""

import array
import os
from collections.abc import Sequence

import torch

from unisono import _core
from unisono.torch._devices import cuda_ipc
from unisono.torch._devices.call import DeviceCall
from unisono.torch._devices.negotiation import compute_checksum
from unisono.torch._devices.rings import HANDLE_BYTES, PATHS, SLOT_COUNT, MappedRings, Ring

_PATTERN_COUNT = 1024
_LOCAL_RING_BYTES = 1 << 30


def _is_true_on_all_ranks(control: _core.Group, call: DeviceCall, value: bool) -> bool:
    vote = array.array("b", [value])
    control.all_reduce(vote, "min", timeout=call.timeout_seconds)
    return bool(vote[0])


def _verify_rings(control: _core.Group, call: DeviceCall, rings: list[Ring]) -> bool:
    """Each device writes to the end of every slot of its own ring, and reads those of all rings."""
    seed = array.array("i", [int.from_bytes(os.urandom(3), "little")])
    control.all_reduce(seed, "max", timeout=call.timeout_seconds)

    def list_views(rank: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        offset = rings[rank].slot_bytes // 4 - _PATTERN_COUNT
        values = torch.arange(SLOT_COUNT * _PATTERN_COUNT, dtype=torch.int32, device="cpu")
        return [
            (rings[rank].get_view(slot, torch.int32, offset, _PATTERN_COUNT), pattern)
            for slot, pattern in enumerate((values * (rank + 1) + seed[0]).chunk(SLOT_COUNT))
        ]

    device = call.runtime.device
    for view, pattern in list_views(control.rank):
        view.copy_(pattern.to(device), True)
    call.wait_for_current_stream()
    control.barrier(timeout=call.timeout_seconds)
    is_correct = all(
        torch.equal(view.to(device, non_blocking=True, copy=True).cpu(), pattern)
        for rank in range(control.size)
        for view, pattern in list_views(rank)
    )
    return _is_true_on_all_ranks(control, call, is_correct)


def _try_map_rings(control: _core.Group, call: DeviceCall, path: str) -> list[Ring] | None:
    local = call.memory.get_mappable_ring(path, control)
    if not _is_true_on_all_ranks(control, call, local is not None) or local is None:
        return None
    handles = bytearray(HANDLE_BYTES * control.size)
    control.all_gather(local.handle, handles, timeout=call.timeout_seconds)
    try:
        rings = [
            local.ring
            if rank == control.rank
            else local.map_ring(control, rank, bytes(handles[rank * HANDLE_BYTES :][:HANDLE_BYTES]))
            for rank in range(control.size)
        ]
    except OSError:
        rings = []
    is_mapped = _is_true_on_all_ranks(control, call, bool(rings))
    return rings if is_mapped and _verify_rings(control, call, rings) else None


def map_rings(control: _core.Group, call: DeviceCall, paths: Sequence[str]) -> MappedRings | None:
    """A collective call of `control`, which requires the lock of the call's memory. `paths` are the
    allowed ones. The result is None on all ranks or on none."""
    runtime = call.runtime
    if control.size == 1 and "shared" in paths:
        # No rank reads this ring, so it only determines the size of a slice.
        ring = Ring(torch.empty(_LOCAL_RING_BYTES, dtype=torch.uint8, device="meta"))
        return MappedRings("local", [ring], True, False)
    if control.transport != "shm":
        return None
    get_properties = getattr(runtime.module, "get_device_properties", None)
    properties = get_properties(runtime.device) if get_properties else None
    first_index = PATHS.index(paths[0])
    if not cuda_ipc.is_supported(runtime.device):
        first_index = max(first_index, PATHS.index("shared"))
    identity = [
        first_index,
        compute_checksum(str(getattr(properties, "uuid", control.rank))),
        compute_checksum((runtime.device.type, getattr(properties, "name", None))),
    ]
    identities = array.array("q", identity * control.size)
    control.all_gather(array.array("q", identity), identities, timeout=call.timeout_seconds)
    shares_device, has_identical_devices = (len(set(identities[i::3])) == 1 for i in (1, 2))
    for path in PATHS[max(identities[0::3]) : -1]:
        if (shares_device or path != "ipc") and (rings := _try_map_rings(control, call, path)):
            return MappedRings(path, rings, has_identical_devices, shares_device)
    return None
