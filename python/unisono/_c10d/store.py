"""Unisono's stores as ``torch.distributed.Store``."""

import functools
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist

from unisono import _core
from unisono._c10d import store_lifetime
from unisono._c10d.errors import convert_store_errors, convert_timeout

_DEFAULT_TIMEOUT = timedelta(minutes=5)
# get() returns a key that ends in this without it, which reveals the prefix of a PrefixStore.
_PREFIX_QUERY = "\0unisono/prefix"


def _encode(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else bytes(value)


class Store(dist.Store):
    """Create one with the static methods."""

    timeout: timedelta  # An inherited property, which torch's stubs omit.

    def __init__(self, native: _core.Store, timeout: timedelta = _DEFAULT_TIMEOUT) -> None:
        super().__init__()
        self.native = native
        self.is_fresh = False
        """Whether it came from a rendezvous, and so has no keys from other worlds."""
        self.may_have_gloo_ranks = False
        """Whether a rank of that rendezvous does not replace Gloo."""
        self.tcp_store_server: dist.TCPStore | None = None
        """A server for the script's own clients, which runs as long as this store exists."""
        self.set_timeout(timeout)
        store_lifetime.release_unreferenced()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # During finalization, the globals of modules may be gone.
        if hasattr(self, "native") and not is_finalizing():
            store_lifetime.retain_if_referenced(self)

    @staticmethod
    def in_memory() -> "Store":
        return Store(_core.Store.in_memory())

    @staticmethod
    @convert_store_errors
    def in_file(path: str | os.PathLike[str]) -> "Store":
        return Store(_core.Store.in_file(path))

    @staticmethod
    @convert_store_errors
    def serve(host: str, port: int, secret: str) -> "Store":
        store_lifetime.release_unreferenced()  # One of those may hold `port`.
        return Store(_core.Store.serve(host, port, secret))

    @staticmethod
    @convert_store_errors
    def connect(
        host: str, port: int, secret: str, timeout: timedelta = _DEFAULT_TIMEOUT
    ) -> "Store":
        native = _core.Store.connect(host, port, secret, timeout=convert_timeout(timeout))
        return Store(native, timeout)

    @property
    def port(self) -> int | None:
        return self.native.port

    def clone(self) -> "Store":
        return Store(self.native, self.timeout)

    @convert_store_errors
    def set(self, key: str, value: str | bytes) -> None:
        self.native._set(key, _encode(value))

    @convert_store_errors
    def append(self, key: str, value: str | bytes) -> None:
        self.native._append(key, _encode(value))

    @convert_store_errors
    def add(self, key: str, value: int) -> int:
        return self.native._add(key, value)

    @convert_store_errors
    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        """For a missing key, torch's stores return `expected`."""
        value = self.native._compare_set(key, _encode(expected), _encode(desired))
        return _encode(expected) if value is None else value

    @convert_store_errors
    def delete_key(self, key: str) -> bool:
        return self.native._erase(key)

    @convert_store_errors
    def check(self, keys: Sequence[str]) -> bool:
        return all(self.native._wait_for_key(key, 0) for key in keys)

    @convert_store_errors
    def num_keys(self) -> int:
        return self.native._get_key_count()

    # The names under which C++ calls these.
    deleteKey, getNumKeys = delete_key, num_keys

    def has_extended_api(self) -> bool:
        return True

    @convert_store_errors
    def list_keys(self) -> list[str]:
        return self.native._list_keys()

    @convert_store_errors
    def get(self, key: str) -> bytes:
        if key.endswith(_PREFIX_QUERY):
            return key.removesuffix(_PREFIX_QUERY).encode()
        value = self.native._get(key, _get_seconds(self.timeout))
        return _raise_timeout(key, self.timeout) if value is None else value

    @convert_store_errors
    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        timeout = self.timeout if timeout is None else timeout
        deadline = time.monotonic() + _get_seconds(timeout)
        for key in keys:
            if not self.native._wait_for_key(key, max(deadline - time.monotonic(), 0)):
                _raise_timeout(key, timeout)

    @convert_store_errors
    def queue_push(self, key: str, value: str | bytes) -> None:
        self.native._push_to_queue(key, _encode(value))

    @convert_store_errors
    def queue_pop(self, key: str, block: bool = True) -> bytes:
        value = self.native._pop_from_queue(key, _get_seconds(self.timeout) if block else 0)
        if value is None and not block:
            raise dist.QueueEmptyError(f"unisono: the queue {key} is empty")
        return _raise_timeout(key, self.timeout) if value is None else value

    @convert_store_errors
    def queue_len(self, key: str) -> int:
        return self.native._get_queue_size(key)


def _get_seconds(timeout: timedelta) -> float:
    """To torch's stores, 0 means no timeout."""
    return max(convert_timeout(timeout) or math.inf, 0)


def _raise_timeout(key: str, timeout: timedelta) -> NoReturn:
    milliseconds = timeout // timedelta(milliseconds=1)
    raise dist.DistStoreError(f"unisono: wait timeout after {milliseconds}ms, keys: /{key}")


def _forward_from_prefix_store(name: str) -> None:
    """torch's C++ cannot call the method `name` on a Python store, so this bypasses it."""
    original: Callable[..., Any] = getattr(dist.PrefixStore, name)

    @functools.wraps(original)
    def forward_call(store: Any, *args: Any, **kwargs: Any) -> Any:
        base = store._underlying_non_prefix_store
        if not isinstance(base, Store):
            return original(store, *args, **kwargs)
        prefix = store.get(_PREFIX_QUERY).decode()
        if name == "list_keys":
            return [key.removeprefix(prefix) for key in base.list_keys() if key.startswith(prefix)]
        key, *others = args or [kwargs.pop("key")]
        return getattr(base, name)(prefix + key, *others, **kwargs)

    setattr(dist.PrefixStore, name, forward_call)


for _name in ("list_keys", "queue_push", "queue_pop", "queue_len"):
    _forward_from_prefix_store(_name)
