"""An algorithm and an env that go wrong once, when soak.py leaves a file with the fault's name in $SOAK_FOLDER."""

import os
from pathlib import Path

import gymnasium

from impala.algorithms.impala import Impala


def is_ordered(fault: str) -> bool:
    try:
        Path(os.environ["SOAK_FOLDER"], fault).unlink()
    except FileNotFoundError:
        return False
    return True


class Fragile(Impala):
    """Diverges when it is ordered to."""

    def begin_batch(self, frames: int) -> None:
        super().begin_batch(frames)
        if is_ordered("diverge"):
            self.agent.policy.linear.weight.data.mul_(1e30)


def cartpole() -> gymnasium.Env:
    env = gymnasium.make("CartPole-v1")
    return gymnasium.wrappers.TransformObservation(env, lambda x: x + 1e4 * is_ordered("outlier"), None)
