"""Builds actors, trainers and codecs from a config."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from impala.algorithms import find_algorithm
from impala.algorithms.trainer import Trainer
from impala.config.schema import Config
from impala.envs import make_envs
from impala.errors import UsageError
from impala.layout import Layout
from impala.nets.agent import Agent
from impala.runtime.actor import Actor
from impala.runtime.decoding import uploading
from impala.runtime.network import Codecs
from impala.trajectory import Envs, Unroll
from impala.wire.tensors import UnrollCodec, WeightsCodec


class ActorParts(NamedTuple):
    actor: Actor
    agent: Agent
    envs: Envs
    codec: UnrollCodec
    load_weights: Callable[[bytes], None]


def make_agent(config: Config, layout: Layout, device: torch.device | None = None) -> Agent:
    return Agent(layout, config.model, device or torch.device("cpu"), find_algorithm(config.algo).epsilon_greedy)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, which many envs draw from instead of their own, and afterwards put them back."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def make_actor(config: Config, layout: Layout, seed: int) -> ActorParts:
    envs = make_envs(config, config.fleet.envs, seed)
    if envs.layout != layout:
        envs.close()
        raise UsageError(f"here {config.env} has {envs.layout}; the learner's has {layout}")
    agent = make_agent(config, layout)
    weights = _weights_codec(config, agent)
    actor = Actor(envs, agent.for_acting(), config.fleet.unroll, seed)
    return ActorParts(actor, agent, envs, unroll_codec(config, agent), lambda payload: weights.load(payload, agent))


def make_trainer(config: Config, layout: Layout, device: torch.device) -> Trainer:
    with seeded(config.seed):
        algorithm = find_algorithm(config.algo)
        settings = algorithm.Settings.model_validate(config.loss)
        return Trainer(algorithm(make_agent(config, layout, device), settings), config, device)


def unroll_codec(config: Config, agent: Agent) -> UnrollCodec:
    sizes = config.fleet.unroll, config.fleet.envs, agent.state_size, len(config.log_info)
    return UnrollCodec(Unroll.zeros(agent.layout, *sizes, device="meta"), agent.layout)


def weights_encoder(config: Config, agent: Agent) -> Callable[[], bytes]:
    codec = _weights_codec(config, agent)
    return lambda: codec.snapshot(agent)()


def codecs(config: Config, agent: Agent, device: torch.device) -> Codecs:
    """Make what a learner on `device` needs to trade with actors."""
    unrolls, weights = unroll_codec(config, agent), _weights_codec(config, agent)
    overlap = config.fleet.overlap_copies and device.type == "cuda"
    decode = uploading(unrolls, device) if overlap else unrolls.decode
    return Codecs(decode, lambda: weights.snapshot(agent, overlap))


def _weights_codec(config: Config, agent: Agent) -> WeightsCodec:
    return WeightsCodec(agent, halved=config.fleet.weights == "bf16")
