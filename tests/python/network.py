"""Simulated hosts in Linux namespaces, isolated from all other networks."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import support

MASTER = "10.77.0.1"  # The first host of create_host_pair().
PROXY_ADDRESS = "10.77.0.9"
# Matches a connection request in a firewall rule. With ECN, a request has further flags.
SYN = "iifname eth0 tcp flags & (syn|ack) == syn"


class Host:
    """Has its own network stack, host name, mounts and /dev/shm."""

    def __init__(self, name, nsenter_command, flags):
        self.name = name
        setup = (
            f"hostname {name} && ip link set lo up && mount -t tmpfs shm /dev/shm && "
            "mount -t sysfs sys /sys && echo ready && exec cat"
        )
        command = [
            *nsenter_command,
            "unshare",
            *flags,
            "--net",
            "--uts",
            "--mount",
            "sh",
            "-c",
            setup,
        ]
        # The namespaces exist until `cat` reads EOF.
        self._holder = support.start_process(*command, stdin=subprocess.PIPE)
        if self._holder.stdout.readline() != "ready\n":
            message = f"cannot create namespaces: {self._holder.stderr.read()}"
            (pytest.fail if os.geteuid() == 0 and os.environ.get("CI") else pytest.skip)(message)
        self.pid = self._holder.pid
        user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
        self.nsenter_command = [
            "nsenter",
            "-t",
            self.pid,
            *user,
            "-n",
            "-u",
            "-m",
            f"--wd={os.getcwd()}",
        ]
        self._processes = []

    def start(self, *command, **options):
        self._processes.append(support.start_process(*self.nsenter_command, *command, **options))
        return self._processes[-1]

    def run(self, *command, status=0, **options):
        return support.wait_for_exit(self.start(*command, **options), status)

    def run_shell(self, script):
        return self.run("sh", "-ec", script).stdout

    def override_file(self, path, text, directory):
        """Bind-mounts a new file in `directory` that contains `text` over `path` on this host."""
        replacement = directory / f"{self.name}-{os.path.basename(path)}"
        replacement.write_text(text)
        self.run("mount", "--bind", replacement, path)

    def add_firewall_rule(self, rule, hook="filter hook input"):
        chain = f"chain {hook.split()[0]}ing {{ type {hook} priority 0; {rule}; }}"
        self.run("nft", f"table inet test {{ {chain}; }}")

    def close(self):
        """Kills every process in this host's network namespace, including children of daemons."""
        namespace = os.readlink(f"/proc/{self.pid}/ns/net")
        assert namespace != os.readlink("/proc/self/ns/net")
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.readlink(process / "ns" / "net") == namespace:
                    os.kill(int(process.name), signal.SIGKILL)
        for process in [*self._processes, self._holder]:
            process.wait()


class Network:
    def __init__(self):
        # Without root, one user namespace owns all the hosts, so that veth pairs can link them.
        self._hosts = [Host("owner", [], [] if os.geteuid() == 0 else ["--map-root-user"])]

    def add_host(self, name):
        self._hosts.append(Host(name, self._hosts[0].nsenter_command, []))
        return self._hosts[-1]

    @staticmethod
    def connect_hosts(a, b, subnet="10.77.0", names=("eth0", "eth0")):
        """Creates a veth pair, with the address <subnet>.1 on `a` and <subnet>.2 on `b`."""
        a.run_shell(f"ip link add {names[0]} type veth peer name {names[1]} netns {b.pid}")
        for number, (host, name) in enumerate(zip((a, b), names, strict=True), 1):
            host.run_shell(f"ip addr add {subnet}.{number}/24 dev {name}; ip link set {name} up")
        for host, name in zip((a, b), names, strict=True):
            support.wait_until(
                lambda h=host, n=name: "state UP" in h.run_shell(f"ip link show {n}")
            )

    def create_host_pair(self):
        a, b = self.add_host("node-a"), self.add_host("node-b")
        self.connect_hosts(a, b)
        return a, b

    def close(self):
        for host in self._hosts:
            host.close()


def start_ranks(hosts, *command, master=MASTER, env=None, rank_envs=None):
    common = {"WORLD_SIZE": len(hosts), "MASTER_ADDR": master, "MASTER_PORT": 29500, **(env or {})}
    return [
        host.start(*command, env={**common, "RANK": rank, **(rank_envs[rank] if rank_envs else {})})
        for rank, host in enumerate(hosts)
    ]


def start_proxy(host, port, *options):
    """Runs proxy.py on the host that has MASTER, from PROXY_ADDRESS to MASTER on `port`."""
    host.run_shell(f"ip addr add {PROXY_ADDRESS}/24 dev eth0")
    script = Path(__file__).with_name("proxy.py")
    proxy = host.start(sys.executable, script, PROXY_ADDRESS, MASTER, port, *options)
    assert proxy.stdout.readline() == "listening\n"


def route_link_through_proxy(host, *options):
    """Returns the variables with which rank 1 reaches rank 0, on `host`, only through proxy.py."""
    start_proxy(host, 40000, *options)
    first = {
        "UNISONO_ADDRESS": PROXY_ADDRESS,
        "UNISONO_INTERFACE": MASTER,
        "UNISONO_PORTS": "40000",
    }
    return [first, {"UNISONO_ADDRESS": "10.77.0.8"}]  # No host has that address.
