"""Scores a policy."""

import copy
import math
import statistics
from collections.abc import Sequence

from impala.envs.gym import Env
from impala.envs.gym_family import as_group
from impala.envs.multitask import Tasks
from impala.envs.spaces import as_array
from impala.envs.step_buffer import unpacked
from impala.evaluation.video import Show, colour_frame
from impala.policy.groups import GroupEnv, GroupPolicy
from impala.policy.load import Policy
from impala.stats import Evaluation
from impala.system.seeds import seeded


def evaluate(
    policy: Policy, env: Env, episodes: int, greedy: bool, max_steps: int, seed: int, viewers: Sequence[Show] = ()
) -> Evaluation:
    """Play each episode to its end or to the cap. Taking the first few that finish would favour short ones."""
    scores, lengths, capped = [], [], 0
    (policy := copy.copy(policy))._is_alone, name = True, policy._config.env
    player: Policy | GroupPolicy = policy
    if group := as_group(env, policy._config, seed, policy._spec.reading):
        player, env = GroupPolicy(policy), GroupEnv(group)
    with seeded(seed):
        for episode in range(episodes):
            observation, _ = unpacked(env.reset(seed=None if episode else seed), name, "reset")
            player.reset(None if episode else seed)
            score, reward, length, ended = 0.0, 0.0, 0, False
            while not ended and length < max_steps:
                result = env.step(player.act(observation, reward, greedy))
                observation, paid, terminated, truncated, _ = unpacked(result, name, "step")
                reward = float(as_array(paid).item())
                score, length, ended = score + reward, length + 1, bool(terminated or truncated)
                for show in viewers:
                    show(colour_frame(env))
            scores.append(score)
            lengths.append(length)
            capped += length == max_steps and not terminated
    stderr = statistics.stdev(scores) / math.sqrt(episodes) if episodes > 1 else 0.0
    return Evaluation(mean=statistics.fmean(scores), stderr=stderr, scores=scores, lengths=lengths, capped=capped)


def over_tasks(tasks: Tasks, results: dict[str, Evaluation]) -> Evaluation:
    means = {name: result.mean for name, result in results.items()}
    human, score = tasks.human(means), tasks.score(means)
    moved = (tasks.score(means | {name: result.mean + result.stderr}) - score for name, result in results.items())
    return Evaluation(
        mean=score,
        stderr=math.hypot(*moved),
        scores=[score for result in results.values() for score in result.scores],
        lengths=[length for result in results.values() for length in result.lengths],
        capped=sum(result.capped for result in results.values()),
        tasks={name: result.model_copy(update={"human": human.get(name)}) for name, result in results.items()},
        **tasks.summary(means),
    )
