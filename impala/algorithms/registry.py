"""Finds an algorithm by its name, and builds the agent that it trains."""

import torch

from impala.algorithms.a3c import A3C
from impala.algorithms.base import Algorithm
from impala.algorithms.impala import Impala
from impala.algorithms.nstep_q import NStepQ
from impala.algorithms.one_step_q import OneStepQ
from impala.algorithms.ppo import PPO
from impala.algorithms.sarsa import Sarsa
from impala.config.schema import Config
from impala.errors import UsageError
from impala.nets.agent import Agent, build_agent
from impala.nets.all_reduce import AllReduce
from impala.spec import EnvSpec
from impala.system.plugins import choose

ALGORITHMS: dict[str, type[Algorithm]] = {
    "impala": Impala,
    "a3c": A3C,
    "ppo": PPO,
    "nstep-q": NStepQ,
    "one-step-q": OneStepQ,
    "sarsa": Sarsa,
}


def find_algorithm(name: str) -> type[Algorithm]:
    """Return a built-in algorithm, or a user's `module:name`."""
    found = choose("algo", name, ALGORITHMS)
    if not isinstance(found, type) or not issubclass(found, Algorithm) or found.loss is Algorithm.loss:
        raise UsageError(f"algo {name!r} should be a subclass of impala.Algorithm with a `loss` method")
    return found


def make_agent(
    config: Config, spec: EnvSpec, device: torch.device | None = None, all_reduce: AllReduce | None = None
) -> Agent:
    """Build a run's agent with new weights, on the CPU unless a device is given."""
    epsilon_greedy = find_algorithm(config.algo).epsilon_greedy
    return build_agent(spec, config.model, device or torch.device("cpu"), epsilon_greedy, all_reduce)
