"""The opponents that a run keeps: frozen copies of its own policy, or the policy of another run.

A pool never changes in place, so all the checkpoints that a learner holds in memory share their members' weights.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Self

import msgpack
import numpy as np
import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from impala.config.schema import ModelConfig
from impala.spec import EnvSpec
from impala.stats import RANDOM, SELF, GameResult

if TYPE_CHECKING:
    from openskill.models import BradleyTerryFull

MAX_MEMBERS = 32
MAX_BYTES = 64 * 2**20
"""The most that the members' weights take together. A pool may always have two members."""

_REMEMBERED_GAMES = 200  # A member's loss rate is a moving average over about this many games.
_LEAST_PRIORITY = 0.01  # So that a member that is always beaten is still met, in case the policy forgets how.

_RATED_GAMES = 32  # Of each batch, because rating a game can take as long as playing it.
_ELO_BETA = 122.8  # With this spread of performances, a lead of 400 points stands for odds of ten to one.
_REMEMBERED_OWN_GAMES = 2000  # The policy's loss rate against itself is a moving average over about this many.
_DRIFT = 1.0  # The deviation by which the policy's true rating is taken to change from one rated game to the next.


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)


class Architecture(_Frozen):
    """All that it takes to build a network for some weights."""

    model: ModelConfig
    spec: EnvSpec
    epsilon_greedy: bool


class Member(_Frozen):
    number: int  # The frames that it had been trained on, or `FIXED` for another run's policy.
    weights: bytes = Field(b"", exclude=True, repr=False)  # The agent's state dict, as safetensors.
    architecture: Architecture | None = None  # Only for another run's policy.
    source: str = ""  # That run, as `--opponent` named it.
    rating: float = 0.0
    loss_rate: float = 0.5  # How often the current policy loses to it. A draw counts as half.

    def payload(self) -> bytes:
        """Encode what an actor needs of it."""
        architecture = self.architecture.model_dump_json() if self.architecture else None
        payload: bytes = msgpack.packb([self.number, architecture, self.weights])
        return payload

    @classmethod
    def from_payload(cls, payload: bytes) -> Self:
        number, described, weights = msgpack.unpackb(payload)
        architecture = Architecture.model_validate_json(described) if described else None
        return cls(number=number, architecture=architecture, weights=weights)


def pack_weights(tensors: Mapping[str, Tensor]) -> bytes:
    # Every tensor is copied, because safetensors refuses any that share memory.
    copies = {
        name: value.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, value in tensors.items()
    }
    return safetensors.torch.save(copies)


class Pool(_Frozen):
    members: tuple[Member, ...] = ()  # The oldest first.
    # The current policy's rating on the Elo scale, where random play is 0. A member keeps the one that it joined with.
    rating: float = 0.0
    rating_deviation: float = 100.0
    # How often the policy loses to itself, and the games that this is from. They start as one win and one loss.
    own_loss_rate: float = 0.5
    own_games: int = 2

    def with_member(self, frames: int, weights: bytes) -> Self:
        """Add the current policy. If the pool is full, thin it where it is densest, so that it spans the whole run."""
        members = [*self.members, Member(number=frames, weights=weights, rating=self.rating)]
        capacity = max(2, min(MAX_MEMBERS, MAX_BYTES // len(weights)))
        while len(members) > capacity:
            numbers = [0, *(member.number for member in members)]
            gaps_if_dropped = [after - before for before, after in zip(numbers, numbers[2:], strict=False)]
            del members[gaps_if_dropped.index(min(gaps_if_dropped))]
        return self.model_copy(update={"members": tuple(members)})

    def with_own_games(self, results: Sequence[GameResult]) -> Self:
        """Measure what an even game is. Among three equal players each loses two in three, but in two teams, half."""
        rate = self.own_loss_rate
        games = self.own_games
        for result in results:
            if result.opponent == SELF:
                games = min(games + 1, _REMEMBERED_OWN_GAMES)
                rate += ((1 - result.outcome) / 2 - rate) / games
        return self.model_copy(update={"own_loss_rate": rate, "own_games": games})

    def with_results(self, results: Sequence[GameResult]) -> Self:
        """Take the current policy's latest games into its rating, and into its loss rate against each member."""
        loss_rates = {member.number: member.loss_rate for member in self.members}
        for result in results:
            if result.opponent in loss_rates:
                loss = (1 - result.outcome) / 2
                loss_rates[result.opponent] += (loss - loss_rates[result.opponent]) / _REMEMBERED_GAMES
        members = tuple(member.model_copy(update={"loss_rate": loss_rates[member.number]}) for member in self.members)
        rating, deviation = self._rated(results)
        return self.model_copy(update={"members": members, "rating": rating, "rating_deviation": deviation})

    def draw(self, random: np.random.Generator) -> Member:
        """Favour the members that the policy loses to, as in prioritised fictitious self-play (Vinyals et al. 2019)."""
        priorities = np.array([_LEAST_PRIORITY + member.loss_rate**2 for member in self.members])
        return self.members[random.choice(len(self.members), p=priorities / priorities.sum())]

    def _rated(self, results: Sequence[GameResult]) -> tuple[float, float]:
        known: dict[int | None, float] = {RANDOM: 0.0}
        known |= {member.number: member.rating for member in self.members}
        rated = [result for result in results if result.opponent in known]
        # An opponent that holds several seats wins as often as one that is this much stronger would with a single seat.
        even = min(max(self.own_loss_rate, 0.01), 0.99)
        advantage = 400 * math.log10(even / (1 - even))
        model = _rating_model()
        own = model.rating(self.rating, self.rating_deviation)
        for result in itertools.islice(rated, 0, None, len(rated) // _RATED_GAMES + 1):
            opponent = model.rating(known[result.opponent] + advantage, _DRIFT)
            [own], _ = model.rate([[own], [opponent]], scores=[result.outcome, 0])
        return own.mu, own.sigma


@cache
def _rating_model() -> "BradleyTerryFull":
    from openskill.models import BradleyTerryFull

    return BradleyTerryFull(beta=_ELO_BETA, tau=_DRIFT)
