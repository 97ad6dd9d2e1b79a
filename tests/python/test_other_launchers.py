"""Jobs started by torchrun, Open MPI, MPICH, Slurm and Ray, on two hosts where supported."""

import os
import shutil
import sys

import pytest

from jobs import collect_reports, write_report_script
from support import wait_for_exit, wait_until, write_script

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


@pytest.fixture
def hosts(network, tmp_path):
    pair = network.create_host_pair()
    for host in pair:
        host.override_file(
            "/etc/hosts", "127.0.0.1 localhost\n10.77.0.1 node-a\n10.77.0.2 node-b\n", tmp_path
        )
    return pair


def require_program(program):
    return shutil.which(program) or pytest.skip(f"needs {program}: `dev.py test --all` installs it")


def test_torchrun_restarts_a_job(hosts, tmp_path):
    script = write_report_script(tmp_path)
    crash = "if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': dist.barrier(); os._exit(1)\n"
    script.write_text(script.read_text().replace("print_line(json", crash + "print_line(json"))
    job = hosts[0].start(
        *TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=1", script
    )
    collect_reports(2, job, launcher="torchrun", transport="shm")


def test_torchrun_spans_hosts_that_resolve_only_their_own_names(network, tmp_path):
    jobs = []
    for node, host in enumerate(network.create_host_pair()):
        host.override_file("/etc/hosts", f"127.0.0.1 localhost {host.name}\n", tmp_path)
        flags = ["--nnodes=2", f"--node-rank={node}", "--master-addr=10.77.0.1"]
        jobs.append(host.start(*TORCHRUN, *flags, write_report_script(tmp_path)))
    collect_reports(2, *jobs, launcher="torchrun", transport="tcp")


def write_remote_shell(hosts, directory):
    """Writes an ssh replacement that runs its command in the namespaces of the named host."""
    cases = "".join(
        f'{h.name}) exec {" ".join(map(str, h.nsenter_command))} sh -c "$*";; ' for h in hosts
    )
    path = directory / "remote-shell"
    path.write_text(
        f'#!/bin/sh\nwhile [ "${{1#-}}" != "$1" ]; do shift; done\n'
        f"host=$1; shift; case $host in {cases} esac\n"
    )
    path.chmod(0o755)
    return path


@pytest.mark.long
@pytest.mark.parametrize("launcher", ["Open MPI", "MPICH or Intel MPI"])
def test_mpi_ranks_rendezvous_without_an_address(hosts, tmp_path, launcher):
    shell = write_remote_shell(hosts, tmp_path)
    if launcher == "Open MPI":
        command = [require_program("mpiexec.openmpi"), "--allow-run-as-root", "--oversubscribe"]
        host_flags = ["--mca", "plm_rsh_agent", shell, "--host", "node-a:2,node-b:1"]
    else:
        command = [require_program("mpiexec.mpich")]
        host_flags = ["-launcher", "ssh", "-launcher-exec", shell, "-hosts", "node-a:2,node-b:1"]
    program = [sys.executable, write_report_script(tmp_path)]

    for job in [hosts[0].start(*command, "-n", 2, *program) for _ in range(2)]:  # Concurrent jobs.
        collect_reports(2, job, launcher=launcher, transport="shm")
    job = hosts[0].start(*command, *host_flags, "-n", 3, *program)
    reports = collect_reports(3, job, launcher=launcher, transport="shm+tcp")
    assert "home directory" in reports[0]["meeting_point"]
    assert list((tmp_path / "home" / ".unisono").iterdir()) == []


SLURM_CONFIGURATION = """
ClusterName=test
SlurmctldHost=node-a
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName=node-a,node-b CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""


@pytest.mark.long
def test_slurm_jobs_are_detected(hosts, tmp_path):
    require_program("slurmctld")
    if os.geteuid() != 0:
        pytest.skip("Slurm's daemons need root")
    a, _ = hosts
    (tmp_path / "slurm.conf").write_text(SLURM_CONFIGURATION.format(directory=tmp_path))
    (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Loads without a mount.
    env = {"SLURM_CONF": tmp_path / "slurm.conf"}
    a.run("mungekey", "--keyfile", tmp_path / "munge.key")
    files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    a.start(
        "munged", "-Ff", *(f"--{flag}={tmp_path}/munge.{suffix}" for flag, suffix in files.items())
    )
    wait_until((tmp_path / "munge.socket").exists)
    a.start("slurmctld", "-D", env=env)
    for host in hosts:
        (tmp_path / f"spool-{host.name}").mkdir()
        host.start("slurmd", "-D", env=env)
    wait_until(lambda: a.run("sinfo", "-ho", "%t %D", env=env, status=None).stdout == "idle 2\n")

    program = [sys.executable, write_report_script(tmp_path)]
    job = a.start("srun", "-N2", "-n3", *program, env=env)
    collect_reports(3, job, launcher="Slurm", transport="shm+tcp")
    job = a.start("srun", "-N1", "-n2", "--mpi=pmi2", *program, env=env)
    collect_reports(2, job, launcher="Slurm", transport="shm")
    sbatch_command = [
        "sbatch",
        "--wait",
        "-n4",
        "-o",
        tmp_path / "out",
        "--wrap",
        " ".join(map(str, program)),
    ]
    a.run(*sbatch_command, env=env)
    collect_reports(1, a.start("cat", tmp_path / "out"), launcher="none")


RAY_DRIVER = """
    import ray

    @ray.remote(num_cpus=1)
    class Trainer:
        def get_address(self):
            return ray.util.get_node_ip_address()

        def run_rank(self, url, rank):
            import torch, torch.distributed as dist, unisono.torch
            unisono.torch.init(url, rank=rank, world_size=2)
            total = torch.tensor([rank + 1])
            dist.all_reduce(total)
            return total.item(), dist.group.WORLD._get_backend(torch.device("cpu")).transport

    ray.init("10.77.0.1:6379", _node_ip_address="10.77.0.1")
    actors = [Trainer.remote() for _ in range(2)]
    url = f"tcp://{ray.get(actors[0].get_address.remote())}:29500"
    print_line(ray.get([actor.run_rank.remote(url, rank) for rank, actor in enumerate(actors)]))
"""


@pytest.mark.long
def test_ray_actors_initialize_a_group(hosts, tmp_path):
    ray = require_program("ray")
    a, b = hosts
    env = {"RAY_USAGE_STATS_ENABLED": 0, "RAY_TMPDIR": "/dev/shm", "RAY_AUTH_MODE": "disabled"}
    common = [ray, "start", "--block", "--num-cpus=1", "--object-store-memory=100000000"]
    a.start(*common, "--head", "--include-dashboard=false", "--node-ip-address=10.77.0.1", env=env)
    b.start(*common, "--address=10.77.0.1:6379", "--node-ip-address=10.77.0.2", env=env)
    wait_until(lambda: all("raylet" in host.run_shell("ss -Hlxp") for host in hosts))
    driver = a.start(sys.executable, write_script(tmp_path, RAY_DRIVER), env=env)
    assert "[(3, 'tcp'), (3, 'tcp')]" in wait_for_exit(driver).stdout
