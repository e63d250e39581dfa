"""What the probe reads from backends that differ from torch's own."""

from datetime import timedelta
from types import SimpleNamespace

import torch

from hangdoctor.probe import torch_compat


class WithoutOptions:
    @property
    def options(self):
        raise RuntimeError("Backend custom does not implement getBackendOptions")


def test_a_backend_need_not_have_options():
    usual = SimpleNamespace(options=SimpleNamespace(_timeout=timedelta(minutes=2)))

    assert [torch_compat._timeout_of(each) for each in (usual, WithoutOptions(), object())] == [120, None, None]


def test_a_backward_pass_is_counted_on_a_torch_that_does_not_number_them(monkeypatch):
    monkeypatch.delattr(torch._C, "_current_graph_task_id")
    callers = [SimpleNamespace(f_code=SimpleNamespace(co_name=name)) for name in ("backward", "grad")]

    assert [torch_compat.starts_backward(caller) for caller in callers] == [True, False]
