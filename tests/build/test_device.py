from unittest import mock

import pytest
import torch

from impala.build.device import choose_device, will_use_gpu
from impala.errors import UsageError

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020)"
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def failing_cuda(monkeypatch):
    def arrange(error, available=False, count=0):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch, "ones", mock.Mock(side_effect=error))

    return arrange


@pytest.mark.parametrize(("message", "available"), [(OLD_DRIVER, False), (NO_KERNEL, True)])
def test_a_gpu_that_torch_cannot_use_is_reported_in_torchs_words(failing_cuda, caplog, message, available):
    failing_cuda(RuntimeError(f"{message}\nA long hint about debugging."), available, count=1)
    assert choose_device("auto").type == "cpu"
    assert not will_use_gpu("auto")
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert f"({message})" in record.getMessage()


@pytest.mark.parametrize("error", [RuntimeError(OLD_DRIVER), AssertionError("Torch not compiled with CUDA enabled")])
def test_cuda_is_refused_in_torchs_words(failing_cuda, error):
    failing_cuda(error)
    with pytest.raises(UsageError, match="--device cpu") as refusal:
        choose_device("CUDA")
    assert str(error) in str(refusal.value)


@pytest.mark.parametrize(("name", "count"), [("auto", 0), ("cpu", 1)])
def test_nothing_is_said_without_a_gpu_or_when_the_cpu_was_asked_for(failing_cuda, caplog, name, count):
    failing_cuda(RuntimeError(OLD_DRIVER), count=count)
    assert choose_device(name).type == "cpu"
    assert caplog.text == ""
