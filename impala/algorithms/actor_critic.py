"""What the actor-critics share: the value and entropy terms of the loss."""

import torch
from torch import Tensor
from torch.nn import functional

from impala.algorithms.base import Algorithm, Loss, LossSettings
from impala.config.defaults import default


class ActorCriticSettings(LossSettings):
    value_weight: float = default("loss.value_weight", ge=0)
    """The weight of the value loss, ½(target − V)²."""
    entropy_weight: float = default("loss.entropy_weight", ge=0)
    """The weight of the entropy bonus."""


class ActorCritic(Algorithm):
    Settings = ActorCriticSettings

    def actor_critic_loss(
        self,
        *,
        policy_loss: Tensor,  # [T, B]; in the units of the reward
        logits: Tensor,  # [T, B, A]
        value: Tensor,  # [T, B]
        target: Tensor,  # [T, B]; what the value should have been
        log_ratio: Tensor,  # [T, B]; log π − log μ of the action taken, which is only logged
        entropy_boost: Tensor | float = 1.0,
    ) -> Loss:
        """Add the value loss and the entropy bonus to a policy loss."""
        value_head = self.agent.value
        value_head.rescale(target)
        policy_loss = value_head.normalize(policy_loss)
        squared_error = functional.mse_loss(value_head.normalize(value), value_head.normalize(target), reduction="none")
        value_loss = 0.5 * squared_error
        entropy = self.agent.policy.entropy(logits)
        entropy_weight = self.settings.entropy_weight * entropy_boost
        loss = policy_loss.add(value_loss, alpha=self.settings.value_weight) - entropy_weight * entropy

        with torch.no_grad():
            metrics = {
                "policy_loss": policy_loss,
                "value_loss": value_loss,
                "entropy": entropy,
                "value_target": target,
                "kl": _estimate_kl(log_ratio),
                "value_error": target - value,
                **self.agent.policy.metrics(logits),
            }
        return loss, metrics


def _estimate_kl(log_ratio: Tensor) -> Tensor:
    """Estimate the divergence from the behaviour policy, in a way that is never negative (Schulman 2020)."""
    bounded = log_ratio.clamp(max=5)
    return bounded.expm1().sub_(bounded)
