"""What the actor-critics share: the value and entropy terms."""

import torch
from torch import Tensor
from torch.nn import functional

from impala.algorithms.base import Loss, LossSettings
from impala.config.defaults import default
from impala.nets.agent import Agent


class ActorCriticSettings(LossSettings):
    value_weight: float = default("loss.value_weight", ge=0)
    """The weight of ½(target − V)²."""
    entropy_weight: float = default("loss.entropy_weight", ge=0)
    """The weight of the entropy bonus."""


def actor_critic_loss(
    agent: Agent,
    settings: ActorCriticSettings,
    logits: Tensor,
    value: Tensor,
    policy_loss: Tensor,
    target: Tensor,
    log_ratio: Tensor,
    entropy_boost: Tensor | float = 1.0,
    **metrics: Tensor,
) -> Loss:
    """Complete a policy loss, which is in the units of the reward, given the value's target. All have T rows."""
    agent.value.rescale(target)
    policy_loss = agent.value.in_units(policy_loss)
    value_loss = 0.5 * functional.mse_loss(agent.value.in_units(value), agent.value.in_units(target), reduction="none")
    entropy = agent.policy.entropy(logits)
    entropy_weight = settings.entropy_weight * entropy_boost
    loss = policy_loss.add(value_loss, alpha=settings.value_weight) - entropy_weight * entropy
    terms = {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy, "value_target": target}
    with torch.no_grad():
        # The divergence from the behaviour policy, by an estimate that is never negative (Schulman 2020).
        bounded = log_ratio.clamp(max=5)
        terms |= {"kl": bounded.expm1().sub_(bounded), "value_error": target - value} | agent.policy.metrics(logits)
    return loss, terms | metrics
