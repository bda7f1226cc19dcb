"""Checks what envs return against what they declare, and keeps it as a `Step`."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from impala.config.schema import Config
from impala.envs.actions import ActionMap
from impala.envs.space_json import spaces_to_json
from impala.envs.spaces import Space, as_array, brief, observation_leaves
from impala.errors import UsageError
from impala.spec import MASK, EnvSpec, Reading
from impala.unroll import Step

log = logging.getLogger(__name__)

MASK_KEY = "action_mask"


class Rows:
    def __init__(
        self, config: Config, spaces: tuple[Space, Space], count: int, like: Reading, is_atari: bool = False
    ) -> None:
        self._name, self._log_info, edition = config.env, config.log_info, like.edition
        self._leaves = observation_leaves(spaces[0], edition, is_atari)
        self._discrete = {key: np.array(leaf.input.classes) for key, leaf in self._leaves.items() if leaf.input.classes}
        self.actions = ActionMap(spaces[1], edition)
        self.is_masked = like.masked and bool(self.actions.spec.discrete)
        self.has_seen_mask = False
        self._was_told = not self.actions.spec.discrete

        inputs = {key: leaf.input for key, leaf in self._leaves.items()}
        is_new = is_atari or self.actions.is_tree or self.actions.is_off_centre
        is_new |= any(len(leaf.axes) > 3 for leaf in self._leaves.values())
        self.spec = EnvSpec(
            inputs=inputs,
            actions=self.actions.spec,
            masked=self.is_masked,
            edition=edition if is_new else 1,
            spaces=spaces_to_json(*spaces),
            is_atari=is_atari,
        )
        self.step = Step.blank(self.spec, count, len(self._log_info))

    def see(self, where: Any, observation: Any, info: Any, env: Any = None, batch: tuple[int, ...] = ()) -> None:
        """Copy at once: an env may go on mutating its arrays, and may even share them with other envs."""
        for key, leaf in self._leaves.items():
            try:
                self.step.observation[key][where] = leaf.read(observation, batch)
            except (ValueError, TypeError, LookupError) as error:
                why = f"it is missing from {brief(observation)}" if isinstance(error, LookupError) else error
                raise self._misfit(key, leaf.space, why) from None
        if self.is_masked:
            self._mask(where, observation, info, env, batch)
        elif not self._was_told and type(info) is dict and MASK_KEY in info:
            self._was_told = True
            log.warning("%s gives a mask, which is ignored: its reset() gave none when the run began", self._name)

    def pay(self, index: int, reward: Any, terminated: Any, truncated: Any, info: Any) -> None:
        step = self.step
        try:
            step.reward[index] = reward if isinstance(reward, float | int) else float(as_array(reward).item())
        except (ValueError, TypeError):
            raise self._misfit("reward", "one number", f"it is {brief(reward)}") from None
        try:
            step.terminal[index] = bool(terminated)
            step.last[index] = last = bool(terminated) or bool(truncated)
        except (ValueError, RuntimeError):
            raise self._misfit("ending", "two booleans", f"it is {brief((terminated, truncated))}") from None
        if last:
            step.info[index] = [_number((info or {}).get(key)) for key in self._log_info]

    def pay_nothing(self, where: Any) -> None:
        self.step.reward[where] = self.step.terminal[where] = self.step.last[where] = False

    def checked(self) -> Step:
        for key, classes in self._discrete.items():
            values = self.step.observation[key]
            if (is_out := values.view(np.uint64) >= classes).any():  # Read so, a negative number is enormous.
                leaf = self._leaves[key]
                raise self._misfit(key, leaf.space, f"it holds {(values + leaf.start)[is_out][0]}")
        return self.step

    def _mask(self, where: Any, observation: Any, info: Any, env: Any, batch: tuple[int, ...]) -> None:
        legal, mask = self.step.observation[MASK], find_mask(observation, info, env)
        if mask is None:
            legal[where] = True
            return
        self.has_seen_mask = True
        try:
            legal[where, : sum(self.spec.actions.discrete)] = self.actions.read_mask(mask, *batch)
        except ValueError as error:
            raise self._misfit("action mask", self.actions.space, error) from None

    def _misfit(self, what: str, space: object, why: object) -> UsageError:
        return UsageError(f"the {what} of {self._name} does not fit its space, {space}:\n{why}")


def find_mask(observation: Any, info: Any, env: Any = None) -> Any:
    for holder in (observation, info):
        if isinstance(holder, Mapping) and holder.get(MASK_KEY) is not None:
            return holder[MASK_KEY]
    if env is None:
        return None
    has_it = hasattr(env, "has_wrapper_attr") and env.has_wrapper_attr("action_masks")
    found = env.get_wrapper_attr("action_masks") if has_it else getattr(env, "action_masks", None)
    return found() if callable(found) else found


def time_limit(env: Any) -> int | None:
    """As Gymnasium or PettingZoo's own envs state it."""
    stated = getattr(getattr(env, "spec", None), "max_episode_steps", None) or getattr(
        env.unwrapped, "max_cycles", None
    )
    return stated if isinstance(stated, int) and stated > 0 else None


def unpacked(result: Any, name: str, call: str) -> tuple[Any, ...]:
    wanted = {"reset": "an observation and an info dict", "step": "observation, reward, terminated, truncated and info"}
    if not isinstance(result, tuple | list) or len(result) != (2 if call == "reset" else 5):
        raise UsageError(f"the {call}() of {name} should return {wanted[call]}")
    return tuple(result)


def _number(value: Any) -> float:
    try:
        return float(as_array(value).item())
    except (TypeError, ValueError):
        return np.nan
