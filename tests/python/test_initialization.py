"""init(), URLs and stores on one host."""

import contextlib
import http.server
import json
import os
import signal
import socketserver
import sys
import threading
from datetime import timedelta

import pytest
import torch.distributed as dist

import unisono.torch
from jobs import collect_reports, write_report_script
from ports import reserve_port
from support import (
    UNISONO,
    get_sorted_lines,
    posix_only,
    run_command,
    start_process,
    wait_for_exit,
    wait_until,
    write_script,
)
from unisono.torch import Store

port = pytest.fixture(reserve_port, name="port")


def start_rank(script, url, rank, size=2, **options):
    keywords = {"url": url, "rank": rank, "world_size": size, **options.pop("init", {})}
    return start_process(sys.executable, script, json.dumps(keywords), **options)


def test_world_size_is_one_without_a_launcher(tmp_path):
    job = start_process(sys.executable, write_report_script(tmp_path))
    collect_reports(1, job, launcher="none", transport="none", local_rank=0, meeting_point="memory")


def test_init_reports_the_detected_launcher(tmp_path):
    job = start_process(UNISONO, "run", "-n", 2, write_report_script(tmp_path))
    reports = collect_reports(2, job, launcher="unisono run", local_world_size=2, transport="shm")
    assert [report["local_rank"] for report in reports] == [0, 1]
    assert reports[0]["reason"] == "RANK and WORLD_SIZE are set"


def test_init_method_urls_need_no_tcpstore_and_print_nothing(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch.distributed as dist
        sys.modules["torch.distributed.rendezvous"].TCPStore = None
        rank = int(os.environ["RANK"])
        for url in sys.argv[1:]:
            keywords = {} if "?" in url or url == "env://" else {"rank": rank, "world_size": 2}
            dist.init_process_group("unisono", init_method=url.format(rank), **keywords)
            dist.barrier(dist.new_group())
            dist.destroy_process_group()
        """,
    )
    path = tmp_path / "my store"
    urls = ["env://", "env://?world_size=2&rank={}", "tcp://localhost:23456", f"file://{path}"]
    result = run_command(UNISONO, "run", "-n", 2, script, *urls, path.as_uri(), f"file://{path}")
    assert (result.stdout, result.stderr) == ("", "")
    assert not path.exists()


def test_ranks_rendezvous_by_url_in_any_order_with_the_secret_file(tmp_path, port):
    script = write_report_script(tmp_path)
    ranks = [start_rank(script, f"tcp://127.0.0.1:{port}", rank, 3) for rank in (2, 1, 0)]
    reports = collect_reports(3, *ranks, local_world_size=3)
    assert [report["local_rank"] for report in reports] == [0, 1, 2]
    secret = tmp_path / "home" / ".unisono" / "secret"
    assert os.name == "nt" or secret.stat().st_mode & 0o077 == 0
    assert secret.read_text().strip() not in json.dumps(reports)


@posix_only
def test_secret_file_readable_by_other_users_is_rejected(tmp_path, port):
    secret = tmp_path / "home" / ".unisono" / "secret"
    secret.parent.mkdir()
    secret.write_text("hunter2")
    secret.chmod(0o644)
    error = wait_for_exit(
        start_rank(write_report_script(tmp_path), f"tcp://127.0.0.1:{port}", 0), 1
    ).stderr
    assert "chmod 600" in error and "hunter2" not in error


def test_killed_run_does_not_affect_the_next_on_the_same_file(tmp_path):
    script = write_script(
        tmp_path,
        """
        import torch.distributed as dist, unisono.torch
        unisono.torch.init(sys.argv[1], rank=int(sys.argv[2]), world_size=2)
        print_line(dist.distributed_c10d._get_default_store().add("runs", 1))
        dist.barrier()
        os._exit(9)
        """,
    )
    for order in ((0, 1), (1, 0)):
        ranks = [start_process(sys.executable, script, (tmp_path / "f").as_uri(), n) for n in order]
        assert sorted(wait_for_exit(process, 9).stdout for process in ranks) == ["1\n", "2\n"]


def test_exit_does_not_wait_for_a_deleted_store_file(tmp_path):
    script = write_script(
        tmp_path,
        """
        import shutil, torch.distributed as dist
        rank, url = int(os.environ["RANK"]), f"file://{sys.argv[1]}/f"
        dist.init_process_group("unisono", init_method=url, rank=rank, world_size=2)
        dist.barrier()
        shutil.rmtree(sys.argv[1], ignore_errors=True)
        dist.barrier()
        """,
    )
    (tmp_path / "gone").mkdir()
    run_command(UNISONO, "run", "-n", 2, script, tmp_path / "gone")


def test_store_file_in_a_missing_directory_fails_immediately(tmp_path):
    with pytest.raises(dist.DistStoreError, match=r"missing.*no such file or directory"):
        unisono.torch.init((tmp_path / "missing" / "f").as_uri(), rank=0, world_size=2)


@pytest.mark.parametrize("termination", ["exit", "kill"])
def test_store_survives_a_clean_exit_and_the_group_survives_store_loss(tmp_path, port, termination):
    script = write_script(
        tmp_path,
        """
        import torch.distributed as dist, unisono.torch
        rank = unisono.torch.init(sys.argv[1], rank=int(sys.argv[2]), world_size=3).rank
        dist.barrier()
        if rank == 0:
            (sys.exit if sys.argv[3] == "exit" else os._exit)(0)
        time.sleep(1)
        if sys.argv[3] == "exit":
            dist.distributed_c10d._get_default_store().set("late", "1")
        dist.barrier(dist.new_group([1, 2], use_local_synchronization=True))
        """,
    )
    url = f"tcp://127.0.0.1:{port}"
    for process in [
        start_process(sys.executable, script, url, rank, termination) for rank in range(3)
    ]:
        wait_for_exit(process)


def test_rank_of_the_next_run_may_start_before_the_previous_run_ends(tmp_path, port):
    script = write_script(
        tmp_path,
        """
        import unisono.torch
        print_line("starting")
        unisono.torch.init(sys.argv[1], rank=int(sys.argv[2]), world_size=2)
        sys.stdin.read()
        """,
    )
    command = [sys.executable, script, f"tcp://127.0.0.1:{port}"]
    old_host = start_process(*command, 0, stdin=-1)
    run_command(*command, 1)
    early_client = start_process(*command, 1)
    assert early_client.stdout.readline() == "starting\n"
    wait_for_exit(old_host, input="")
    run_command(*command, 0)
    wait_for_exit(early_client)


def test_duplicate_rank_and_wrong_secret_fail_immediately(tmp_path, port):
    script, url = write_report_script(tmp_path), f"tcp://127.0.0.1:{port}"
    ranks = [start_rank(script, url, rank, 3) for rank in (0, 1)]
    wrong_token_rank = start_rank(script, url, 2, 3, env={"UNISONO_TOKEN": "guess"})
    assert "another job's secret" in wait_for_exit(wrong_token_rank, 1).stderr
    ranks.append(start_rank(script, url, 1, 3))
    for process in ranks:
        error = wait_for_exit(process, 1).stderr
        assert "two processes claim rank 1" in error
        assert os.name == "nt" or all(f"pid {duplicate.pid} " in error for duplicate in ranks[1:])


class _UnresponsiveHandler(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            while self.request.recv(100):
                pass


@pytest.mark.parametrize("handler", [http.server.BaseHTTPRequestHandler, _UnresponsiveHandler])
def test_foreign_server_on_the_port_is_reported_on_both_sides(handler):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = "{}:{}".format(*server.server_address)
        for rank, message in enumerate(["address already in use", "Unisono"]):
            with pytest.raises(dist.DistStoreError, match=rf"pid \d+ on .*{address}.*{message}"):
                unisono.torch.init(f"tcp://{address}", rank=rank, world_size=2)
        server.shutdown()


def test_timeout_error_names_the_awaited_store_or_ranks(port):
    for rank, message in [(1, r"store at 127.0.0.1:\d+ \("), (0, "ranks 1, 2 of 3 to arrive")]:
        with pytest.raises(dist.DistStoreError, match=message):
            url, timeout = f"tcp://127.0.0.1:{port}", timedelta(seconds=0.3)
            unisono.torch.init(url, rank=rank, world_size=3, timeout=timeout)


@posix_only
@pytest.mark.parametrize(("scheme", "rank"), [("tcp", 0), ("tcp", 1), ("file", 1)])
def test_sigint_interrupts_the_rendezvous(tmp_path, port, scheme, rank):
    url = f"tcp://127.0.0.1:{port}" if scheme == "tcp" else (tmp_path / "f").as_uri()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
        unisono.torch.init(url, rank=rank, world_size=2)
    signal.signal(signal.SIGINT, previous)


def test_tony_parameter_server_does_not_join_the_group(tmp_path, port):
    def start_task(name, index):
        tony_env = {"INIT_METHOD": f"tcp://localhost:{port}", "WORLD": 2, "JOB_NAME": name}
        return start_process(sys.executable, script, env={**tony_env, "RANK": index})

    script = write_report_script(tmp_path)
    server, *workers = start_task("ps", 0), start_task("worker", 0), start_task("worker", 1)
    collect_reports(2, *workers, launcher="TonY")
    assert "no member of the group" in wait_for_exit(server).stderr


def test_missing_rendezvous_address_error_names_master_addr(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(dist.DistStoreError, match="set MASTER_ADDR"):
        unisono.torch.init()


@pytest.mark.parametrize("kind", ["memory", "file", "tcp"])
def test_stores_behave_like_torch_tcpstore(tmp_path, kind):
    def exercise_store(store):
        store.set_timeout(timedelta(milliseconds=50))
        before = store.num_keys()
        store.set("a", "1")
        store.append("a", "0")
        store.multi_set(["b", "c"], ["x", "y"])
        results = [store.add("a", 5), store.multi_get(["a", "c"]), store.check(["a", "z"])]
        results += [store.compare_set(*args) for args in ["b?n", "bxn", "z?n", ("z", "", "n")]]
        results += [store.delete_key("c"), store.delete_key("c"), store.num_keys() - before]
        with pytest.raises(RuntimeError):
            store.wait(["never"])
        threading.Timer(0.05, store.clone().set, ["late", "!"]).start()
        store.wait(["late"], timedelta(seconds=60))
        return results

    server = Store.serve("127.0.0.1", 0, "secret")
    unisono_store = {
        "memory": Store.in_memory,
        "file": lambda: Store.in_file(tmp_path / "ours"),
        "tcp": lambda: Store.connect("localhost", server.port, "secret"),
    }[kind]()
    assert exercise_store(unisono_store) == exercise_store(
        dist.TCPStore("127.0.0.1", 0, None, True, use_libuv=os.name != "nt")
    )


def test_python_store_can_initialize_a_group():
    class DictionaryStore(dist.Store):
        def __init__(self):
            super().__init__()
            self.values, self.lock = {}, threading.Lock()

        def set(self, key, value):
            self.values[key] = value

        def get(self, key):
            return self.values[key]

        def check(self, keys):
            return all(key in self.values for key in keys)

        def add(self, key, amount):
            with self.lock:
                self.values[key] = self.values.get(key, 0) + amount
                return self.values[key]

    def initialize_backend(rank):
        backend = unisono.torch.Backend.form(store, rank, 2, timedelta(seconds=60))
        backend.barrier().wait()
        initialized_ranks.append(backend.rank())

    store, initialized_ranks = DictionaryStore(), []
    for rank in range(2):
        threading.Thread(target=initialize_backend, args=[rank]).start()
    wait_until(lambda: sorted(initialized_ranks) == [0, 1])


@posix_only
@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_two_hundred_groups_fit_in_256_descriptors(tmp_path, transport):
    script = write_script(
        tmp_path,
        """
        import resource, torch, torch.distributed as dist
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        dist.init_process_group("unisono")
        before, total = len(os.listdir("/dev/fd")), torch.zeros(1)
        for destroy in [False] * 200 + [True] * 200:
            group, one = dist.new_group(), torch.ones(1)
            dist.all_reduce(one, group=group)
            total += one
            if destroy:
                dist.destroy_process_group(group)
        print_line(total.item(), len(os.listdir("/dev/fd")) - before)
        """,
    )
    result = run_command(UNISONO, "run", "-n", 3, script, env={"UNISONO_TRANSPORT": transport})
    assert get_sorted_lines(result) == ["1200.0 0"] * 3
