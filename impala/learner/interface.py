"""The two parts of the learner loop: a `Feed` supplies batches, and a `Learner` trains on them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from pydantic import BaseModel, ConfigDict
from torch import Tensor

from impala.opponents.pool import Pool
from impala.stats import Progress

if TYPE_CHECKING:
    from impala.learner.data.buffer import Batch
    from impala.learner.metric_sums import MetricSums


class Roles(BaseModel):
    """What a learner's tensors are for. A checkpoint stores this, so that no reader has to guess from their names."""

    model_config = ConfigDict(frozen=True)

    muon: tuple[str, ...] = ()  # The matrices that Muon steps, if it is the optimiser.
    bounded: tuple[str, ...] = ()  # The weights that stay small unless training has diverged.
    epsilon_greedy: bool = False  # Whether the policy head ranks actions, as a Q agent's does.
    agent_only: bool = False  # Whether the rest were left out, as in a published policy, so that it cannot resume.


class LearnerState(NamedTuple):
    """Every tensor that training changes: the agent's, the algorithm's and the optimiser's."""

    tensors: dict[str, Tensor]
    roles: Roles
    pool: Pool | None = None  # The opponents, if the run keeps any.


class Weights(NamedTuple):
    """What an actor needs of the agent. These are the live tensors, so a feed copies them before it returns."""

    tensors: dict[str, Tensor]  # The agent's state dict.
    bounded: tuple[str, ...]  # Those of them that stay small unless training has diverged.
    opponent: bytes = b""  # A member of the pool, which travels with them.


class Learner(Protocol):
    """Turns batches into new weights, alone or in step with other learners."""

    def update(self, batch: "Batch", progress: Progress, should_stop: Callable[[], bool] = ...) -> "MetricSums":
        """Train on a batch. `progress` is the run's before this batch, and sets the schedules.

        `should_stop` is called between gradient steps, because one update can take longer than a signal may wait.
        """

    def weights(self) -> Weights: ...

    def state(self) -> LearnerState:
        """Return the live tensors, not copies."""

    def restore(self, state: LearnerState) -> None: ...


class Feed(Protocol):
    """Where batches come from and weights go: a fleet of actors, or one actor in this process."""

    def take(self) -> "Batch | None":
        """Return the next batch, or None after a short wait for one."""

    def publish(self, weights: Weights) -> None:
        """Offer new weights to the actors. The batch that was taken last is no longer needed."""
