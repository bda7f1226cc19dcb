"""Runs `python -m impala` as a fork of one process that has imported it already, which saves seconds each time."""

import multiprocessing
import os
import runpy
import sys

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["impala.cli.train", "impala.cli.learner", __name__])


def start(arguments, log, cwd, env):
    process = _CONTEXT.Process(target=_run, args=(arguments, log, cwd, env))
    process.start()
    return process


def _run(arguments, log, cwd, env):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(descriptor, stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = [str(cwd), *env["PYTHONPATH"].split(os.pathsep)]
    sys.argv = ["impala", *arguments]
    runpy.run_module("impala", run_name="__main__")
