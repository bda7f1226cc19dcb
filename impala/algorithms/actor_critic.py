"""What the actor-critics share: the value and entropy terms."""

from pydantic import Field
from torch import Tensor

from impala.algorithms.base import Loss, LossSettings
from impala.nets.agent import Agent, Output


class ActorCriticSettings(LossSettings):
    value_weight: float = Field(0.5, ge=0)
    """The weight of ½(target − V)²."""
    entropy_weight: float = Field(0.005, ge=0)
    """The weight of the entropy bonus."""


def actor_critic_loss(
    agent: Agent,
    settings: ActorCriticSettings,
    output: Output,
    policy_loss: Tensor,
    target: Tensor,
    entropy_boost: Tensor | float = 1.0,
    **figures: Tensor,
) -> Loss:
    """Complete a policy loss, which is in the units of the reward, given the value's target; both are [T, B]."""
    agent.value.rescale(target)
    policy_loss = policy_loss / agent.value.scale
    value_loss = 0.5 * ((target - output.value[:-1]) / agent.value.scale).square()
    entropy = agent.policy.entropy(output.logits[:-1])
    loss = policy_loss + settings.value_weight * value_loss - settings.entropy_weight * entropy_boost * entropy
    return loss, {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "value_target": target,
        **figures,
    }
