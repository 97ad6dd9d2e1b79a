"""torch's Store API on Unisono's stores, and Unisono on stores that are written in Python."""

import gc
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from support import TIMEOUT, UNISONO, WINDOWS, get_sorted_lines, run_command, write_script
from unisono.torch import Backend, Store


def exercise_store(store):
    def get_error_type(call, *args):
        with pytest.raises(RuntimeError) as caught:
            call(*args)
        return caught.type

    store.set_timeout(timedelta(milliseconds=50))
    store.multi_set(["b", "a"], [b"\xff", "é"])
    results = [sorted(store.list_keys()), store.multi_get(["a", "b"]), store.has_extended_api()]
    results += [get_error_type(store.queue_pop, "queue", block) for block in (False, True)]
    store.queue_push("queue", "first")
    store.queue_push("queue", b"\xfe")
    store.wait(["queue"])
    results += [store.queue_len("queue"), store.check(["queue"]), sorted(store.list_keys())]
    results += [store.queue_pop("queue"), store.queue_pop(key="queue", block=False)]
    results += [store.queue_len("queue"), store.check(["queue"])]
    store.set_timeout(TIMEOUT)
    threading.Timer(0.05, store.clone().queue_push, ["queue", "late"]).start()
    results += [store.queue_pop("queue"), store.clone().timeout]
    key_count = store.num_keys()
    return [*results, store.delete_key("a"), store.num_keys() - key_count]


@pytest.mark.parametrize("prefixes", [[], ["inner", "outer/"]], ids=["direct", "prefixed"])
@pytest.mark.parametrize("kind", ["memory", "file", "tcp"])
def test_queues_and_key_lists_behave_like_torch_tcpstore(tmp_path, kind, prefixes):
    def add_prefixes(store):
        if prefixes:
            store.set("unrelated", "")
        for prefix in prefixes:
            store = dist.PrefixStore(prefix, store)
        return store

    store = {
        "memory": Store.in_memory,
        "file": lambda: Store.in_file(tmp_path / "store"),
        "tcp": lambda: Store.serve("127.0.0.1", 0, "secret"),
    }[kind]()
    reference = dist.TCPStore(
        "127.0.0.1", 0, None, True, **({"use_libuv": False} if WINDOWS else {})
    )
    assert exercise_store(add_prefixes(store)) == exercise_store(add_prefixes(reference))


def test_default_store_has_queues_and_lists_only_its_own_keys(tmp_path):
    script = write_script(
        tmp_path,
        """
        import gc, torch.distributed as dist
        dist.init_process_group("gloo")
        gc.collect()
        store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
        store.set(f"key{rank}", "")
        store.queue_push(f"to {1 - rank}", f"from {rank}")
        print_line(store.queue_pop(f"to {rank}").decode(), sorted(store.list_keys()))
        """,
    )
    result = run_command(UNISONO, "run", "-n", 2, script)
    assert get_sorted_lines(result) == [f"from {rank} ['key0', 'key1']" for rank in range(2)]


def test_store_lives_as_long_as_torch_holds_it():
    store = Store.serve("127.0.0.1", 0, "secret")
    port, group = store.port, dist.ProcessGroup(dist.PrefixStore("prefix", store), 0, 1)
    del store
    gc.collect()
    Store.in_memory()  # Releases the stores that are no longer in use.
    assert group.get_group_store().clone().add("key", 2) == 2
    base = group.get_group_store().underlying_store
    del group
    Store.in_memory()
    prefixed = dist.PrefixStore("prefix", base)
    del base
    assert prefixed.get("key") == b"2"
    del prefixed
    assert Store.serve("127.0.0.1", port, "secret").port == port


def test_unused_store_releases_its_port_immediately():
    port = Store.serve("127.0.0.1", 0, "secret").port
    socket.create_server(("127.0.0.1", port)).close()


class MinimalStore(dist.Store):
    """Has no check(), and its get() would fail for a missing key."""

    def __init__(self):
        super().__init__()
        self.values, self.lock = {}, threading.Lock()

    def set(self, key, value):
        self.values[key] = value

    def get(self, key):
        return self.values[key]

    def add(self, key, amount):
        with self.lock:
            self.values[key] = self.values.get(key, 0) + amount
            return self.values[key]


@pytest.mark.parametrize("is_prefixed", [False, True])
def test_store_without_check_can_initialize_a_group(is_prefixed):
    def reduce_ranks(rank):
        backend, total = Backend.form(store, rank, 2, TIMEOUT), torch.tensor([rank + 1])
        backend.allreduce([total]).wait()
        return total.item()

    base = MinimalStore()
    store = dist.PrefixStore("prefix", base) if is_prefixed else base
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(reduce_ranks, range(2))) == [3, 3]
