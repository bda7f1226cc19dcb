"""Chooses where the learner computes."""

import logging

import torch

from impala.errors import UsageError

log = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    """Return the device for `--device name`. If torch cannot use a GPU, the user gets torch's own reason."""
    name = name.lower()
    if name not in ("auto", "cpu", "cuda"):
        raise UsageError(f"unknown device {name!r}; choose from auto, cpu, cuda")
    if name == "cpu" or (name == "auto" and not _sees_gpu()):
        return torch.device("cpu")

    failure = _cuda_failure()
    if failure is None:
        return torch.device("cuda")
    if name == "cuda":
        raise UsageError(f"--device cuda was asked for, but torch cannot use a GPU ({failure}); or use --device cpu")
    log.warning("training on the CPU, because torch cannot use the GPU (%s); --device cpu hides this", failure)
    return torch.device("cpu")


def will_use_gpu(name: str) -> bool:
    return name.lower() != "cpu" and _sees_gpu() and _cuda_failure() is None


def _sees_gpu() -> bool:
    """With a driver that is too old, CUDA is not available, but torch still counts the GPU."""
    return torch.cuda.is_available() or torch.cuda.device_count() > 0


def _cuda_failure() -> str | None:
    """Run a kernel and return the error, if any. torch calls a GPU available even if it has no kernels for it."""
    try:
        torch.ones(1, device="cuda").add_(1).item()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA raises the latter.
        return str(error).strip().partition("\n")[0]
    return None
