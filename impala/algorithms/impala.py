"""IMPALA: an actor-critic that corrects for policy lag with V-trace (Espeholt et al. 2018, arXiv:1802.01561)."""

from typing import Literal

import torch
from pydantic import Field

from impala.algorithms.actor_critic import ActorCriticSettings, actor_critic_loss
from impala.algorithms.base import Algorithm, Loss
from impala.config.units import Count
from impala.nets.agent import Agent
from impala.returns import vtrace
from impala.trajectory import Transitions, Unroll


class ImpalaSettings(ActorCriticSettings):
    lam: float = Field(0.9, ge=0, le=1)
    """λ: below 1, returns lean more on the value."""
    rho_max: float = Field(1.0, gt=0, le=1000)
    """The clip on the importance ratio in each temporal difference."""
    c_max: float = Field(1.0, gt=0, le=1000)
    """The clip on the importance ratio in the trace."""
    trust_region: float = Field(0.0, ge=0)
    """Stop pushing an action whose importance ratio is already this far from 1 that way; 0 never stops."""
    entropy_boost: float = Field(1.0, ge=1, le=1000)
    """The entropy weight starts this many times higher, so that the agent tries much before it settles."""
    boost_frames: Count = 2_000_000
    """Frames over which that boost falls to 1."""
    correction: Literal["vtrace", "one-step", "epsilon", "none"] = "vtrace"
    """V-trace, or one of the paper's ablations (section 5.2), which have no trust region either."""


class Impala(Algorithm):
    Settings = ImpalaSettings
    defaults = {
        "atari": {
            "model": {"center_features": True},
            "loss": {
                "lam": 0.95,
                "trust_region": 0.2,
                "value_weight": 1.0,
                "entropy_weight": 0.002,
                "entropy_boost": 4.0,
            },
            "optim": {"name": "muon-rms", "max_grad_norm": 5.0, "lr": 1.6e-3, "decay_frames": 1_000_000, "segment": 64},
        },
        "vector": {"loss": {"lam": 0.97, "entropy_weight": 5e-4}},
    }

    boost: torch.Tensor

    def __init__(self, agent: Agent, settings: ImpalaSettings) -> None:
        super().__init__(agent, settings)
        self.register_buffer("boost", torch.ones(()), persistent=False)

    def begin_batch(self, frames: int) -> None:
        remaining = max(0.0, 1 - frames / self.settings.boost_frames)
        self.boost.fill_(1 + (self.settings.entropy_boost - 1) * remaining)

    def loss(self, unroll: Unroll, moves: Transitions) -> Loss:
        policy, settings = self.agent.policy, self.settings
        output = self.agent(unroll)
        logits, value = output.logits[:-1], output.value[:-1]
        log_prob = policy.log_prob(logits, moves.action)
        log_ratio = log_prob.detach() - policy.log_prob(moves.logits, moves.action)
        ratio = log_ratio.clamp(max=20).exp()
        deviation = ratio - 1

        target, advantage = vtrace(
            log_ratio if settings.correction == "vtrace" else torch.zeros_like(log_ratio),
            moves.reward,
            moves.discount,
            output.value,
            moves.valid,
            settings.lam,
            settings.rho_max,
            settings.c_max,
        )
        if settings.correction == "one-step":
            advantage = advantage * ratio.clamp(max=settings.rho_max)
        elif settings.correction == "epsilon":
            log_prob = torch.log(log_prob.exp() + 1e-6)
        elif settings.correction == "vtrace" and settings.trust_region:
            # The clip of IMPACT (Luo et al. 2019, arXiv:1912.00167), with the actors' policy as its target policy.
            advantage = advantage * (deviation * advantage.sign() <= settings.trust_region)

        figures = {"ratio": ratio, "ratio_deviation": deviation.abs(), "ratio_clipped": ratio > settings.rho_max}
        policy_loss = log_prob * -advantage
        return actor_critic_loss(self.agent, settings, logits, value, policy_loss, target, self.boost, **figures)
