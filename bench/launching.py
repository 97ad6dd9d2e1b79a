"""Starts the ranks of each library, and sends them timing requests."""

import contextlib
import dataclasses
import importlib
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import programs
import pytest
from programs import UnavailableError

from devtools import build
from devtools.shell import ROOT, WINDOWS, get_executable, make_environment

LINK_BITS_PER_SECOND = 10**9
CORE_COUNT = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1

Command = Sequence[object]


@dataclasses.dataclass(frozen=True)
class Layout:
    ranks: int
    transport_mode: str
    """`shm` or `tcp` on one host, or `link` for two hosts on a rate-limited link."""


class Job:
    """A client of the protocol in native/timer.hpp. `commands` returns one launcher per host."""

    def __init__(
        self, commands: Callable[[Path], list[Command]], env: Mapping[str, str], pipe_count: int
    ) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="bench-")
        directory = Path(self._directory.name)
        self._log = directory / "log"
        self._request_pipes: list[IO[str]] = []
        for rank in range(pipe_count):
            os.mkfifo(directory / str(rank))
            # With O_RDWR, open() does not block until the rank opens the FIFO.
            self._request_pipes.append(os.fdopen(os.open(directory / str(rank), os.O_RDWR), "w"))
        with self._log.open("w") as log:
            self._processes = [
                subprocess.Popen(
                    [str(argument) for argument in command],
                    env=make_environment(env),
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                )
                for command in commands(directory)
            ]
        first = self._processes[0]
        assert first.stdin is not None and first.stdout is not None
        self._request_pipes = self._request_pipes or [first.stdin]
        self._replies = first.stdout

    def _send_request(self, line: str) -> None:
        for pipe in self._request_pipes:
            with contextlib.suppress(BrokenPipeError):
                print(line, file=pipe, flush=True)

    def measure_us(self, request: str, size: int, seconds: float) -> float:
        self._send_request(f"{request} {size} {seconds}")
        for line in self._replies:
            kind, _, value = line.strip().partition(" ")
            if kind == "time":
                return float(value)
            if kind == "skip":
                raise UnavailableError(value)
        sys.exit(
            f"{self._log.read_text()}\n{request} at {size} failed in {self._processes[0].args!r}"
        )

    def close(self) -> None:
        self._send_request("end 0 0")
        for process in self._processes:
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.terminate()
                process.wait()
        for pipe in self._request_pipes:
            with contextlib.suppress(BrokenPipeError):
                pipe.close()
        self._directory.cleanup()


def _get_mpi_settings(name: str, layout: Layout) -> tuple[list[str], dict[str, str]]:
    """Returns mpiexec flags and variables: bind to cores, or yield when oversubscribed."""
    is_oversubscribed = layout.ranks > CORE_COUNT
    binding = "none" if is_oversubscribed else "core"
    if name == "openmpi":
        settings = {
            "pml": "ob1",
            "btl": "self,tcp" if layout.transport_mode == "tcp" else "self,sm",
            "btl_tcp_if_include": "lo",
            "mpi_yield_when_idle": str(int(is_oversubscribed)),
        }
        flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", binding]
        return flags, {f"OMPI_MCA_{key}": value for key, value in settings.items()}
    if layout.transport_mode == "tcp" or is_oversubscribed:
        raise UnavailableError("it is timed only over shared memory, with a core for each rank")
    if name == "mpich":
        return ["-bind-to", binding], {}
    return [], {"I_MPI_FABRICS": "shm", "I_MPI_PIN": "1"}


class JobPool(contextlib.ExitStack):
    """The jobs of one layout. Each starts on first use, and all are closed on exit."""

    def __init__(self, layout: Layout, device: str) -> None:
        super().__init__()
        self._layout = layout
        self._device = device
        self._jobs: dict[str, Job] = {}
        self._hosts: list[Any] = []
        self._env = {"UNISONO_TRANSPORT": "tcp"} if layout.transport_mode == "tcp" else {}

    def get_job(self, name: str) -> Job:
        if name not in self._jobs:
            self._jobs[name] = (
                self._start_torch() if name.startswith("torch") else self._start_timer(name)
            )
            self.callback(self._jobs[name].close)
        return self._jobs[name]

    def _get_host_pair(self) -> list[Any]:
        """Returns two network namespaces connected by a veth pair, from the tests' helpers."""
        if not self._hosts:
            if sys.platform != "linux":
                raise UnavailableError("it runs in network namespaces, which only Linux has")
            sys.path.append(str(ROOT / "tests" / "python"))
            try:
                network = importlib.import_module("network").Network()
                self.callback(network.close)
                hosts = network.create_host_pair()
                for host in hosts:
                    host.run_shell("hostname localhost")  # Launchers resolve the host name.
                    if self._layout.transport_mode == "link":
                        qdisc = f"tbf rate {LINK_BITS_PER_SECOND}bit burst 128kb latency 50ms"
                        host.run_shell(f"tc qdisc add dev eth0 root {qdisc}")
            except (pytest.skip.Exception, pytest.fail.Exception, AssertionError, OSError) as error:
                raise UnavailableError(str(error).strip()) from error
            self._hosts = list(hosts)
        return self._hosts

    def _make_launch_commands(self, launcher: Path, *command: object) -> list[Command]:
        ranks = self._layout.ranks
        if self._layout.transport_mode != "link":
            return [[launcher, "run", "-n", ranks, *command]]
        if ranks % 2 != 0:
            raise UnavailableError("two hosts need an even number of ranks")
        self._env.setdefault("UNISONO_TOKEN", secrets.token_hex())
        self._env["GLOO_SOCKET_IFNAME"] = "eth0"
        node_options = ["--nnodes", 2, "--master", f"10.77.0.1:{29500 + len(self._jobs)}"]
        return [
            [*host.nsenter_command, launcher, "run", "-n", ranks // 2, *node_options, *command]
            for host in self._get_host_pair()
        ]

    def _start_torch(self) -> Job:
        build.install_package()
        script = ROOT / "bench" / "torch_rank.py"
        commands = self._make_launch_commands(get_executable("unisono"), script, self._device)
        loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
        return Job(lambda _: commands, loopback | self._env, pipe_count=0)

    def _start_timer(self, name: str) -> Job:
        if WINDOWS:
            raise UnavailableError("its requests go through POSIX pipes")
        ranks = self._layout.ranks
        library = name.removeprefix("numpy-")
        timer = programs.get_timer_command(library, uses_numpy=library != name)
        if library in programs.MPIS:
            flags, env = _get_mpi_settings(library, self._layout)
            # MPIs listen on every interface, and Open MPI requires a non-loopback one.
            enter = self._get_host_pair()[0].nsenter_command
            prefix = programs.install_mpi(library)
            env["PATH"] = f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
            env["MPI4PY_LIBMPI"] = str(prefix / "lib" / "libmpi.so")
            commands: list[Command] = [
                [*enter, prefix / "bin/mpiexec", *flags, "-n", ranks, *timer]
            ]
        else:
            programs.build_program("unisono_tool")
            commands = self._make_launch_commands(build.MAIN_BUILD / "bin" / "unisono", *timer)
            env = self._env
        return Job(lambda path: [[*command, path] for command in commands], env, pipe_count=ranks)
