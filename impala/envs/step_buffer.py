"""Checks what envs return against their spec, and keeps it as a `Step`."""

import logging
from typing import Any

import numpy as np

from impala.config.schema import Config
from impala.envs.actions import ActionMap
from impala.envs.base import UnsupportedEnv
from impala.envs.masks import MASK_KEY, find_mask
from impala.envs.observations import ObservationReader, check_finite, misfit
from impala.envs.spaces import Space, as_array, brief
from impala.episode_info import SUCCESS_KEYS, added_infos
from impala.spec import MASK, EnvSpec
from impala.stats import GameResult
from impala.unroll import Step

log = logging.getLogger(__name__)


class StepBuffer:
    """One `Step` that is filled in place. A `column` is an index, an array of indexes, or `...` for all columns."""

    def __init__(self, config: Config, spec: EnvSpec, observations: Space, actions: Space, width: int) -> None:
        self.step = Step.blank(spec, width, len(config.log_info))
        self.actions = ActionMap(spec, actions)
        self.has_seen_mask = False
        self._parts = list(ObservationReader(spec, observations).parts.values())
        self._env_name = config.env
        self._log_info = config.log_info
        self._tracks_success = added_infos(spec) > 0
        self._is_strict = spec.strict
        self._is_masked = spec.masked
        self._options = sum(spec.actions.discrete)
        self._watches_for_mask = not spec.masked and self._options > 0

    def set_obs(self, column: Any, observation: Any, info: Any, env: Any = None, batch: tuple[int, ...] = ()) -> None:
        """Copy an observation and its mask at once, because an env may go on mutating or even share its arrays."""
        for part in self._parts:
            try:
                self.step.observation[part.name][column] = part.read(observation, batch)
            except LookupError:
                reason = f"it is missing from {brief(observation)}"
                raise misfit(part.name, self._env_name, part.space, reason) from None
            except (ValueError, TypeError) as error:
                raise misfit(part.name, self._env_name, part.space, error) from None
        if self._is_masked:
            self._set_mask(column, find_mask(observation, info, env), batch)
        elif self._watches_for_mask and isinstance(info, dict) and info.get(MASK_KEY) is not None:
            self._reject_mask()

    def set_reward(self, column: int, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        """Record a transition's reward and ending and, if the episode has ended, what its info says."""
        step = self.step
        step.reward[column] = read_reward(reward, self._env_name)
        try:
            is_terminal = bool(terminated)
            is_last = is_terminal or bool(truncated)
        except (ValueError, RuntimeError):
            raise misfit("ending", self._env_name, "two booleans", f"it is {brief((terminated, truncated))}") from None
        step.terminal[column] = is_terminal
        step.last[column] = is_last
        if is_last:
            numbers = [_number_or_nan((info or {}).get(key)) for key in self._log_info]
            if self._tracks_success:
                numbers.append(_success(info or {}))
            step.info[column, : len(numbers)] = numbers

    def set_result(self, column: int, result: GameResult) -> None:
        """Record how a game has ended."""
        self.step.info[column, -len(result) :] = [_number_or_nan(value) for value in result]

    def clear_reward(self, column: Any) -> None:
        """Record that no transition led to this row."""
        self.step.reward[column] = 0
        self.step.terminal[column] = False
        self.step.last[column] = False

    def set_all_idle(self) -> None:
        self.clear_reward(...)
        self.step.first[:] = True
        self.step.real[:] = False

    def check_for_mask(self, env: Any) -> None:
        """Ask an env that should have no mask whether it has come to have one. This is too slow for every step."""
        if self._watches_for_mask and self._is_strict and find_mask(None, None, env) is not None:
            self._reject_mask()

    def checked(self) -> Step:
        """Return the step, once it is known to hold no NaN and nothing outside a discrete space."""
        for part in self._parts:
            part.check(self.step.observation[part.name], self._env_name)
        check_finite("reward", self.step.reward, self._env_name)
        return self.step

    def _set_mask(self, column: Any, mask: Any, batch: tuple[int, ...]) -> None:
        legal = self.step.observation[MASK]
        if mask is None:
            legal[column] = True
            return
        self.has_seen_mask = True
        try:
            legal[column, : self._options] = self.actions.read_mask(mask, *batch)
        except ValueError as error:
            raise misfit("action mask", self._env_name, self.actions.space, error) from None

    def _reject_mask(self) -> None:
        if self._is_strict:
            raise UnsupportedEnv(
                f"{self._env_name} gives an action mask, but its first reset() gave none, so this run has no place for "
                "one; give a mask in every reset() too, with all ones if every action is legal, and start a new run"
            )
        self._watches_for_mask = False
        log.warning("%s gives a mask, which is ignored because this run was trained without it", self._env_name)


def read_reward(reward: Any, env_name: str) -> float:
    try:
        return float(reward if isinstance(reward, float | int) else as_array(reward).item())
    except (ValueError, TypeError):
        raise misfit("reward", env_name, "one number", f"it is {brief(reward)}") from None


def _success(info: Any) -> float:
    for key in SUCCESS_KEYS:
        if info.get(key) is not None:
            return _number_or_nan(info[key])
    return np.nan


def _number_or_nan(value: Any) -> float:
    try:
        return float(as_array(value).item())
    except (TypeError, ValueError):
        return np.nan
