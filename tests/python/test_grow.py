"""A process is killed while the group grows."""

import sys
import time

import pytest

import unisono
from support import TIMEOUT_SECONDS, start_process, wait_for_exit, write_script

SECRET = "x" * 32
SCRIPT = f"""
    import unisono
    store = unisono.Store.connect("127.0.0.1", int(sys.argv[1]), "{SECRET}")
    rank = int(sys.argv[2])
    if rank < 0:
        group = unisono.Group.join(store, timeout={TIMEOUT_SECONDS})
    else:
        group = unisono.Group.from_store(store, rank, 3, timeout={TIMEOUT_SECONDS})
        print_line("initialized")
        try:
            group.grow(store, 2)
        except unisono.errors.PeerLostError:
            group = group.shrink().grow(store, 1)
    group.barrier()
    print_line(group.size)
"""


@pytest.mark.parametrize("killed_rank", [0, 2])
def test_rank_killed_during_grow_is_detected_and_the_next_grow_succeeds(tmp_path, killed_rank):
    store = unisono.Store.serve("127.0.0.1", 0, SECRET)
    script = write_script(tmp_path, SCRIPT)
    processes = [start_process(sys.executable, script, store.port, rank) for rank in (0, 1, 2, -1)]
    try:
        for process in processes[:3]:
            assert process.stdout.readline() == "initialized\n"
        time.sleep(1)  # Any delay must work. After 1 s, grow() usually awaits the second new rank.
        processes[killed_rank].kill()
        outputs = [wait_for_exit(process, None).stdout for process in processes]
        del outputs[killed_rank]
        assert outputs == ["3\n"] * 3
    finally:
        for process in processes:
            process.kill()
