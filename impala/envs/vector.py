"""A Gymnasium vector env, in any autoreset mode.

An episode's final observation has a row of its own, and so has the next one's first. An env that resets within a step
gives both at once, so there each sub-env has two columns, which take its episodes in turn while the other idles.
"""

import contextlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from numpy.typing import NDArray

from impala.config.schema import Config
from impala.envs.gym import close
from impala.envs.spaces import as_array, brief
from impala.envs.step_buffer import MASK_KEY, Rows, find_mask, unpacked
from impala.errors import UsageError
from impala.spec import Reading
from impala.unroll import Step

Vector = VectorEnv[Any, Any, Any]


def autoreset_mode(env: Vector) -> AutoresetMode:
    # The attribute first, for Gymnasium's vector envs write to metadata that all envs of a class share.
    stated = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", stated))


def columns_each(env: Vector) -> int:
    return 1 if autoreset_mode(env) == AutoresetMode.NEXT_STEP else 2


class VectorEnvs:
    def __init__(self, env: Vector, config: Config, seed: int, like: Reading) -> None:
        self.env, self.seed, self._config, self._mode = env, seed, config, autoreset_mode(env)
        self.width = env.num_envs * columns_each(env)
        self.rows = Rows(config, (env.single_observation_space, env.single_action_space), self.width, like)
        self.spec = self.rows.spec.model_copy(update={"frame_skip": env.metadata.get("frame_skip", 1)})
        self._columns = np.arange(env.num_envs)  # Where each sub-env is now.
        self._has_method = self.rows.is_masked and any(_all(env, "has_wrapper_attr", "action_masks"))

    def reset(self) -> Step:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "EnvPool seeds")  # It takes them only as it is built.
            observation, info = unpacked(self.env.reset(seed=self.seed), self._config.env, "reset")
        self._columns = np.arange(self.env.num_envs)
        self.rows.pay_nothing(...)
        self.rows.step.first[:] = True
        return self._see(observation, info)

    def step(self, action: NDArray[Any]) -> Step:
        rows, step, columns = self.rows, self.rows.step, self._columns
        result = self.env.step(rows.actions.nest(rows.actions.split(action[columns])))
        observation, *paid, info = unpacked(result, self._config.env, "step")
        info = _by_key(info)
        reward, terminated, truncated = map(self._column, ("reward", "terminated", "truncated"), paid)
        was_last = step.last[columns]
        step.first[:] = True
        step.first[columns] = was_last
        rows.pay_nothing(...)
        step.reward[columns] = np.where(was_last, 0, reward)
        ended = np.logical_or(terminated, truncated) & ~was_last
        for index in np.flatnonzero(ended).tolist():
            final = info.get("final_info", info) if self._mode == AutoresetMode.SAME_STEP else info
            own = {key: _own(final, key, index) for key in self._config.log_info}
            rows.pay(columns[index], reward[index], terminated[index], truncated[index], own)
        if self._mode == AutoresetMode.NEXT_STEP or not ended.any():
            return self._see(observation, info)

        if self._mode == AutoresetMode.DISABLED:
            self._see(observation, info)
            going_on = {key: values[columns] for key, values in step.observation.items()}
            observation, info = unpacked(self.env.reset(options={"reset_mask": ended}), self._config.env, "reset")
        elif "final_obs" not in info:
            raise UsageError(f"{self._config.env} resets within a step, so its info should have `final_obs`")
        else:
            going_on = {}
            for index in np.flatnonzero(ended).tolist():
                rows.see(columns[index], _pick(info["final_obs"], index), None)
        self._columns = np.where(ended, (columns + len(columns)) % self.width, columns)
        self._see(observation, info)
        for key, values in going_on.items():  # A partial reset says nothing of the others' masks.
            step.observation[key][columns] = values
        return step

    def outcome(self) -> tuple[float, bool]:
        """The last step's reward, and whether it ended the episode, for the first sub-env."""
        return float(self.rows.step.reward[0]), bool(self.rows.step.last[0])

    def render(self) -> Any:
        frames = self.env.render()
        return None if frames is None else frames[0]

    def close(self) -> None:
        close(self.env)

    def _see(self, observation: Any, info: Any) -> Step:
        info, holder = _by_key(info), self.env
        while not hasattr(holder, "action_masks") and isinstance(holder, VectorWrapper):
            holder = holder.env
        if self._has_method and find_mask(observation, info, holder) is None:
            info = {MASK_KEY: _objects(_all(self.env, "action_masks"))}
        self.rows.see(self._columns, observation, info, holder, (len(self._columns),))
        return self.rows.checked()

    def _column(self, name: str, values: Any) -> NDArray[Any]:
        array, count = as_array(values), self.env.num_envs
        if array.size != count or array.dtype.kind not in "biuf":
            raise UsageError(f"the {name} of {self._config.env} should be {count} numbers, not {brief(values)}")
        return array.reshape(count)


def _all(env: Any, method: str, *arguments: Any) -> tuple[Any, ...]:
    """Call each sub-env, if the vector env can."""
    return tuple(env.unwrapped.call(method, *arguments)) if hasattr(env.unwrapped, "call") else ()


def _objects(values: Sequence[Any]) -> NDArray[Any]:
    return np.fromiter(values, object, len(values))


def _by_key(info: Any) -> Any:
    """A wrapper may have made it a list, with a dict for each sub-env."""
    if not isinstance(info, list):
        return info
    joined = {key: _objects([own.get(key) for own in info]) for key in {key for own in info for key in own}}
    return joined | {key: _by_key([own or {} for own in joined[key]]) for key in joined.keys() & {"final_info"}}


def _own(info: Any, key: str, index: int) -> Any:
    with contextlib.suppress(LookupError, TypeError):
        return info[key][index] if f"_{key}" not in info or info[f"_{key}"][index] else None


def _pick(batch: Any, index: int) -> Any:
    return {key: _pick(part, index) for key, part in batch.items()} if isinstance(batch, Mapping) else batch[index]
