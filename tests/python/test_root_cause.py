"""Reporting the root cause of a failure to the launcher."""

from support import UNISONO, linux_only, run_command, write_script


@linux_only
def test_root_cause_is_reported_without_a_new_connection(tmp_path):
    script = write_script(
        tmp_path,
        """
        import resource, unisono
        group = unisono.Group()
        group.barrier()
        if group.rank == 1:
            group.receive(bytearray(1), 0)
            group.close()
            time.sleep(1)
            os._exit(7)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))  # socket() now fails.
        try:
            group.send(b"!", 1)
            group.barrier()
        finally:
            os._exit(1)
        """,
    )
    assert "rank 1" in run_command(UNISONO, "run", "-n", 2, script, status=7).stderr
