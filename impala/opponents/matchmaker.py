"""Chooses the opponent for each of an actor's games.

The pool stays with the learner, which sends one member along with each version of the weights. So neither an actor's
memory nor its traffic grows with the pool.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from impala.config.schema import Config, opponent_kind
from impala.envs.games import Games, Opponent, RandomOpponent
from impala.opponents.players import FunctionOpponent, NetworkOpponent, build_opponent_agent
from impala.opponents.pool import Architecture, Member
from impala.stats import SELF

# The shares of the games. The current policy plays the rest.
_RANDOM_SHARE = 0.1  # These give the run its score.
_POOL_SHARE = 0.5

_MAX_MEMBERS_AT_PLAY = 3  # A game keeps its opponent to the end, and each costs a forward pass at every step.


class Matchmaker:
    def __init__(self, games: Games, config: Config, epsilon_greedy: bool, seed: int) -> None:
        """Take charge of the games' opponents. No game starts before the first `load`."""
        self._games = games
        self._config = config
        self._kind = opponent_kind(config.opponent)
        self._architecture = Architecture(model=config.model, spec=games.spec, epsilon_greedy=epsilon_greedy)
        # These seeds are drawn, so that no opponent's moves follow from the same numbers as the actor's own.
        self._random = np.random.default_rng([seed, 1])
        self._generator = torch.Generator().manual_seed(int(self._random.integers(2**31)))

        self._reference: Opponent = RandomOpponent(games.spec, int(self._random.integers(2**31)))
        if self._kind == "function":
            self._reference = FunctionOpponent(config.opponent, games.spec)
        self._current: NetworkOpponent | None = None
        if self._kind in ("pool", "self", "none"):
            self._current = self._new_network(self._architecture, None if self._kind == "none" else SELF)
        self._networks: list[NetworkOpponent] = []  # For the members.
        self._member: NetworkOpponent | None = None  # The one that new games get.
        self._member_payload = b""
        self._has_weights = False
        games.play_against(self._choose)

    def load(self, current: Mapping[str, Tensor], member_payload: bytes) -> None:
        """Take the agent's newest state dict, and the member of the pool that came with it, if one did."""
        self._has_weights = True
        if self._current is not None:
            self._current.load(current)
        if not member_payload or member_payload == self._member_payload:
            return
        member = Member.from_payload(member_payload)
        network = self._free_network(member)
        if network is not None:
            network.become(member)
            self._member = network
            self._member_payload = member_payload

    def _choose(self) -> Opponent | None:
        if not self._has_weights:
            return None
        if self._kind == "run":
            return self._member
        if self._kind == "none":
            return self._current
        draw = self._random.random()
        if self._current is None or draw < _RANDOM_SHARE:
            return self._reference
        if self._member is not None and draw < _RANDOM_SHARE + _POOL_SHARE:
            return self._member
        return self._current

    def _free_network(self, member: Member) -> NetworkOpponent | None:
        at_play = self._games.opponents_at_play()
        for network in self._networks:
            if network not in at_play:
                return network
        if len(self._networks) == _MAX_MEMBERS_AT_PLAY:
            return None
        self._networks.append(self._new_network(member.architecture or self._architecture, member.number))
        return self._networks[-1]

    def _new_network(self, architecture: Architecture, number: int | None) -> NetworkOpponent:
        agent = build_opponent_agent(architecture, self._games.spec)
        return NetworkOpponent(agent, self._config, self._games.width, self._generator, number)
