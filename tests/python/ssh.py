"""OpenSSH's server on simulated hosts, with its own keys, accounts and home directories."""

import os
import shutil
from pathlib import Path

import pytest

import support

UNPACKED_ROOT = support.ROOT / "build" / "openssh"  # See devtools/system.py.
ALIASES = ["alias-a", "alias-b"]
"""The hosts' names in ssh's configuration. They do not resolve, so both count as remote."""


def _find_installation_root():
    for root in (UNPACKED_ROOT, Path("/")):
        if (root / "usr/sbin/sshd").exists() and shutil.which("ssh"):
            return root
    message = "needs ssh and sshd: `dev.py test` installs them"
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(message)


def _start_server(host, address, directory, root):
    settings = {
        "ListenAddress": address,
        "HostKey": directory / "key",
        "AuthorizedKeysFile": directory / "key.pub",
        "PidFile": "none",
        "StrictModes": "no",
        "PermitRootLogin": "yes",
        "PasswordAuthentication": "no",
        "LogLevel": "ERROR",
    }
    for name, program in [("SshdSessionPath", "sshd-session"), ("SshdAuthPath", "sshd-auth")]:
        if (path := root / "usr/lib/openssh" / program).exists():  # Since OpenSSH 9.8 and 10.0.
            settings[name] = path
    configuration = directory / f"{host.name}-sshd_config"
    configuration.write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
    host.run_shell("mount -t tmpfs run /run; mkdir /run/sshd")
    log = directory / f"{host.name}-sshd.log"
    host.start(root / "usr/sbin/sshd", "-D", "-E", log, "-f", configuration)
    support.wait_until(lambda: f"{address}:22" in host.run_shell("ss -Htln"))


def create_ssh_host_pair(network, directory):
    """Returns two hosts that can log in to each other. Each has the home `directory / name`."""
    if os.geteuid() != 0:
        pytest.skip("sshd needs root")
    root = _find_installation_root()
    hosts = network.create_host_pair()
    addresses = ["10.77.0.1", "10.77.0.2"]
    key = directory / "key"
    support.run_command("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
    aliases = "".join(
        f"Host {alias}\nHostName {address}\n"
        for alias, address in zip(ALIASES, addresses, strict=True)
    )
    for host, address in zip(hosts, addresses, strict=True):
        home = directory / host.name
        (home / ".ssh").mkdir(parents=True)
        (home / ".ssh/known_hosts").write_text(f"* {key.with_suffix('.pub').read_text()}")
        (home / ".ssh/config").write_text(
            f"{aliases}Host *\nIdentityFile {key}\nIdentityAgent none\n"
        )
        (home / ".ssh/config").chmod(0o600)
        # ssh and sshd take the home directory from this file, and ignore HOME.
        accounts = f"tester:*:0:0::{home}:/bin/sh\nsshd:*:74:74::/run/sshd:/bin/false\n"
        host.override_file("/etc/passwd", accounts, directory)
        host.override_file("/etc/hosts", "127.0.0.1 localhost\n10.77.0.2 node-b\n", directory)
        _start_server(host, address, directory, root)
    return hosts
