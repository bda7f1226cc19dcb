"""Maps an agent's actions to a Gymnasium action space."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from impala.envs.spaces import MAX_CLASSES
from impala.errors import UsageError
from impala.layout import Actions


class ActionMap:
    """The env's action is `offset + scale × action`, kept between `low` and `high`, all flat."""

    def __init__(self, space: spaces.Space[Any]) -> None:
        self.space = space
        self.scale: NDArray[Any]
        match space:
            case spaces.Discrete():
                self._choices("Discrete", np.ravel(space.n), np.ravel(space.start))
            case spaces.MultiDiscrete():
                self._choices("MultiDiscrete", space.nvec.ravel(), space.start.ravel())
            case spaces.MultiBinary():
                self._choices("MultiDiscrete", np.full(space.shape, 2).ravel(), np.zeros(space.shape).ravel())
            case spaces.Box():
                self.low, self.high = (bound.ravel().astype(np.float64) for bound in (space.low, space.high))
                # An action of ±1 reaches the bounds, where there are any to speak of.
                bounded = np.maximum(abs(self.low), abs(self.high)) < 1e9
                low, high = np.where(bounded, self.low, -1), np.where(bounded, self.high, 1)
                self.offset, self.scale = (high + low) / 2, (high - low) / 2
                self.layout = Actions(kind="Box", sizes=(len(low),))
            case _:
                raise UsageError(f"the env's actions are {space}; wrap it to take Discrete, MultiDiscrete or Box")
        self.is_whole = not np.issubdtype(space.dtype or int, np.floating)

    def to_env(self, actions: NDArray[Any]) -> list[Any]:
        """Turn [B, ...] actions into a new object for each env."""
        if self.layout.kind == "Discrete":
            return list((actions + self.offset).tolist())
        values = np.clip(self.offset + self.scale * actions, self.low, self.high)
        values = (values.round() if self.is_whole else values).astype(self.space.dtype)
        return [row.reshape(self.space.shape) for row in values]

    def _choices(self, kind: Any, classes: NDArray[Any], start: NDArray[Any]) -> None:
        if (total := sum(classes.tolist())) > MAX_CLASSES:
            raise UsageError(f"the env's {total} actions are over the limit of {MAX_CLASSES}")
        self.low = self.offset = start.astype(np.int64)
        self.high, self.scale = self.low + classes.astype(np.int64) - 1, np.ones_like(self.low)
        self.layout = Actions(kind=kind, sizes=tuple(classes.tolist()))
