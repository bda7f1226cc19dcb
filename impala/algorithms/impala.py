"""IMPALA: an actor-critic that corrects for policy lag with V-trace (Espeholt et al. 2018, arXiv:1802.01561)."""

from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor

from impala.config.schema import Family, Layer, Section
from impala.nets.agent import Agent
from impala.returns import RewardClip, clip_reward, vtrace
from impala.trajectory import Unroll


class ImpalaSettings(Section):
    discount: float = Field(0.99, ge=0, le=1)
    """γ."""
    lam: float = Field(0.9, ge=0, le=1)
    """λ: below 1, traces lean more on the value."""
    rho_max: float = Field(1.0, gt=0, le=1000)
    """The clip on the importance ratio in each temporal difference."""
    c_max: float = Field(1.0, gt=0, le=1000)
    """The clip on the importance ratio in the trace."""
    correction: Literal["vtrace", "one-step", "epsilon", "none"] = "vtrace"
    """V-trace, or one of the paper's ablations (section 5.2)."""
    value_weight: float = Field(0.5, ge=0)
    """The weight of ½(v − V)²."""
    entropy_weight: float = Field(0.005, ge=0)
    """The weight of the entropy bonus."""
    reward_clip: RewardClip = "sign"
    """How rewards are clipped for learning. Scores stay raw."""
    reward_ends_return: bool = False
    """End the return at every non-zero reward, as is often done in Pong."""


class Impala:
    Settings: ClassVar[type[Section]] = ImpalaSettings
    defaults: ClassVar[dict[Family, Layer]] = {
        "pixels": {"loss": {"reward_clip": "none"}},
        "vector": {"loss": {"reward_clip": "none", "lam": 0.97, "entropy_weight": 5e-4}},
    }

    def __init__(self, agent: Agent, settings: ImpalaSettings) -> None:
        self.agent = agent
        self.settings = settings

    def loss(self, unroll: Unroll) -> tuple[Tensor, dict[str, Tensor]]:
        agent, settings = self.agent, self.settings
        action, behaviour_logits, reward, discount, valid = unroll.transitions(settings.discount)
        if settings.reward_ends_return:
            discount = discount * (reward == 0)
        reward = clip_reward(reward, settings.reward_clip)

        logits, value, _ = agent(unroll)
        log_prob = agent.policy.log_prob(logits[:-1], action)
        log_ratio = log_prob.detach() - agent.policy.log_prob(behaviour_logits, action)
        ratio = log_ratio.clamp(max=20).exp()

        corrected = log_ratio if settings.correction == "vtrace" else torch.zeros_like(log_ratio)
        target, advantage = vtrace(
            corrected, reward, discount, value, valid, settings.lam, settings.rho_max, settings.c_max
        )
        if settings.correction == "one-step":
            advantage = advantage * ratio.clamp(max=settings.rho_max)
        elif settings.correction == "epsilon":
            log_prob = torch.log(log_prob.exp() + 1e-6)

        agent.value.rescale(target)
        policy_loss = -log_prob * advantage / agent.value.scale
        value_loss = 0.5 * ((target - value[:-1]) / agent.value.scale).square()
        entropy = agent.policy.entropy(logits[:-1])
        loss = policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy
        return loss, {
            "policy_loss": policy_loss,
            "value_loss": value_loss,
            "entropy": entropy,
            "value_target": target,
            "ratio": ratio,
            "ratio_deviation": (ratio - 1).abs(),
            "ratio_clipped": ratio > settings.rho_max,
        }
