"""Keeps torch's ``TCPStore`` usable on ports that Unisono's stores occupy, and without libuv.

Those stores also serve ``TCPStore`` clients, so a request for a server there becomes a client.
"""

import functools
import importlib
import os
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_PARAMETER_NAMES = (
    "host_name",
    "port",
    "world_size",
    "is_master",
    "timeout",
    "wait_for_workers",
    "multi_tenant",
    "master_listen_fd",
    "use_libuv",
)
# src/store/torch_protocol.hpp describes these keys.
_RANK_COUNT_KEY = "unisono/ranks"
_OWNER_KEY = "unisono/owner"


def install_patches() -> None:
    if hasattr(dist.TCPStore.__init__, "is_unisono_wrapper"):
        return
    dist.TCPStore.__init__ = wrap_constructor(dist.TCPStore.__init__)  # type: ignore[method-assign]
    module: Any = importlib.import_module("torch.distributed.rendezvous")
    module._create_c10d_store = _wrap_store_factory(module._create_c10d_store)


def try_start_server(host: str, port: int, timeout: timedelta) -> dist.TCPStore | None:
    """Returns None if `port` is in use.

    It listens on `host` alone if that is loopback or UNISONO_INTERFACE is set.
    """
    is_loopback = host in ("localhost", "::1") or host.startswith("127.")
    is_limited = is_loopback or bool(os.environ.get("UNISONO_INTERFACE", "").strip())
    address = host if is_limited and host != "localhost" else "127.0.0.1"
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        # On macOS and Windows, bind() would succeed beside another server, and take its clients.
        with socket.socket(family) as probe:
            probe.settimeout(0.1)
            if probe.connect_ex((address, port)) == 0:
                return None
        listener = socket.create_server((address if is_limited else "", port), family=family)
        store = dist.TCPStore(
            address, port, None, True, multi_tenant=True, master_listen_fd=listener.detach()
        )
    except (OSError, RuntimeError):
        return None
    store.set_timeout(timeout)
    return store


def wrap_constructor(initialize: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialize)
    def wrapper(store: dist.TCPStore, /, *args: Any, **kwargs: Any) -> None:
        arguments = dict(zip(_PARAMETER_NAMES, args, strict=False)) | kwargs
        port = arguments.get("port")
        if len(arguments) != len(args) + len(kwargs) or not isinstance(port, int):
            return initialize(store, *args, **kwargs)

        is_server = arguments.get("is_master") is True and arguments.get("master_listen_fd") is None
        is_hosted_here = is_server and _serve_torch_clients(port)
        if is_hosted_here:
            arguments["is_master"] = False
        elif port == _get_launcher_port():
            _redirect_to_launcher(arguments)
        try:
            initialize(store, **arguments)
        except RuntimeError as error:
            # Some builds for Windows lack libuv, and still request it by default.
            if "use_libuv was requested" not in str(error):
                raise
            initialize(store, **(arguments | {"use_libuv": False}))
        if is_hosted_here:
            _act_as_server(store, arguments)
        return None

    wrapper.is_unisono_wrapper = True  # type: ignore[attr-defined]
    return wrapper


def _get_launcher_port() -> int | None:
    port = os.environ.get("UNISONO_LAUNCHER", "").rpartition(":")[2]
    return int(port) if port.isdecimal() else None


def _redirect_to_launcher(arguments: dict[str, Any]) -> None:
    host = arguments.get("host_name")
    if os.environ.get("GROUP_WORLD_SIZE") == "1" and host not in (None, "localhost"):
        arguments["host_name"] = "127.0.0.1"  # The launcher listens on no other address.
    is_launcher_host = os.environ.get("GROUP_RANK") == "0" or host == os.environ.get("MASTER_ADDR")
    if is_launcher_host and arguments.get("is_master") is True:
        arguments["is_master"] = False


def _serve_torch_clients(port: int) -> bool:
    core = sys.modules.get("unisono._core")  # Without it, this process hosts no store.
    return core is not None and 0 < port < 65536 and core.Rendezvous.serve_torch_clients(port)


def _act_as_server(store: Any, arguments: dict[str, Any]) -> None:
    """Waits for the other ranks, and ties the keys' lifetime to `store`, as a server does."""
    if not dist.is_initialized():  # torch's own default group would keep a shared server running.
        store.add(_OWNER_KEY, 1)
    world_size = arguments.get("world_size") or 0
    if world_size < 1 or not arguments.get("wait_for_workers", True):
        return
    seconds = store.timeout.total_seconds()
    deadline = time.monotonic() + seconds
    while (count := store.add(_RANK_COUNT_KEY, 0)) < world_size:
        if seconds and time.monotonic() > deadline:
            raise dist.DistStoreError(
                f"Timed out after {seconds:g} seconds waiting for clients. "
                f"{count}/{world_size} clients joined."
            )
        time.sleep(0.005)
    store.add(_RANK_COUNT_KEY, -world_size)


# With TORCHELASTIC_USE_AGENT_STORE, torch starts no server at MASTER_PORT even if the script has
# changed that variable, and up to 2.13 at no port at all.
def _wrap_store_factory(create_store: Callable[..., dist.Store]) -> Callable[..., dist.Store]:
    @functools.wraps(create_store)
    def wrapper(
        hostname: str,
        port: int,
        rank: int,
        world_size: int,
        timeout: timedelta,
        use_libuv: bool = True,
    ) -> dist.Store:
        is_unisono_job = os.environ.get("TORCHELASTIC_RUN_ID", "") == os.getenv("UNISONO_RUN_ID")
        is_agent_port = str(port) == os.environ.get("MASTER_PORT") and not is_unisono_job
        if is_agent_port or not 0 <= port < 65536:
            return create_store(hostname, port, rank, world_size, timeout, use_libuv)
        return dist.TCPStore(
            hostname, port, world_size, rank == 0, timeout, multi_tenant=True, use_libuv=use_libuv
        )

    return wrapper
