"""IMPALA: an actor-critic that corrects for policy lag with V-trace (Espeholt et al. 2018, arXiv:1802.01561)."""

from typing import Literal

import torch
from pydantic import Field

from impala.algorithms.actor_critic import ActorCriticSettings, actor_critic_loss
from impala.algorithms.base import Algorithm, Loss
from impala.returns import vtrace
from impala.trajectory import Transitions, Unroll


class Settings(ActorCriticSettings):
    lam: float = Field(0.9, ge=0, le=1)
    """λ: below 1, returns lean more on the value."""
    rho_max: float = Field(1.0, gt=0, le=1000)
    """The clip on the importance ratio in each temporal difference."""
    c_max: float = Field(1.0, gt=0, le=1000)
    """The clip on the importance ratio in the trace."""
    correction: Literal["vtrace", "one-step", "epsilon", "none"] = "vtrace"
    """V-trace, or one of the paper's ablations (section 5.2)."""


class Impala(Algorithm):
    Settings = Settings
    defaults = {"vector": {"loss": {"lam": 0.97, "entropy_weight": 5e-4}}}

    def loss(self, unroll: Unroll, moves: Transitions) -> Loss:
        policy, settings = self.agent.policy, self.settings
        output = self.agent(unroll)
        log_prob = policy.log_prob(output.logits[:-1], moves.action)
        log_ratio = log_prob.detach() - policy.log_prob(moves.logits, moves.action)
        ratio = log_ratio.clamp(max=20).exp()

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

        figures = {"ratio": ratio, "ratio_deviation": (ratio - 1).abs(), "ratio_clipped": ratio > settings.rho_max}
        return actor_critic_loss(self.agent, settings, output, -log_prob * advantage, target, **figures)
