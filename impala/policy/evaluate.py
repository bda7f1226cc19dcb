"""Scores a policy."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from impala.envs.gym import Env
from impala.policy.load import Policy
from impala.policy.video import Show, colour_frame
from impala.report import Evaluation
from impala.seeds import seeded


def evaluate(
    policy: Policy, env: Env, episodes: int, greedy: bool, max_steps: int, seed: int, viewers: Sequence[Show] = ()
) -> Evaluation:
    """Play each episode to its end or to the cap. Taking the first few that finish would favour short ones."""
    scores, lengths, capped = [], [], 0
    with seeded(seed):
        for episode in range(episodes):
            observation, _ = env.reset(seed=None if episode else seed)
            policy.reset(None if episode else seed)
            score, reward, length, ended = 0.0, 0.0, 0, False
            while not ended and length < max_steps:
                observation, paid, terminated, truncated, _ = env.step(policy.act(observation, reward, greedy))
                reward = float(np.asarray(paid).item())
                score, length, ended = score + reward, length + 1, bool(terminated or truncated)
                for show in viewers:
                    show(colour_frame(env))
            scores.append(score)
            lengths.append(length)
            capped += length == max_steps and not terminated
    stderr = statistics.stdev(scores) / math.sqrt(episodes) if episodes > 1 else 0.0
    return Evaluation(mean=statistics.fmean(scores), stderr=stderr, scores=scores, lengths=lengths, capped=capped)
