"""Seeded serial runs, for tests of what is learned."""

import impala
from impala.checkpoints.format import load_checkpoint
from impala.evaluation.play import EvalRequest, evaluate


def train(run, env, **settings):
    """Train, and return the run's summary."""
    return impala.train(impala.Config(env=env, **settings), run=run, serial=True)


def greedy_score(run, env, frames, episodes=100, **settings):
    """Train, and return the mean score of the greedy policy."""
    train(run, env, frames=frames, **settings)
    request = EvalRequest(episodes=episodes, greedy=True, max_steps=500, seed=0)
    return evaluate(load_checkpoint(run), request).mean
