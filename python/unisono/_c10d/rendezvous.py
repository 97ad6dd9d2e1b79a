"""Makes ``init_process_group`` use Unisono's stores for env://, tcp:// and file:// URLs.

Other callers of torch's rendezvous keep torch's stores: their ranks may arrive at any time, or run
without Unisono.
"""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from unisono._c10d import tcp_store, variables

if TYPE_CHECKING:
    from unisono import _core
    from unisono._c10d.store import Store

_Membership = tuple[dist.Store, int, int]
_Handler = Callable[..., Iterator[_Membership]]

# The metadata of a rank that does not replace backends.
_KEEPS_GLOO = "gloo"

_torch_handlers: dict[str, _Handler] = {}
# The addresses at which Unisono's rendezvous found ranks of torch's, and whether the server at each
# is known to belong to this job or user.
_fallback_addresses: dict[tuple[str, int], bool] = {}


def install_handlers() -> None:
    if _torch_handlers:
        return
    handlers = importlib.import_module("torch.distributed.rendezvous")._rendezvous_handlers
    for scheme in ("env", "tcp", "file"):
        _torch_handlers[scheme] = handlers[scheme]
        handlers[scheme] = functools.partial(_handle_rendezvous, scheme)
    tcp_store.install_patches()


def join_job(
    url: str, rank: int | None, size: int | None, timeout: timedelta, metadata: str = ""
) -> tuple["_core.Rendezvous", dist.Store]:
    job = _join(url, rank, size, timeout, metadata, replaces_torch=False)
    return job, _create_store(job, timeout)


def join_default_group(url: str, timeout: timedelta) -> _Membership:
    """Like join_job(), but stays compatible with TCPStore clients and with ranks of plain torch."""
    metadata = "" if variables.parse_boolean("UNISONO_REPLACE") else _KEEPS_GLOO
    job = _join(url, None, None, timeout, metadata, replaces_torch=True)
    if job.store is None:
        torch_url = f"{job.torch_store_url}?rank={job.rank}&world_size={job.size}"
        membership: Any = next(_torch_handlers["tcp"](torch_url, timeout=timeout))
        _fallback_addresses[membership[0].host, membership[0].port] = job.is_torch_store_trusted
        return membership[0], job.rank, job.size
    server, address = None, urlsplit(job.torch_store_url)
    if job.rank == 0 and address.hostname and address.port:
        server = tcp_store.try_start_server(address.hostname, address.port, timeout)
    if server is not None and job.size == 1:
        return server, 0, 1
    store = _create_store(job, timeout)
    store.tcp_store_server = server
    return store, job.rank, job.size


def is_fallback_store(store: dist.Store) -> bool:
    """Whether join_default_group() returned this store because a rank uses torch's rendezvous."""
    return isinstance(store, dist.TCPStore) and (store.host, store.port) in _fallback_addresses


def is_untrusted_store(store: dist.Store) -> bool:
    """Whether this is a fallback store that a stranger may have started."""
    return isinstance(store, dist.TCPStore) and not _fallback_addresses.get(
        (store.host, store.port), True
    )


def _handle_rendezvous(scheme: str, url: str, **options: Any) -> Iterator[_Membership]:
    caller = sys._getframe(1).f_globals  # The module that advances this generator.
    has_store_url = os.environ.get("UNISONO_STORE") and not os.environ.get("UNISONO_LAUNCHER")
    if caller is vars(c10d) or (scheme == "env" and has_store_url):
        yield join_default_group(url, options.get("timeout", c10d.default_pg_timeout))
        return
    if scheme == "file" and caller.get("__name__", "").startswith("torch.distributed."):
        # RPC may share its URL with init_process_group, but the two file formats differ.
        path, separator, query = url.partition("?")
        url = f"{path}.rpc{separator}{query}"
    yield from _torch_handlers[scheme](url, **options)


def _join(
    url: str,
    rank: int | None,
    size: int | None,
    timeout: timedelta,
    metadata: str,
    *,
    replaces_torch: bool,
) -> "_core.Rendezvous":
    from unisono import _core, errors
    from unisono._c10d import store_lifetime
    from unisono._c10d.errors import convert_timeout

    store_lifetime.release_unreferenced()
    seconds = convert_timeout(timeout)
    try:
        return _core.Rendezvous.join(url, rank, size, seconds, metadata, replaces_torch)
    except errors.NotAMemberError:
        raise
    except errors.Error as error:
        raise dist.DistStoreError(f"unisono: {error}") from None


def _create_store(job: "_core.Rendezvous", timeout: timedelta) -> "Store":
    from unisono._c10d.store import Store

    assert job.store is not None
    store = Store(job.store, timeout)
    store.is_fresh = True
    store.may_have_gloo_ranks = _KEEPS_GLOO in job.notes
    return store
