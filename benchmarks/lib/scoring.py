"""Scores a run's checkpoint afresh, as `impala eval` does."""

from pathlib import Path

from impala.checkpoints.format import load_checkpoint
from impala.evaluation.play import EvalRequest, evaluate
from impala.stats import Evaluation


def score_run(run: Path, episodes: int, *, greedy: bool, best: bool = False, max_steps: int = 1000) -> Evaluation:
    checkpoint = load_checkpoint(run, best=best, trust=True)  # The benchmark has trained it itself.
    return evaluate(checkpoint, EvalRequest(episodes=episodes, greedy=greedy, max_steps=max_steps, seed=0))
