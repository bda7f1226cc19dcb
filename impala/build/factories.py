"""Builds actors, trainers and codecs from a config."""

from collections.abc import Callable, Container
from functools import partial
from typing import NamedTuple

import torch

from impala.actor.loop import Actor, RoundRobinActor
from impala.algorithms.registry import find_algorithm, make_agent
from impala.build.memory import store_size
from impala.config.schema import Config
from impala.distributed.balancer import Balancer
from impala.envs.factory import close, make_teams
from impala.envs.isolation import isolated
from impala.fleet.feed import FleetFeed, Snapshot
from impala.learner.data.buffer import UnrollBuffer
from impala.learner.data.decode import Loader
from impala.learner.learner import LocalLearner
from impala.nets.agent import Agent
from impala.spec import EnvSpec
from impala.system.seeds import seeded
from impala.unroll import Envs, Unroll
from impala.wire.server import Server
from impala.wire.tensors import UnrollCodec, WeightsCodec
from impala.wire.welcome import state_segments


class Teams(list[Envs]):
    def close(self) -> None:
        for team in self:
            close(team)


class ActorParts(NamedTuple):
    actor: Actor | RoundRobinActor
    agent: Agent
    envs: Teams
    codec: UnrollCodec
    load_weights: Callable[[bytes], None]


def make_actor(config: Config, spec: EnvSpec, seed: int) -> ActorParts:
    envs = Teams(make_teams(config, spec, seed))
    agent = make_agent(config, spec)
    weights = WeightsCodec(agent, halved=config.fleet.weights == "bf16")
    sizes = config.fleet.unroll, state_segments(config)
    agent.for_acting()
    with isolated():  # It resets the envs.
        actors = [Actor(team, agent, *sizes, seed + index) for index, team in enumerate(envs)]
    actor = RoundRobinActor(actors, seed) if actors[1:] else actors[0]
    return ActorParts(actor, agent, envs, unroll_codec(config, agent), lambda payload: weights.load(payload, agent))


def make_learner(config: Config, spec: EnvSpec, device: torch.device, saved: Container[str] = ()) -> LocalLearner:
    torch.set_num_threads(1)  # With more, the first weights round differently.
    with seeded(config.seed):
        algorithm = find_algorithm(config.algo)
        settings = algorithm.Settings.model_validate(config.loss)
        return LocalLearner(algorithm(make_agent(config, spec, device), settings), config, device, saved)


def for_one_rank(config: Config, learners: int) -> Config:
    """The settings describe the whole run, so a rank has its share of each batch and minibatch."""
    fleet = config.fleet.model_copy(update={"batch": config.fleet.batch // learners})
    optim = config.optim.model_copy(update={"minibatch": max(1, config.optim.minibatch // learners)})
    return config.model_copy(update={"fleet": fleet, "optim": optim})


def unroll_codec(config: Config, agent: Agent) -> UnrollCodec:
    return UnrollCodec(_delivery(config, agent), agent.spec)


def make_loader(config: Config, trainer: LocalLearner, device: torch.device) -> Loader:
    agent, like = trainer.agent, _delivery(config, trainer.agent)
    fresh, held = store_size(config, agent.spec, like)
    buffer = UnrollBuffer(like, agent.spec, fresh, device, held)
    return Loader(unroll_codec(config, agent), buffer, agent.spec, trainer.timer, _overlaps(config, agent))


def make_feed(
    server: Server,
    config: Config,
    trainer: LocalLearner,
    device: torch.device,
    rank: int = 0,
    balancer: Balancer | None = None,
) -> FleetFeed:
    return FleetFeed(
        server, config, make_loader(config, trainer, device), weights_snapshot(config, trainer.agent), rank, balancer
    )


def weights_snapshot(config: Config, agent: Agent) -> Snapshot:
    codec = WeightsCodec(agent, halved=config.fleet.weights == "bf16")
    return partial(codec.snapshot, agent, _overlaps(config, agent))


def _overlaps(config: Config, agent: Agent) -> bool:
    return config.fleet.overlap_copies and next(agent.parameters()).is_cuda


def _delivery(config: Config, agent: Agent) -> Unroll:
    """The shapes of what an actor sends for a grant."""
    sizes = config.fleet.unroll, config.fleet.envs, agent.state_size, len(config.log_info), state_segments(config)
    return Unroll.zeros(agent.spec, *sizes, device="meta")
