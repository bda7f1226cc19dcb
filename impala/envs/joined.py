"""Batches of envs side by side, as one batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impala.envs.base import EnvBatch, close
from impala.spec import TASK
from impala.unroll import Step


class Joined(EnvBatch):
    def __init__(self, parts: Sequence[EnvBatch], infos: int, width: int = 0, tasks: Sequence[int] = ()) -> None:
        """Columns beyond those of the parts, up to `width`, stay idle. `tasks` gives the task of each part."""
        self.spec = parts[0].spec
        self.frames_per_second = parts[0].frames_per_second
        self._parts = parts

        self._spans = []
        env_of_column: list[int] = []
        for part in parts:
            first_env = max(env_of_column, default=-1) + 1
            self._spans.append(slice(len(env_of_column), len(env_of_column) + part.width))
            env_of_column += (part.env_of_column + first_env).tolist()
        idle_columns = max(0, width - len(env_of_column))
        self.env_of_column = np.pad(env_of_column, (0, idle_columns), constant_values=-1)

        self._step = Step.blank(self.spec, self.width, infos)
        if tasks:
            task_of_column = np.repeat(tasks, [part.width for part in parts])
            self._step.observation[TASK] = np.resize(task_of_column, self.width)

    def reset(self) -> Step:
        for part, span in zip(self._parts, self._spans, strict=True):
            self._copy(part.reset(), span)
        return self._step

    def step(self, action: NDArray[Any]) -> Step:
        for part, span in zip(self._parts, self._spans, strict=True):
            self._copy(part.step(action[span]), span)
        return self._step

    def render(self) -> Any:
        return self._parts[0].render()

    def has_seen_mask(self) -> bool:
        return any(part.has_seen_mask() for part in self._parts)

    def close(self) -> None:
        for part in self._parts:
            close(part)

    def _copy(self, step: Step, span: slice) -> None:
        for key, value in step.observation.items():
            self._step.observation[key][span] = value
        for whole, part in zip(self._step[1:], step[1:], strict=True):  # Every field but the observation.
            whole[span] = part
