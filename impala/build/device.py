"""Chooses where the learner computes, and explains a card that torch cannot use."""

import logging
import os
import warnings

import torch

from impala.errors import UsageError
from impala.system import machine

log = logging.getLogger(__name__)

_OLDEST_DRIVERS = {"11": 450, "12": 525, "13": 580}  # For each major version of CUDA, from NVIDIA's release notes.
_BUILDS = "https://pytorch.org/get-started"


def choose_device(name: str) -> torch.device:
    name = name.lower()
    if name not in ("auto", "cpu", "cuda"):
        raise UsageError(f"unknown device {name!r}; choose from auto, cpu, cuda")
    if name == "cpu":
        return torch.device("cpu")
    if (failure := _try_cuda()) is None:
        return torch.device("cuda")
    cards = [] if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else machine.nvidia_cards()  # Hidden on purpose.
    if name == "cuda":
        why = f"{_explain(cards[0], failure)}; or" if cards else f"{failure};"
        raise UsageError(f"--device cuda was asked for, but {why} use --device cpu")
    if cards:
        log.warning("training on the CPU, for %s; or say --device cpu", _explain(cards[0], failure))
    return torch.device("cpu")


def will_use_gpu(name: str) -> bool:
    return name.lower() != "cpu" and _try_cuda() is None


def _try_cuda() -> str | None:
    """Return what goes wrong, if anything. torch calls a card available even if it has no kernels for it."""
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            return "this build of torch has no CUDA" if torch.version.cuda is None else "torch finds no GPU"
        try:
            torch.ones(1, device="cuda").add_(1).item()
        except RuntimeError as error:
            return str(error).partition("\n")[0]
    return None


def _explain(card: machine.Card, failure: str) -> str:
    if card.driver is None:
        return f"the {card.name} has no driver that answers; install NVIDIA's, or give this container the GPU"
    if torch.version.cuda is None:
        return f"this build of torch has no CUDA to use the {card.name} with; install one that has, from {_BUILDS}"
    build = f"torch {torch.__version__}"
    needed = _OLDEST_DRIVERS.get(torch.version.cuda.partition(".")[0], 0)
    if (major := card.driver.partition(".")[0]).isdigit() and int(major) < needed:
        remedy = f"upgrade the driver, or install a torch for an older CUDA from {_BUILDS}"
        return f"the {card.name} has driver {card.driver}, and {build} needs {needed} or later; {remedy}"
    facts = f"driver {card.driver}" + (f", compute capability {card.capability}" if card.capability else "")
    remedy = f"see that nvidia-smi shows it free, and install a torch that supports it from {_BUILDS}"
    return f"{build} cannot use the {card.name} ({facts}): {failure}; {remedy}"
