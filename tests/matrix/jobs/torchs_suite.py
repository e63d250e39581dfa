"""The distributed tests that ship in torch's wheel, on forked ranks. BACKEND, WORLD_SIZE and TEMP_DIR must be set."""

import multiprocessing
import os
from unittest import mock

import torch

if "GPUSIM_DEVICES" in os.environ:  # a process that has asked CUDA for this number cannot fork a rank
    torch._C._cuda_getDeviceCount = lambda: int(os.environ["GPUSIM_DEVICES"])

from torch.testing._internal.distributed import distributed_test


class TestForked(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        with mock.patch("torch.cuda.is_available", return_value=False):  # or this would start CUDA before the fork
            super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)
