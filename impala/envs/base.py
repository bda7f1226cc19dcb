"""What every kind of env has in common."""

import logging
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from impala.envs.isolation import isolated
from impala.errors import UsageError
from impala.spec import EnvSpec
from impala.unroll import Step

log = logging.getLogger(__name__)

_RESULTS = {
    "reset": (2, "an observation and an info dict"),
    "step": (5, "observation, reward, terminated, truncated and info"),
}


class UnsupportedEnv(UsageError):
    """An env has shown in mid-play that this run would misread it. Rebuilding it cannot help, so the run ends."""


class EnvBatch(ABC):
    """Envs that step together, as the columns of a `Step`. This implements `impala.unroll.Envs`."""

    spec: EnvSpec
    env_of_column: NDArray[np.int64]
    """For each column, the index of the plain env, the vector env's sub-env or the PettingZoo game that plays in it.

    It is −1 for a column that is always idle.
    """
    frames_per_second: float | None
    """The rate at which a video of `render` should be played, if the env states one."""

    @property
    def width(self) -> int:
        """The number of columns."""
        return len(self.env_of_column)

    @abstractmethod
    def reset(self) -> Step:
        """Start an episode in every env. Only the first call seeds the envs."""

    @abstractmethod
    def step(self, action: NDArray[Any]) -> Step:
        """Take an action [B, ...] in each column. The step after an episode's last starts the next episode."""

    @abstractmethod
    def render(self) -> Any:
        """Return the first env's frame, or None."""

    @abstractmethod
    def has_seen_mask(self) -> bool:
        """Say whether any env has given a mask. Masks are looked for only if the spec is `masked`."""

    @abstractmethod
    def close(self) -> None: ...


def close(env: Any) -> None:
    """Close an env or a batch of them. A failure is only logged, so that other envs close and no result is lost."""
    try:
        with isolated():
            env.close()
    except Exception as error:
        log.warning("the env failed to close: %s: %s", type(error).__name__, error)


def unpack_result(result: Any, env_name: str, call: str) -> tuple[Any, ...]:
    """Check that an env's `reset` or `step` returned as many values as it should."""
    length, wanted = _RESULTS[call]
    if not isinstance(result, tuple | list) or len(result) != length:
        raise UsageError(f"the {call}() of {env_name} should return {wanted}")
    return tuple(result)


def metadata(env: Any) -> dict[str, Any]:
    """PettingZoo does not require an env to have any."""
    return getattr(env, "metadata", None) or {}
