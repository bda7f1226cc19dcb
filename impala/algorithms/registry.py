"""The algorithms. Each is a loss, in a file of its own and a line of this dict."""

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
from impala.nets.agent import Agent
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
    found = choose("algo", name, ALGORITHMS)
    if not (isinstance(found, type) and issubclass(found, Algorithm) and found.loss is not Algorithm.loss):
        raise UsageError(f"algo {name!r} should be a subclass of impala.Algorithm with a `loss` method")
    return found


def make_agent(config: Config, spec: EnvSpec, device: torch.device | None = None) -> Agent:
    return Agent(spec, config.model, device or torch.device("cpu"), find_algorithm(config.algo).epsilon_greedy)
