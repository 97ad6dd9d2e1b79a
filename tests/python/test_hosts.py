"""Groups that span hosts, and hosts with little shared memory."""

import pytest

from support import UNISONO, wait_for_exit, wait_until, write_script


def _run_all_operations(hosts, cpp_test_binary, directory):
    ranks = [
        host.start(
            cpp_test_binary, "--scenario", "everything", directory / "store", rank, len(hosts)
        )
        for rank, host in enumerate(hosts)
    ]
    return "".join(wait_for_exit(process).stdout for process in ranks)


@pytest.mark.parametrize("placement", ["aabb", "abab", "abb"])
def test_all_operations_work_across_two_hosts(network, cpp_test_binary, tmp_path, placement):
    hosts = dict(zip("ab", network.create_host_pair(), strict=True))
    output = _run_all_operations([hosts[name] for name in placement], cpp_test_binary, tmp_path)
    assert output == "passed over shm+tcp\n"
    assert [host.run_shell("ls /dev/shm") for host in hosts.values()] == ["", ""]


@pytest.mark.parametrize(
    ("shm_size", "transport"), [("64m", "shm"), ("6m", "shm+tcp"), ("1m", "tcp")]
)
def test_ranks_fall_back_to_tcp_if_dev_shm_is_full(network, shm_size, transport):
    host = network.add_host("small-shm")
    host.run_shell(f"mount -t tmpfs -o size={shm_size} shm /dev/shm")
    arguments = ["-n", 3, "--ops", "all_reduce", "--sizes", "96M", "--seconds", 0, "--csv"]
    assert f",3,{transport}," in host.run(UNISONO, "bench", *arguments).stdout


def test_single_host_job_listens_on_loopback_and_leaks_nothing_when_killed(network, tmp_path):
    host, _ = network.create_host_pair()
    script = write_script(
        tmp_path,
        """
        import torch.distributed as dist
        dist.init_process_group("unisono")
        dist.barrier()
        print_line("ready")
        time.sleep(600)
        """,
    )
    job = host.start(UNISONO, "run", "-n", 2, script)
    assert job.stdout.readline() == "ready\n"
    listeners = [line.split()[3] for line in host.run_shell("ss -Hltn").splitlines()]
    assert len(listeners) == 3 and all(address.startswith("127.0.0.1:") for address in listeners)
    job.kill()
    wait_until(lambda: host.run_shell("ss -Hltn") == "")
    assert host.run_shell("ls /dev/shm") == ""
