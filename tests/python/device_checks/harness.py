"""The state and the assertions that all checks share."""

import contextlib
import dataclasses
import os
import re
import warnings
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch.testing import assert_close

MIB = 1 << 20
# A GPU's stream cannot be resumed, so it sleeps for about 1.5 s.
STALL_CYCLES = 3_000_000_000
SHORT_TIMEOUT = timedelta(milliseconds=300)


@dataclasses.dataclass
class Context:
    device: torch.device
    large_count: int
    """A number of float32 elements that takes many rounds."""
    ring_bytes: int
    best_path: str
    """The path of a large all_reduce, if the ranks are on one host."""

    def __post_init__(self):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.is_mock = self.device.type == "mock"
        self.module = getattr(torch, self.device.type)
        self.groups = []
        self.timeout = self.get_backend(dist.group.WORLD).options._timeout
        self.counts = (24, self.large_count)
        self.is_local = self.get_backend(dist.group.WORLD).transport == "shm"
        slower_paths = ("shared", "staged") if self.best_path == "ipc" else ("staged",)
        self.paths = ("auto", *slower_paths) if self.is_local else ("auto",)
        self.previous_rank, self.next_rank = (
            (self.rank - 1) % self.size,
            (self.rank + 1) % self.size,
        )

    def create_group(self, path="auto", timeout=None):
        with mock.patch.dict(os.environ, UNISONO_DEVICE_PATH=path):
            self.groups.append(dist.new_group(timeout=timeout or self.timeout))
        return self.groups[-1]

    def get_backend(self, group):
        return group._get_backend(torch.device("cpu"))

    def make_values(self, count, rank=None):
        """Small integers, so that sums are exact."""
        rank = self.rank if rank is None else rank
        return (torch.arange(count, dtype=torch.int32) * (rank + 1) % 1021 + rank).float()

    def make_total(self, count):
        return sum(self.make_values(count, rank) for rank in range(self.size))

    def make_tensor(self, count):
        return self.make_values(count).to(self.device)

    @contextlib.contextmanager
    def stall_stream(self):
        """Blocks the current stream. Checks that the body did not wait for it."""
        torch.ops.mock.stall() if self.is_mock else torch.cuda._sleep(STALL_CYCLES)
        event = torch.accelerator.current_stream().record_event()
        try:
            yield
            assert not event.query(), "the stream has resumed"
        finally:
            if self.is_mock:
                torch.ops.mock.resume()


@contextlib.contextmanager
def expect_error(pattern, error_type=RuntimeError):
    try:
        yield
    except error_type as error:
        assert re.search(pattern, str(error), re.S), f"{pattern!r} is not in {error}"
    else:
        raise AssertionError(f"expected an error that matches {pattern!r}")


def assert_equal(tensor, expected):
    assert_close(tensor.cpu(), expected, rtol=0, atol=0)


def run_checks(context, checks):
    warnings.simplefilter("ignore", FutureWarning)  # Newer versions of torch rename some calls.
    for check in checks:
        check(context)
