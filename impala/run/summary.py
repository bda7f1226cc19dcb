"""summary.json: how a run ended, what it reached, and what it ran on."""

import contextlib
import json
import platform
from importlib import metadata
from typing import Any

import psutil
import torch

from impala.checkpoints.folder import RunFolder
from impala.envs.multitask import Tasks
from impala.metrics.scores import human_summary, task_statuses
from impala.stats import COUNTERS, Ending, Progress
from impala.system import machine

Summary = dict[str, Any]

_FROM_PROGRESS = (*COUNTERS, "eval_score", "bytes_received", "bytes_sent")
_PACKAGES = ("impala-rl", "torch", "gymnasium", "ale-py", "numpy")


def write_summary(folder: RunFolder, ending: Ending, progress: Progress, tasks: Tasks, more: Summary) -> Summary:
    summary: Summary = {"status": ending.outcome, "reason": ending.reason}
    summary |= {name: getattr(progress, name) for name in _FROM_PROGRESS}
    summary |= more
    statuses = task_statuses(progress, tasks)
    if statuses:
        summary["tasks"] = {name: status.model_dump() for name, status in statuses.items()}
        summary |= human_summary(progress, tasks)
    with folder.writing():
        folder.replace(folder.summary, json.dumps(summary, indent=2).encode() + b"\n")
    return summary


def read_summary(folder: RunFolder) -> Summary | None:
    """Return the stored summary, with the folder's present path. Return None if there is no whole one."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        summary: Summary = json.loads(folder.summary.read_bytes())
        return summary | {"run": str(folder.path)}
    return None


def describe_setup(folder: RunFolder, device: torch.device) -> Summary:
    versions = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    hardware = {
        "cpu": machine.cpu_name(),
        "cores": machine.cores(),
        "memory": psutil.virtual_memory().total,
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
    }
    return {"run": str(folder.path), "versions": versions, "hardware": hardware}
