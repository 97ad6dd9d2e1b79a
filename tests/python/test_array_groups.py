"""How a `unisono.Group` starts, fails and exits. These also run on Windows under Wine."""

import concurrent.futures
import pickle
import signal
import sys

import numpy as np
import pytest

import unisono
from support import (
    TIMEOUT_SECONDS,
    UNISONO,
    get_sorted_lines,
    posix_only,
    run_command,
    run_in_threads,
    start_process,
    wait_for_exit,
    write_script,
)
from unisono import errors


def test_mismatch_fails_the_group_with_a_picklable_error():
    def main(group):
        with pytest.raises(errors.MismatchError) as raised:
            group.all_reduce(np.zeros(3 + group.rank))
        copy = pickle.loads(pickle.dumps(raised.value))
        assert (type(copy), copy.operation, copy.sequence) == (raised.type, "all_reduce", 1)
        assert isinstance(group.error, errors.MismatchError)

    run_in_threads(2, main)


def test_timeout_and_abort_raise_distinct_error_types():
    group = unisono.Group()
    with pytest.raises(errors.TimedOutError):
        group.receive(bytearray(1), 0, timeout=0.01)
    group = unisono.Group()
    work = group.receive(bytearray(1), 0, async_op=True)
    group.abort()
    with pytest.raises(errors.AbortedError):
        work.wait()


def test_subgroup_ranks_follow_the_list_order():
    def main(group):
        if group.rank == 1:
            return None
        with group.subgroup([2, 0]) as pair:
            pair.all_gather(np.array([group.rank]), members := np.empty(2, int))
            return pair.rank, list(members)

    assert run_in_threads(3, main) == [(1, [2, 0]), None, (0, [2, 0])]


def test_excluded_rank_can_rejoin():
    store = unisono.Store.in_memory()

    def main(group):
        assert group.agree(True) and not group.agree(group.rank != 2)
        if group.rank == 1:
            grown = unisono.Group.join(store, timeout=TIMEOUT_SECONDS)
        else:
            shrunk = group.shrink(without=[1], timeout=TIMEOUT_SECONDS)
            assert shrunk.parent_ranks == [0, 2]
            grown = shrunk.grow(store, 1)
        grown.all_gather(np.array([group.rank]), order := np.empty(3, int))
        return list(order), grown.parent_ranks

    assert run_in_threads(3, main) == [([0, 2, 1], [0, 1, -1])] * 3


def test_ranks_rendezvous_through_tcp_and_file_stores(tmp_path):
    server = unisono.Store.serve("127.0.0.1", 0, "secret")
    stores = [server, unisono.Store.connect("127.0.0.1", server.port, "secret")]

    def main(rank):
        groups = [
            unisono.Group.from_store(stores[rank], rank, 2),
            unisono.Group.from_store(unisono.Store.in_file(tmp_path / "a"), rank, 2),
            unisono.Group((tmp_path / "b").as_uri(), rank=rank, size=2),
        ]
        total = np.array([rank + 1])
        for group in groups:
            group.all_reduce(total)
        return total[0]

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(main, range(2))) == [12, 12]


def test_script_does_not_import_torch_and_may_exit_with_pending_work(tmp_path):
    script = write_script(
        tmp_path,
        """
        import atexit, numpy as np, unisono
        data = np.full(1_000_000, int(os.environ["RANK"]) + 1)
        atexit.register(lambda: print_line(data.sum(), "torch" in sys.modules))
        group = unisono.Group()
        group.all_reduce(data, async_op=True)
        """,
    )
    result = run_command(UNISONO, "run", "-n", 2, script)
    assert get_sorted_lines(result) == ["3000000 False"] * 2 and result.stderr == ""


def test_peer_lost_error_names_the_exited_rank(tmp_path):
    script = write_script(
        tmp_path,
        """
        import unisono
        group = unisono.Group()
        if group.rank == 1:
            group.receive(bytearray(1), 0)
            os._exit(3)
        try:
            group.send(b"x", 1)
            group.barrier()
        except unisono.errors.PeerLostError as error:
            print_line(error.rank)
        """,
    )
    assert run_command(UNISONO, "run", "-n", 2, "--min-ranks", 1, script).stdout == "1\n"


@posix_only
def test_sigint_interrupts_a_wait(tmp_path):
    script = write_script(
        tmp_path,
        """
        import signal, unisono
        signal.signal(signal.SIGINT, signal.default_int_handler)
        group = unisono.Group()
        try:
            print_line("waiting")
            group.receive(bytearray(1), 0)
        except KeyboardInterrupt:
            sys.exit(5)
        """,
    )
    job = start_process(sys.executable, script)
    assert job.stdout.readline() == "waiting\n"
    job.send_signal(signal.SIGINT)
    wait_for_exit(job, 5)


def _reduce_rank_sum(rank):
    total = np.array([rank + 1])
    unisono.Group().all_reduce(total)
    return int(total[0])


def test_spawned_ranks_initialize_a_group():
    assert unisono.spawn(_reduce_rank_sum, 2) == [3, 3]


def test_type_stub_matches_the_extension_module():
    import ast
    from pathlib import Path

    stub = ast.parse(Path(unisono.__file__).with_name("_core.pyi").read_text(encoding="utf-8"))
    classes = {node.name: node for node in stub.body if isinstance(node, ast.ClassDef)}
    for native in (unisono.Group, unisono.Store, unisono.Work):
        stub_names = {getattr(node, "name", "_") for node in classes[native.__name__].body}
        assert {name for name in stub_names ^ set(vars(native)) if name[0] != "_"} == set()


def test_split_groups_by_color_and_orders_by_key():
    def main(group):
        part = group.split(None if group.rank == 2 else group.rank % 2, -group.rank)
        return part and part.all_gather_object(group.rank)

    assert run_in_threads(4, main) == [[0], [3, 1], None, [3, 1]]
