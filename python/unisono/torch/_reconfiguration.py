"""The state and the handles of torch's ``reconfigure``, which changes a group's members."""

import dataclasses
import secrets
from collections.abc import Iterable

import torch.distributed as dist

from unisono import _core, errors


@dataclasses.dataclass(frozen=True)
class _Handle:
    identity: int
    uuid: int = 0
    rank: int = -1
    """Its rank in group `uuid`, or -1 if it is in none."""
    lost_rank: int = -1
    """The rank that was lost in that group, or -1."""

    @staticmethod
    def parse(text: str) -> "_Handle":
        prefix, *numbers = text.split(" ")
        try:
            if prefix == "unisono" and len(numbers) == len(dataclasses.fields(_Handle)):
                return _Handle(*map(int, numbers))
        except ValueError:
            pass
        raise RuntimeError(f"unisono: '{text}' is not a reconfigure handle")

    def __str__(self) -> str:
        return " ".join(map(str, ("unisono", *dataclasses.astuple(self))))


class Reconfiguration:
    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._identity = secrets.randbits(64)
        self._used_uuids: set[int] = set()
        self._uuid: int | None = None  # That of the current group.

    def get_handle(self, group: _core.Group | None) -> str:
        if group is None or self._uuid is None:
            return str(_Handle(self._identity))
        error = group.error
        lost_rank = error.rank if isinstance(error, errors.PeerLostError) else None
        return str(
            _Handle(self._identity, self._uuid, group.rank, -1 if lost_rank is None else lost_rank)
        )

    def create_group(
        self, previous: _core.Group | None, uuid: int, texts: Iterable[str], timeout: float
    ) -> _core.Group:
        """Ranks that are already connected need no store, whose host may be the one that died."""
        if uuid in self._used_uuids:
            raise RuntimeError(f"unisono: the reconfigure uuid {uuid} was already used")
        handles = [_Handle.parse(text) for text in texts]
        if isinstance(texts, set):
            handles.sort(key=lambda handle: handle.identity)
        identities = [handle.identity for handle in handles]
        if identities.count(self._identity) != 1:
            raise RuntimeError(
                "unisono: this rank's reconfigure handle must be among those given, once"
            )
        unusable_ranks = {-1, *(handle.lost_rank for handle in handles)}
        is_connected = all(h.uuid == self._uuid and h.rank not in unusable_ranks for h in handles)
        self._used_uuids.add(uuid)
        self._uuid = None
        name = f"unisono/reconfigure/{uuid}"
        if previous is not None and is_connected:
            group = previous.subgroup([handle.rank for handle in handles], name)
        else:
            store = dist.PrefixStore(name, self._store)
            rank = identities.index(self._identity)
            group = _core.Group._from_torch_store(store, rank, len(handles), timeout)
        # After this, no rank is in a call of the previous group that another has completed.
        group.barrier(timeout=timeout)
        if previous is not None:
            previous.abort()
        self._uuid = uuid
        return group
