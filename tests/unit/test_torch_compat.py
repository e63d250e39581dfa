"""What the probe reads from backends that differ from torch's own."""

from datetime import timedelta
from types import SimpleNamespace

from hangdoctor.probe import torch_compat


class WithoutOptions:
    @property
    def options(self):
        raise RuntimeError("Backend custom does not implement getBackendOptions")


def test_a_backend_need_not_have_options():
    usual = SimpleNamespace(options=SimpleNamespace(_timeout=timedelta(minutes=2)))

    assert [torch_compat._timeout_of(each) for each in (usual, WithoutOptions(), object())] == [120, None, None]
