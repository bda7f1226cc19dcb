"""Measuring and ending a command together with all that it started."""

import contextlib

import psutil


def tree(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def memory(process: psutil.Process) -> int:
    """Add up proportional set sizes, which count a library that several processes share once."""
    total = 0
    for member in tree(process):
        with contextlib.suppress(psutil.Error):
            usage = member.memory_full_info()
            total += getattr(usage, "pss", usage.rss)
    return total


def kill_tree(process: psutil.Process) -> None:
    members = tree(process)
    for member in members:
        with contextlib.suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs(members, timeout=3)
