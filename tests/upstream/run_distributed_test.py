"""Runs PyTorch's distributed_test.py on WORLD_SIZE ranks, with Unisono replacing Gloo.

Takes unittest's arguments. With UNISONO_REPLACE=0 it runs on Gloo, for comparison.
"""

import multiprocessing
import os
import tempfile
import unittest

os.environ.setdefault("UNISONO_REPLACE", "1")
os.environ.setdefault("WORLD_SIZE", "3")
os.environ.update(BACKEND="gloo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
if __name__ == "__main__":
    _temporary_directory = tempfile.TemporaryDirectory()
    os.environ["TEMP_DIR"] = _temporary_directory.name

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import distributed_test as upstream

IS_REPLACED = os.environ["UNISONO_REPLACE"] == "1"


class Suite(upstream.TestDistBackend, upstream.DistributedTest._DistTestBase):
    def setUp(self):
        # This test expects DDP's logger to report Gloo's private options, such as its thread count.
        if self._testMethodName == "test_ddp_logging_data_cpu" and IS_REPLACED:
            self.skipTest("checks Gloo's private options")
        super().setUp()
        # Each test starts WORLD_SIZE processes. Forking avoids repeating the imports in each.
        self._start_processes(multiprocessing.get_context("fork").Process)

    def run_test(self, *arguments):
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        backend = getattr(backend, "wrapped_pg", backend)
        is_unisono = type(backend).__module__.startswith("unisono")
        assert is_unisono == IS_REPLACED, backend
        super().run_test(*arguments)


if __name__ == "__main__":
    unittest.main()
