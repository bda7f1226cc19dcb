"""Runs `python -m impala` as a fork of one process that has imported it already, which saves seconds each time.

On Linux, the hosts, actors, ranks, evaluators and trials that the command starts are forks too. See `spare.py`.
"""

import multiprocessing
import os
import sys

from tests.forks import spare

FORKS_CHILDREN = sys.platform == "linux"  # Only there can a process adopt an orphan.

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([f"{__name__}.preloaded"])


def start(arguments, log, cwd, env, prepare=None):
    """Start a command. `prepare` is called in its process first, and what it changes holds in all its children."""
    process = _CONTEXT.Process(target=_run, args=(arguments, log, cwd, env, prepare))
    process.start()
    return process


def _run(arguments, log, cwd, env, prepare):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    if prepare:
        prepare()
    if FORKS_CHILDREN:
        spare.fork_children()
    path = [str(cwd), *env["PYTHONPATH"].split(os.pathsep), *sys.path]
    spare.run_module(["impala", *arguments], cwd, env, path)
