"""A Gymnasium vector env, in any autoreset mode.

An episode's final observation has a row of its own, and so has the next episode's first. An env that resets within a
step gives both at once. So each of its sub-envs has two columns, which take its episodes in turn while the other idles.
"""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from numpy.typing import NDArray

from impala.config.schema import Config
from impala.envs.base import EnvBatch, UnsupportedEnv, close, metadata, unpack_result
from impala.envs.masks import MASK_KEY, MASK_METHOD, find_mask
from impala.envs.spaces import as_array, brief
from impala.envs.step_buffer import StepBuffer
from impala.envs.wrappers import layers, sub_env_values
from impala.episode_info import SUCCESS_KEYS
from impala.errors import UsageError
from impala.spec import EnvSpec
from impala.unroll import Step

Vector = VectorEnv[Any, Any, Any]

# Where an env that resets within a step puts the last observation: Gymnasium's key, its former one, and that of
# Stable-Baselines3.
_FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation", "terminal_observation")


def stated_autoreset_mode(env: Vector) -> AutoresetMode | None:
    # The attribute comes first, because Gymnasium's vector envs write to metadata that all envs of a class share.
    stated = getattr(env.unwrapped, "autoreset_mode", None) or metadata(env).get("autoreset_mode")
    return None if stated is None else AutoresetMode(stated)


def columns_per_sub_env(env: Vector) -> int:
    return 1 if stated_autoreset_mode(env) in (None, AutoresetMode.NEXT_STEP) else 2


def envpool_seed(env: Any) -> object:
    """Return the seed that an EnvPool was built with. For any other env, None."""
    config = getattr(env.unwrapped, "config", None)
    if not (isinstance(env, VectorEnv) and isinstance(config, Mapping) and "num_threads" in config):
        return None
    return config.get("env_seed") or config.get("seed")  # The first is set if each sub-env was given its own.


class VectorEnvs(EnvBatch):
    """Of n sub-envs, number i plays in column i, and if it needs two columns, in column n + i too."""

    def __init__(self, env: Vector, config: Config, spec: EnvSpec, seed: int) -> None:
        self.spec = spec
        self.env_of_column = np.tile(np.arange(env.num_envs), columns_per_sub_env(env))
        self.frames_per_second = metadata(env).get("render_fps")
        self._env = env
        self._env_name = config.env
        self._info_keys = [*config.log_info, *SUCCESS_KEYS]
        self._seed: int | None = seed
        self._buffer = StepBuffer(config, spec, env.single_observation_space, env.single_action_space, self.width)
        self._columns = np.arange(env.num_envs)  # Where each sub-env is playing.

        stated_mode = stated_autoreset_mode(env)
        self._mode = stated_mode or AutoresetMode.NEXT_STEP
        self._must_verify_mode = stated_mode is None and spec.strict

        call = getattr(env.unwrapped, "call", None)
        self._sub_envs_give_masks = spec.masked and call is not None and any(call("has_wrapper_attr", MASK_METHOD))
        self._counts_lives = spec.is_atari and config.atari.life_loss_terminal
        self._lives = np.zeros(env.num_envs)

    def reset(self) -> Step:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EnvPool seeds")  # EnvPool takes a seed only as it is built.
            result = self._env.reset(seed=self._seed)
        observation, info = unpack_result(result, self._env_name, "reset")
        self._seed = None
        self._columns = np.arange(self._env.num_envs)
        self._lives[:] = 0
        self._buffer.set_all_idle()
        self._set_obs(observation, _info_by_key(info))
        return self._buffer.checked()

    def step(self, action: NDArray[Any]) -> Step:
        actions = self._buffer.actions
        result = self._env.step(actions.nest(actions.split(action[self._columns])))
        observation, reward, terminated, truncated, info = unpack_result(result, self._env_name, "step")
        info = _info_by_key(info)
        ended = self._set_rewards(reward, terminated, truncated, info)

        if self._mode == AutoresetMode.NEXT_STEP or not ended.any():
            self._set_obs(observation, info)
        elif self._mode == AutoresetMode.SAME_STEP:
            self._set_final_obs(info, ended)
            self._switch_columns(ended)
            self._set_obs(observation, info)
        else:
            self._set_obs(observation, info)
            self._reset_sub_envs(ended)
        return self._buffer.checked()

    def render(self) -> Any:
        frames = self._env.render()
        return None if frames is None else frames[0]

    def has_seen_mask(self) -> bool:
        has_method = any(callable(getattr(layer, MASK_METHOD, None)) for layer in layers(self._env))
        return self._buffer.has_seen_mask or has_method

    def close(self) -> None:
        close(self._env)

    def _set_rewards(self, reward: Any, terminated: Any, truncated: Any, info: Any) -> NDArray[np.bool_]:
        """Record all of a step but its observations. Return which sub-envs' episodes have ended."""
        reward = self._per_sub_env("reward", reward)
        terminated = self._per_sub_env("terminated", terminated)
        truncated = self._per_sub_env("truncated", truncated)
        step = self._buffer.step
        columns = self._columns
        was_last = step.last[columns]
        is_done = np.logical_or(terminated, truncated)
        if self._must_verify_mode:
            self._verify_next_step_mode(reward, is_done, was_last, info)

        self._buffer.set_all_idle()
        step.first[columns] = was_last
        step.real[columns] = True
        step.reward[columns] = np.where(was_last, 0, reward)
        ended: NDArray[np.bool_] = is_done & ~was_last
        for index in np.flatnonzero(ended).tolist():
            final_info = info.get("final_info", info) if self._mode == AutoresetMode.SAME_STEP else info
            own_info = {key: _sub_env_info(final_info, key, index) for key in self._info_keys}
            self._buffer.set_reward(columns[index], reward[index], terminated[index], truncated[index], own_info)

        if self._counts_lives and "lives" in info:
            lives = np.array(info["lives"], float)
            step.terminal[columns] |= (lives < self._lives) & ~was_last & ~ended
            self._lives = lives
        return ended

    def _verify_next_step_mode(
        self, reward: NDArray[Any], is_done: NDArray[Any], was_last: NDArray[Any], info: Any
    ) -> None:
        """An env that states no mode is taken to reset on the next step. If it did not, each episode would lose one."""
        if is_done.any() and any(key in (info or {}) for key in _FINAL_OBSERVATION_KEYS):
            sign = "its info holds an episode's final observation"
        elif (was_last & (is_done | (reward != 0))).any():
            sign = "it gave a reward or an ending on the step after an episode's last"
        else:
            return
        raise UnsupportedEnv(
            f"{self._env_name} states no autoreset mode, and seems to reset within a step, because {sign}; set "
            'metadata["autoreset_mode"] to AutoresetMode.SAME_STEP and give info["final_obs"], or to NEXT_STEP if '
            "the step after an episode's last only resets it"
        )

    def _set_obs(self, observation: Any, info: Any) -> None:
        """Record an observation of every sub-env, in the column where it is playing."""
        if self._sub_envs_give_masks and find_mask(observation, info, self._env) is None:
            info = {MASK_KEY: _object_array(sub_env_values(self._env, MASK_METHOD))}
        self._buffer.set_obs(self._columns, observation, info, self._env, (len(self._columns),))
        self._buffer.step.real[self._columns] = True

    def _set_final_obs(self, info: Any, ended: NDArray[np.bool_]) -> None:
        if "final_obs" not in info:
            raise UsageError(f"{self._env_name} resets within a step, so its info should have `final_obs`")
        for index in np.flatnonzero(ended).tolist():
            self._buffer.set_obs(self._columns[index], _pick(info["final_obs"], index), None)

    def _switch_columns(self, ended: NDArray[np.bool_]) -> None:
        other_columns = (self._columns + len(self._columns)) % self.width
        self._columns = np.where(ended, other_columns, self._columns)

    def _reset_sub_envs(self, ended: NDArray[np.bool_]) -> None:
        """Start the next episodes of an env that never resets by itself."""
        observations = self._buffer.step.observation
        columns = self._columns
        before = {key: values[columns] for key, values in observations.items()}
        observation, info = unpack_result(self._env.reset(options={"reset_mask": ended}), self._env_name, "reset")
        self._switch_columns(ended)
        self._set_obs(observation, _info_by_key(info))
        for key, values in before.items():  # A partial reset says nothing about the other sub-envs' masks.
            observations[key][columns] = values

    def _per_sub_env(self, name: str, values: Any) -> NDArray[Any]:
        array = as_array(values)
        count = self._env.num_envs
        if array.size != count or array.dtype.kind not in "biuf":
            raise UsageError(f"the {name} of {self._env_name} should be {count} numbers, not {brief(values)}")
        return array.reshape(count)


def _object_array(values: Sequence[Any]) -> NDArray[Any]:
    return np.fromiter(values, object, len(values))


def _info_by_key(info: Any) -> Any:
    """Undo a wrapper that has made the info a list, with a dict for each sub-env."""
    if not isinstance(info, list):
        return info
    keys = {key for own in info for key in own}
    joined = {key: _object_array([own.get(key) for own in info]) for key in keys}
    if "final_info" in joined:
        joined["final_info"] = _info_by_key([own or {} for own in joined["final_info"]])
    return joined


def _sub_env_info(info: Any, key: str, index: int) -> Any:
    """Return one sub-env's value, or None. Gymnasium notes under `_key` which sub-envs gave one."""
    try:
        was_given = f"_{key}" not in info or info[f"_{key}"][index]
        return info[key][index] if was_given else None
    except (LookupError, TypeError):
        return None


def _pick(batch: Any, index: int) -> Any:
    """Take one sub-env's observation from a batch, which may be a dict of batches."""
    if isinstance(batch, Mapping):
        return {key: _pick(part, index) for key, part in batch.items()}
    return batch[index]
