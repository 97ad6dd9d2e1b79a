import os
import sys

import pytest

pytest.register_assert_rewrite("jobs", "network", "ssh", "support")


@pytest.fixture(autouse=True)
def bind_gloo_to_loopback(monkeypatch):
    if os.name != "nt":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")


@pytest.fixture(autouse=True)
def isolate_home_directory(tmp_path, monkeypatch):
    """Keeps ~/.unisono out of the real home directory."""
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path / "home"))


@pytest.fixture
def network():
    from network import Network

    if sys.platform != "linux":
        pytest.skip("needs Linux namespaces")
    instance = Network()
    yield instance
    instance.close()


@pytest.fixture
def cpp_test_binary():
    """The path of the C++ test executable, whose scenarios can run as the ranks of a job."""
    if "UNISONO_TESTS_BINARY" not in os.environ:
        pytest.skip("needs the C++ tests: run through dev.py")
    return os.environ["UNISONO_TESTS_BINARY"]
