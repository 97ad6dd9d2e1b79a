"""Detects ranks that initialize a group with real Gloo while this rank replaces it.

A Gloo rank publishes its address in the store before it waits for the others. Unisono's bootstrap
cannot complete without that rank, so it is enough to look for the address while bootstrap waits.
"""

import contextvars
import sys
import time
import types
from collections.abc import Callable
from typing import TypeVar, cast

import torch.distributed as dist

from unisono._c10d import rendezvous, variables

_Result = TypeVar("_Result")

_FALLBACK_KEY = "unisono/use_gloo"
_CHECK_INTERVAL_SECONDS = 0.02

# The stores that run_with_fallback() is monitoring. Unset outside of that function.
_monitors: contextvars.ContextVar[list["_MonitoredStore"]] = contextvars.ContextVar("monitors")


class _MonitoredStore:
    """The store methods that bootstrap calls. `check` raises once a Gloo rank has arrived."""

    def __init__(self, store: dist.Store, gloo_store: dist.Store, rank: int, size: int) -> None:
        self.set, self.get, self.add = store.set, store.get, store.add
        self._store, self._gloo_store, self.rank = store, gloo_store, rank
        # Each rank monitors one other, and reports to all. Older Gloo transports set rank_N first.
        self._peer_keys = [f"0/{(rank + 1) % size}", f"0/rank_{(rank + 1) % size}"]
        self._next_check_time = 0.0
        self._has_raised = False
        self.is_trusted = not _is_untrusted(gloo_store)

    def check(self, keys: list[str]) -> bool:
        if not self._has_raised and time.monotonic() >= self._next_check_time:
            self._next_check_time = time.monotonic() + _CHECK_INTERVAL_SECONDS
            if self.has_gloo_peer():
                self._has_raised = True  # Bootstrap may still use the store to report the error.
                raise dist.DistBackendError("unisono: a rank of this group uses Gloo")
        return self._store.check(keys)

    def has_gloo_peer(self) -> bool:
        if any(self._gloo_store.check([key]) for key in self._peer_keys):
            self._gloo_store.set(_FALLBACK_KEY, "")
        return self._gloo_store.check([_FALLBACK_KEY])


def monitor_store(store: dist.Store, gloo_store: dist.Store, rank: int, size: int) -> dist.Store:
    """Returns the store to bootstrap on. `gloo_store` is the one that Gloo would use."""
    monitors = _monitors.get(None)
    if monitors is not None:
        monitors.append(_MonitoredStore(store, gloo_store, rank, size))
        store = cast(dist.Store, monitors[-1])
    if not _is_untrusted(gloo_store):
        return store
    # The attribute makes the ranks also prove that they have the user's secret.
    methods = {name: getattr(store, name) for name in ("set", "get", "add", "check")}
    return cast(dist.Store, types.SimpleNamespace(**methods, unisono_is_untrusted=True))


def _is_untrusted(store: dist.Store) -> bool:
    return rendezvous.is_untrusted_store(getattr(store, "_underlying_non_prefix_store", store))


def run_with_fallback(
    create_unisono: Callable[[], _Result], create_gloo: Callable[[], _Result]
) -> _Result:
    """Returns `create_unisono()`, or `create_gloo()` if a rank of that group uses Gloo."""
    monitors: list[_MonitoredStore] = []
    token = _monitors.set(monitors)
    try:
        return create_unisono()
    except RuntimeError:
        if not monitors or not _has_gloo_peer(monitors[-1]):
            raise
    finally:
        _monitors.reset(token)
    encrypts = variables.parse_optional_boolean("UNISONO_ENCRYPT")
    if encrypts:
        raise dist.DistBackendError(
            "unisono: UNISONO_ENCRYPT is 1, but a rank of this group uses Gloo, which does not "
            "encrypt; set UNISONO_REPLACE=1 on all ranks"
        )
    if encrypts is None and not monitors[-1].is_trusted:
        raise dist.DistBackendError(
            "unisono: a rank of this group uses Gloo, which neither authenticates nor encrypts, "
            "and the TCPStore is on another host or has another user; set UNISONO_REPLACE=1 on "
            "all ranks, or UNISONO_ENCRYPT=0 to accept that"
        )
    sys.stderr.write(
        f"unisono: rank {monitors[-1].rank} keeps Gloo for a group in which another rank uses it\n"
    )
    return create_gloo()


def _has_gloo_peer(monitor: _MonitoredStore) -> bool:
    try:
        return monitor.has_gloo_peer()
    except RuntimeError:
        return False  # The store is lost, or has no check(). The caller raises the original error.
