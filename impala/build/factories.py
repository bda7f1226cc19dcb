"""Builds a learner's feeds, and their parts, from a config."""

import math

import torch

from impala.build.memory import store_size
from impala.config.schema import Config
from impala.fleet.feed import FleetFeed
from impala.fleet.gateway import Balancer
from impala.fleet.serial import SerialFeed
from impala.learner.data.buffer import UnrollBuffer
from impala.learner.data.decode import Loader
from impala.learner.timing import StageTimer
from impala.nets.agent import Agent
from impala.wire.address import Address
from impala.wire.server import Server
from impala.wire.tensors import UnrollCodec, delivery_shapes, unroll_codec, weights_codec
from impala.wire.welcome import check_needs_no_encryption


def for_one_rank(config: Config, learners: int) -> Config:
    """Return the config of one of several learners, which has its share of each batch, minibatch and replay."""
    fleet = config.fleet.model_copy(update={"batch": config.fleet.batch // learners})
    optim = config.optim.model_copy(update={"minibatch": max(1, config.optim.minibatch // learners)})
    replay = config.replay.model_copy(
        update={
            "frames": math.ceil(config.replay.frames / learners),
            "megabytes": math.ceil(config.replay.megabytes / learners),
        }
    )
    return config.model_copy(update={"fleet": fleet, "optim": optim, "replay": replay})


def make_server(address: Address, token: str | None, config: Config, agent: Agent) -> Server:
    """Listen for actors, and take no message that is larger than their deliveries can be."""
    if token is None:
        check_needs_no_encryption(config)
    codec = unroll_codec(config, agent.spec, agent.state_size)
    return Server(address, token, codec.max_payload)


def make_loader(config: Config, agent: Agent, device: torch.device, timer: StageTimer) -> Loader:
    """Allocate the buffer of unrolls on the device, and return the loader that fills it."""
    spec = agent.spec
    delivery = delivery_shapes(config, spec, agent.state_size)
    fresh, replayed = store_size(config, spec, delivery)
    buffer = UnrollBuffer(delivery, spec, fresh, device, spare=replayed)
    return Loader(UnrollCodec(delivery, spec), buffer, spec, timer, _overlaps_copies(config, device))


def make_fleet_feed(
    server: Server,
    config: Config,
    agent: Agent,
    device: torch.device,
    timer: StageTimer,
    first_version: int,
    rank: int = 0,
    balancer: Balancer | None = None,
) -> FleetFeed:
    loader = make_loader(config, agent, device, timer)
    codec = weights_codec(config, agent, _overlaps_copies(config, device))
    return FleetFeed(server, config, loader, codec, first_version, rank, balancer)


def make_serial_feed(
    config: Config, agent: Agent, device: torch.device, timer: StageTimer, first_version: int, seed: int
) -> SerialFeed:
    loader = make_loader(config, agent, device, timer)
    codec = weights_codec(config, agent, _overlaps_copies(config, device))
    return SerialFeed(config, loader, codec, first_version, seed)


def _overlaps_copies(config: Config, device: torch.device) -> bool:
    return config.fleet.overlap_copies and device.type == "cuda"
