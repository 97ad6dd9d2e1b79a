"""Times encrypted jobs between two network namespaces, beside unencrypted ones and Gloo.

Arguments select among the sections in SECTIONS.
"""

import contextlib
import importlib
import json
import os
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from results import format_number, format_size, format_table

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "tests" / "python"))  # For the tests' network namespaces.
network: Any = importlib.import_module("network")
support: Any = importlib.import_module("support")

K, M = 2**10, 2**20
LINK_BITS_PER_SECOND = 10**9
ENCRYPTED, UNENCRYPTED = {"UNISONO_ENCRYPT": ""}, {"UNISONO_ENCRYPT": "0"}

Hosts = Sequence[Any]
Row = tuple[str, str, str]
"""What was measured, the result, and the target with its status."""

# Arguments: the operation, the bytes, and the seconds of warm-up and of measurement.
ARRAY_RANK = """
import json, resource, subprocess, sys, time, numpy, unisono
group, data = unisono.Group(), numpy.ones(int(sys.argv[2]) // 4, numpy.float32)
call = {"broadcast": lambda: group.broadcast(data, 0), "all_reduce": lambda: group.all_reduce(data)}
initial_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for seconds in map(float, sys.argv[3:]):
    start, call_count, elapsed = time.perf_counter(), 0, numpy.zeros(1)
    while call_count == 0 or elapsed[0] < seconds:
        for _ in range(4):
            call[sys.argv[1]]()
        call_count, elapsed[0] = call_count + 4, time.perf_counter() - start
        group.all_reduce(elapsed, "max")
growth_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_kib
sockets = subprocess.check_output(["ss", "-Htn", "state", "established", "dport", "40000"])
print(json.dumps({"rate": call_count * data.nbytes / elapsed[0], "growth_kib": growth_kib,
                  "connections": len(sockets.splitlines())}))
group.barrier()
"""


def format_target(target: str, is_met: bool) -> str:
    return f"{target}: {'met' if is_met else '**MISSED**'}"


def compute_median_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def measure_interleaved(rounds: int, *actions: Callable[[], float]) -> list[Sequence[float]]:
    """Returns the results of each action. Their order alternates, since each affects the next."""
    results: list[list[float]] = [[] for _ in actions]
    for round_index in range(rounds):
        for action, values in [*zip(actions, results, strict=True)][:: (-1) ** round_index]:
            values.append(action())
    return [*results]


def start_launchers(
    hosts: Hosts, port: int, rank_count: int, *command: object, **options: Any
) -> list[Any]:
    flags = ["-n", rank_count // 2, "--nnodes=2", f"--master={network.MASTER}:{port}"]
    return [host.start(support.UNISONO, "run", *flags, *command, **options) for host in hosts]


@contextlib.contextmanager
def start_torch_job(
    hosts: Hosts, port: int, env: Mapping[str, str]
) -> Iterator[Callable[[str, int], float]]:
    """Yields a function that returns the microseconds of a request to torch_rank.py."""
    launchers = start_launchers(
        *(hosts, port, 2, ROOT / "bench" / "torch_rank.py", "cpu"),
        env={"GLOO_SOCKET_IFNAME": "eth0", **env},
        stdin=subprocess.PIPE,
    )

    def measure_us(request: str, size: int) -> float:
        print(request, size, 0.03, file=launchers[0].stdin, flush=True)
        reply = launchers[0].stdout.readline() or sys.exit(launchers[0].stderr.read())
        return float(reply.split()[1])

    yield measure_us
    for launcher in launchers:
        support.wait_for_exit(launcher)


def measure_all_reduce(hosts: Hosts) -> Iterator[Row]:
    for host in hosts:
        host.run_shell("hostname localhost")  # The ranks then divide this machine's cores.
    with (
        start_torch_job(hosts, 29500, ENCRYPTED) as encrypted,
        start_torch_job(hosts, 29501, UNENCRYPTED) as unencrypted,
    ):

        def measure_size(size: int, rounds: int) -> tuple[list[Sequence[float]], str]:
            times = measure_interleaved(
                rounds,
                lambda: encrypted("all_reduce", size),
                lambda: unencrypted("all_reduce", size),
                lambda: unencrypted("all_reduce:gloo", size),
            )
            medians = [format_number(statistics.median(values)) for values in times]
            return times, "{} µs; unencrypted {}, Gloo {}".format(*medians)

        for size, target in ((64, 10), (4 * K, 10), (M, 2), (25 * M, 1), (128 * M, 1)):
            (tls, plain, gloo), text = measure_size(size, 21 if size <= M else 5)
            ratio = compute_median_ratio(gloo, tls)
            status = format_target(f"{target}x Gloo", ratio >= target)
            yield f"all_reduce, {format_size(size)}", f"{text} ({format_number(ratio)}x)", status
            if size <= 4 * K:
                extra_us = statistics.median(a - b for a, b in zip(tls, plain, strict=True))
                status = format_target("under 5 µs", extra_us < 5)
                yield "  added by encryption", f"{extra_us:.2f} µs", status
        for host in hosts:
            qdisc = f"tbf rate {LINK_BITS_PER_SECOND}bit burst 128kb latency 50ms"
            host.run_shell(f"tc qdisc add dev eth0 root {qdisc}")
        for size in (M, 25 * M):
            (tls, _, _), text = measure_size(size, 3)
            share = 1e6 * 8 * size / LINK_BITS_PER_SECOND / statistics.median(tls)
            status = format_target("90% of the link", share >= 0.9)
            yield f"all_reduce at 1 Gbit/s, {format_size(size)}", f"{text} ({share:.1%})", status


def run_array_ranks(hosts: Hosts, *arguments: object, pins: bool = False, **options: Any) -> Any:
    """Returns rank 1's report. With `pins`, each rank gets one core."""
    script = ARRAY_RANK
    if pins:
        cores = sorted(os.sched_getaffinity(0))
        script = f"import os; os.sched_setaffinity(0, [{cores}[-int(os.environ['RANK'])]]){script}"
    ranks = network.start_ranks(hosts, sys.executable, "-c", script, *arguments, **options)
    return [json.loads(support.wait_for_exit(rank).stdout) for rank in ranks][1]


def measure_stream(hosts: Hosts) -> Iterator[Row]:
    def measure_rate(env: Mapping[str, str], pins: bool = True) -> float:
        report = run_array_ranks(hosts, "broadcast", 16 * M, 1, 1, env=env, pins=pins)
        return float(report["rate"]) / 1e9

    def measure_cipher_rate() -> float:
        command = ["openssl", "speed", "-evp", "aes-128-gcm", "-bytes", 16 * K, "-seconds", 1]
        return float(support.run_command(*command).stdout.split()[-1].removesuffix("k")) / 1e6

    one_stream = {"UNISONO_STREAMS": "1"}
    rates = measure_interleaved(
        3,
        lambda: measure_rate(ENCRYPTED | one_stream),
        lambda: measure_rate(UNENCRYPTED | one_stream),
        lambda: measure_rate(ENCRYPTED, pins=False),
        measure_cipher_rate,
    )
    tls, plain, unpinned, cipher = map(statistics.median, rates)
    status = format_target("1.5 GB/s", tls >= 1.5)
    yield "One stream, one core per end", f"{tls:.2f} GB/s; unencrypted {plain:.2f}", status
    yield "  all cores, automatic streams", f"{unpinned:.2f} GB/s", ""
    yield "  AES-128-GCM alone (openssl speed)", f"{cipher:.2f} GB/s", ""


def measure_long_link(hosts: Hosts) -> Iterator[Row]:
    rank_envs = network.route_link_through_proxy(hosts[0], "--delay", 0.025)
    for label, count, warmup_seconds in (("one stream", "1", 0), ("automatic streams", "", 8)):
        report = run_array_ranks(
            *(hosts, "broadcast", 64 * M, warmup_seconds, 2),
            env={"UNISONO_STREAMS": count},
            rank_envs=rank_envs,
        )
        text = f"{report['rate'] / 1e6:.0f} MB/s, {report['connections']} connections"
        yield f"50 ms round trip, {label}", text, ""


def measure_initialization(hosts: Hosts) -> Iterator[Row]:
    def measure_ms(env: Mapping[str, str]) -> float:
        start = time.perf_counter()
        rank = [support.UNISONO, "bench", "--ops", "barrier", "--seconds", 0]
        for launcher in start_launchers(hosts, 29500, 64, *rank, env=env):
            support.wait_for_exit(launcher)
        return 1e3 * (time.perf_counter() - start)

    tls, plain = measure_interleaved(
        5, lambda: measure_ms(ENCRYPTED), lambda: measure_ms(UNENCRYPTED)
    )
    ratio = compute_median_ratio(tls, plain)
    text = f"{statistics.median(tls):.0f} ms; unencrypted {statistics.median(plain):.0f}"
    status = format_target("at most 1.5x", ratio <= 1.5)
    yield "Start, barrier and exit of 64 ranks", f"{text} ({ratio:.2f}x)", status


def measure_memory(hosts: Hosts) -> Iterator[Row]:
    for size in (4 * M, 256 * M):
        tls, plain = (
            run_array_ranks(hosts, "all_reduce", size, 0, env=env, pins=True)["growth_kib"]
            for env in (ENCRYPTED, UNENCRYPTED)
        )
        label = f"Growth of peak memory, all_reduce of {format_size(size)}"
        yield label, f"{tls} KiB; unencrypted {plain}", ""


SECTIONS = {
    "all_reduce": measure_all_reduce,
    "stream": measure_stream,
    "long_link": measure_long_link,
    "initialization": measure_initialization,
    "memory": measure_memory,
}


def main(names: Sequence[str]) -> None:
    if unknown := set(names) - set(SECTIONS):
        sys.exit(f"Unknown section: {', '.join(unknown)}. Valid sections: {', '.join(SECTIONS)}")
    if sys.platform != "linux":
        print("Skipped: it runs in network namespaces, which only Linux has.")
        return
    os.environ["UNISONO_TOKEN"] = secrets.token_hex()
    rows: list[Row] = []
    for name in names or SECTIONS:
        with contextlib.closing(network.Network()) as namespaces:
            rows += SECTIONS[name](namespaces.create_host_pair())
    print(format_table(["Measurement", "Result", "Target"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])
