"""Builds an actor: its envs, its copy of the agent, and the codecs with which it talks to the learner."""

import contextlib
from dataclasses import dataclass

from impala.actor.loop import Actor, RoundRobinActor
from impala.algorithms.registry import find_algorithm, make_agent
from impala.config.schema import Config
from impala.envs.factory import close, make_actor_envs
from impala.envs.games import Games
from impala.envs.isolation import isolated
from impala.nets.agent import Agent
from impala.opponents.matchmaker import Matchmaker
from impala.spec import EnvSpec
from impala.unroll import Envs
from impala.wire.tensors import UnrollCodec, WeightsCodec, state_segments, unroll_codec, weights_codec


@dataclass(frozen=True)
class ActorParts:
    actor: RoundRobinActor
    agent: Agent
    envs: list[Envs]  # There are several if the tasks do not fit in one unroll.
    codec: UnrollCodec
    weights_codec: WeightsCodec
    matchmaker: Matchmaker | None = None

    def load_weights(self, payload: bytes) -> None:
        if self.matchmaker is None:
            self.weights_codec.load(payload, self.agent)
            return
        size = self.weights_codec.size
        self.weights_codec.load(payload[:size], self.agent)
        self.matchmaker.load(self.agent.state_dict(), payload[size:])

    def encode_unroll(self) -> bytes:
        """Return the unroll that the actor has just played, as the payload of a delivery."""
        return self.codec.encode(self.actor.buffer)

    def close(self) -> None:
        for envs in self.envs:
            close(envs)


def make_actor(config: Config, spec: EnvSpec, seed: int) -> ActorParts:
    """Build and reset an actor's envs. Raises UsageError if, on this machine, they are not as `spec` describes."""
    all_envs = make_actor_envs(config, spec, seed)
    with contextlib.ExitStack() as on_error:
        for envs in all_envs:
            on_error.callback(close, envs)

        agent = make_agent(config, spec)
        weights = weights_codec(config, agent)
        agent.for_acting()
        matchmaker = None
        if isinstance(all_envs[0], Games):
            matchmaker = Matchmaker(all_envs[0], config, find_algorithm(config.algo).epsilon_greedy, seed)
        actors = []
        with isolated():  # An actor resets its envs.
            for index, envs in enumerate(all_envs):
                actors.append(Actor(envs, agent, config.fleet.unroll, state_segments(config), seed + index))
        on_error.pop_all()

    codec = unroll_codec(config, spec, agent.state_size)
    return ActorParts(RoundRobinActor(actors, first=seed), agent, all_envs, codec, weights, matchmaker)
