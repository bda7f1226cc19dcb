"""What this machine offers a process."""

import contextlib
import ctypes
import math
import os
import platform
import resource
import subprocess
from pathlib import Path
from typing import NamedTuple


def cores(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Count the cores that this process may use: `os.cpu_count()` ignores both affinity and a container's quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _groups(membership):
        version_2 = _read(cgroups / group / "cpu.max").split()
        version_1 = [_read(cgroups / "cpu" / group / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
        quota, period = version_2 or version_1
        if quota.isdigit():
            allowed = min(allowed, math.ceil(int(quota) / int(period)))
    return allowed


def memory(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The bytes that this process may use: the machine's, or its container's."""
    files = [
        (cgroups / g / "memory.max", cgroups / "memory" / g / "memory.limit_in_bytes") for g in _groups(membership)
    ]
    limits = [int(limit) for pair in files for file in pair if (limit := _read(file)).isdigit()]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def learner_threads() -> int:
    """A learner on the CPU does about a third of a run's work, and small minibatches gain nothing past 8 threads."""
    return min(8, max(1, cores() // 3))


def reuse_freed_memory() -> None:
    """Have glibc keep large freed blocks, or each minibatch faults in, page by page, what the last freed."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**30)


def allow_descriptors(wanted: int) -> None:
    """Raise this process's limit on open files, as far as it may."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))


def has_native_bf16() -> bool:
    """Say whether the CPU computes in bfloat16 itself. Emulated, it is slower than fp32."""
    return not {"avx512_bf16", "amx_bf16"}.isdisjoint(_cpu_info("flags").split())


class Card(NamedTuple):
    name: str
    driver: str | None = None  # Its version, if one answers.
    capability: str | None = None


def nvidia_cards(devices: Path = Path("/sys/bus/pci/devices")) -> list[Card]:
    """Ask the driver, and failing that look on the bus."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    for command in (query, [part.removesuffix(",compute_cap") for part in query]):  # Drivers before 510 lack it.
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            answer = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=10, check=True)
            if cards := [Card(*line.split(", ")[:3]) for line in answer.stdout.splitlines() if ", " in line]:
                return cards
    displays = [device for device in sorted(devices.glob("*")) if _read(device / "class").startswith("0x03")]
    return [Card(f"NVIDIA card at PCI {device.name}") for device in displays if _read(device / "vendor") == "0x10de"]


def cpu_name() -> str:
    return _cpu_info("model name") or platform.machine()


def _groups(membership: Path) -> set[Path]:
    own = {Path(line.split(":", 2)[-1].lstrip("/")) for line in _read(membership).splitlines()}
    return {Path(), *own, *(parent for group in own for parent in group.parents)}


def _cpu_info(key: str) -> str:
    lines = _read(Path("/proc/cpuinfo")).splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), "")


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
