"""Turns the steps of a batch of envs into the scores of a fixed number of episodes from each env."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from impala.episode_info import read_episode
from impala.spec import EnvSpec
from impala.stats import Episode, GameResult
from impala.unroll import Step


class EpisodeResult(NamedTuple):
    score: float
    length: int
    capped: bool  # Whether it was cut short at the limit on steps.
    success: float | None = None  # If the env said. In a game, the share of its agents that succeeded.
    game: GameResult | None = None


class EpisodeCounter:
    """Counts the first `quotas[n]` episodes of env n, because the first few to end anywhere would be the short ones.

    An env is a plain env, a sub-env of a vector env, or a PettingZoo game, so it may have several columns. A game's
    episode lasts until none of its agents plays, and its score is the mean over the agents that took part.
    """

    def __init__(
        self,
        env_of_column: NDArray[Any],
        quotas: NDArray[Any],
        max_steps: int,
        spec: EnvSpec,
        result_if_capped: Callable[[int], GameResult | None] = lambda env: None,
    ) -> None:
        self._result_if_capped = result_if_capped
        self._env_of_column = env_of_column
        self._quotas = quotas
        self._max_steps = max_steps
        self._spec = spec
        self._are_games = bool(spec.agents)
        self._episodes: list[list[EpisodeResult]] = [[] for _ in quotas]
        self._rewards = np.zeros(len(quotas))
        self._lengths = np.zeros(len(quotas), np.int64)
        self._took_part = np.zeros(len(env_of_column), bool)
        self._is_counting = np.zeros(len(quotas), bool)
        self._endings: list[list[Episode]] = [[] for _ in quotas]  # Of the columns of each env's present episode.

    @property
    def is_done(self) -> bool:
        """Whether every env has played its quota."""
        return all(len(episodes) == quota for episodes, quota in zip(self._episodes, self._quotas, strict=True))

    @property
    def is_counting(self) -> bool:
        """Whether any env's steps still count. If none do and quotas remain, reset the envs and call `start`."""
        return bool(self._is_counting.any())

    @property
    def counts_first_env(self) -> bool:
        return bool(self._is_counting[0])

    def results(self) -> list[EpisodeResult]:
        return [episode for episodes in self._episodes for episode in episodes]

    def start(self, step: Step) -> None:
        """Take the step that a reset of all the envs returned."""
        self._rewards[:] = 0
        self._lengths[:] = 0
        self._took_part[:] = step.real
        self._endings = [[] for _ in self._quotas]
        self._is_counting = np.array([len(episodes) for episodes in self._episodes]) < self._quotas

    def add(self, step: Step) -> None:
        self._rewards += self._sum_by_env(step.reward)
        self._lengths += self._sum_by_env(~step.first) > 0
        self._took_part |= step.real
        for column in np.flatnonzero(step.last).tolist():
            ending = read_episode(self._spec, 0.0, 0, step.info[column].tolist())
            self._endings[self._env_of_column[column]].append(ending)
        has_ended = self._sum_by_env(step.last) > 0
        if self._are_games:
            has_ended &= self._sum_by_env(step.real & ~step.last) == 0
        is_over = has_ended | (self._lengths >= self._max_steps)
        for env in np.flatnonzero(is_over & self._is_counting).tolist():
            self._finish(env, step, bool(has_ended[env]))

    def _finish(self, env: int, step: Step, has_ended: bool) -> None:
        columns = self._env_of_column == env
        players = int(self._took_part[columns].sum()) if self._are_games else 1
        length = int(self._lengths[env])
        has_terminated = has_ended and bool(step.terminal[columns].any())
        capped = length >= self._max_steps and not has_terminated
        successes = [ending.success for ending in self._endings[env] if ending.success is not None]
        success = sum(successes) / players if successes else None
        game = self._endings[env][-1].game if has_ended else self._result_if_capped(env)
        self._episodes[env].append(EpisodeResult(float(self._rewards[env]) / players, length, capped, success, game))

        self._endings[env] = []
        self._rewards[env] = 0
        self._lengths[env] = 0
        self._took_part[columns] = False
        # One env of a batch cannot be reset by itself. So after an episode is cut short, its env waits for the others.
        self._is_counting[env] = has_ended and len(self._episodes[env]) < self._quotas[env]

    def _sum_by_env(self, values: NDArray[Any]) -> NDArray[Any]:
        return np.bincount(self._env_of_column, weights=values)
