"""Batches of envs side by side, as one."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impala.envs.gym import close
from impala.spec import TASK, EnvSpec
from impala.unroll import Envs, Step


class Joined:
    def __init__(self, parts: Sequence[Envs], each: int, blank: Step, spec: EnvSpec, tasks: Sequence[int] = ()) -> None:
        """Each part has `each` columns. Any more that `blank` has stay idle."""
        self.spec, self.parts, self._step = spec, parts, blank
        self._spans = [slice(start, start + each) for start in itertools.islice(itertools.count(0, each), len(parts))]
        if tasks:
            blank.observation[TASK] = np.resize(np.repeat(tasks, each), len(blank.first))

    def reset(self) -> Step:
        return self._join([part.reset() for part in self.parts])

    def step(self, action: NDArray[Any]) -> Step:
        return self._join([part.step(action[span]) for part, span in zip(self.parts, self._spans, strict=True)])

    def close(self) -> None:
        for part in self.parts:
            close(part)

    def _join(self, steps: list[Step]) -> Step:
        for step, span in zip(steps, self._spans, strict=True):
            for key, value in step.observation.items():
                self._step.observation[key][span] = value
            for whole, part in zip(self._step[1:], step[1:], strict=True):
                whole[span] = part
        return self._step
