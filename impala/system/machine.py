"""The cores, memory and open files that this machine allows a process."""

import contextlib
import ctypes
import math
import os
import platform
import resource
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")

# Parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def cores(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """Count the cores that this process may use. `os.cpu_count()` ignores both affinity and a container's quota."""
    allowed = os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        allowed = len(os.sched_getaffinity(0))
    for group in _control_groups(membership):
        quota, period = _cpu_quota(cgroups, group)
        if quota.isdigit():
            allowed = min(allowed, math.ceil(int(quota) / int(period)))
    return allowed


def memory(cgroups: Path = _CGROUPS, membership: Path = _MEMBERSHIP) -> int:
    """Return the bytes that this process may use: the machine's, or its container's if that is less."""
    allowed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for group in _control_groups(membership):
        version_2 = _read(cgroups / group / "memory.max")
        version_1 = _read(cgroups / "memory" / group / "memory.limit_in_bytes")
        limit = version_2 or version_1
        if limit.isdigit():
            allowed = min(allowed, int(limit))
    return allowed


def learner_threads() -> int:
    """A learner on the CPU does about a third of a run's work, and small minibatches gain nothing past 8 threads."""
    return min(8, max(1, cores() // 3))


def reuse_freed_memory() -> None:
    """Make glibc keep large freed blocks. Otherwise each minibatch page-faults on the memory that the last freed."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def allow_descriptors(wanted: int) -> None:
    """Raise this process's limit on open files to `wanted`, or as near to it as the system allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))


def has_native_bf16() -> bool:
    """Say whether the CPU has bfloat16 instructions. Emulated bfloat16 is slower than fp32."""
    flags = _cpu_info("flags").split()
    return "avx512_bf16" in flags or "amx_bf16" in flags


def cpu_name() -> str:
    return _cpu_info("model name") or platform.machine()


def _control_groups(membership: Path) -> set[Path]:
    """Return this process's cgroups and all their ancestors, because a limit on any of them applies to it."""
    groups = {Path()}
    for line in _read(membership).splitlines():  # Each is id:controllers:path.
        group = Path(line.split(":", 2)[-1].lstrip("/"))
        groups.add(group)
        groups.update(group.parents)
    return groups


def _cpu_quota(cgroups: Path, group: Path) -> list[str]:
    """Return a cgroup's quota and period. The quota is a number only if there is a limit."""
    version_2 = _read(cgroups / group / "cpu.max")
    if version_2:
        return version_2.split()
    version_1 = cgroups / "cpu" / group
    return [_read(version_1 / "cpu.cfs_quota_us"), _read(version_1 / "cpu.cfs_period_us")]


def _cpu_info(key: str) -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith(key):
            return line.partition(":")[2].strip()
    return ""


def _read(path: Path) -> str:
    """Return a system file's text, or nothing if this system does not have the file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
