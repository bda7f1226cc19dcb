"""Checkpoints for tests of what is done with one."""

from pathlib import Path

import impala
from impala.build.resolve import resolve
from impala.checkpoints.format import Checkpoint, checkpoint_bytes
from impala.learner.learner import make_learner
from impala.stats import Progress


def untrained(env, **settings):
    """Return a checkpoint of new weights, which takes no run."""
    config, spec, device = resolve({"env": env, **settings}, "cpu")
    return Checkpoint(config, spec, Progress(), make_learner(config, spec, device).state())


def saved(checkpoint, path="agent.safetensors"):
    Path(path).write_bytes(checkpoint_bytes(checkpoint))
    return path


def trained(run, env, **settings):
    """Train briefly, so that the running statistics have moved, and return the run folder."""
    impala.train(impala.Config(**{"env": env, "frames": 1} | settings), run=run, serial=True)
    return run
