"""PPO: a clipped surrogate against the behaviour policy, with GAE (Schulman et al. 2017, arXiv:1707.06347).

Advantages are recomputed in each minibatch, from the newest values.
"""

import torch

from impala.algorithms.actor_critic import ActorCritic, ActorCriticSettings
from impala.algorithms.base import Loss
from impala.algorithms.vtrace import lambda_return
from impala.config.defaults import algorithm_defaults, default
from impala.unroll import Transitions, Unroll

# PPO's clip leaves the ratio unbounded where the advantage is negative, and a stale unroll can have any ratio. So it is
# capped on that side too (Ye et al. 2020).
_MAX_RATIO = 3.0


class PPOSettings(ActorCriticSettings):
    lam: float = default("loss.lam", ge=0, le=1)
    """λ. Below 1, returns rely more on the value and less on sampled rewards."""
    ratio_clip: float = default("loss.ratio_clip", gt=0)
    """The policy gains nothing by taking an importance ratio further than this from 1."""


class PPO(ActorCritic):
    Settings = PPOSettings
    defaults = algorithm_defaults("ppo")

    def loss(self, unroll: Unroll, transitions: Transitions) -> Loss:
        policy = self.agent.policy
        settings = self.settings
        output = self.agent(unroll)
        target = lambda_return(output.value, transitions.reward, transitions.discount, transitions.valid, settings.lam)
        logits = output.logits[:-1]
        value = output.value[:-1]
        advantage = target - value.detach()

        log_prob = policy.log_prob(logits, transitions.action)
        behaviour_log_prob = policy.log_prob(transitions.logits, transitions.action)
        log_ratio = log_prob - behaviour_log_prob
        max_ratio = max(_MAX_RATIO, 1 + settings.ratio_clip)
        ratio = log_ratio.clamp(max=20).exp().clamp(max=max_ratio)
        clipped = ratio.clamp(1 - settings.ratio_clip, 1 + settings.ratio_clip)
        surrogate = torch.minimum(ratio * advantage, clipped * advantage)

        loss, metrics = self.actor_critic_loss(
            policy_loss=-surrogate, logits=logits, value=value, target=target, log_ratio=log_ratio
        )
        return loss, metrics | {"ratio": ratio, "ratio_clipped": ratio != clipped}
