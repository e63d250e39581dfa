"""The distributed tests that ship in torch's wheel, on forked ranks. BACKEND, WORLD_SIZE and TEMP_DIR must be set."""

import multiprocessing

from torch.testing._internal.distributed import distributed_test


class TestForked(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)
